"""The one Lightning module. It does not know which objective it trains."""

import copy
import math
import sys
from typing import Any

import lightning
import torch
from torch import Tensor

from mercury.data.batches import Part
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.objective import Loss, Objective
from mercury.errors import MercuryError
from mercury.model.transformer import Transformer
from mercury.training.config import BalanceConfig, OptimizerConfig
from mercury.training.optimizer import learning_rate_factor, make_optimizer
from mercury.training.routing import Balancer

_MOST_BAD_STEPS_IN_A_ROW = 10


class DiffusionModule(lightning.LightningModule):
    def __init__(
        self,
        model: Transformer,
        diffusion: DiffusionConfig,
        optimizer: OptimizerConfig,
        balance: BalanceConfig,
    ) -> None:
        super().__init__()
        self.model, self.settings = model.train(), optimizer
        self.objective = Objective(diffusion, model.config.vocab_size)
        self.ema = copy.deepcopy(model).requires_grad_(False) if optimizer.ema_decay else None
        self.balancer = Balancer(model.config, balance) if model.config.moe else None
        self.figures: dict[str, float] = {}  # of the latest step
        self.skipped_steps = 0
        self._bad_in_a_row = 0
        self._losses: list[Tensor] = []  # of this step's parts so far

    @property
    def final_model(self) -> Transformer:
        """The weights that are validated and exported."""
        return self.model if self.ema is None else self.ema

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_optimizer(self.model, self.settings)

    def training_step(self, part: Part) -> Tensor:
        loss = Loss.join(
            self.objective.loss(self.model, batch, self.balancer) for batch in part.batches
        )
        losses = torch.stack([loss.total, loss.score_entropy, loss.next_token]).sum(1)
        losses = losses / max(part.step_targets, 1)
        self._losses.append(losses.detach())
        # The parts of a step must add up, but Lightning averages them.
        return losses[0] * self.trainer.world_size * self.trainer.accumulate_grad_batches

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        factor = learning_rate_factor(self.global_step, self.trainer.max_steps, self.settings)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        limit = self.settings.clip_norm or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit).item()
        if math.isfinite(norm):
            self._bad_in_a_row = 0
        else:
            self._skip(optimizer)
        losses = self._add_up(torch.stack(self._losses).sum(0))
        self._losses.clear()
        self.figures = {
            **dict(zip(("loss", "score_entropy", "next_token"), losses.tolist(), strict=True)),
            "grad_norm": norm,
            "lr": optimizer.param_groups[0]["lr"],
            "skipped_steps": self.skipped_steps,
        }
        if self.balancer is not None:
            rate = None if self._bad_in_a_row else factor
            self.figures |= self.balancer.finish_step(self.model, self._add_up, rate)

    def _add_up(self, tensor: Tensor) -> Tensor:
        """Over the devices."""
        return self.trainer.strategy.reduce(tensor, reduce_op="sum")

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
        taken = self.global_step
        super().optimizer_step(*args, **kwargs)
        if self.ema is not None and not self._bad_in_a_row:
            # A short memory at first, or the average would be mostly the random start.
            decay = min(self.settings.ema_decay, taken / (taken + 9))
            average, weights = (list(m.state_dict().values()) for m in (self.ema, self.model))
            torch._foreach_lerp_(average, weights, 1 - decay)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["skipped_steps"] = self.skipped_steps

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.skipped_steps = checkpoint["skipped_steps"]
        # Lightning steps when its count of micro-batches is a multiple of the accumulation, which
        # may not be the one that they were counted under.
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        wanted = checkpoint["global_step"] * self.trainer.accumulate_grad_batches
        for counts in (progress["total"], progress["current"]):
            counts.update({name: n + wanted - counts["ready"] for name, n in counts.items()})
