"""From a checkpoint to a `LanguageModel`."""

import dataclasses
import os
from dataclasses import replace
from typing import Any

import torch

from mercury.api.language_model import LanguageModel
from mercury.checkpoint.export import Export
from mercury.checkpoint.loading import LoadOverrides, load_checkpoint
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.engine.kv_cache.quantisation import Precision
from mercury.engine.resolve import resolve_options
from mercury.model.devices import choose_device, choose_dtype
from mercury.schema import ByteSize, build, given


def load(
    folder_or_hub_id: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
    *,
    quantize: str | None = None,
    kv_cache: str | None = None,
    kv_budget: int | str | None = None,
    mask_token_id: int | None = None,
    block_size: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    chat: bool | None = None,
) -> LanguageModel:
    """Open an export, or a checkpoint of another family. `docs/api.md` explains the options."""
    cache = build(CacheConfig, given({"kv_cache": kv_cache, "kv_budget": kv_budget}))
    export = open_checkpoint(
        folder_or_hub_id,
        device,
        dtype,
        quantize=quantize,
        mask_token_id=mask_token_id,
        block_size=block_size,
        tokenizer=tokenizer,
        chat=chat,
        packed=True,
    )
    return LanguageModel(export, cache)


def open_checkpoint(
    folder_or_hub_id: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
    *,
    quantize: str | None = None,
    mask_token_id: int | None = None,
    block_size: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    chat: bool | None = None,
    packed: bool = False,
) -> Export:
    """The checkpoint as `load`'s options change it. Weights that are `packed` decode faster."""
    named = None if tokenizer is None else os.fspath(tokenizer)
    changes = build(
        LoadOverrides,
        {"quantize": quantize, "mask_token_id": mask_token_id, "tokenizer": named, "chat": chat},
    )
    place = choose_device(device), choose_dtype(dtype)
    export = load_checkpoint(os.fspath(folder_or_hub_id), *place, changes, packed)
    card = export.config
    if block_size is not None:
        card = replace(card, tuned=given(card.tuned | {"block_size": None}))
        size = resolve_options(card.diffusion, card.decoding, {"block_size": block_size}).block_size
        if card.diffusion.block_causal:
            card = replace(card, diffusion=replace(card.diffusion, block_size=block_size))
        else:
            card = replace(card, decoding={**card.decoding, "block_size": size})
    return replace(export, config=card)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions(LoadOverrides):
    """The base of a command's settings: the options of `load` that it passes on."""

    device: str = "auto"
    dtype: str = "float32"
    kv_cache: Precision | None = None
    kv_budget: ByteSize | None = None
    # The options that a model family declares itself, as a plugin may. Only those that are set.
    family_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def load_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `load`, with the family's options among them."""
        options = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(LoadOptions)
        }
        family_options = options.pop("family_options")
        return options | family_options
