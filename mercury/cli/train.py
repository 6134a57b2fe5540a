"""`mercury train`."""

from typing import TYPE_CHECKING

from mercury.cli.launch import Job, launch
from mercury.errors import MercuryError
from mercury.schema import build

if TYPE_CHECKING:
    from mercury.training.config import RunConfig

_DECODING = ("sampler", "refinement_steps", "temperature", "top_p", "threshold", "max_tokens")


def main(arguments: list[str]) -> None:
    launch("train", arguments, _train)


def run_config(job: Job) -> "RunConfig":
    from mercury.training.config import RunConfig

    values = {**job.values, "run_dir": str(job.run_dir())}
    decoding = {name: values.pop(name) for name in _DECODING}
    return build(RunConfig, {**values, "decoding": decoding})


def _train(job: Job) -> None:
    config = run_config(job)
    if job.swept and config.trainer.devices > 1:
        raise MercuryError(
            "a sweep cannot start DDP twice in one process: run one command per value,"
            " or use a launcher with a process per rank, such as hydra/launcher=submitit_slurm"
        )

    from mercury.training.monitor import quieten_libraries
    from mercury.training.run import train

    quieten_libraries()
    train(config)
