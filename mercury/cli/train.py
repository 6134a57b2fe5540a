"""`mercury train`."""

from mercury.cli.launch import Job, launch
from mercury.errors import MercuryError
from mercury.schema import build

_DECODING = ("sampler", "refinement_steps", "temperature", "top_p", "threshold", "max_tokens")


def main(arguments: list[str]) -> None:
    launch("train", arguments, _train)


def _train(job: Job) -> None:
    from mercury.training.config import RunConfig

    values = {**job.values, "run_dir": str(job.run_dir())}
    decoding = {name: values.pop(name) for name in _DECODING}
    config = build(RunConfig, {**values, "decoding": decoding})
    if job.swept and config.trainer.devices > 1:
        raise MercuryError(
            "a sweep cannot start DDP twice in one process: run one command per value,"
            " or use a launcher with a process per rank, such as hydra/launcher=submitit_slurm"
        )

    from mercury.training.monitor import quieten_libraries
    from mercury.training.run import train

    quieten_libraries()
    train(config)
