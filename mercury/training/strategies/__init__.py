"""How a run's weights are held: by one device, by each, or shared out among them."""

from typing import Any

from mercury.training.config import TrainerConfig
from mercury.training.strategies.whole import Alone, Holding, Replicated


def make_strategy(config: TrainerConfig, device: Any) -> Holding:
    if config.strategy == "deepspeed":
        from mercury.training.strategies.zero import Zero

        assert config.zero_stage is not None
        return Zero(config.zero_stage, device.type)
    if config.strategy == "fsdp":
        from mercury.training.strategies.fsdp import FullySharded

        return FullySharded(config.expert_parallel)
    return Replicated() if config.world_size > 1 else Alone(device)
