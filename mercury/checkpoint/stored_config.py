"""The mapping between the keys of an export's `config.json` and the fields of the config classes.

The keys are frozen, and the classes are free to change. A training checkpoint stores the same
dictionary. Keys that version 1 had are always written. A key that was added later is written only
when its value differs from the default, so an older release opens every model that it can run.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from mercury.checkpoint.config import CheckpointConfig
from mercury.diffusion.schedules import Schedule, schedule_from_dict, schedule_to_dict
from mercury.errors import MercuryError, unknown
from mercury.model.block_drafter import BlockDrafter, BlockDrafterConfig
from mercury.model.config import ModelConfig
from mercury.model.transformer import Transformer
from mercury.schema import build, check


class Section(NamedTuple):
    """One JSON object of the file, which holds one config class."""

    keys: list[str]  # in the order in which they are written
    added_later: tuple[str, ...] = ()  # those of `keys` that version 1 did not have
    field_names: Mapping[str, str] = {}  # by key, where the field has another name

    def field_of(self, key: str) -> str:
        return self.field_names.get(key, key)


_ADDED_TO_MODEL = """sliding_window global_layers self_conditioning global_attention
    scales_embedding scales_attention value_norm noisy_input_norm post_norms layer_gains""".split()

# By the dotted path of the object within the file.
SECTIONS = {
    "": Section(
        """model diffusion end_token_ids chat decoding start_token base_model fill_in tuned
        origin""".split(),
        ("origin",),
    ),
    # An export keeps this one in a file of its own.
    "origin": Section("family options location config generation_config".split()),
    "model": Section(
        """vocab_size context_length layers width heads kv_heads head_width mlp_width rope_base
        norm_eps qk_norm tie_embeddings time_conditioning time_width stream_embedding moe quantize
        quantize_head drafter_rank rope_width rope_scaling norm mlp qkv_bias out_bias mlp_bias
        head_bias output_modulation time_is_zero logit_soft_cap""".split()
        + _ADDED_TO_MODEL,
        ("quantize_head", "logit_soft_cap", *_ADDED_TO_MODEL),
    ),
    "model.global_attention": Section(
        "kv_heads head_width rope_base turning_pairs keys_are_values".split()
    ),
    "model.moe": Section(
        """experts active expert_width shared dense_layers router groups active_groups
        routed_scale normalises_weights other_dense_layers shared_width own_norms""".split(),
        ("normalises_weights", "other_dense_layers", "shared_width", "own_norms"),
    ),
    "model.rope_scaling": Section(
        "kind factor original_context slow_turns fast_turns gain query_growth".split(),
        ("query_growth",),
        field_names={
            "slow_turns": "beta_slow",
            "fast_turns": "beta_fast",
            "gain": "attention_factor",
        },
    ),
    "diffusion": Section(
        """noise mask_token_id schedule objective block_size clean_blocks
        temperature_weights blocks_follow_prompt""".split(),
        ("blocks_follow_prompt",),
        field_names={"clean_blocks": "block_causal"},
    ),
    "diffusion.objective": Section(
        """score_entropy_weight next_token_weight scores whole_sequence min_time targets denoises
        predicts_next_token""".split(),
        ("denoises", "predicts_next_token"),
    ),
    "fill_in": Section("prefix suffix middle".split()),
    # This one is in `drafter.json`, beside a "model".
    "block": Section(
        """target_layers num_target_layers block_size mask_token_id logit_shift normalises_features
        reads_last_hidden correction_rank vocabulary""".split()
    ),
}


def config_to_dict(config: CheckpointConfig) -> dict[str, Any]:
    """Return `config` as it is stored."""
    stored = _write(config, "")
    stored["model"]["logit_shift"] = config.diffusion.logit_shift  # where version 1 keeps it
    return stored


def config_from_dict(stored: Mapping[str, Any]) -> CheckpointConfig:
    """Read what any release has stored."""
    stored, logit_shift = dict(stored), False
    if isinstance(stored.get("model"), Mapping):
        stored["model"] = dict(stored["model"])
        logit_shift = stored["model"].pop("logit_shift", False)
    values = _read(stored, "")
    if isinstance(diffusion := values.get("diffusion"), dict):
        diffusion["logit_shift"] = logit_shift
        if isinstance(diffusion.get("schedule"), dict):
            diffusion["schedule"] = schedule_from_dict(diffusion["schedule"])
    return build(CheckpointConfig, values)


def draft_config_to_dict(draft_model: Transformer) -> dict[str, Any]:
    """Return the architecture of a draft model as it is stored. A causal one has no "block"."""
    block = draft_model.block if isinstance(draft_model, BlockDrafter) else None
    return {"model": _write(draft_model.config, "model"), "block": _write(block, "block")}


def draft_config_from_dict(
    stored: Mapping[str, Any],
) -> tuple[ModelConfig, BlockDrafterConfig | None]:
    """Read what `draft_config_to_dict` has written."""
    model = check("model", _read(stored.get("model"), "model"), ModelConfig)
    return model, check("block", _read(stored.get("block"), "block"), BlockDrafterConfig | None)


def _write(value: Any, path: str) -> Any:
    if isinstance(value, Schedule):  # a schedule's options are its own, since it may be a plugin
        return schedule_to_dict(value)
    if value is None or path not in SECTIONS:
        return value
    section, stored = SECTIONS[path], {}
    defaults = {field.name: field.default for field in dataclasses.fields(value)}
    for key in section.keys:
        name = section.field_of(key)
        if key not in section.added_later or getattr(value, name) != defaults[name]:
            stored[key] = _write(getattr(value, name), _joined(path, key))
    return stored


def _read(stored: Any, path: str) -> Any:
    """Return `stored` under the fields' names. Whatever has the wrong type is left to `build`."""
    if path not in SECTIONS or not isinstance(stored, Mapping):
        return stored
    section, values = SECTIONS[path], {}
    for key, value in stored.items():
        if key not in section.keys:
            raise _unknown_key(path, key, section)
        values[section.field_of(key)] = _read(value, _joined(path, key))
    return values


def _unknown_key(path: str, key: str, section: Section) -> MercuryError:
    error = unknown("option", _joined(path, key), (_joined(path, x) for x in section.keys))
    return MercuryError(f"{error} (if a later release wrote this model, upgrade Mercury)")


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
