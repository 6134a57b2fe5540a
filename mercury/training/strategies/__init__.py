"""How a run's weights are spread over its devices: on one, copied to each, or sharded."""

import datetime

import torch

from mercury.training.config import TrainerConfig
from mercury.training.strategies.base import DDP, SingleDevice, TrainingStrategy

__all__ = ["TrainingStrategy", "make_strategy"]


def make_strategy(config: TrainerConfig, device: torch.device) -> TrainingStrategy:
    """Return the strategy that `config` asks for. A sharded one is imported only if it is used."""
    timeout = datetime.timedelta(minutes=config.timeout_minutes)
    if config.strategy == "deepspeed":
        from mercury.training.strategies.zero import ZeRO

        assert config.zero_stage is not None
        return ZeRO(timeout, config.zero_stage, device.type)
    if config.strategy == "fsdp":
        from mercury.training.strategies.fsdp import FSDP

        return FSDP(timeout, config.expert_parallel, config.is_mixed)
    return DDP(timeout) if config.world_size > 1 else SingleDevice(device)
