"""DFlash's published drafters: Qwen3's layers with no embedding or head, as a `BlockDrafter`."""

import dataclasses

from mercury.checkpoint.families.family import Tensors
from mercury.checkpoint.families.llama import Qwen3
from mercury.checkpoint.families.source_config import SourceConfig
from mercury.checkpoint.tensors import Views
from mercury.errors import MercuryError
from mercury.model.block_drafter import BlockDrafterConfig
from mercury.model.config import ModelConfig

FUSED_PROJECTION = "fc.weight"  # Its columns take the target's layers in turn.


def is_dflash(source: SourceConfig) -> bool:
    """Return whether this is the config of a DFlash drafter, whose `model_type` is Qwen3's."""
    architectures = source.get("architectures")
    return isinstance(architectures, list) and "DFlashDraftModel" in architectures


def dflash_config(source: SourceConfig) -> tuple[ModelConfig, BlockDrafterConfig]:
    """Return the drafter's layers and its block. Newer configs nest `block_size` too."""
    own = SourceConfig({**source, **source.section("dflash_config")})
    if own.get("mask_token_id") is None:
        raise MercuryError("config.json has no 'dflash_config.mask_token_id'")
    block = BlockDrafterConfig(
        target_layers=own["target_layer_ids"],
        num_target_layers=own.positive_int("num_target_layers"),
        block_size=own.positive_int("block_size"),
        mask_token_id=own["mask_token_id"],
    )
    return dataclasses.replace(Qwen3().model_config(source), tie_embeddings=False), block


def dflash_views(model: ModelConfig, block: BlockDrafterConfig, ours: Tensors) -> Views:
    """Return where each stored tensor goes, once the columns of `FUSED_PROJECTION` are split."""
    # Qwen3's table wants an embedding and a head, which are then left out again.
    stand_ins = dict.fromkeys(("embedding", "untied_head"), ours["norm.weight"])
    views = {
        name.removeprefix("model."): parts
        for name, parts in Qwen3().views(model, {**ours, **stand_ins}).items()
        if name.startswith(("model.layers.", "model.norm."))
    }
    views["hidden_norm.weight"] = [ours["context_norm.weight"]]
    for index in range(len(block.target_layers)):
        views[f"{FUSED_PROJECTION}.{index}"] = [ours[f"feature_projections.{index}.weight"]]
    return views
