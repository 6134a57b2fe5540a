"""Open any checkpoint: an export, or a model of another family. No code in it is ever run."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import torch

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import FORMAT, Export, card_of_export
from mercury.checkpoint.families import family_of
from mercury.checkpoint.families.family import Family, Settings
from mercury.checkpoint.location import Location
from mercury.checkpoint.tensors import Stored, check_tensors, fill, same_names
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.model.prepacking import allocate_for_prepacking, prepack_weights
from mercury.model.transformer import empty_model, meta_model
from mercury.schema import Checked, Index
from mercury.text.tokenizer import Tokenizer

Storage = Literal["none", "fp8", "int8"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOverrides(Checked):
    """What the user supplies or alters. None leaves a thing as the checkpoint has it."""

    quantize: Storage | None = None
    mask_token_id: Index | None = None
    tokenizer: str | None = None
    chat: bool | None = None

    def applied_to(self, shape: ModelConfig) -> ModelConfig:
        if self.quantize in (None, shape.quantize):
            return shape
        return dataclasses.replace(
            shape,
            quantize=None if self.quantize == "none" else self.quantize,
            # A bias is a column of the head, and would set the scale of its whole row.
            quantize_head=self.quantize == "int8" and not shape.head_bias,
        )


def as_held_on(device: torch.device, shape: ModelConfig) -> ModelConfig:
    """On a GPU the head stays in floating point, which is what the fused sampling step reads."""
    return dataclasses.replace(shape, quantize_head=False) if device.type == "cuda" else shape


def read_shape(name: str) -> ModelConfig:
    """From the config alone."""
    location = Location(name)
    settings = Settings(location.read_json("config.json"))
    with _named(location.name):
        return _shape(settings)


def load_checkpoint(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    changes: LoadOverrides,
    packed: bool = False,
) -> Export:
    """A `packed` model decodes faster on a CPU, and trains slower."""
    location = Location(name)
    settings = Settings(location.read_json("config.json"))
    with _named(name):
        shape = _shape(settings)  # refused now, before anything large is fetched
    family = None if _is_export(settings) else family_of(settings)
    location.fetch_small_files()
    tokenizer = _tokenizer(location, family, shape, changes)
    generation = Settings(location.read_json("generation_config.json"))
    with _named(name):
        if family is None:
            card = card_of_export(settings)
        else:
            card = _imported(family, settings, generation, tokenizer, changes)
        card = _changed(card, location, tokenizer, changes)
        card = dataclasses.replace(card, model=as_held_on(device, card.model))
    if device.type == "meta":  # all but the weights
        return Export(card, meta_model(card.model, dtype), tokenizer)
    stored = Stored(location.weight_files())
    table = same_names if family is None else lambda tensors: family.views(shape, tensors)
    with _named(name):
        if family is not None and shape.tie_embeddings:
            stored.discard_copy("lm_head.weight", "model.embed_tokens.weight")
        check_tensors(stored, table(meta_model(shape, dtype).state_dict()))
        model = empty_model(card.model, device, dtype)
        if packed:
            allocate_for_prepacking(model)
        if shape.head_bias:
            model.head.weight.data.zero_()  # its padding
        fill(model, stored, table)
    if packed:
        prepack_weights(model)
    return Export(card, model.eval(), tokenizer)


def _is_export(settings: Settings) -> bool:
    return settings.get("model_type") == FORMAT


def _shape(settings: Settings) -> ModelConfig:
    if _is_export(settings):
        return card_of_export(settings).model
    settings.require(quantization_config=None)
    return family_of(settings).shape(settings)


def _tokenizer(
    location: Location, family: Family | None, shape: ModelConfig, changes: LoadOverrides
) -> Tokenizer | None:
    has_own = any(location.folder.glob("tokenizer*.json"))
    if changes.tokenizer:
        named, own = Tokenizer.load(changes.tokenizer), None
        with suppress(MercuryError):  # one that cannot be read may be replaced
            own = Tokenizer.load(location.folder) if has_own else None
        if own is not None and own.fingerprint() != named.fingerprint():
            raise MercuryError(f"{location.name} has its own tokenizer; do not name another")
        return named
    if has_own:
        return Tokenizer.load(location.folder)
    if family is not None and (name := family.absent_tokenizer(shape)):
        with suppress(MercuryError):  # a local folder is opened without asking any service
            return Tokenizer.load(name, fetch=location.hub_id is not None)
    return None


def _imported(
    family: Family,
    settings: Settings,
    generation: Settings,
    tokenizer: Tokenizer | None,
    changes: LoadOverrides,
) -> CheckpointConfig:
    known = (
        settings.get("mask_token_id"),
        changes.mask_token_id,
        getattr(tokenizer, "mask_id", None),
    )
    card = family.card(settings, next((mask for mask in known if mask is not None), None))
    ends = [*card.end_token_ids, *settings.ids("eos_token_id"), *generation.ids("eos_token_id")]
    if tokenizer is not None:
        start_token = card.start_token or tokenizer.adds_start
        card = dataclasses.replace(card, chat=tokenizer.has_template, start_token=start_token)
    sampling = ("temperature", "top_p") if generation.get("do_sample") else ()
    decoding = {name: generation[name] for name in sampling if generation.get(name) is not None}
    return dataclasses.replace(
        card, end_token_ids=tuple(ends), decoding={**card.decoding, **decoding}
    )


def _changed(
    card: CheckpointConfig, location: Location, tokenizer: Tokenizer | None, changes: LoadOverrides
) -> CheckpointConfig:
    if changes.mask_token_id not in (None, mask := card.diffusion.mask_token_id):
        raise MercuryError(f"mask_token_id={changes.mask_token_id} contradicts the model's, {mask}")
    if tokenizer is not None and len(tokenizer) > card.model.vocab_size:
        raise MercuryError(
            f"the tokenizer has {len(tokenizer)} ids, and the model {card.model.vocab_size}"
        )
    ends = (*card.end_token_ids, *(tokenizer.end_ids if tokenizer is not None else ()))
    return dataclasses.replace(
        card,
        end_token_ids=tuple(dict.fromkeys(ends)),
        model=changes.applied_to(card.model),
        chat=card.chat if changes.chat is None else changes.chat,
        base_model=location.hub_id or card.base_model,
    )


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except MercuryError as error:
        raise MercuryError(f"{name}: {error}") from error
