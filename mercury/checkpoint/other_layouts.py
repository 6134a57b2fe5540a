"""Choose the layout in which another project's code can open a model.

A family's table of names works in both directions, so writing a layout takes only a `config.json`.
Each candidate is read back by its family, and is used only if it then describes this very model.
"""

import dataclasses
from typing import Any, NamedTuple

from mercury.checkpoint.config import CheckpointConfig, Origin
from mercury.checkpoint.families import FAMILIES, Family, SourceConfig
from mercury.checkpoint.families.stock import nearest_stock_config
from mercury.diffusion.config import DiffusionConfig
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.schema import build, flatten


class OtherLayout(NamedTuple):
    """A family, and the `config.json` under which it describes a model."""

    family: Family
    source: SourceConfig
    origin: Origin | None  # It is None for a stock class that the model did not come from.


def other_layout(config: CheckpointConfig) -> OtherLayout:
    """Return the layout that the model came from, or else that of its causal stream."""
    if layout := _own_layout(config):
        return layout
    if not config.diffusion.predicts_next_token:
        origin = config.origin
        if origin and origin.family not in FAMILIES:
            cause = f"the plugin of its family, {origin.family}, is not loaded"
        elif origin:
            cause = f"training has made it another kind of model than {origin.family}"
        else:
            cause = "it records no other project's layout that it came from"
        raise MercuryError(f"this model has no causal stream for transformers, and {cause}")
    source = SourceConfig(nearest_stock_config(config.model))
    family = FAMILIES[source["model_type"]]()
    if settings := _lost_settings(config.model, family.model_config(source), is_causal=True):
        architecture = source["architectures"][0]
        raise MercuryError(f"transformers' {architecture} has no form for {', '.join(settings)}")
    return OtherLayout(family, source, None)


def _own_layout(config: CheckpointConfig) -> OtherLayout | None:
    origin, model, diffusion = config.origin, config.model, config.diffusion
    if origin is None or origin.family not in FAMILIES:
        return None
    family = build(FAMILIES[origin.family], origin.options)
    source = SourceConfig(origin.config)
    source.chosen_attention = diffusion.attention
    # Training may have added a mask token, lengthened the context or changed the blocks.
    original = family.model_config(source)
    if "vocab_size" in source and model.vocab_size != original.vocab_size:
        source["vocab_size"] = model.vocab_size
    if "max_position_embeddings" in source and model.context_length > original.context_length:
        source["max_position_embeddings"] = model.context_length
    is_causal = family.attention == "causal"
    is_implied = (
        family.block_size_key not in source and diffusion.block_size == family.default_block_size
    )
    if not (is_causal or is_implied) and diffusion.attention != "full":
        source[family.block_size_key] = diffusion.block_size

    if is_causal:
        is_same_kind = diffusion.predicts_next_token
    elif diffusion.attention == "causal" and family.attention != "two_streams":
        is_same_kind = False
    else:
        theirs = family.checkpoint_config(source, diffusion.mask_token_id).diffusion
        is_same_kind = _kind(theirs) == _kind(diffusion)
    if not is_same_kind or _lost_settings(model, family.model_config(source), is_causal):
        return None
    return OtherLayout(family, source, origin)


def _kind(diffusion: DiffusionConfig) -> tuple[object, ...]:
    """Return what a family's own sampler takes for granted."""
    return diffusion.attention, diffusion.noise, diffusion.denoises, diffusion.objective.scores


def _lost_settings(model: ModelConfig, found: ModelConfig, is_causal: bool) -> list[str]:
    """Return the settings of `model` that `found` lacks, apart from those that change no output."""
    ignored = {"context_length", "quantize", "quantize_head"}
    if is_causal:  # These act on noisy tokens alone.
        ignored |= {"drafter_rank", "stream_embedding", "self_conditioning", "time_width"}
    wanted, present = _settings(model), _settings(found)
    return [
        f"model.{name}={value}"
        for name, value in wanted.items()
        if name not in ignored and present.get(name) != value
    ]


def _settings(model: ModelConfig) -> dict[str, Any]:
    """Return the model's settings by dotted name, with one spelling for each architecture."""
    if moe := model.moe:
        dense = tuple(index for index in range(model.layers) if not moe.is_in_layer(index))
        moe = dataclasses.replace(
            moe, dense_layers=0, other_dense_layers=dense, normalises_weights=moe.normalises
        )
    rope_width = None if model.rope_width == model.head_width else model.rope_width
    settings = flatten(
        dataclasses.asdict(dataclasses.replace(model, moe=moe, rope_width=rope_width))
    )
    if model.rope_scaling and model.rope_scaling.kind == "linear":
        del settings["rope_scaling.original_context"]  # Linear scaling does not read it.
    return settings
