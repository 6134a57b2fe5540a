"""When a checkpoint is written: on a schedule, and when the run is told to stop.

A signal may reach any rank at any moment, so its handler only records it. After each step the ranks
find out whether any of them has had one. If so they save, and then let the signal take its course.
"""

import itertools
import logging
import signal
import sys
import threading
from typing import Any

import lightning
import torch

from mercury.checkpoint.training_checkpoint import RECORD_KEY, TOTALS_KEY
from mercury.errors import MercuryError
from mercury.training.checkpointing.folder import RunFolder, RunRecord, SavedRun
from mercury.training.checkpointing.state import restore_state
from mercury.training.checkpointing.writers import ShardWriter, WholeWriter, Writer
from mercury.training.module import DiffusionModule
from mercury.training.signals import STOP_SIGNALS
from mercury.training.steps import ends_step, is_due

logger = logging.getLogger(__name__)

_BATCH_SOURCE_KEY = "batch_source"
_KILLED_BY_SIGNAL = 128  # A shell reports this, plus the signal's number, as the exit status.


class Checkpointer(lightning.Callback):
    """Saves the run every `period` steps, after the last step, and on a signal to stop."""

    def __init__(
        self, folder: RunFolder, period: int, record: RunRecord, saved: SavedRun | None
    ) -> None:
        self._folder = folder
        self._period = period
        self._record = record
        self._saved = saved
        self._writer: Writer | None = None
        self._previous_handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self._received: set[int] = set()

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY] = self._record.to_dict()
        checkpoint["skipped_steps"] = module.skipped_steps
        checkpoint[TOTALS_KEY] = module.totals._asdict()
        if (state := module.batch_source.state(trainer.global_step)) is not None:
            checkpoint[_BATCH_SOURCE_KEY] = state
        self._contents = checkpoint

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        assert self._saved is not None
        restore_state(module, self._saved.checkpoint, checkpoint)
        module.totals = self._saved.totals
        if _BATCH_SOURCE_KEY in checkpoint:
            module.batch_source.restore(checkpoint[_BATCH_SOURCE_KEY])

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self._writer = (ShardWriter if trainer.world_size > 1 else WholeWriter)(
            module, self._folder
        )
        if self._saved is None and module.config.freezes_weights:
            self._writer.write_frozen()
            self._finish_writing(module)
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
        received, has_failed = self._news_of_all_ranks(module)
        if has_failed:
            self._finish_writing(module)
        if received or is_due(trainer, self._period):
            self._save(module)
        if received or trainer.world_size == 1:
            self._finish_writing(module)
        for number in received:
            self._received.discard(number)
            if trainer.is_global_zero:
                name = signal.Signals(number).name
                logger.warning(
                    f"{name}: saved step {trainer.global_step}; the same command resumes"
                )
            self._pass_on(number, trainer.is_global_zero)

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        self._finish_writing(module)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if self._writer is not None and not isinstance(exception, KeyboardInterrupt):
            self._writer.wait()

    def _record_signal(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self._received:  # A second Ctrl-C stops at once.
            raise KeyboardInterrupt
        self._received.add(number)

    def _news_of_all_ranks(self, module: DiffusionModule) -> tuple[list[int], bool]:
        """Return the signals that any rank has had, and whether any has failed to write."""
        assert self._writer is not None
        here = [number in self._received for number in STOP_SIGNALS]
        here.append(self._writer.failure is not None)
        strategy = module.strategy
        flags = torch.tensor(here, dtype=torch.int32, device=strategy.root_device)
        *counts, failures = strategy.all_reduce(flags).tolist()
        return list(itertools.compress(STOP_SIGNALS, counts)), bool(failures)

    def _save(self, module: DiffusionModule) -> None:
        assert self._writer is not None
        self._finish_writing(module)
        # This collects Lightning's counters, and calls `on_save_checkpoint` with them.
        module.trainer.save_checkpoint(self._folder.checkpoint, weights_only=False)
        self._writer.write(self._contents)
        del self._contents

    def _finish_writing(self, module: DiffusionModule) -> None:
        """Wait for the latest checkpoint, and end the run on every rank if it has failed."""
        assert self._writer is not None
        self._writer.wait()
        failures = module.strategy.values_of_all_ranks(self._writer.failure)
        if not any(failures):
            return
        if not module.trainer.is_global_zero:
            sys.exit(0)
        raise MercuryError(
            f"cannot write {self._folder.checkpoint}: {next(filter(None, failures))}; once it can"
            f" be written, the same command resumes from step {self._writer.saved_step}"
        )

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
