"""The floating-point operations of a forward pass, from a model's shapes alone.

Only matrix products are counted, at two operations for each multiplication and addition.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mercury.model.config import ModelConfig
from mercury.model.moe import Router
from mercury.model.projection import Projection
from mercury.model.transformer import Transformer, meta_model

# Layers whose sliding windows differ see different numbers of keys, so attention has a figure for
# each length of window. The key `None` stands for the layers that have no window.
ByWindow = Mapping[int | None, int]


class FlopCosts(NamedTuple):
    """What each unit of work costs in a forward pass."""

    per_token: int  # A token goes through the matrices of all layers.
    per_attention_pair: ByWindow  # A query attends to one key, in all layers with that window.
    per_prediction: int  # A row goes through the head.

    def total(self, tokens: int, attention_pairs: ByWindow, predictions: int) -> int:
        attention = sum(self.per_attention_pair[x] * pairs for x, pairs in attention_pairs.items())
        return self.per_token * tokens + attention + self.per_prediction * predictions


class MultipliedWeight(NamedTuple):
    """A matrix inside a layer, or a stack of experts' matrices."""

    weight: Tensor
    active_values: int  # One token is multiplied by this many of its values.


def flop_costs(config: ModelConfig) -> FlopCosts:
    """Return the costs of a model with this config. No weight is allocated."""
    model = meta_model(config, torch.float32)
    per_attention_pair: Counter[int | None] = Counter()
    for spec in config.layer_specs:
        # A pair takes two products: the query by the key, and the attention weight by the value.
        per_attention_pair[spec.window] += 4 * spec.heads * spec.head_width
    return FlopCosts(
        per_token=2 * sum(matrix.active_values for matrix in multiplied_weights(model)),
        per_attention_pair=dict(per_attention_pair),
        per_prediction=2 * model.head.weight.numel(),
    )


def multiplied_weights(model: Transformer) -> list[MultipliedWeight]:
    """Return every matrix inside the layers, the routers' included."""
    matrices = []
    for layer in model.layers:
        for module in layer.modules():
            if isinstance(module, Projection | Router):
                weight = module.weight
                is_stack = weight.ndim == 3
                active = weight[: layer.spec.moe.active] if is_stack else weight
                matrices.append(MultipliedWeight(weight, active.numel()))
    return matrices
