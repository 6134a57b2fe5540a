"""What the terminal shows while a run trains."""

import logging
import math
import sys
import time
import warnings
from typing import Any

import datasets
import lightning
from lightning.fabric.utilities.warnings import PossibleUserWarning
from rich import progress
from rich.console import Console

from mercury.training.callbacks.periodic import PeriodicCallback
from mercury.training.module import DiffusionModule

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 20


def quieten_libraries() -> None:
    """Hide other libraries' advice on loaders and hardware, which does not apply here."""
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module="lightning.pytorch.utilities._pytree")
    warnings.filterwarnings("ignore", ".*torch.distributed.*is deprecated")  # DeepSpeed causes it.
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    datasets.disable_progress_bars()


class ProgressBar(PeriodicCallback):
    """Draws a bar over the run's steps in a terminal. Elsewhere it logs a line now and then."""

    def __init__(self) -> None:
        super().__init__(period=1)
        self._bar: progress.Progress | None = None
        self._last_line_time = 0.0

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
            self._bar.add_task("", total=None, completed=trainer.global_step)
            self._bar.start()

    def after_step(self, trainer: lightning.Trainer, module: DiffusionModule) -> None:
        if not trainer.is_global_zero:
            return
        step = trainer.global_step
        metrics = module.metrics
        shown = "reward" if "reward" in metrics else "loss"
        status = f"{shown} {metrics[shown]:.4f}  {metrics['tokens_per_second']:,.0f} tokens/s"
        total = max(math.ceil(module.totals.expected_steps(module.config.trainer)), step)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=step, total=total, description=status)
        elif time.monotonic() > self._last_line_time + _SECONDS_BETWEEN_LINES:
            self._last_line_time = time.monotonic()
            logger.info(f"step {step}/{total}  {status}")

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
