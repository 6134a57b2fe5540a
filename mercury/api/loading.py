"""`mercury.load`: from a folder or a hub id to a `LanguageModel`."""

import dataclasses
import inspect
import logging
import os
from collections.abc import Iterable
from typing import Any

import torch

from mercury.api.language_model import LanguageModel
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.draft_models import carried_draft_model, load_draft_model
from mercury.checkpoint.export import Export
from mercury.checkpoint.loading import LoadOverrides, load_checkpoint
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.engine.kv_cache.quantisation import Precision
from mercury.engine.resolve import resolve_options
from mercury.errors import MercuryError, unknown
from mercury.model.devices import choose_device, choose_dtype, device_line, dtype_name
from mercury.model.transformer import Transformer
from mercury.registry import plugin_options
from mercury.schema import ByteSize, build, given, options_of, without_none

logger = logging.getLogger(__name__)


def load(
    folder_or_hub_id: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
    *,
    quantize: str | None = None,
    kv_cache: str | None = None,
    kv_budget: int | str | None = None,
    mask_token_id: int | None = None,
    attention: str | None = None,
    block_size: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    chat: bool | None = None,
    draft_model: str | os.PathLike[str] | None = None,
    **family_options: Any,
) -> LanguageModel:
    """Open an export, or a checkpoint of another family. An option that is None is not set.

    Args:
        folder_or_hub_id: a folder, a run's `.ckpt` file, `owner/name` or `owner/name@revision`.
        device: "cpu", "cuda", "cuda:N" or "auto".
        dtype: "float32", "bfloat16", "float16", or "auto", which is bfloat16 on a GPU that has it.
        quantize: "fp8" or "int8" to quantise the weights, or "none" to dequantise them.
        kv_cache: how the KV cache is stored: "full", "fp8", "int4" or "adaptive".
        kv_budget: the most memory that the KV cache may take, in bytes or as "2GB".
        mask_token_id: the mask token, if neither the config nor the tokenizer names it.
        attention: "full" or "block", for a diffusion model whose config does not say which.
        block_size: the size of a block-causal model's blocks, if its config does not give it. For
            any other model, it sets the default of the decoding option.
        tokenizer: a tokenizer's folder or hub id, for a checkpoint that has none.
        chat: whether a text prompt is a user's turn in a chat.
        draft_model: the folder or hub id of a block drafter, or of a smaller causal model with the
            same vocabulary. It makes "verified" the default sampler.
        family_options: the options that the checkpoint's family declares, as a plugin may.
    """
    cache = build(CacheConfig, given({"kv_cache": kv_cache, "kv_budget": kv_budget}))
    _check_family_option_names(family_options)
    export = open_checkpoint(
        folder_or_hub_id,
        device,
        dtype,
        block_size=block_size,
        draft_model=draft_model,
        prepack=True,
        quantize=quantize,
        mask_token_id=mask_token_id,
        attention=attention,
        tokenizer=os.fspath(tokenizer) if isinstance(tokenizer, os.PathLike) else tokenizer,
        chat=chat,
        family_options=family_options,
    )
    return LanguageModel(export, cache)


def open_checkpoint(
    folder_or_hub_id: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
    *,
    block_size: int | None = None,
    draft_model: str | os.PathLike[str] | None = None,
    prepack: bool = False,
    **overrides: Any,
) -> Export:
    """Return the config, the model and the tokenizer of a checkpoint, with no engine around them.

    `overrides` are the fields of `LoadOverrides`. `prepack` makes decoding faster on a CPU.
    """
    checked = build(LoadOverrides, overrides)
    name = os.fspath(folder_or_hub_id)
    device = choose_device(device)
    export = load_checkpoint(name, device, choose_dtype(dtype, device), checked, prepack)
    drafter: Transformer | None
    if draft_model is not None:
        drafter = load_draft_model(os.fspath(draft_model), export, prepack)
        # What was tuned for another sampler no longer applies.
        decoding = export.config.decoding | {"sampler": "verified"}
        config = dataclasses.replace(export.config, decoding=decoding, tuned={})
        export = dataclasses.replace(export, config=config, draft_model=drafter)
    else:
        drafter = carried_draft_model(name, export, prepack)
        export = dataclasses.replace(export, draft_model=drafter)
    if block_size is None:
        return export
    return dataclasses.replace(export, config=_with_block_size(export.config, block_size))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions(LoadOverrides):
    """The base of the settings of every command that loads a model."""

    device: str = "auto"
    dtype: str = "auto"
    kv_cache: Precision | None = None
    kv_budget: ByteSize | None = None
    draft_model: str | None = None

    def load_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `load`, with the family's options among them."""
        options = {name: getattr(self, name) for name in options_of(LoadOptions)}
        family_options = options.pop("family_options")
        return options | family_options

    def chosen_dtype(self) -> str:
        """Return `dtype`, with what "auto" comes to on this machine."""
        return dtype_name(choose_dtype(self.dtype, choose_device(self.device)))

    def log_device(self, count: int = 1, advice: str = "") -> None:
        """Say where the command runs, and in what precision. `device_line` has the arguments."""
        precision = self.chosen_dtype()
        if self.quantize not in (None, "none"):
            precision += f" with {self.quantize} weights"
        logger.info(device_line(choose_device(self.device), precision, count, advice))

    def load(self, checkpoint: str) -> LanguageModel:
        """Load the command's model, and say where it runs."""
        lm = load(checkpoint, **self.load_options())
        self.log_device()
        return lm


def _check_family_option_names(names: Iterable[str]) -> None:
    """Refuse a name that no family declares, before anything is downloaded."""
    built_in = inspect.signature(load).parameters.keys() - {"family_options"}
    declared = plugin_options("family").keys()
    if taken := built_in & declared:
        raise MercuryError(
            f"a family declares the option '{min(taken)}', which mercury.load has already"
        )
    for name in names:
        if name not in declared:
            raise unknown("option", name, built_in | declared)


def _with_block_size(config: CheckpointConfig, block_size: int) -> CheckpointConfig:
    """Return `config` with the size of its attention's blocks, or else of its decoding's, set."""
    # A tuned block size would win over the user's.
    config = dataclasses.replace(config, tuned=without_none(config.tuned | {"block_size": None}))
    # This refuses a size that the model cannot decode with.
    options = resolve_options(config.diffusion, config.decoding, {"block_size": block_size})
    if config.diffusion.block_causal:
        diffusion = dataclasses.replace(config.diffusion, block_size=block_size)
        return dataclasses.replace(config, diffusion=diffusion)
    decoding = config.decoding | {"block_size": options.block_size}
    return dataclasses.replace(config, decoding=decoding)
