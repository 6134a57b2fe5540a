"""Open the draft model of speculative decoding, in the precision and on the device of its target.

It is the drafter that an export carries, a published DFlash drafter, or any smaller causal model.
"""

import dataclasses
import functools
from typing import Any

from mercury.checkpoint.export import (
    DRAFTER_CONFIG,
    DRAFTER_FORMAT_VERSION,
    DRAFTER_WEIGHTS,
    Export,
    is_export,
)
from mercury.checkpoint.families import SourceConfig
from mercury.checkpoint.families.dflash import (
    FUSED_PROJECTION,
    dflash_config,
    dflash_views,
    is_dflash,
)
from mercury.checkpoint.loading import LoadOverrides, load_checkpoint
from mercury.checkpoint.location import Location
from mercury.checkpoint.stored_config import draft_config_from_dict
from mercury.checkpoint.tensors import (
    StoredTensors,
    ViewsOf,
    check_stored_tensors,
    load_weights,
    same_names,
)
from mercury.checkpoint.training_checkpoint import is_training_checkpoint
from mercury.errors import MercuryError, errors_prefixed
from mercury.model.block_drafter import BlockDrafter, BlockDrafterConfig
from mercury.model.config import ModelConfig
from mercury.model.prepacking import allocate_for_prepacking, prepack_weights
from mercury.model.transformer import Transformer, allocated, on_meta_device


def carried_draft_model(name: str, target: Export, prepack: bool) -> Transformer | None:
    """Return the draft model in the export `name`, or None if that checkpoint has none."""
    if is_training_checkpoint(name):
        return None
    location = Location(name)
    stored_config = _carried_config(location)
    if not stored_config:
        return None
    with errors_prefixed(f"{name}: {DRAFTER_CONFIG}"):
        version = stored_config.get("format_version")
        if version != DRAFTER_FORMAT_VERSION:
            raise MercuryError(f"format version {version} is not 1; upgrade Mercury")
        config, block = draft_config_from_dict(stored_config)
        stored = StoredTensors([location.file(DRAFTER_WEIGHTS)])
        return _load(config, block, stored, same_names, target.model, prepack)


def load_draft_model(name: str, target: Export, prepack: bool) -> Transformer:
    """Return the draft model that the user has named for `target`."""
    model = target.model
    if not target.config.diffusion.predicts_next_token:
        raise MercuryError("draft_model needs a model trained with the next-token loss")
    if is_training_checkpoint(name):
        raise MercuryError(f"draft_model takes an export; run mercury export checkpoint={name}")
    location = Location(name)
    source = SourceConfig(location.read_json("config.json"))
    if is_dflash(source):
        with errors_prefixed(f"draft_model={name}"):
            config, block = dflash_config(source)
            stored = StoredTensors(location.weight_files())
            stored.split_columns(FUSED_PROJECTION, config.width)
            views_of = functools.partial(dflash_views, config, block)
            return _load(config, block, stored, views_of, model, prepack)
    if _carried_config(location).get("block"):
        drafter = carried_draft_model(name, target, prepack)
        assert drafter is not None
        return drafter

    overrides = LoadOverrides(quantize=model.config.quantize or "none", chat=False)
    draft = load_checkpoint(name, model.device, model.dtype, overrides, prepack)
    with errors_prefixed(f"draft_model={name}"):
        if not draft.config.diffusion.predicts_next_token:
            raise MercuryError("it is neither a block drafter nor a causal model")
        _check_same_vocabulary(draft, target)
    return draft.model


def _carried_config(location: Location) -> dict[str, Any]:
    """Return the contents of an export's `drafter.json`, or {} if there is none."""
    if not is_export(location.read_json("config.json")):
        return {}
    return location.read_json(location.file(DRAFTER_CONFIG).name)


def _check_same_vocabulary(draft: Export, target: Export) -> None:
    """With tokenizers to compare, the sizes may differ, as padded embeddings do in one family."""
    if draft.tokenizer is not None and target.tokenizer is not None:
        is_same = draft.tokenizer.has_same_tokens(target.tokenizer)
    else:
        is_same = draft.config.model.vocab_size == target.config.model.vocab_size
    if not is_same:
        raise MercuryError("its vocabulary differs from the model's")


def _load(
    stored_config: ModelConfig,
    block: BlockDrafterConfig | None,
    stored: StoredTensors,
    views_of: ViewsOf,
    target: Transformer,
    prepack: bool,
) -> Transformer:
    def on_meta(config: ModelConfig) -> Transformer:
        return on_meta_device(
            lambda: Transformer(config) if block is None else BlockDrafter(config, block),
            target.dtype,
        )

    check_stored_tensors(stored, views_of(on_meta(stored_config).state_dict()))
    head_bias = stored_config.head_bias if block is None else target.config.head_bias
    config = dataclasses.replace(
        stored_config,
        quantize=target.config.quantize,
        quantize_head=target.config.quantize_head and not head_bias,
        head_bias=head_bias,
    )
    model = on_meta(config).eval()
    if target.device.type == "meta":
        return model
    allocated(model, target.device)
    if prepack:
        allocate_for_prepacking(model)
    load_weights(model, stored, views_of)
    if prepack:
        prepack_weights(model)
    if isinstance(model, BlockDrafter):
        model.borrow(target)
    return model
