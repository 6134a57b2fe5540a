"""Fit a run to its devices: choose the accumulation, and say early if the memory will not do."""

import dataclasses
import logging
from collections.abc import Callable

import torch

from mercury.checkpoint.export import Export
from mercury.errors import MercuryError
from mercury.model.devices import choose_device, has_bfloat16
from mercury.schema import ByteSize
from mercury.training import cluster
from mercury.training.config import RunConfig
from mercury.training.memory import device_memory, estimate
from mercury.training.start import planned_model

logger = logging.getLogger(__name__)

_MAX_ERROR = 1.2  # An estimate may be this many times the true peak, or the other way round.
_ASSUMED_GPU_MEMORY = ByteSize(80 * 10**9)


class Sizing:
    """The micro-batches of a run, and the memory that they need.

    Attributes:
        config: The run's settings, with a number for `trainer.accumulate_grad_batches`.
    """

    def __init__(self, config: RunConfig, planned: Export, device: torch.device) -> None:
        self._planned, self._device_type = planned, device.type
        self.memory = device_memory(config.trainer, device)
        max_length = min(config.data.max_length, planned.config.model.context_length)
        config = dataclasses.replace(
            config, data=dataclasses.replace(config.data, max_length=max_length)
        )
        for accumulation in accumulations(config):
            self.config = config.with_trainer(accumulate_grad_batches=accumulation)
            rows = self.rows * config.rl.rows_per_rollout
            self.estimate = estimate(self.config, planned, device.type, rows)
            if self.estimate.peak * _MAX_ERROR <= self.memory:
                break

    @property
    def rows(self) -> int:
        """The rows of a micro-batch."""
        return self.config.data.batch_size // self.config.micro_batches_per_step

    def check_weights(self) -> None:
        """Refuse a run that cannot fit however short its rows are."""
        without_rows = estimate(self.config, self._planned, self._device_type, 0)
        if without_rows.peak > self.memory * _MAX_ERROR:
            raise MercuryError(self._shortage())

    def check_rows(self, are_full: Callable[[], bool]) -> None:
        """Warn of a run whose full rows cannot fit, and refuse it if its rows are full.

        The warning comes first, because `are_full` may have to read all the data.
        """
        if self.estimate.peak > self.memory * _MAX_ERROR:
            length = self.config.data.max_length
            logger.warning(f"warning: with rows of {length} tokens, {self._shortage()}")
            if are_full():
                raise MercuryError(self._shortage())

    def _shortage(self) -> str:
        return (
            f"this run needs about {_readable(self.estimate.peak)} on each device, which has"
            f" {_readable(self.memory)}; {self._advice()}"
        )

    def _advice(self) -> str:
        """Name the options that shrink the larger part of the estimate."""
        config, settings = self.config, self.config.trainer
        if self.estimate.activations > self.estimate.peak / 2:
            options = {
                "a larger trainer.accumulate_grad_batches": self.rows > 1,
                "trainer.gradient_checkpointing=true": not settings.gradient_checkpointing,
                "a lower data.max_length": True,
            }
        else:
            options = {
                "trainer=fsdp on several devices": not settings.shards_weights,
                "more devices": settings.shards_weights,
                "lora.rank": bool(config.init_from) and not config.freezes_weights,
                "optimizer.ema_decay=0": config.optimizer.ema_decay > 0,
            }
        helpful = ", or ".join(option for option, helps in options.items() if helps)
        return f"try {helpful} (trainer.device_memory overrides this check)"


def accumulations(config: RunConfig) -> list[int]:
    """Return the accumulations that a run may use, in rising order.

    Unless one is given, they are those within `trainer.micro_batch_tokens`. A row is never split.
    """
    settings = config.trainer
    if settings.accumulate_grad_batches:
        return [settings.accumulate_grad_batches]
    per_device = config.data.batch_size // settings.world_size
    row_tokens = config.data.max_length * config.rl.rows_per_rollout
    max_rows = min(max(settings.micro_batch_tokens // row_tokens, 1), per_device)
    return [per_device // rows for rows in range(max_rows, 0, -1) if per_device % rows == 0]


def describe(config: RunConfig) -> dict[str, str]:
    """Return what `mercury info` prints of a run. It plans for GPUs unless `device=cpu`."""
    if config.block_drafter.layers:
        raise MercuryError("a block drafter's run has no estimate; try mercury info checkpoint=...")
    device = choose_device(config.device)
    settings = config.trainer
    if settings.devices is None:
        if device.type != "cuda":
            raise MercuryError("give trainer.devices, the number of devices on each node")
        config = cluster.resolve_devices(config)
    is_gpu_assumed = config.device == "auto" and device.type != "cuda"
    config = cluster.with_precision(config, is_gpu_assumed or has_bfloat16(device))
    if is_gpu_assumed:
        device = torch.device("cuda")
        config = config.with_trainer(device_memory=settings.device_memory or _ASSUMED_GPU_MEMORY)
    planned = planned_model(config)
    sizing = Sizing(config, planned, device)
    settings = sizing.config.trainer
    num_parameters = sum(parameter.numel() for parameter in planned.model.parameters())
    kind = "GPU" if device.type == "cuda" else "CPU process"
    remark = "; this machine has none, and device=cpu plans for it" if is_gpu_assumed else ""
    peak = sizing.estimate.peak
    verdict = "does not fit" if peak > sizing.memory * _MAX_ERROR else "may not fit"
    if peak * _MAX_ERROR <= sizing.memory:
        verdict = "fits"
    return {
        "total parameters": f"{num_parameters:,}",
        "devices": f"{settings.world_size} x {kind}{remark}",
        "strategy": f"{settings.strategy}, {settings.precision}",
        "a device's step": (
            f"{settings.accumulate_grad_batches} x {sizing.rows} rows"
            f" of {config.data.max_length:,} tokens"
        ),
        **{name: _readable(size) for name, size in sizing.estimate._asdict().items()},
        "estimated peak": f"{_readable(peak)}, which {verdict} in {_readable(sizing.memory)}",
    }


def _readable(num_bytes: float) -> str:
    return ByteSize(round(num_bytes)).readable()
