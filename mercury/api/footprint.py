"""The memory and the arithmetic that a model needs, from its config. No weight is allocated."""

from typing import NamedTuple

import torch

from mercury.checkpoint.tensors import is_scale
from mercury.engine.kv_cache.block_manager import CacheConfig, KVCache
from mercury.engine.kv_cache.quantisation import PAGE, Precision, pages_for
from mercury.model.config import ModelConfig
from mercury.model.flops import flop_costs, multiplied_weights
from mercury.model.transformer import meta_model


class Footprint(NamedTuple):
    """What a model costs when it decodes sequences of one length."""

    parameters: int
    active_parameters: int  # These leave out the experts that a token is not routed to.
    weight_bytes: int
    flops_per_token: int  # This is one pass, with the head and attention over the whole length.
    cache_bytes: int  # This is the KV cache of one sequence.
    cache_bytes_per_token: float

    def largest_batch(self, memory: int) -> int:
        """Return how many sequences fit in `memory` bytes beside the weights, activations aside."""
        return max(memory - self.weight_bytes, 0) // self.cache_bytes


def footprint(
    config: ModelConfig, dtype: torch.dtype, kv_cache: Precision, length: int
) -> Footprint:
    """Return the footprint of a model in `dtype`, for sequences of `length` tokens."""
    model = meta_model(config, dtype)
    tensors = model.state_dict()
    parameters = sum(tensor.numel() for name, tensor in tensors.items() if not is_scale(name))
    inactive = sum(
        matrix.weight.numel() - matrix.active_values for matrix in multiplied_weights(model)
    )
    cache = KVCache(config, CacheConfig(kv_cache), torch.device("meta"), dtype)
    cache_bytes = cache.bytes_for(length)
    keys = {spec.window: min(length, spec.window or length) for spec in config.layer_specs}
    return Footprint(
        parameters=parameters,
        active_parameters=parameters - inactive,
        weight_bytes=sum(tensor.nbytes for tensor in tensors.values()),
        flops_per_token=flop_costs(config).total(tokens=1, attention_pairs=keys, predictions=1),
        cache_bytes=cache_bytes,
        cache_bytes_per_token=cache_bytes / (pages_for(length) * PAGE),
    )
