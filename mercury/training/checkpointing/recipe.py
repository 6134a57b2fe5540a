"""A run's recipe: the settings that decide what is learnt, which a resumed run must repeat.

The recipe's keys are stored in checkpoints, so they are frozen and listed here, and the config
classes are free to change. A key that was added later is written only when its setting is not the
default. So a run that uses nothing new has the same recipe in every release.
"""

import dataclasses
import json
import operator
from collections.abc import Mapping
from typing import Any

from mercury.data.files import same_file
from mercury.data.source import DataConfig, Source
from mercury.diffusion.losses import DefaultLoss, loss_to_dict
from mercury.schema import flatten, given
from mercury.training.config import LIMITS, RunConfig

# Each key, and the attribute of `RunConfig` that it is read from. An attribute that holds a group
# of settings gives a key for each of them, such as "model.width". Data files are not compared by
# their paths, but by a hash of their contents.
RECIPE_ATTRIBUTES = {
    "data.word_problems": "data.word_problems",
    "data.countdown": "data.countdown",
    "data.sudoku": "data.sudoku",
    "data.validation_share": "data.validation_share",
    "data.separator": "data.separator",
    "data.columns.text": "data.columns.text",
    "data.columns.prompt": "data.columns.prompt",
    "data.columns.response": "data.columns.response",
    "data.columns.messages": "data.columns.messages",
    "data.limit": "data.limit",
    "data.fim_share": "data.fim_share",
    "data.tokenizer": "data.tokenizer",
    "data.vocab_size": "data.vocab_size",
    "data.max_length": "data.max_length",
    "data.batch_size": "data.batch_size",
    "optimizer.name": "optimizer.name",
    "optimizer.lr": "optimizer.lr",
    "optimizer.muon_lr": "optimizer.muon_lr",
    "optimizer.default_lr_scale": "optimizer.default_lr_scale",
    "optimizer.betas": "optimizer.betas",
    "optimizer.weight_decay": "optimizer.weight_decay",
    "optimizer.warmup_steps": "optimizer.warmup_steps",
    "optimizer.decay_share": "optimizer.decay_share",
    "optimizer.clip_norm": "optimizer.clip_norm",
    "optimizer.ema_decay": "optimizer.ema_decay",
    "lora.rank": "lora.rank",
    "lora.alpha": "lora.alpha",
    "drafter.rank": "drafter.rank",
    "teacher.sampler": "teacher.sampler",
    "teacher.refinement_steps": "teacher.refinement_steps",
    "teacher.temperature": "teacher.temperature",
    "teacher.top_p": "teacher.top_p",
    "teacher.revision": "teacher.revision",
    "teacher.max_tokens": "teacher.max_tokens",
    "seed": "seed",
    "dropout": "dropout",
    "data.encoding": "data.encoding",
    "data.short_share": "data.short_share",
    "data.prompt_dropout": "data.prompt_dropout",
    "init_from": "init_from",
    "mask_token_id": "mask_token_id",
    "attention": "attention",
    "noise": "noise",
    "block_size": "block_size",
    "model": "model",
    "schedule": "schedule",
    "objective": "objective",
    "balance": "balance",
    "family_options": "family_options",
}
_DATA_HASH = "the data's hash"
_DATA_HASH_LENGTH = 16
_NOT_REPORTED = ("run_dir", "logger", "data.cache_dir")

# The keys that version 1 did not have, and what it means when one is absent. The options of a loss
# are written whenever its name is.
_ADDED_LATER = {
    "loss.name": DefaultLoss.name,
    "dropout": 0.0,
    "optimizer.default_lr_scale": 1.0,
    "rl.likelihood": None,
    "data.encoding": None,
    "data.prompt_dropout": 0.0,
    "data.countdown": None,
    "data.sudoku": None,
    "data.short_share": DataConfig.short_share,
    "chat_template_kwargs": None,
    "attention": None,
    "model.sliding_window": None,
    "model.global_layers": None,
    "model.self_conditioning": None,
    "block_drafter.layers": None,
    "objective.denoises": None,
    "objective.predicts_next_token": None,
}


def recipe_of(config: RunConfig, data: Source | None) -> dict[str, Any]:
    """Return the run's recipe as it is stored, by dotted keys. Without `data`, it has no hash."""
    settings: dict[str, Any] = {"loss": loss_to_dict(config.build_loss())}
    for key, attribute in RECIPE_ATTRIBUTES.items():
        value: Any = operator.attrgetter(attribute)(config)
        is_group = dataclasses.is_dataclass(type(value))
        settings[key] = dataclasses.asdict(value) if is_group else value
    if variables := config.decoding.get("chat_template_kwargs"):
        settings["chat_template_kwargs"] = json.dumps(variables, sort_keys=True)
    if config.block_drafter.layers:
        # Whether the target's states are stored changes nothing that is learnt.
        drafter = dataclasses.asdict(config.block_drafter)
        settings["block_drafter"] = {x: y for x, y in drafter.items() if x != "store_states"}
    if config.rl.likelihood:
        assert config.task is not None
        settings["rl"] = dataclasses.asdict(config.rl)
        settings["reward"] = config.reward
        settings["task"] = {x: y for x, y in config.task.items() if not x.endswith("path")}
        settings["decoding"] = json.dumps(given(config.decoding), sort_keys=True)
    recipe = flatten(settings)
    for key, default in _ADDED_LATER.items():
        if recipe.get(key) == default:
            recipe.pop(key, None)
    return recipe if data is None else {**recipe, _DATA_HASH: data.hash[:_DATA_HASH_LENGTH]}


def command_of(config: RunConfig) -> dict[str, Any]:
    """Return what a report shows of a run besides its recipe. A resume may change any of it."""
    every = flatten(dataclasses.asdict(config)) | config.decoding
    limits = [f"trainer.{name}" for name in LIMITS]
    names = ["data.path", *limits, *(x for x in config.typed if not x.startswith(_NOT_REPORTED))]
    settings = config.choices | {name: every[name] for name in names if name in every}
    # The round trip leaves only plain values, which a checkpoint can hold.
    return json.loads(json.dumps({"settings": settings | _ADDED_LATER, "typed": config.typed}))


def without_later_settings(config: RunConfig) -> RunConfig:
    """Return `config` for a run of the first release, whose experiment may have changed."""
    data = dataclasses.replace(config.data, short_share=DataConfig.short_share)
    return dataclasses.replace(config, dropout=0.0, data=data)


def first_difference(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Describe the first setting of the `stored` recipe that `current` does not repeat."""
    now = {**_ADDED_LATER, _DATA_HASH: stored.get(_DATA_HASH), **current}
    # A model family's option is written only when it is given.
    not_given = {key: None for key in current if key.startswith("family_options.")}
    for key, value in {**_ADDED_LATER, **not_given, **stored}.items():
        is_same_path = key in ("init_from", "data.tokenizer") and same_file(value, now.get(key))
        if now.get(key) != value and not is_same_path:
            return f"{key} is {value}, not {now.get(key)}"
    return None
