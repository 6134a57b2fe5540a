"""What a model costs, from its shapes alone. No weight is allocated."""

from typing import NamedTuple

import torch
from torch import Tensor

from mercury.cache.formats import PAGE, Precision, pages_for
from mercury.cache.tables import CacheConfig, KVCache
from mercury.checkpoint.tensors import is_scale
from mercury.model.config import ModelConfig
from mercury.model.experts import Router
from mercury.model.projection import Projection
from mercury.model.transformer import Transformer, skeleton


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


def multiplied_weights(model: Transformer) -> list[tuple[Tensor, int]]:
    """Each matrix inside the layers, and how many of its values one token meets."""
    active = model.config.moe.active if model.config.moe else 0
    weights = (m.weight for m in model.modules() if isinstance(m, Projection | Router))
    return [
        (weight, (weight[:active] if weight.ndim == 3 else weight).numel()) for weight in weights
    ]


class FlopCosts(NamedTuple):
    """Of a forward pass: for a token in the layers, a query that meets a key, and a prediction."""

    slot: int
    pair: int
    head: int

    def of(self, slots: int, pairs: int, predictions: int) -> int:
        return self.slot * slots + self.pair * pairs + self.head * predictions


def flop_costs(config: ModelConfig) -> FlopCosts:
    model = skeleton(config, torch.float32)
    slot = 2 * sum(used for _, used in multiplied_weights(model))
    return FlopCosts(
        slot, 4 * config.layers * config.heads * config.head_width, 2 * model.head.weight.numel()
    )


def footprint(
    config: ModelConfig, dtype: torch.dtype, kv_cache: Precision, length: int
) -> Footprint:
    model = skeleton(config, dtype)
    tensors = model.state_dict()
    total = sum(tensor.numel() for name, tensor in tensors.items() if not is_scale(name))
    unused = sum(weight.numel() - used for weight, used in multiplied_weights(model))
    cache = KVCache(config, CacheConfig(kv_cache), torch.device("meta"), dtype).bytes_for(length)
    return Footprint(
        parameters=total,
        active_parameters=total - unused,
        weight_bytes=sum(tensor.nbytes for tensor in tensors.values()),
        flops_per_token=flop_costs(config).of(1, length, 1),
        cache_bytes=cache,
        cache_bytes_per_token=cache / (pages_for(length) * PAGE),
    )
