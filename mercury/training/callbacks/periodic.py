"""The base of callbacks that act on a schedule, which is counted in optimizer steps."""

from abc import ABC, abstractmethod
from typing import Any

import lightning

from mercury.training.module import DiffusionModule
from mercury.training.steps import ends_step, is_due


class PeriodicCallback(lightning.Callback, ABC):
    """Calls `after_step` on every rank after every `period` steps, and after the last step."""

    def __init__(self, period: int) -> None:
        self._period = period

    @abstractmethod
    def after_step(self, trainer: lightning.Trainer, module: DiffusionModule) -> None: ...

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if ends_step(trainer, index) and is_due(trainer, self._period):
            self.after_step(trainer, module)
