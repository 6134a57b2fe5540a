"""What a run reports as it goes: logged figures and a progress bar."""

import dataclasses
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
from mercury.training.config import RunConfig
from mercury.training.module import DiffusionModule
from mercury.training.periodic import Periodic

_SECONDS_BETWEEN_LINES = 20


def quieten_libraries() -> None:
    """Advice on loaders and hardware that does not apply here would bury the run's own lines."""
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module="lightning.pytorch.utilities._pytree")
    warnings.filterwarnings("ignore", ".*torch.distributed.*is deprecated")  # DeepSpeed's calls
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    datasets.disable_progress_bars()


def log_figures(trainer: lightning.Trainer, stage: str, figures: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({f"{stage}/{k}": v for k, v in figures.items()}, trainer.global_step)
        logger.save()


def log_table(trainer: lightning.Trainer, name: str, rows: list[dict[str, Any]]) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            names = list(dict.fromkeys(key for row in rows for key in row))
            table: list[list[Any]] = [[row.get(key) for key in names] for row in rows]
            logger.log_text(name, names, table, step=trainer.global_step)


class StepLog(Periodic):
    """Opens the loggers. The CSV file is always written, so a run folder needs no service."""

    def __init__(self, config: RunConfig, run_id: str) -> None:
        super().__init__(config.trainer.log_every_n_steps)
        self._config, self._run_id = config, run_id
        if config.logger.name == "wandb" and importlib.util.find_spec("wandb") is None:
            raise MercuryError("logger=wandb needs the wandb package: pip install wandb")

    def on_fit_start(self, trainer: lightning.Trainer, module: Any) -> None:
        if not trainer.is_global_zero:
            return
        folder, chosen = Path(self._config.run_dir), self._config.logger
        loggers: list[Logger] = [CSVLogger(folder, "logs")]
        if chosen.name == "wandb":
            place: dict[str, Any] = {"project": chosen.project, "entity": chosen.entity}
            # Given an id, it continues that run.
            loggers.append(
                WandbLogger(folder.name, folder, offline=chosen.offline, id=self._run_id, **place)
            )
        trainer.loggers = loggers
        for logger in loggers:
            logger.log_hyperparams(dataclasses.asdict(self._config))

    def act(self, trainer: lightning.Trainer, module: DiffusionModule) -> None:
        log_figures(trainer, "train", module.figures)

    def on_fit_end(self, trainer: lightning.Trainer, module: Any) -> None:
        """Lightning leaves a wandb run open, and the next job of a sweep would log into it."""
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.experiment.finish()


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
        loss = "loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s".format(**module.figures)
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
