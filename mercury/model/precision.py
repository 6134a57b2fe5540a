"""A model's tensors in the precision that was asked for."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor

from mercury.kernels.fp8 import FP8, from_fp8, to_fp8
from mercury.model.config import ModelConfig
from mercury.model.transformer import Transformer

Storage = Literal["none", "fp8"]  # the values of the `quantize` option


def stored_as(config: ModelConfig, storage: Storage | None) -> ModelConfig:
    """None leaves a model as it is, and "none" undoes a quantised export."""
    if storage is None:
        return config
    return dataclasses.replace(config, quantize=None if storage == "none" else storage)


def skeleton(config: ModelConfig, dtype: torch.dtype) -> Transformer:
    """A model with shapes and no storage. Buffers keep their own precision whatever `dtype` is."""
    with torch.device("meta"):
        model = Transformer(config)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def assemble(
    config: ModelConfig, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> Transformer:
    """The model of `config` from `weights`, which may be FP8 or not whether or not it is."""
    model = skeleton(config, dtype)
    model.load_state_dict(dict(_converted(weights, model.state_dict(), device)), assign=True)
    return model.eval()


def _converted(
    weights: Mapping[str, Tensor], wanted: Mapping[str, Tensor], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time, so that the device never holds the model in both forms."""
    for name, slot in wanted.items():
        if name not in weights:  # a scale, which is made with its weight
            continue
        tensor, scale_name = weights[name].to(device), name.removesuffix("weight") + "scale"
        if slot.dtype == FP8 and tensor.dtype != FP8:
            tensor, scale = to_fp8(tensor)
            yield scale_name, scale
        elif slot.dtype != FP8 and tensor.dtype == FP8:
            tensor = from_fp8(tensor, weights[scale_name].to(device), slot.dtype)
        yield name, tensor.to(slot.dtype)
