"""When a checkpoint is written: on a schedule, and when the run is told to stop.

A signal may reach any rank at any moment, so its handler only notes it. The ranks compare notes
after each step, save, and then let the signal do what it would have done.
"""

import signal
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from mercury.errors import MercuryError
from mercury.training.folder import FORMAT_VERSION, RunFolder, write_tensors
from mercury.training.module import DiffusionModule
from mercury.training.periodic import Periodic, is_due
from mercury.training.snapshot import restore_tensors, save_tensors

# Submitit's warning of a pre-emption or a time limit, then the two ways to end a process.
_SIGNALS = [getattr(signal, n) for n in ("SIGUSR2", "SIGTERM", "SIGINT") if hasattr(signal, n)]


def ignore_signals(worker: int) -> None:
    """For data workers: a signal to the whole job must not break the step that ends in a save."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class Writer(TorchCheckpointIO):
    """Notes a failure and does not raise it, since the other ranks are waiting for this one."""

    failure: str | None = None

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        try:
            write_tensors(checkpoint, Path(path))
        except OSError as error:
            self.failure = error.strerror or str(error)


class Saving(Periodic):
    def __init__(self, folder: RunFolder, period: int, record: Mapping[str, Any]) -> None:
        super().__init__(1)
        self.writer = Writer()
        self._folder, self._save_period = folder, period
        self._record = {"format_version": FORMAT_VERSION, **record}
        self._usual = {number: signal.getsignal(number) for number in _SIGNALS}
        self._received: set[int] = set()

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self._saved_step = trainer.global_step
        # In place of Lightning's handler, which communicates in the middle of a step. Lightning
        # puts the usual ones back at the end.
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if self._usual[number] != signal.SIG_IGN:
                signal.signal(number, self._note)

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)

    def act(self, trainer: lightning.Trainer, module: DiffusionModule) -> None:
        own = [number in self._received for number in _SIGNALS]
        counts = module.add_up(torch.tensor(own, device=module.holding.root_device).int())
        received = [number for number, n in zip(_SIGNALS, counts.tolist(), strict=True) if n]
        if received or is_due(trainer, self._save_period):
            self._save(trainer)
        for number in received:
            self._received.discard(number)
            news = f"{signal.Signals(number).name}: saved step {trainer.global_step}"
            module.print(f"{news}; the same command resumes", file=sys.stderr)
            self._obey(number, trainer.is_global_zero)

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

    def _obey(self, number: int, first: bool) -> None:
        """Submitit requeues the job on SIGUSR2. On SIGTERM it runs on until Slurm ends it."""
        usual = self._usual[number]
        deferred = callable(usual) and number != signal.SIGINT
        if deferred:
            usual(number, None)  # type: ignore[operator, misc]
        if not (deferred and number == signal.SIGTERM):
            sys.exit(128 + number if first else 0)  # a failing rank would get the first one killed

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        save_tensors(module, checkpoint)
        checkpoint["mercury"] = self._record

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        restore_tensors(module, checkpoint)
