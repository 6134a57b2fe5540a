"""`mercury info` prints what a model or a training run costs, without allocating any weights."""

import dataclasses
from typing import Any

from mercury.api.footprint import footprint
from mercury.api.presets import preset_config, refuse_preset_with_checkpoint
from mercury.checkpoint.loading import LoadOverrides, WeightQuantisation, read_model_config
from mercury.cli.configs import require_checkpoint_or_preset
from mercury.cli.launch import Job
from mercury.cli.options import with_family_options
from mercury.cli.train import run_config
from mercury.engine.kv_cache.quantisation import Precision
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.model.devices import choose_device, choose_dtype, dtype_name
from mercury.schema import ByteSize, Checked, Count, build, given

_PRESET_VOCAB_SIZE = 50_258  # GPT-2's tokens, and the mask token.
_PRESET_LENGTH = 1024


@dataclasses.dataclass(frozen=True)
class InfoConfig(Checked):
    """The model whose size and costs `mercury info` prints."""

    memory: ByteSize
    dtype: str
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    checkpoint: str | None = None
    vocab_size: Count | None = None
    length: Count | None = None
    quantize: WeightQuantisation | None = None
    kv_cache: Precision = "full"
    family_options: dict[str, Any] = dataclasses.field(default_factory=dict)


def run_job(job: Job) -> None:
    rows = _costs_of_run(job) if "trainer" in job.values else _costs_of_model(job)
    table = "\n".join(f"{name:20}{value}" for name, value in rows.items())
    print(f"{job.swept}\n{table}\n" if job.swept else table)


def _costs_of_run(job: Job) -> dict[str, str]:
    from mercury.training.sizing import describe  # It imports Lightning, which takes seconds.

    return describe(run_config(job))


def _costs_of_model(job: Job) -> dict[str, str]:
    config = build(InfoConfig, with_family_options(given(job.values)))
    require_checkpoint_or_preset(config.checkpoint, config.model)
    model = LoadOverrides(quantize=config.quantize).applied_to(_model_config(config))
    length = config.length or model.context_length
    if length > model.context_length:
        raise MercuryError(f"length={length} exceeds the context of {model.context_length}")
    dtype = choose_dtype(config.dtype, choose_device("auto"))
    costs = footprint(model, dtype, config.kv_cache, length)
    experts = f", {model.moe.active} of {model.moe.experts} experts" if model.moe else ""
    weight_types = (
        f"{model.quantize} and {dtype_name(dtype)}" if model.quantize else dtype_name(dtype)
    )
    cache_type = dtype_name(dtype) if config.kv_cache == "full" else config.kv_cache
    batch = costs.largest_batch(config.memory)
    caveat = ", activations aside" if batch else ": the weights and one sequence do not fit"
    return {
        "model": f"{model.layers} layers of width {model.width}{experts}",
        "vocabulary": f"{model.vocab_size:,}",
        "total parameters": f"{costs.parameters:,}",
        "active parameters": f"{costs.active_parameters:,}",
        "weights": f"{ByteSize(costs.weight_bytes).readable()} in {weight_types}",
        "FLOPs per token": f"{costs.flops_per_token:,} a pass, at length {length:,}",
        "KV bytes per token": f"{costs.cache_bytes_per_token:,.0f} in {cache_type}",
        "largest batch": f"{batch:,} of length {length:,} in {config.memory.readable()}{caveat}",
    }


def _model_config(config: InfoConfig) -> ModelConfig:
    refuse_preset_with_checkpoint(config.checkpoint, config.model, config.vocab_size)
    if config.checkpoint is not None:
        return read_model_config(config.checkpoint, config.family_options)
    if config.family_options:
        raise MercuryError(f"{min(config.family_options)} is for a checkpoint, not for a preset")
    vocab_size = config.vocab_size or _PRESET_VOCAB_SIZE
    return preset_config(config.model, vocab_size, config.length or _PRESET_LENGTH)
