"""The base of callbacks that act on a schedule counted in optimizer steps."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import lightning

if TYPE_CHECKING:
    from mercury.training.module import DiffusionModule


def ends_step(trainer: lightning.Trainer, index: int) -> bool:
    """Whether this micro-batch is the last of its step."""
    return (index + 1) % trainer.accumulate_grad_batches == 0


def is_due(trainer: lightning.Trainer, period: int) -> bool:
    return trainer.global_step % period == 0 or trainer.global_step == trainer.max_steps


class Periodic(lightning.Callback, ABC):
    """Calls `act` after every `period` steps, and after the last one."""

    def __init__(self, period: int) -> None:
        self._period = period

    @abstractmethod
    def act(self, trainer: lightning.Trainer, module: "DiffusionModule") -> None: ...

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if ends_step(trainer, index) and is_due(trainer, self._period):
            self.act(trainer, module)
