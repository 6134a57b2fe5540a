"""The floating-point operations of a forward pass, from a model's shapes alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from mercury.model.config import ModelConfig
from mercury.model.moe import Router
from mercury.model.projection import Projection
from mercury.model.transformer import Transformer, meta_model


class FlopCosts(NamedTuple):
    """What each unit of work costs in a forward pass."""

    per_token: int  # a token that goes through the layers
    per_attention_pair: int  # a query that meets a key, in every layer
    per_prediction: int  # a row that goes through the head

    def total(self, tokens: int, attention_pairs: int, predictions: int) -> int:
        return (
            self.per_token * tokens
            + self.per_attention_pair * attention_pairs
            + self.per_prediction * predictions
        )


def flop_costs(config: ModelConfig) -> FlopCosts:
    model = meta_model(config, torch.float32)
    return FlopCosts(
        per_token=2 * sum(used for _, used in multiplied_weights(model)),
        per_attention_pair=4 * config.layers * config.heads * config.head_width,
        per_prediction=2 * model.head.weight.numel(),
    )


def multiplied_weights(model: Transformer) -> list[tuple[Tensor, int]]:
    """Return each matrix inside the layers, and how many of its values one token meets."""
    active = model.config.moe.active if model.config.moe else 0
    weights = (m.weight for m in model.modules() if isinstance(m, Projection | Router))
    return [
        (weight, (weight[:active] if weight.ndim == 3 else weight).numel()) for weight in weights
    ]
