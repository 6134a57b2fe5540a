"""What a run reports as it goes: logged figures and a progress bar."""

import importlib.util
import logging
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import datasets
import lightning
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from rich import progress
from rich.console import Console

from mercury.errors import MercuryError
from mercury.training.config import LoggerConfig
from mercury.training.module import DiffusionModule
from mercury.training.periodic import Periodic

_SECONDS_BETWEEN_LINES = 20


def quieten_libraries() -> None:
    """Advice on loaders and hardware that does not apply here would bury the run's own lines."""
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module="lightning.pytorch.utilities._pytree")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    datasets.disable_progress_bars()


def make_loggers(config: LoggerConfig, run_dir: Path) -> list[Logger]:
    """The CSV file is always written, so that a run folder is whole without any service."""
    loggers: list[Logger] = [CSVLogger(run_dir, "logs")]
    if config.name == "wandb":
        if importlib.util.find_spec("wandb") is None:
            raise MercuryError("logger=wandb needs the wandb package: pip install wandb")
        loggers.append(
            WandbLogger(
                run_dir.name,
                run_dir,
                project=config.project,
                entity=config.entity,
                offline=config.offline,
            )
        )
    return loggers


def close_loggers(trainer: lightning.Trainer) -> None:
    """Lightning leaves a wandb run open, and the next job of a sweep would log into it."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.experiment.finish()


def log_figures(trainer: lightning.Trainer, stage: str, figures: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({f"{stage}/{k}": v for k, v in figures.items()}, trainer.global_step)
        logger.save()


class StepLog(Periodic):
    def act(self, trainer: lightning.Trainer, module: DiffusionModule) -> None:
        log_figures(trainer, "train", module.figures)


class Progress(Periodic):
    """A bar over the run's steps in a terminal, and a line now and then in a log file."""

    def __init__(self) -> None:
        super().__init__(1)
        self._bar: progress.Progress | None = None
        self._last_line = 0.0

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        if trainer.is_global_zero and sys.stderr.isatty():
            self._bar = progress.Progress(
                "step",
                progress.MofNCompleteColumn(),
                progress.BarColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                "{task.description}",
                console=Console(stderr=True),
                redirect_stdout=False,
                refresh_per_second=2,
            )
            self._bar.add_task("", total=trainer.max_steps, completed=trainer.global_step)
            self._bar.start()

    def act(self, trainer: lightning.Trainer, module: DiffusionModule) -> None:
        loss = f"loss {module.figures['loss']:.4f}"
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=trainer.global_step, description=loss)
        elif time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            module.print(f"step {trainer.global_step}/{trainer.max_steps}  {loss}", file=sys.stderr)

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
