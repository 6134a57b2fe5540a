"""The table that `mercury info` prints."""

import dataclasses
from typing import Any

from mercury.api.footprint import footprint
from mercury.api.presets import preset_shape, refuse_both
from mercury.checkpoint.loading import LoadOverrides, Storage, read_shape
from mercury.engine.kv_cache.quantisation import Precision
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.model.devices import choose_dtype
from mercury.schema import ByteSize, Checked, Count

_PRESET_VOCAB_SIZE = 50_258  # GPT-2's, and the mask
_PRESET_LENGTH = 1024


@dataclasses.dataclass(frozen=True)
class InfoConfig(Checked):
    memory: ByteSize
    dtype: str
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    checkpoint: str | None = None
    vocab_size: Count | None = None
    length: Count | None = None
    quantize: Storage | None = None
    kv_cache: Precision = "full"


def describe(config: InfoConfig) -> str:
    shape = LoadOverrides(quantize=config.quantize).applied_to(_shape(config))
    length = config.length or shape.context_length
    if length > shape.context_length:
        raise MercuryError(f"length={length} exceeds the context of {shape.context_length}")
    costs = footprint(shape, choose_dtype(config.dtype), config.kv_cache, length)
    experts = f", {shape.moe.active} of {shape.moe.experts} experts" if shape.moe else ""
    stored = f"{shape.quantize} and {config.dtype}" if shape.quantize else config.dtype
    cache = config.dtype if config.kv_cache == "full" else config.kv_cache
    batch = costs.largest_batch(config.memory)
    rows = {
        "model": f"{shape.layers} layers of width {shape.width}{experts}",
        "vocabulary": f"{shape.vocab_size:,}",
        "total parameters": f"{costs.parameters:,}",
        "active parameters": f"{costs.active_parameters:,}",
        "weights": f"{ByteSize(costs.weight_bytes).readable()} in {stored}",
        "FLOPs per token": f"{costs.flops_per_token:,} a pass, at length {length:,}",
        "KV bytes per token": f"{costs.cache_bytes_per_token:,.0f} in {cache}",
        "largest batch": f"{batch:,} of length {length:,} in {config.memory.readable()}"
        + (", activations aside" if batch else ": the weights and one sequence do not fit"),
    }
    return "\n".join(f"{name:20}{value}" for name, value in rows.items())


def _shape(config: InfoConfig) -> ModelConfig:
    refuse_both(config.checkpoint, config.model, config.vocab_size)
    if config.checkpoint is not None:
        return read_shape(config.checkpoint)
    sizes = config.vocab_size or _PRESET_VOCAB_SIZE, config.length or _PRESET_LENGTH
    return preset_shape(config.model, *sizes)
