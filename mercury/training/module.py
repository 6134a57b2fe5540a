"""The one Lightning module. It does not know which objective it trains."""

import copy
import math
import sys
from collections.abc import Sequence
from typing import Any

import lightning
import torch
from torch import Tensor

from mercury.data.batches import Part
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.objective import Loss, Objective
from mercury.diffusion.streams import Batch
from mercury.errors import MercuryError
from mercury.evaluation.likelihood import row_losses, summarise
from mercury.model.transformer import Transformer
from mercury.training.config import OptimizerConfig
from mercury.training.optimizer import learning_rate_factor, make_optimizer

_MOST_BAD_STEPS_IN_A_ROW = 10


class DiffusionModule(lightning.LightningModule):
    def __init__(
        self, model: Transformer, diffusion: DiffusionConfig, optimizer: OptimizerConfig
    ) -> None:
        super().__init__()
        self.model, self.diffusion, self.settings = model.train(), diffusion, optimizer
        self.objective = Objective(diffusion, model.config.vocab_size)
        self.ema = copy.deepcopy(model).requires_grad_(False) if optimizer.ema_decay else None
        self.skipped_steps = 0
        self._bad_in_a_row = 0
        self._sums: Tensor | float = 0.0  # this step's losses so far, per token
        self._validation: list[Loss] = []

    @property
    def final_model(self) -> Transformer:
        """The weights that are validated and exported."""
        return self.model if self.ema is None else self.ema

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_optimizer(self.model, self.settings)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, index: int) -> Any:
        return batch.to(device)

    def training_step(self, part: Part) -> Tensor:
        loss = self.objective.loss(self.model, part.batch)
        sums = torch.stack([loss.total, loss.score_entropy, loss.next_token]).sum(1)
        sums = sums / max(part.step_targets, 1)
        self._sums = self._sums + sums.detach()
        # The parts of a step must add up, but Lightning averages them.
        return sums[0] * self.trainer.world_size * self.trainer.accumulate_grad_batches

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        factor = learning_rate_factor(self.global_step, self.trainer.max_steps, self.settings)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        limit = self.settings.clip_norm or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit).item()
        loss, score_entropy, next_token = self.trainer.strategy.reduce(
            self._sums, reduce_op="sum"
        ).tolist()
        self._sums = 0.0
        if math.isfinite(norm):
            self._bad_in_a_row = 0
        else:
            self._skip(optimizer)
        self.log("train/loss", loss, prog_bar=True)
        self.log_dict(
            {
                "train/score_entropy": score_entropy,
                "train/next_token": next_token,
                "train/grad_norm": norm,
                "train/lr": optimizer.param_groups[0]["lr"],
                "train/skipped_steps": float(self.skipped_steps),
            }
        )

    def _skip(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()  # without gradients, the optimizer touches neither weights nor state
        self.skipped_steps += 1
        self._bad_in_a_row += 1
        step = self.global_step + 1
        if self._bad_in_a_row >= _MOST_BAD_STEPS_IN_A_ROW:
            raise MercuryError(
                f"training diverged: no finite gradient in the {self._bad_in_a_row} steps up to"
                f" step {step}; lower the learning rate"
            )
        self.print(f"warning: step {step} was skipped: its gradient is not finite", file=sys.stderr)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.ema is not None and not self._bad_in_a_row:
            # A short memory at first, or the average would be mostly the random start.
            decay = min(self.settings.ema_decay, self.global_step / (self.global_step + 9))
            with torch.no_grad():
                weights: list[Tensor] = list(self.model.parameters())
                torch._foreach_lerp_(list(self.ema.parameters()), weights, 1 - decay)

    def validation_step(self, batch: Batch) -> None:
        self._validation.append(row_losses(self.final_model, self.diffusion, [batch]))

    def on_validation_epoch_end(self) -> None:
        columns: Sequence[Sequence[Tensor]] = list(zip(*self._validation, strict=True))
        self._validation = []
        for name, value in summarise(Loss(*map(torch.cat, columns)), self.diffusion).items():
            self.log(f"val/{name}", value, prog_bar=not name.endswith("stderr"))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["skipped_steps"] = self.skipped_steps

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.skipped_steps = checkpoint["skipped_steps"]
