"""The Lightning module, which takes the steps. It is the same for every loss and every strategy."""

import logging
import math
from typing import Any, Protocol, cast

import lightning
import numpy as np
import torch
from torch import Tensor

from mercury.data.batches import MicroBatch
from mercury.diffusion.loss_output import LossOutput
from mercury.errors import MercuryError
from mercury.model.transformer import Transformer
from mercury.training.batch_sources import BatchSource
from mercury.training.config import RunConfig, balance_for
from mercury.training.length import Totals
from mercury.training.meter import StepMeter, peak_flops
from mercury.training.optimizer import MuonAdamW, learning_rate_factor, parameter_groups
from mercury.training.routing import Balancer
from mercury.training.steps import ends_step
from mercury.training.strategies import TrainingStrategy

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_SKIPS = 10


class TrainingObjective(Protocol):
    """Turns a batch of its run's `BatchSource` into a loss. `Objective` is the usual one."""

    def loss(self, model: Transformer, batch: Any, observer: Any, /) -> LossOutput: ...


class DiffusionModule(lightning.LightningModule):
    """Holds the model and its objective.

    The names of its attributes are keys in a training checkpoint, so renaming one breaks resuming.
    """

    def __init__(
        self,
        model: Transformer,
        objective: TrainingObjective,
        config: RunConfig,
        batch_source: BatchSource,
    ) -> None:
        super().__init__()
        self.model = model.train()
        self.config = config
        self.batch_source = batch_source
        self.objective = objective
        self.balancer = None
        if model.config.moe and not config.drafter.rank:  # A drafter adapter's routers are frozen.
            self.balancer = Balancer(model.config, balance_for(model.config.moe, config.balance))
        self.groups = parameter_groups(model, config.optimizer)
        self.buffer_ema: dict[str, Tensor] = {}  # The optimizer holds the EMA of the parameters.
        self.metrics: dict[str, float] = {}  # of the latest step
        self.totals = Totals()
        self.skipped_steps = 0
        self.compute_dtype = torch.bfloat16 if config.trainer.is_mixed else torch.float32
        self._consecutive_skips = 0
        self._meter = StepMeter(model)
        model.gradient_checkpointing = config.trainer.gradient_checkpointing
        model.set_dropout(config.dropout)
        if config.trainer.compile:
            for layer in model.layers:
                layer.compile_branches()

    @property
    def strategy(self) -> TrainingStrategy:
        return cast(TrainingStrategy, self.trainer.strategy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Sharding has replaced the parameters by now, so they are looked up by name.
        groups = [
            {**group, "params": [self.model.get_parameter(name) for name in group["names"]]}
            for group in self.groups
        ]
        return MuonAdamW(groups, self.config.optimizer, self._orthogonalise)

    def _autocast(self) -> torch.autocast:
        settings = self.config.trainer
        # Autocast's cache would keep a whole copy of weights that are sharded.
        return torch.autocast(
            self.strategy.root_device.type,
            torch.bfloat16,
            enabled=settings.is_mixed,
            cache_enabled=not settings.shards_weights,
        )

    def _orthogonalise(self, directions: list[Tensor]) -> None:
        with self._autocast():  # For a small batch, Muon's products are a large part of a step.
            self.strategy.orthogonalise(directions)

    def train_dataloader(self) -> Any:
        return self.batch_source.loader(self.trainer.global_step, self.trainer.global_rank)

    def on_fit_start(self) -> None:
        if len(set(self.strategy.values_of_all_ranks(self.trainer.accumulate_grad_batches))) > 1:
            raise MercuryError(
                "the devices differ in memory, and so in their micro-batches;"
                " set trainer.device_memory to the smallest"
            )
        self.buffer_ema = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        device_peak = peak_flops(self.strategy.root_device, self.compute_dtype)
        self._peak_flops = device_peak * self.trainer.world_size

    def training_step(self, loaded: Any, batch_idx: int) -> Tensor:
        """Return this micro-batch's share of the step's loss per target token."""
        if self.config.dropout:  # A resumed run must drop out what an unbroken one would.
            in_step = batch_idx % self.trainer.accumulate_grad_batches
            place = self.config.seed, self.global_step, self.global_rank, in_step
            torch.manual_seed(int(np.random.default_rng(place).integers(2**63)))
        micro_batch = self.batch_source.prepare(loaded, self)
        if not micro_batch.num_step_targets:  # Muon would go on at full speed along its momentum.
            self.strategy.optimizer.prepare(self.global_step - self.skipped_steps, 0.0)
        # This is DDP's or DeepSpeed's wrapper around this module. Calling it runs `forward` below.
        wrapped = self.strategy.model
        assert wrapped is not None
        # Gradients are averaged over devices and micro-batches. `per_step` makes that mean a sum.
        per_step = self.config.micro_batches_per_step
        return wrapped(micro_batch) * per_step / max(micro_batch.num_step_targets, 1)

    def forward(self, micro_batch: MicroBatch) -> Tensor:
        """Return the summed loss. The head is used here too, where sharded weights are whole."""
        with self._autocast():
            output = LossOutput.join(
                self.objective.loss(self.model, batch, self.balancer)
                for batch in micro_batch.batches
            )
        self._meter.add(micro_batch, output)
        return output.total.sum()

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        """Take the step, unless its gradient is not finite, and gather its metrics."""
        optimizer = self.strategy.optimizer
        step = self.global_step
        expected_steps = self.totals.expected_steps(self.config.trainer)
        lr_factor = learning_rate_factor(step, expected_steps, self.config.optimizer)
        optimizer.prepare(step - self.skipped_steps, lr_factor)
        super().optimizer_step(*arguments, **options)
        was_applied = math.isfinite(self.strategy.grad_norm)
        if was_applied:
            self._consecutive_skips = 0
        else:
            self._note_skipped(step + 1)

        all_reduce = self.strategy.all_reduce
        of_loss, cost = self._meter.finish_step(all_reduce, self.trainer.world_size)
        self.totals = self.totals.after_step(*cost)
        self.trainer.should_stop |= self.totals.reached_limit(self.config.trainer) is not None
        of_trainer = self.batch_source.metrics | {
            "tokens_per_second": cost.tokens / cost.seconds,
            "flops": cost.flops,
            "mfu": cost.flops / cost.seconds / self._peak_flops,
            "grad_norm": self.strategy.grad_norm,
        }
        for group in optimizer.param_groups:
            of_trainer["muon_lr" if group.get("muon") else "lr"] = group["lr"]
        of_trainer["skipped_steps"] = self.skipped_steps
        if self.balancer is not None:
            factor = lr_factor if was_applied else None
            of_trainer |= self.balancer.finish_step(self.model, all_reduce, factor)
        if taken := of_loss.keys() & of_trainer.keys():
            raise MercuryError(
                f"the trainer logs '{min(taken)}' itself; give the term or the metric another name"
            )
        self.metrics = of_loss | of_trainer

        if was_applied:
            for name, buffer in self.model.named_buffers():
                self.buffer_ema[name].lerp_(buffer, 1 - optimizer.ema_decay)

    def _note_skipped(self, step: int) -> None:
        self.skipped_steps += 1
        self._consecutive_skips += 1
        if self._consecutive_skips >= _MAX_CONSECUTIVE_SKIPS:
            raise MercuryError(
                f"training diverged: no finite gradient in the {self._consecutive_skips} steps up"
                f" to step {step}; lower the learning rate"
            )
        if self.trainer.is_global_zero:
            logger.warning("warning: step %d was skipped: its gradient is not finite", step)

    def on_train_start(self) -> None:
        self._meter.restart_clock()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Lightning calls this after the callbacks, so their time is not counted.
        if ends_step(self.trainer, batch_idx):
            self._meter.restart_clock()
