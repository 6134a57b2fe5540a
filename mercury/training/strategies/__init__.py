"""How a run's weights are spread over its devices: on one, copied to each, or sharded."""

import torch

from mercury.training.config import TrainerConfig
from mercury.training.strategies.base import DDP, SingleDevice, TrainingStrategy

__all__ = ["TrainingStrategy", "make_strategy"]


def make_strategy(config: TrainerConfig, device: torch.device) -> TrainingStrategy:
    """Return the strategy that `config` asks for. A sharded one is imported only if it is used."""
    if config.strategy == "deepspeed":
        from mercury.training.strategies.zero import ZeRO

        assert config.zero_stage is not None
        return ZeRO(config.zero_stage, device.type)
    if config.strategy == "fsdp":
        from mercury.training.strategies.fsdp import FSDP

        return FSDP(config.expert_parallel)
    return DDP() if config.world_size > 1 else SingleDevice(device)
