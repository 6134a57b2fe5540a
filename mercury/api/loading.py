"""From a folder to a `LanguageModel`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from mercury.api.language_model import LanguageModel
from mercury.cache.formats import Precision
from mercury.cache.tables import CacheConfig
from mercury.checkpoint.export import load_export
from mercury.errors import MercuryError
from mercury.model.placement import choose_device, choose_dtype
from mercury.model.precision import Storage
from mercury.sampling.options import resolve_options
from mercury.schema import ByteSize, Checked, build, check, given


def load(
    folder: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
    *,
    quantize: str | None = None,
    kv_cache: str | None = None,
    kv_budget: int | str | None = None,
    mask_token_id: int | None = None,
    block_size: int | None = None,
) -> LanguageModel:
    """Open an exported model. `block_size` replaces the one that it was trained with."""
    cache = build(CacheConfig, given({"kv_cache": kv_cache, "kv_budget": kv_budget}))
    storage = check("quantize", quantize, Storage | None)
    place = choose_device(device), choose_dtype(dtype)
    export = load_export(Path(folder).expanduser(), *place, storage)
    card = export.card
    if mask_token_id not in (None, card.diffusion.mask_token_id):
        raise MercuryError(
            f"mask_token_id={mask_token_id} contradicts the model's, {card.diffusion.mask_token_id}"
        )
    if block_size is not None:
        size = resolve_options(card.diffusion, card.decoding, {"block_size": block_size}).block_size
        card = dataclasses.replace(card, decoding={**card.decoding, "block_size": size})
    return LanguageModel(dataclasses.replace(export, card=card), cache)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions(Checked):
    """The base of a command's settings: the options of `load` that it passes on."""

    device: str = "auto"
    dtype: str = "float32"
    quantize: Storage | None = None
    kv_cache: Precision | None = None
    kv_budget: ByteSize | None = None

    def load_options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(LoadOptions)}
