"""The base of callbacks that act on a schedule counted in optimizer steps."""

from abc import ABC, abstractmethod
from typing import Any

import lightning

from mercury.training.module import DiffusionModule


class Periodic(lightning.Callback, ABC):
    """Calls `act` after every `period` steps, and after the last one."""

    def __init__(self, period: int) -> None:
        self._period = period

    @abstractmethod
    def act(self, trainer: lightning.Trainer, module: DiffusionModule) -> None: ...

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        stepped = (index + 1) % trainer.accumulate_grad_batches == 0
        due = trainer.global_step % self._period == 0 or trainer.global_step == trainer.max_steps
        if stepped and due:
            self.act(trainer, module)
