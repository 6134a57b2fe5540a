"""The diffusion models that were converted from autoregressive ones, and keep their layouts."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.families.family import Attention, Family
from mercury.checkpoint.families.llama import Llama, Qwen2, Qwen3, Qwen3MoE, rope_parameters
from mercury.checkpoint.families.source_config import SourceConfig
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.registry import register_class


@register_class
@dataclass(frozen=True)
class Dream(Qwen2):
    """Qwen2 as a masked diffusion model, in which a row still predicts the token after it."""

    name = "dream"
    attention = "full"
    logit_shift = True
    start_token = True
    decoding_defaults: ClassVar = {"temperature": 0.2}


@register_class
@dataclass(frozen=True)
class SDAR(Qwen3):
    """Qwen3 as a block diffusion model."""

    name = "sdar"
    attention = "block"
    default_block_size = 4


@register_class
@dataclass(frozen=True)
class SDARMoE(Qwen3MoE):
    """Qwen3-MoE as a block diffusion model."""

    name = "sdar_moe"
    attention = "block"
    default_block_size = 4


class _OwnSampler(Family):
    """Its authors' sampler reads nothing from the `generation_config.json` of the parent model."""

    def generation_defaults(self, generation: SourceConfig) -> dict[str, Any]:
        return {}


@register_class
@dataclass(frozen=True)
class FastDLLM(_OwnSampler, Qwen2):
    """Fast-dLLM v2: Qwen2 as a block diffusion model, whose rows predict the token after them."""

    name = "Fast_dLLM_Qwen"
    attention = "block"
    block_size_key = "bd_size"
    logit_shift = True
    default_mask_token_id = 151_665
    decoding_defaults: ClassVar = {"temperature": 0.0, "threshold": 0.9, "sub_block_size": 8}


@register_class
@dataclass(frozen=True)
class NemotronDiffusion(_OwnSampler, Llama):
    """Nemotron-Labs-Diffusion: Ministral 3, trained on both the next token and masked blocks."""

    name = "nemotron_labs_diffusion"
    attention = "two_streams"
    body_name = "encoder"
    head_name = "diffusion_head"
    decoding_defaults: ClassVar = {"temperature": 0.0, "threshold": 0.9, "causal_first_token": True}

    def model_config(self, source: SourceConfig) -> ModelConfig:
        source.require(sliding_window=None)
        model = super().model_config(source)
        growth = rope_parameters(source).get("llama_4_scaling_beta")
        if not growth:
            return model
        if model.rope_scaling is None:
            raise MercuryError("llama_4_scaling_beta without RoPE scaling is not implemented")
        scaling = dataclasses.replace(model.rope_scaling, query_growth=growth)
        return dataclasses.replace(model, rope_scaling=scaling)


class _A2D(_OwnSampler):
    """A conversion by dllm. Its config does not say whether it was trained as MDLM or as BD3-LM."""

    attention = "full"
    decoding_defaults: ClassVar = {"temperature": 0.0, "sampler": "confidence"}

    def attention_of(self, source: SourceConfig) -> Attention:
        kinds: dict[str, Attention] = {"mdlm": "full", "bd3lm": "block"}
        found = [kind for kind in kinds.values() if kind == source.chosen_attention]
        found = found or [kind for word, kind in kinds.items() if word in source.checkpoint_name]
        if len(found) != 1:
            raise MercuryError(
                "its config does not say how it attends; give attention=full if it was trained as"
                " MDLM, or attention=block if as BD3-LM"
            )
        return found[0]

    def checkpoint_config(
        self, source: SourceConfig, mask_token_id: int | None
    ) -> CheckpointConfig:
        config = super().checkpoint_config(source, mask_token_id)
        # dllm pads a prompt on the left to whole blocks.
        has_blocks = config.diffusion.block_causal
        diffusion = dataclasses.replace(config.diffusion, blocks_follow_prompt=has_blocks)
        return dataclasses.replace(config, diffusion=diffusion)


@register_class
@dataclass(frozen=True)
class A2DQwen2(_A2D, Qwen2):
    name = "a2d-qwen2"


@register_class
@dataclass(frozen=True)
class A2DQwen3(_A2D, Qwen3):
    name = "a2d-qwen3"
