"""`mercury train`: compose a run's settings with Hydra, and train."""

import functools
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING

from mercury.cli.launch import Job, launch
from mercury.cli.options import command_decoding_options, with_family_options, with_parsed_kwargs
from mercury.errors import MercuryError
from mercury.schema import build

if TYPE_CHECKING:
    from mercury.training.config import RunConfig

_MAX_REQUEUES = 1000
_GROUPS_IN_REPORTS = ("experiment", "objective", "model", "schedule", "optimizer", "task")


def main(arguments: list[str]) -> None:
    swept_runs: list[Path] = []
    try:
        job = functools.partial(_train, swept_runs)
        launch("train", arguments + _submitit_defaults(arguments), job)
    finally:
        if swept_runs:
            _print_table(swept_runs)


def _print_table(folders: list[Path]) -> None:
    from mercury.evaluation.report.formats import markdown
    from mercury.evaluation.report.publish import tables_of
    from mercury.evaluation.report.training_runs import find_training_runs

    print(markdown(tables_of(find_training_runs(folders))))


def _submitit_defaults(arguments: list[str]) -> list[str]:
    """Return the options that a submitit launcher needs, unless they were typed.

    They start a process for each device, and on Slurm they requeue a job at its time limit.
    """
    typed = dict(argument.partition("=")[::2] for argument in arguments)
    launcher = typed.get("hydra/launcher", "")
    if not launcher.startswith("submitit"):
        return []
    if importlib.util.find_spec("submitit") is None:
        raise MercuryError(f"hydra/launcher={launcher} needs its extra: pip install '.[slurm]'")
    if {"-m", "--multirun"}.isdisjoint(arguments):
        raise MercuryError(f"hydra/launcher={launcher} needs -m, even for a single run")
    tasks = typed.get("hydra.launcher.tasks_per_node", "${trainer.devices}")
    # Every `trainer=` group but the default leaves the count open, and submitit cannot find it out.
    if "trainer" in typed and "trainer.devices" not in typed and tasks.startswith("$"):
        raise MercuryError(f"hydra/launcher={launcher} needs trainer.devices, the count on a node")
    defaults = {"name": "mercury", "tasks_per_node": tasks, "nodes": "${trainer.num_nodes}"}
    if typed.get("device") != "cpu":
        defaults["gpus_per_node"] = tasks
    if launcher == "submitit_slurm":
        defaults["max_num_timeout"] = str(_MAX_REQUEUES)
    named = {f"hydra.launcher.{name}": value for name, value in defaults.items()}
    return [f"{name}={value}" for name, value in named.items() if name not in typed]


def run_config(job: Job) -> "RunConfig":
    """Return the job's settings, checked. The import waits until here, so `--help` is fast."""
    from mercury.training.config import LIMITS, RunConfig

    values = {**with_family_options(job.values), "run_dir": str(job.run_dir())}
    decoding = {name: values.pop(name) for name in command_decoding_options("train")}
    trainer = values["trainer"]
    has_budget = any(trainer[name] is not None for name in LIMITS if name != "max_steps")
    if has_budget and "trainer.max_steps" not in job.typed:  # Nearly every experiment sets it.
        values["trainer"] = trainer | {"max_steps": None}
    shown = {name: job.choices.get(name) for name in _GROUPS_IN_REPORTS}
    values |= {"choices": shown, "typed": job.typed}
    return build(RunConfig, {**values, "decoding": with_parsed_kwargs(decoding)})


def _train(swept_runs: list[Path], job: Job) -> None:
    """Run one job. If it is part of a sweep, add its folder to `swept_runs`."""
    config = run_config(job)
    is_one_process = config.trainer.devices == 1 and config.trainer.strategy == "ddp"
    if job.swept and not is_one_process and "SUBMITIT_EXECUTOR" not in os.environ:
        raise MercuryError(
            "a sweep on several devices needs new processes for each job:"
            " add hydra/launcher=submitit_local or hydra/launcher=submitit_slurm"
        )

    from mercury.training.callbacks import quieten_libraries
    from mercury.training.run import train

    quieten_libraries()
    train(config)
    if job.swept:
        swept_runs.append(Path(config.run_dir))
