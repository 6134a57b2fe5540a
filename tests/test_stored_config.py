"""The mapping between `config.json` and the config classes leaves nothing out."""

import dataclasses
import json
import operator
import typing

import pytest
from helpers import ROOT, diffusion_config

from mercury.checkpoint.config import CheckpointConfig, Origin
from mercury.checkpoint.stored_config import SECTIONS, config_from_dict, config_to_dict
from mercury.diffusion.schedules import Schedule
from mercury.model.block_drafter import BlockDrafterConfig
from mercury.model.config import GlobalAttention, ModelConfig, MoEConfig, RopeScaling
from mercury.schema import flatten
from mercury.text.fill_in import FillIn

# For each key that version 1 lacked, a value other than its default.
LATER_VALUES = {
    "model.quantize_head": True,
    "model.logit_soft_cap": 30.0,
    "origin": Origin("llama", {}, "owner/name@0a1b", {}, {}),
    "model.sliding_window": 8,
    "model.global_layers": (1,),
    "model.global_attention": GlobalAttention(1, 16, 1e6, 2, True),
    "model.scales_attention": False,
    **{f"model.{name}": True for name in ("self_conditioning", "scales_embedding", "value_norm")},
    **{f"model.{name}": True for name in ("noisy_input_norm", "post_norms", "layer_gains")},
    "model.moe.normalises_weights": False,
    "model.moe.other_dense_layers": (1,),
    "model.moe.shared_width": 8,
    "model.moe.own_norms": True,
    "model.rope_scaling.query_growth": 0.1,
    "diffusion.blocks_follow_prompt": True,
    "diffusion.objective.denoises": True,
    "diffusion.objective.predicts_next_token": False,
}


def config_with_every_section():
    scaling = RopeScaling("yarn", 4.0, 32, beta_slow=2.0, beta_fast=16.0, attention_factor=1.5)
    model = ModelConfig(24, 96, moe=MoEConfig(shared=1), rope_scaling=scaling, quantize="int8")
    return CheckpointConfig(model, diffusion_config(), fill_in=FillIn(1, 2, 3))


def config_classes(cls, path=""):
    """Yield the path and the class of `cls`, and of every config class that is nested in it."""
    yield path, cls
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        for hint in typing.get_args(hints[field.name]) or [hints[field.name]]:
            if dataclasses.is_dataclass(hint) and not issubclass(hint, Schedule):
                yield from config_classes(hint, f"{path}.{field.name}".lstrip("."))


def replaced(config, path, value):
    name, _, rest = path.partition(".")
    inner = replaced(getattr(config, name), rest, value) if rest else value
    return dataclasses.replace(config, **{name: inner})


def test_every_field_of_every_config_class_has_a_key():
    classes = dict(config_classes(CheckpointConfig)) | {"block": BlockDrafterConfig}
    assert classes.keys() == SECTIONS.keys()
    for path, section in SECTIONS.items():
        mapped = [section.field_of(key) for key in section.keys]
        if path == "diffusion":
            mapped.append("logit_shift")  # It is stored under `model`.
        fields = [field.name for field in dataclasses.fields(classes[path])]
        assert sorted(mapped) == sorted(fields), path


def test_a_config_comes_back_from_json():
    plain = config_with_every_section()
    shifted = diffusion_config(logit_shift=True, whole_sequence=True, next_token_weight=0)
    for config in plain, dataclasses.replace(plain, diffusion=shifted):
        assert config_from_dict(json.loads(json.dumps(config_to_dict(config)))) == config


def test_a_config_that_uses_nothing_new_has_the_keys_of_version_1():
    stored = json.loads((ROOT / "tests/formats/1-int8/export/config.json").read_text())
    del stored["model_type"], stored["format_version"]
    assert flatten(config_to_dict(config_from_dict(stored))).keys() == flatten(stored).keys()


@pytest.mark.parametrize(
    "key",
    [
        f"{path}.{key}".lstrip(".")
        for path, section in SECTIONS.items()
        for key in section.added_later
    ],
)
def test_a_later_key_is_written_only_when_it_is_not_the_default(key):
    plain = config_with_every_section()
    if key == "model.global_layers":
        plain = replaced(plain, "model.sliding_window", 8)
    assert key not in flatten(config_to_dict(plain))
    changed = replaced(plain, key, LATER_VALUES[key])
    stored = config_to_dict(changed)
    added = flatten(stored).keys() - flatten(config_to_dict(plain)).keys()
    assert added and all(f"{name}.".startswith(f"{key}.") for name in added)
    assert operator.attrgetter(key)(config_from_dict(stored)) == LATER_VALUES[key]
