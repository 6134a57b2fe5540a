"""A model with random weights, for measuring speed."""

import dataclasses

import torch

from mercury.api.language_model import LanguageModel
from mercury.cache.tables import CacheConfig
from mercury.checkpoint.card import Card
from mercury.checkpoint.export import Export
from mercury.diffusion.config import DiffusionConfig
from mercury.kernels.quantised import quantised
from mercury.model.config import ModelConfig
from mercury.model.transformer import Transformer, skeleton


def untrained(
    shape: ModelConfig, device: torch.device, dtype: torch.dtype, cache: CacheConfig | None = None
) -> LanguageModel:
    """Its last token is the mask. One seed gives the same weights in any precision."""
    torch.manual_seed(0)
    with device:
        weights = Transformer(dataclasses.replace(shape, quantize=None)).state_dict()
    model = skeleton(shape, dtype)
    for name, wanted in model.state_dict().items():
        if wanted.element_size() == 1:
            scale = name.removesuffix("weight") + "scale"
            weights[name], weights[scale] = quantised(weights[name], wanted.dtype)
        weights[name] = weights[name].to(wanted.dtype)
    model.load_state_dict(weights, assign=True)
    card = Card(shape, DiffusionConfig(mask_token_id=shape.vocab_size - 1))
    return LanguageModel(Export(card, model.eval(), None), cache)
