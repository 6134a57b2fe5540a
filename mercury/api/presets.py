"""A preset in place of a checkpoint, for measuring the size and the speed of an untrained model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from mercury.api.language_model import LanguageModel
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export
from mercury.checkpoint.loading import config_for_device
from mercury.checkpoint.tensors import is_quantised, scale_name
from mercury.diffusion.config import DiffusionConfig
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.errors import MercuryError
from mercury.kernels.quantised import quantised
from mercury.model.config import ModelConfig
from mercury.model.prepacking import allocate_for_prepacking, prepack_weights
from mercury.model.transformer import Transformer, empty_model
from mercury.schema import build


def refuse_preset_with_checkpoint(
    checkpoint: str | None, preset: Mapping[str, Any], vocab_size: int | None
) -> None:
    """Raise if a command is given both a checkpoint and the settings of a preset."""
    if checkpoint and (preset or vocab_size):
        raise MercuryError("a checkpoint has its own shape; leave out model and vocab_size")


def preset_config(preset: Mapping[str, Any], vocab_size: int, context_length: int) -> ModelConfig:
    """Return the architecture of a preset, which holds the values of a file in `conf/model`."""
    sizes = {"vocab_size": vocab_size, "context_length": context_length}
    return build(ModelConfig, {**sizes, **preset}, "model.")


def default_diffusion(config: ModelConfig) -> DiffusionConfig:
    """Return block diffusion with the last token as the mask.

    It suits any model whose speed is measured: a pass costs the same whatever the model has learnt.
    """
    return DiffusionConfig(mask_token_id=config.vocab_size - 1)


def untrained(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, cache: CacheConfig | None = None
) -> LanguageModel:
    """Return a model with random weights that differ between precisions only by rounding."""
    config = config_for_device(config, device)
    unquantised = dataclasses.replace(config, quantize=None, quantize_head=False)
    torch.manual_seed(0)
    with device:
        weights = Transformer(unquantised).state_dict()
    model = empty_model(config, device, dtype)
    allocate_for_prepacking(model)
    for name, tensor in model.state_dict().items():
        if is_quantised(tensor):
            weights[name], weights[scale_name(name)] = quantised(weights[name], tensor.dtype)
    model.load_state_dict(weights)
    prepack_weights(model)
    checkpoint_config = CheckpointConfig(config, default_diffusion(config))
    return LanguageModel(Export(checkpoint_config, model.eval(), tokenizer=None), cache)
