"""A preset in place of a checkpoint: its shape, and random weights for measuring speed."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from mercury.api.language_model import LanguageModel
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export
from mercury.checkpoint.loading import as_held_on
from mercury.checkpoint.tensors import scale_of
from mercury.diffusion.config import DiffusionConfig
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.errors import MercuryError
from mercury.kernels.quantised import quantised
from mercury.model.config import ModelConfig
from mercury.model.prepacking import allocate_for_prepacking, prepack_weights
from mercury.model.transformer import Transformer, empty_model
from mercury.schema import build


def refuse_both(checkpoint: str | None, model: Mapping[str, Any], vocab_size: int | None) -> None:
    if checkpoint and (model or vocab_size):
        raise MercuryError("a checkpoint has its own shape; leave out model and vocab_size")


def preset_shape(model: Mapping[str, Any], vocab_size: int, length: int) -> ModelConfig:
    sizes = {"vocab_size": vocab_size, "context_length": length}
    return build(ModelConfig, {**sizes, **model}, "model.")


def any_diffusion(shape: ModelConfig) -> DiffusionConfig:
    """With the last token as the mask: a pass costs the same whether or not it has been learnt."""
    return DiffusionConfig(mask_token_id=shape.vocab_size - 1)


def untrained(
    shape: ModelConfig, device: torch.device, dtype: torch.dtype, cache: CacheConfig | None = None
) -> LanguageModel:
    """One seed gives the same weights in any precision."""
    shape = as_held_on(device, shape)
    torch.manual_seed(0)
    with device:
        weights = Transformer(
            dataclasses.replace(shape, quantize=None, quantize_head=False)
        ).state_dict()
    model = empty_model(shape, device, dtype)
    allocate_for_prepacking(model)
    for name, wanted in model.state_dict().items():
        if wanted.element_size() == 1:
            weights[name], weights[scale_of(name)] = quantised(weights[name], wanted.dtype)
    model.load_state_dict(weights)
    prepack_weights(model)
    card = CheckpointConfig(shape, any_diffusion(shape))
    return LanguageModel(Export(card, model.eval(), None), cache)
