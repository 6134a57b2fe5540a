"""The floating-point operations of a forward pass, from a model's shapes alone.

Only matrix products are counted, at two operations for each multiplication and addition.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mercury.model.config import ModelConfig
from mercury.model.moe import Router
from mercury.model.projection import Projection
from mercury.model.transformer import Transformer, meta_model


class FlopCosts(NamedTuple):
    """What each unit of work costs in a forward pass."""

    per_token: int  # A token goes through the matrices of all layers.
    per_attention_pair: int  # A query attends to one key, in all layers.
    per_prediction: int  # A row goes through the head.

    def total(self, tokens: int, attention_pairs: int, predictions: int) -> int:
        return (
            self.per_token * tokens
            + self.per_attention_pair * attention_pairs
            + self.per_prediction * predictions
        )


class MultipliedWeight(NamedTuple):
    """A matrix inside a layer, or a stack of experts' matrices."""

    weight: Tensor
    active_values: int  # One token is multiplied by this many of its values.


def flop_costs(config: ModelConfig) -> FlopCosts:
    """Return the costs of a model with this config. No weight is allocated."""
    model = meta_model(config, torch.float32)
    query_widths = [spec.heads * spec.head_width for spec in config.layer_specs]
    return FlopCosts(
        per_token=2 * sum(matrix.active_values for matrix in multiplied_weights(model)),
        # A pair takes two products: the query by the key, and the attention weight by the value.
        per_attention_pair=4 * sum(query_widths),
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
