"""Write a run's metrics to its CSV file, and to Weights & Biases if that is asked for."""

import contextlib
import dataclasses
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import lightning
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

from mercury.errors import MercuryError, first_line
from mercury.training.callbacks.periodic import PeriodicCallback
from mercury.training.config import LoggerConfig, RunConfig
from mercury.training.module import DiffusionModule

_WANDB_ADVICE = "run `wandb login`, or give logger.offline=true"


def log_metrics(trainer: lightning.Trainer, prefix: str, metrics: dict[str, float]) -> None:
    """Log each of `metrics` as `prefix/name` at the current step, with the run's totals."""
    named = {f"{prefix}/{name}": value for name, value in metrics.items()}
    totals = cast(DiffusionModule, trainer.lightning_module).totals
    named |= {f"total/{name}": getattr(totals, name) for name in ("tokens", "flops", "seconds")}
    for logger in trainer.loggers:
        logger.log_metrics(named, trainer.global_step)
        logger.save()


def log_table(trainer: lightning.Trainer, name: str, rows: list[dict[str, Any]]) -> None:
    """Log `rows` as a table. Only wandb takes tables."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            columns = list(dict.fromkeys(key for row in rows for key in row))
            table: list[list[Any]] = [[row.get(key) for key in columns] for row in rows]
            logger.log_text(name, columns, table, step=trainer.global_step)


def check_logger(settings: LoggerConfig) -> None:
    """Refuse a logger that could not start, before the data is prepared."""
    if settings.name != "wandb":
        return
    if importlib.util.find_spec("wandb") is None:
        raise MercuryError("logger=wandb needs the wandb package: pip install wandb")
    import wandb

    if settings.offline or wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
        return
    with _wandb_errors_explained():
        if not wandb.login():  # In a terminal this asks for a key.
            raise MercuryError(f"wandb has no login; {_WANDB_ADVICE}")


@contextlib.contextmanager
def _wandb_errors_explained() -> Iterator[None]:
    import wandb

    try:
        yield
    except wandb.Error as error:
        raise MercuryError(f"wandb: {first_line(error):.120}; {_WANDB_ADVICE}") from error


class MetricsLogger(PeriodicCallback):
    """Opens the loggers on rank 0, and logs the training metrics.

    The CSV file is always written, so a run's folder is complete without any service.
    """

    def __init__(self, config: RunConfig, run_id: str | None) -> None:
        super().__init__(config.trainer.log_every_n_steps)
        self._config = config
        self._run_id = run_id

    def on_fit_start(self, trainer: lightning.Trainer, module: Any) -> None:
        if not trainer.is_global_zero:
            return
        folder = Path(self._config.run_dir)
        settings = self._config.logger
        loggers: list[Logger] = [CSVLogger(folder, "logs")]
        if settings.name == "wandb":
            wandb = WandbLogger(
                folder.name,
                folder,
                offline=settings.offline,
                id=self._run_id,  # If a run has this id already, wandb continues it.
                project=settings.project,
                entity=settings.entity,
            )
            with _wandb_errors_explained():
                _ = wandb.experiment  # This starts the run.
            loggers.append(wandb)
        trainer.loggers = loggers
        for logger in loggers:
            logger.log_hyperparams(json.loads(json.dumps(dataclasses.asdict(self._config))))

    def after_step(self, trainer: lightning.Trainer, module: DiffusionModule) -> None:
        log_metrics(trainer, "train", module.metrics)

    def on_fit_end(self, trainer: lightning.Trainer, module: Any) -> None:
        # Lightning leaves a wandb run open, and the next job of a sweep would log into it.
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.experiment.finish()
