"""The one Lightning module. It knows neither its objective nor how its weights are held."""

import math
import sys
from typing import Any, cast

import lightning
import torch
from torch import Tensor

from mercury.data.batches import Part
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.objective import Loss, Objective
from mercury.errors import MercuryError
from mercury.model.transformer import Transformer
from mercury.training.config import RunConfig, balance_for
from mercury.training.meter import Meter, peak_flops
from mercury.training.optimizer import MuonAdamW, learning_rate_factor, parameter_groups
from mercury.training.periodic import ends_step
from mercury.training.routing import Balancer
from mercury.training.strategies import Holding

_MOST_BAD_STEPS_IN_A_ROW = 10


class DiffusionModule(lightning.LightningModule):
    def __init__(self, model: Transformer, diffusion: DiffusionConfig, config: RunConfig) -> None:
        super().__init__()
        self.model, self.config = model.train(), config
        self.objective = Objective(diffusion, model.config.vocab_size)
        balance = balance_for(model.config.moe, config.balance)
        routes = model.config.moe and not config.drafter.rank
        self.balancer = Balancer(model.config, balance) if routes else None
        self.groups = parameter_groups(model, config.optimizer)
        self.buffer_averages: dict[str, Tensor] = {}  # those of parameters are in the optimizer
        self.figures: dict[str, float] = {}  # of the latest step
        self.skipped_steps = 0
        self.compute_dtype = (
            torch.bfloat16 if config.trainer.precision == "bf16-mixed" else torch.float32
        )
        self._bad_in_a_row = 0
        self._meter = Meter(model)
        model.gradient_checkpointing = config.trainer.gradient_checkpointing
        for layer in model.layers if config.trainer.compile else ():
            layer.compile_branches()

    @property
    def holding(self) -> Holding:
        return cast(Holding, self.trainer.strategy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [
            {**group, "params": list(map(self.model.get_parameter, group["names"]))}
            for group in self.groups
        ]
        return MuonAdamW(groups, self.config.optimizer)

    def on_fit_start(self) -> None:
        self.buffer_averages = {name: x.clone() for name, x in self.model.named_buffers()}
        self._peak = peak_flops(self.holding.root_device, self.compute_dtype)

    def forward(self, part: Part) -> Tensor:
        """Sharded weights are gathered around this call, so the head and the loss are inside it."""
        mixed = self.compute_dtype != torch.float32
        with torch.autocast(self.holding.root_device.type, torch.bfloat16, enabled=mixed):
            loss = Loss.join(
                self.objective.loss(self.model, batch, self.balancer) for batch in part.batches
            )
        self._meter.add(part, loss)
        return loss.total.sum()

    def training_step(self, part: Part) -> Tensor:
        assert self.holding.model is not None
        # The parts of a step must add up, but Lightning averages them.
        return self.holding.model(part) * self.config.parts / max(part.step_targets, 1)

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        optimizer, step = self.holding.optimizer, self.global_step
        factor = learning_rate_factor(step, self.trainer.max_steps, self.config.optimizer)
        optimizer.prepare(step - self.skipped_steps, factor)
        super().optimizer_step(*arguments, **options)
        applied = math.isfinite(self.holding.grad_norm)
        self._count(applied, step + 1)
        self.figures = {
            **self._meter.finish_step(self.add_up, self._peak * self.trainer.world_size),
            "grad_norm": self.holding.grad_norm,
            "lr": optimizer.param_groups[0]["lr"],
            "skipped_steps": self.skipped_steps,
        }
        if self.balancer is not None:
            rate = factor if applied else None
            self.figures |= self.balancer.finish_step(self.model, self.add_up, rate)
        for name, buffer in self.model.named_buffers() if applied else ():
            self.buffer_averages[name].lerp_(buffer, 1 - optimizer.average_decay)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Over the devices."""
        return self.holding.reduce(tensor, reduce_op="sum")

    def _count(self, applied: bool, step: int) -> None:
        self._bad_in_a_row = 0 if applied else self._bad_in_a_row + 1
        if applied:
            return
        self.skipped_steps += 1
        if self._bad_in_a_row >= _MOST_BAD_STEPS_IN_A_ROW:
            raise MercuryError(
                f"training diverged: no finite gradient in the {self._bad_in_a_row} steps up to"
                f" step {step}; lower the learning rate"
            )
        self.print(f"warning: step {step} was skipped: its gradient is not finite", file=sys.stderr)

    def on_train_start(self) -> None:
        self._meter.restart()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if ends_step(self.trainer, batch_idx):  # after the callbacks
            self._meter.restart()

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
