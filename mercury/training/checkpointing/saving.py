"""When a checkpoint is written: on a schedule, and when the run is told to stop.

A signal may reach any rank at any moment, so its handler only records it. After each step the ranks
find out whether any of them has had one. If so they save, and then let the signal take its course.
"""

import logging
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from mercury.errors import MercuryError
from mercury.training.checkpointing.folder import RECORD_KEY, RunFolder, RunRecord, write_tensors
from mercury.training.checkpointing.state import restore_state, save_state
from mercury.training.module import DiffusionModule
from mercury.training.signals import STOP_SIGNALS
from mercury.training.steps import ends_step, is_due

logger = logging.getLogger(__name__)

_KILLED_BY_SIGNAL = 128  # A shell reports this, plus the signal's number, as the exit status.


class CheckpointWriter(TorchCheckpointIO):
    """Writes on rank 0. It records a failure and does not raise, since the other ranks wait."""

    failure: str | None = None

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        try:
            write_tensors(checkpoint, Path(path))
        except OSError as error:
            self.failure = error.strerror or str(error)


class Checkpointer(lightning.Callback):
    """Saves the run every `period` steps, after the last step, and on a signal to stop."""

    def __init__(self, folder: RunFolder, period: int, record: RunRecord) -> None:
        self.writer = CheckpointWriter()
        self._folder = folder
        self._period = period
        self._record = record.to_dict()
        self._previous_handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self._received: set[int] = set()

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        save_state(module, checkpoint)
        checkpoint[RECORD_KEY] = self._record

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        restore_state(module, checkpoint)

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self._saved_step = trainer.global_step
        if threading.current_thread() is not threading.main_thread():
            return
        # Ours replaces Lightning's handler, which communicates in the middle of a step. Lightning
        # puts the previous handlers back at the end.
        for number, handler in self._previous_handlers.items():
            if handler != signal.SIG_IGN:
                signal.signal(number, self._record_signal)

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if not ends_step(trainer, index):
            return
        received = self._signals_of_all_ranks(module)
        if received or is_due(trainer, self._period):
            self._save(trainer)
        for number in received:
            self._received.discard(number)
            if trainer.is_global_zero:
                name = signal.Signals(number).name
                logger.warning(
                    f"{name}: saved step {trainer.global_step}; the same command resumes"
                )
            self._pass_on(number, trainer.is_global_zero)

    def _record_signal(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self._received:  # A second Ctrl-C stops at once.
            raise KeyboardInterrupt
        self._received.add(number)

    def _signals_of_all_ranks(self, module: DiffusionModule) -> list[int]:
        here = [number in self._received for number in STOP_SIGNALS]
        strategy = module.strategy
        counts = strategy.all_reduce(torch.tensor(here, device=strategy.root_device).int()).tolist()
        return [number for number, count in zip(STOP_SIGNALS, counts, strict=True) if count]

    def _save(self, trainer: lightning.Trainer) -> None:
        trainer.save_checkpoint(self._folder.checkpoint, weights_only=False)
        if failure := trainer.strategy.broadcast(self.writer.failure):
            if not trainer.is_global_zero:
                sys.exit(0)
            raise MercuryError(
                f"cannot write {self._folder.checkpoint}: {failure}; once it can be written, the"
                f" same command resumes from step {self._saved_step}"
            )
        self._saved_step = trainer.global_step

    def _pass_on(self, number: int, is_rank_zero: bool) -> None:
        """Do what the signal would have done, had it not been held back.

        Submitit has handlers of its own. It requeues the job on SIGUSR2, and on SIGTERM it lets the
        job run on until Slurm ends it.
        """
        handler = self._previous_handlers[number]
        if callable(handler) and number != signal.SIGINT:
            handler(number, None)
            if number == signal.SIGTERM:
                return
        # If another rank exited with a failure, the launcher would kill rank 0 as it finishes.
        sys.exit(_KILLED_BY_SIGNAL + number if is_rank_zero else 0)
