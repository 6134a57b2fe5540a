"""Open any checkpoint: an export, or a model of another family. No code in it is ever run.

The steps go from cheap to costly, so that a checkpoint that cannot be used is refused before its
weights are downloaded: `config.json`, then the tokenizer and the other small files, then the names
and shapes of the tensors, and last their values.
"""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export, is_export, parse_export_config
from mercury.checkpoint.families import Family, SourceConfig, check_family_options, family_of
from mercury.checkpoint.families.dflash import is_dflash
from mercury.checkpoint.location import Location
from mercury.checkpoint.tensors import (
    StoredTensors,
    ViewsOf,
    check_stored_tensors,
    check_views_cover,
    load_weights,
    same_names,
)
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.model.prepacking import allocate_for_prepacking, prepack_weights
from mercury.model.transformer import empty_model, meta_model
from mercury.schema import Checked, Index
from mercury.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

WeightQuantisation = Literal["none", "fp8", "int8"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOverrides(Checked):
    """What a user adds to a checkpoint or changes in it. None keeps what the checkpoint has."""

    quantize: WeightQuantisation | None = None
    mask_token_id: Index | None = None
    tokenizer: str | None = None
    chat: bool | None = None
    # These are the options that the checkpoint's family declares, as far as they are set.
    family_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def applied_to(self, model: ModelConfig) -> ModelConfig:
        """Return `model` with the quantisation that the user asks for."""
        if self.quantize in (None, model.quantize):
            return model
        return dataclasses.replace(
            model,
            quantize=None if self.quantize == "none" else self.quantize,
            # A bias is a column of the head's matrix, and would set the scale of its whole row.
            quantize_head=self.quantize == "int8" and not model.head_bias,
        )


def config_for_device(model: ModelConfig, device: torch.device) -> ModelConfig:
    """Return `model` with a floating-point head on a GPU, whose sampling kernel reads no other."""
    return dataclasses.replace(model, quantize_head=False) if device.type == "cuda" else model


def read_model_config(name: str, family_options: Mapping[str, Any] | None = None) -> ModelConfig:
    """Return the architecture of the checkpoint `name`, from its `config.json` alone."""
    source = SourceConfig(Location(name).read_json("config.json"))
    with errors_prefixed(name):
        return _model_config(source, _family_unless_export(source, family_options or {}))


def load_checkpoint(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    overrides: LoadOverrides,
    prepack: bool = False,
) -> Export:
    """Return the checkpoint in the folder or under the hub id `name`.

    On the meta device, no weights are read. With `prepack`, the model decodes faster on a CPU and
    trains more slowly.
    """
    location = Location(name)
    source = SourceConfig(location.read_json("config.json"))
    with errors_prefixed(name):
        family = _family_unless_export(source, overrides.family_options)
        # The files hold this model. The one in memory may be quantised differently.
        stored_model = _model_config(source, family)

    location.fetch_small_files()
    tokenizer = _load_tokenizer(location, family, stored_model, overrides)
    generation = SourceConfig(location.read_json("generation_config.json"))
    with errors_prefixed(name):
        if family is None:
            config = parse_export_config(source)
            _check_has_template(config, location, tokenizer, overrides)
        else:
            config = _imported_config(family, source, generation, tokenizer, overrides)
        config = _with_overrides(config, location, tokenizer, overrides)
        config = dataclasses.replace(config, model=config_for_device(config.model, device))
    if device.type == "meta":
        return Export(config, meta_model(config.model, dtype), tokenizer)

    stored = StoredTensors(location.weight_files())
    with errors_prefixed(name):
        views_of = _match_tensors(stored, stored_model, family)
        model = empty_model(config.model, device, dtype)
        if prepack:
            allocate_for_prepacking(model)
        if config.model.head_bias:
            model.head.weight.data.zero_()  # A family stores nothing for the padding columns.
        load_weights(model, stored, views_of)
    if prepack:
        prepack_weights(model)
    return Export(config, model.eval(), tokenizer)


def _family_unless_export(source: SourceConfig, options: Mapping[str, Any]) -> Family | None:
    if is_export(source):
        check_family_options(options, family=None)
        return None
    if is_dflash(source):
        raise MercuryError("it is a DFlash drafter; give it as the draft_model of its target")
    source.require(quantization_config=None)
    return family_of(source, options)


def _model_config(source: SourceConfig, family: Family | None) -> ModelConfig:
    return parse_export_config(source).model if family is None else family.model_config(source)


def _match_tensors(stored: StoredTensors, model: ModelConfig, family: Family | None) -> ViewsOf:
    """Check that `stored` holds the tensors of `model`, and return where each of them goes."""
    tensors = meta_model(model, torch.float32).state_dict()
    if family is None:
        check_stored_tensors(stored, same_names(tensors))
        return same_names
    if model.tie_embeddings:
        stored.discard_copy("lm_head.weight", "model.embed_tokens.weight")
    views = family.views(model, tensors)
    check_views_cover(model, tensors, views)
    check_stored_tensors(stored, views)
    return functools.partial(family.views, model)


def _load_tokenizer(
    location: Location, family: Family | None, model: ModelConfig, overrides: LoadOverrides
) -> Tokenizer | None:
    """Return the tokenizer that the user names, or else the checkpoint's, or else its family's."""
    has_tokenizer = any(location.folder.glob("tokenizer*.json"))
    if overrides.tokenizer:
        named = Tokenizer.load(overrides.tokenizer)
        if has_tokenizer and _differs_from_stored_tokenizer(named, location):
            raise MercuryError(f"{location.name} has its own tokenizer; do not name another")
        return named
    if has_tokenizer:
        return Tokenizer.load(location.folder)
    if family is not None and (hub_id := family.default_tokenizer(model)):
        # Opening a local folder contacts no service, so then only the hub's local cache is tried.
        with suppress(MercuryError):
            return Tokenizer.load(hub_id, fetch=location.hub_id is not None)
    return None


def _check_has_template(
    config: CheckpointConfig,
    location: Location,
    tokenizer: Tokenizer | None,
    overrides: LoadOverrides,
) -> None:
    """An export always has a chat template. Under another one, its replies would be nonsense."""
    is_chat = config.chat if overrides.chat is None else overrides.chat
    has_own_tokenizer = any(location.folder.glob("tokenizer*.json")) and not overrides.tokenizer
    if is_chat and has_own_tokenizer and tokenizer is not None and not tokenizer.has_template:
        raise MercuryError("it is a chat model, and its chat_template.jinja is missing or empty")


def _is_chat_model(tokenizer: Tokenizer) -> bool:
    """A base model may ship the template of its chat sibling, without the tokens that it needs."""
    if not tokenizer.has_template:
        return False
    if marker := tokenizer.template.missing_turn_end():
        logger.warning(
            f"warning: the chat template ends a turn with {marker}, which is not a token, so this"
            " is taken for a base model; chat=true overrides that, and chat=false confirms it"
        )
        return False
    if markers := tokenizer.template.missing_markers():
        logger.warning(
            f"warning: the chat template's {markers[0]} is not a token; give chat=false if this is"
            " a base model, or chat=true to confirm that it is not"
        )
    return True


def _differs_from_stored_tokenizer(tokenizer: Tokenizer, location: Location) -> bool:
    try:
        stored = Tokenizer.load(location.folder)
    except MercuryError:  # A tokenizer that cannot be read may be replaced by any.
        return False
    return stored.fingerprint() != tokenizer.fingerprint()


def _imported_config(
    family: Family,
    source: SourceConfig,
    generation: SourceConfig,
    tokenizer: Tokenizer | None,
    overrides: LoadOverrides,
) -> CheckpointConfig:
    """Return the family's config, with what the tokenizer and `generation_config.json` add."""
    mask_token_id = source.get("mask_token_id")
    if mask_token_id is None:
        mask_token_id = overrides.mask_token_id
    if mask_token_id is None and tokenizer is not None:
        mask_token_id = tokenizer.mask_id
    config = family.checkpoint_config(source, mask_token_id)

    end_token_ids = (
        *config.end_token_ids,
        *source.token_ids("eos_token_id"),
        *generation.token_ids("eos_token_id"),
    )
    decoding = dict(config.decoding)
    if generation.get("do_sample"):
        for option in ("temperature", "top_p"):
            if generation.get(option) is not None:
                decoding[option] = generation[option]
    config = dataclasses.replace(config, end_token_ids=end_token_ids, decoding=decoding)
    if tokenizer is None:
        return config
    start_token = config.start_token or tokenizer.adds_start
    chat = _is_chat_model(tokenizer) if overrides.chat is None else overrides.chat
    return dataclasses.replace(config, chat=chat, start_token=start_token)


def _with_overrides(
    config: CheckpointConfig,
    location: Location,
    tokenizer: Tokenizer | None,
    overrides: LoadOverrides,
) -> CheckpointConfig:
    """Return `config` with the user's changes, the tokenizer's end tokens and the hub id."""
    mask_token_id = config.diffusion.mask_token_id
    if overrides.mask_token_id not in (None, mask_token_id):
        raise MercuryError(
            f"mask_token_id={overrides.mask_token_id} contradicts the model's, {mask_token_id}"
        )
    end_token_ids = list(config.end_token_ids)
    if tokenizer is not None:
        if len(tokenizer) > config.model.vocab_size:
            raise MercuryError(
                f"the tokenizer has {len(tokenizer)} ids, and the model {config.model.vocab_size}"
            )
        end_token_ids += tokenizer.end_ids
    return dataclasses.replace(
        config,
        end_token_ids=tuple(dict.fromkeys(end_token_ids)),
        model=overrides.applied_to(config.model),
        chat=config.chat if overrides.chat is None else overrides.chat,
        base_model=location.hub_id or config.base_model,
    )


@contextmanager
def errors_prefixed(name: str) -> Iterator[None]:
    """Put the checkpoint's name before the message of any `MercuryError`."""
    try:
        yield
    except MercuryError as error:
        raise MercuryError(f"{name}: {error}") from error
