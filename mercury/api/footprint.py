"""What a model costs, from its shapes alone. No weight is allocated."""

from typing import NamedTuple

import torch

from mercury.checkpoint.tensors import is_scale
from mercury.engine.kv_cache.block_manager import CacheConfig, KVCache
from mercury.engine.kv_cache.quantisation import PAGE, Precision, pages_for
from mercury.model.config import ModelConfig
from mercury.model.flops import flop_costs, multiplied_weights
from mercury.model.transformer import meta_model


class Footprint(NamedTuple):
    parameters: int
    active_parameters: int  # those that one token meets
    weight_bytes: int
    flops_per_token: int  # one pass, with attention over the whole length and the head
    cache_bytes: int  # of one sequence
    cache_bytes_per_token: float

    def largest_batch(self, memory: int) -> int:
        """Weights and cache only: activations need room besides."""
        return max(memory - self.weight_bytes, 0) // self.cache_bytes


def footprint(
    config: ModelConfig, dtype: torch.dtype, kv_cache: Precision, length: int
) -> Footprint:
    model = meta_model(config, dtype)
    tensors = model.state_dict()
    total = sum(tensor.numel() for name, tensor in tensors.items() if not is_scale(name))
    unused = sum(weight.numel() - used for weight, used in multiplied_weights(model))
    cache = KVCache(config, CacheConfig(kv_cache), torch.device("meta"), dtype).bytes_for(length)
    return Footprint(
        parameters=total,
        active_parameters=total - unused,
        weight_bytes=sum(tensor.nbytes for tensor in tensors.values()),
        flops_per_token=flop_costs(config).total(1, length, 1),
        cache_bytes=cache,
        cache_bytes_per_token=cache / (pages_for(length) * PAGE),
    )
