"""Open an export, a training checkpoint or a model of another family. No code in it is ever run.

The steps go from cheap to costly, so that a checkpoint that cannot be used is refused before its
weights are downloaded: `config.json`, then the tokenizer and the other small files, then the names
and shapes of the tensors, and last their values.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from mercury.checkpoint.config import CheckpointConfig, Origin
from mercury.checkpoint.export import ORIGIN_FILE, Export, is_export, parse_export_config
from mercury.checkpoint.families import Family, SourceConfig, check_family_options, family_of
from mercury.checkpoint.families.dflash import is_dflash
from mercury.checkpoint.location import Location, has_tokenizer
from mercury.checkpoint.peft_adapters import Adapter
from mercury.checkpoint.tensors import (
    StoredTensors,
    ViewsOf,
    check_stored_tensors,
    check_views_cover,
    load_weights,
    same_names,
    weights_reader,
)
from mercury.checkpoint.training_checkpoint import (
    ExportedTensors,
    TrainingCheckpoint,
    is_training_checkpoint,
)
from mercury.errors import MercuryError, errors_prefixed
from mercury.model.config import ModelConfig
from mercury.model.prepacking import allocate_for_prepacking, prepack_weights
from mercury.model.transformer import empty_model, meta_model
from mercury.schema import Checked, Index, without_none
from mercury.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

WeightQuantisation = Literal["none", "fp8", "int8"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOverrides(Checked):
    """What a user adds to a checkpoint or changes in it. None keeps what the checkpoint has."""

    quantize: WeightQuantisation | None = None
    mask_token_id: Index | None = None
    attention: Literal["full", "block"] | None = None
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
    """Return the architecture of the checkpoint `name`, from its config alone."""
    if is_training_checkpoint(name):
        return _open_training_checkpoint(name, family_options or {}).config.model
    location = Location(name)
    if location.is_adapter:
        location = Adapter(location).base
    source = SourceConfig(location.read_json("config.json"))
    with errors_prefixed(name):
        return _model_config(source, _family_unless_export(source, family_options or {}))


def load_checkpoint(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    overrides: LoadOverrides,
    prepack: bool = False,
) -> Export:
    """Return the checkpoint `name`, which is a folder, a hub id or a run's `.ckpt` file.

    On the meta device, no weights are read. With `prepack`, the model decodes faster on a CPU and
    trains more slowly.
    """
    opened = _open(name, overrides)
    shape = config_for_device(opened.config.model, device)
    config = dataclasses.replace(opened.config, model=shape)
    if device.type == "meta":
        return Export(config, meta_model(shape, dtype), opened.tokenizer)

    stored, views_of = opened.tensors()
    with errors_prefixed(name):
        model = empty_model(shape, device, dtype)
        if prepack:
            allocate_for_prepacking(model)
        if shape.head_bias:
            model.head.weight.data.zero_()  # A family stores nothing for the padding columns.
        load_weights(model, stored, views_of)
    if prepack:
        prepack_weights(model)
    return Export(config, model.eval(), opened.tokenizer)


def open_for_training(name: str, overrides: LoadOverrides) -> Export:
    """Return the checkpoint with an unquantised meta model, and with `read_weights`.

    The weights are not downloaded before their first rows are asked for.
    """
    opened = _open(name, dataclasses.replace(overrides, quantize="none"))
    shape = opened.config.model
    reader = functools.cache(lambda: weights_reader(shape, *opened.tensors()))
    return Export(
        opened.config,
        meta_model(shape, torch.float32),
        opened.tokenizer,
        read_weights=lambda tensor_name, rows: reader()(tensor_name, rows),
    )


class _Opened(NamedTuple):
    """A checkpoint whose small files have been read."""

    config: CheckpointConfig
    tokenizer: Tokenizer | None
    # This fetches the weights, and checks their names and shapes.
    tensors: Callable[[], tuple[StoredTensors, ViewsOf]]


def _open(name: str, overrides: LoadOverrides) -> _Opened:
    if is_training_checkpoint(name):
        return _open_model_of_run(name, overrides)
    location = Location(name)
    adapter = Adapter(location) if location.is_adapter else None
    if adapter is not None:
        location = adapter.base
    source = SourceConfig(location.read_json("config.json"))
    source.checkpoint_name, source.chosen_attention = location.short_name, overrides.attention
    with errors_prefixed(name):
        family = _family_unless_export(source, overrides.family_options)
        # The files hold this model. The one in memory may be quantised differently.
        stored_model = _model_config(source, family)

    location.fetch_small_files()
    tokenizer_folder = location.folder if adapter is None else adapter.tokenizer_folder()
    tokenizer = _named_or_own_tokenizer(name, tokenizer_folder, overrides)
    if tokenizer is None and family and (hub_id := family.default_tokenizer(stored_model)):
        # Opening a local folder contacts no service, so then only the hub's local cache is tried.
        with suppress(MercuryError):
            tokenizer = Tokenizer.load(hub_id, fetch=location.hub_id is not None)
    generation = SourceConfig(location.read_json("generation_config.json"))
    with errors_prefixed(name):
        if family is None:
            config = parse_export_config(
                source | {"origin": location.read_json(ORIGIN_FILE) or None}
            )
            _check_has_template(config, location, tokenizer, overrides)
        else:
            config = _imported_config(family, source, generation, tokenizer, overrides)
            options = without_none(overrides.family_options)
            origin = Origin(
                family.name, options, location.lasting_name, dict(source), dict(generation)
            )
            config = dataclasses.replace(config, origin=origin)
        config = _with_overrides(config, location.hub_id, tokenizer, overrides)

    def tensors() -> tuple[StoredTensors, ViewsOf]:
        files = location.weight_files()
        stored = StoredTensors(files) if adapter is None else adapter.merged_into(files)
        with errors_prefixed(name):
            return stored, _match_tensors(stored, stored_model, family)

    return _Opened(config, tokenizer, tensors)


def _open_model_of_run(name: str, overrides: LoadOverrides) -> _Opened:
    """Open the model that the run would have exported, had it ended at this checkpoint."""
    checkpoint = _open_training_checkpoint(name, overrides.family_options)
    if checkpoint.record["recipe"].get("block_drafter.layers"):
        raise MercuryError(f"{name} holds a block drafter without its target; use its run's export")
    tokenizer = _named_or_own_tokenizer(name, checkpoint.tokenizer_folder, overrides)
    with errors_prefixed(name):
        config = _with_overrides(checkpoint.config, None, tokenizer, overrides)

    def tensors() -> tuple[StoredTensors, ViewsOf]:
        stored = ExportedTensors(checkpoint)
        with errors_prefixed(name):
            return stored, _match_tensors(stored, checkpoint.config.model, None)

    return _Opened(config, tokenizer, tensors)


def _open_training_checkpoint(name: str, family_options: Mapping[str, Any]) -> TrainingCheckpoint:
    path = Path(name).expanduser()
    if not path.exists():
        kept = sorted(other.name for other in path.parent.glob(f"*{path.suffix}"))
        others = f"; its folder has {', '.join(kept)}" if kept else ""
        raise MercuryError(f"cannot load a model from {name}: no such file{others}")
    with errors_prefixed(name):
        check_family_options(family_options, family=None)
    return TrainingCheckpoint(path)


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
    stored.discard(family.unused_tensors)
    views = family.views(model, tensors)
    check_views_cover(model, tensors, views)
    check_stored_tensors(stored, views)
    return functools.partial(family.views, model)


def _named_or_own_tokenizer(name: str, folder: Path, overrides: LoadOverrides) -> Tokenizer | None:
    """Return the tokenizer that the user names, or else the one in the checkpoint's `folder`."""
    if overrides.tokenizer:
        named = Tokenizer.load(overrides.tokenizer)
        if has_tokenizer(folder) and _differs_from_stored_tokenizer(named, folder):
            raise MercuryError(f"{name} has its own tokenizer; do not name another")
        return named
    return Tokenizer.load(folder) if has_tokenizer(folder) else None


def _check_has_template(
    config: CheckpointConfig,
    location: Location,
    tokenizer: Tokenizer | None,
    overrides: LoadOverrides,
) -> None:
    """An export always has a chat template. Under another one, its replies would be nonsense."""
    is_chat = config.chat if overrides.chat is None else overrides.chat
    has_own_tokenizer = has_tokenizer(location.folder) and not overrides.tokenizer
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


def _differs_from_stored_tokenizer(tokenizer: Tokenizer, folder: Path) -> bool:
    try:
        stored = Tokenizer.load(folder)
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
    decoding = config.decoding | family.generation_defaults(generation)
    config = dataclasses.replace(config, end_token_ids=end_token_ids, decoding=decoding)
    if tokenizer is None:
        return config
    start_token = config.start_token or tokenizer.adds_start
    chat = _is_chat_model(tokenizer) if overrides.chat is None else overrides.chat
    return dataclasses.replace(config, chat=chat, start_token=start_token)


def _with_overrides(
    config: CheckpointConfig,
    hub_id: str | None,
    tokenizer: Tokenizer | None,
    overrides: LoadOverrides,
) -> CheckpointConfig:
    """Return `config` with the user's changes, the tokenizer's end tokens and the hub id."""
    mask_token_id = config.diffusion.mask_token_id
    if overrides.mask_token_id not in (None, mask_token_id):
        raise MercuryError(
            f"mask_token_id={overrides.mask_token_id} contradicts the model's, {mask_token_id}"
        )
    if overrides.attention not in (None, attention := config.diffusion.attention):
        raise MercuryError(f"attention={overrides.attention} contradicts the model's, {attention}")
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
        base_model=hub_id or config.base_model,
    )
