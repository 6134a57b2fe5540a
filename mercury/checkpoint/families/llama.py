"""Llama, and the families whose tensors have its names: Qwen2, Qwen3, Dream and SDAR."""

import dataclasses
import math
from typing import Any

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.families.family import (
    IN_BLOCKS_OF_32,
    Family,
    Settings,
    Tensors,
    masked,
    module,
    qkv_sizes,
)
from mercury.checkpoint.tensors import Views
from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig, RopeScaling
from mercury.schema import Positive, check


class Llama(Family):
    embedding = "model.embed_tokens"

    def shape(self, settings: Settings) -> ModelConfig:
        layers = settings.count("num_hidden_layers")
        settings.require(
            hidden_act="silu",
            use_sliding_window=False,
            layer_types=["full_attention"] * layers,
            rope_interleaved=False,
            use_mrope=False,
        )
        width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
        head_width = settings.count("head_dim", width // heads)
        return ModelConfig(
            vocab_size=settings.count("vocab_size"),
            layers=layers,
            width=width,
            heads=heads,
            kv_heads=settings.count("num_key_value_heads", heads),
            head_width=head_width,
            mlp_width=settings.count("intermediate_size"),
            norm_eps=settings.get("rms_norm_eps", 1e-6),
            tie_embeddings=settings.get("tie_word_embeddings", False),
            **_positions(settings),
            **self.features(settings, head_width),
        )

    def features(self, settings: Settings, head_width: int) -> dict[str, Any]:
        """The fields of `ModelConfig` in which these families differ."""
        _rope(settings).require(partial_rotary_factor=1)
        bias = settings.get("attention_bias", False)
        mlp_bias = settings.get("mlp_bias", False)
        return {"qk_norm": False, "qkv_bias": bias, "out_bias": bias, "mlp_bias": mlp_bias}

    def card(self, settings: Settings, mask_token_id: int | None) -> CheckpointConfig:
        causal = DiffusionConfig(objective=ObjectiveConfig(score_entropy_weight=0))
        return CheckpointConfig(self.shape(settings), causal, start_token=False)

    def views(self, shape: ModelConfig, ours: Tensors) -> Views:
        views = module(ours, "norm", "model.norm") | {
            f"{self.embedding}.weight": [ours["embedding"]]
        }
        if not shape.tie_embeddings:
            views["lm_head.weight"] = [ours["untied_head"]]
        for index in range(shape.layers):
            own, their = f"layers.{index}", f"model.layers.{index}"
            views |= module(ours, f"{own}.attention.norm", f"{their}.input_layernorm")
            views |= module(ours, f"{own}.mlp.norm", f"{their}.post_attention_layernorm")
            views |= self.attention(shape, ours, f"{own}.attention.body", their)
            views |= self.mlp(ours, f"{own}.mlp.body", f"{their}.mlp")
        return views

    def attention(self, shape: ModelConfig, ours: Tensors, own: str, layer: str) -> Views:
        their = f"{layer}.self_attn"
        names = (f"{their}.{part}_proj" for part in "qkv")
        return (
            module(ours, f"{own}.qkv", *names, sizes=qkv_sizes(shape))
            | module(ours, f"{own}.out", f"{their}.o_proj")
            | module(ours, f"{own}.query_norm", f"{their}.q_norm")
            | module(ours, f"{own}.key_norm", f"{their}.k_norm")
        )

    def mlp(self, ours: Tensors, own: str, their: str) -> Views:
        up = module(ours, f"{own}.up", f"{their}.gate_proj", f"{their}.up_proj")
        return up | module(ours, f"{own}.out", f"{their}.down_proj")


class Qwen2(Llama):
    def features(self, settings: Settings, head_width: int) -> dict[str, Any]:
        return super().features(settings, head_width) | {"qkv_bias": True, "out_bias": False}


class Qwen3(Llama):
    def features(self, settings: Settings, head_width: int) -> dict[str, Any]:
        return super().features(settings, head_width) | {"qk_norm": True}


class Dream(Qwen2):
    def card(self, settings: Settings, mask_token_id: int | None) -> CheckpointConfig:
        diffusion = dataclasses.replace(masked(mask_token_id), logit_shift=True)
        return CheckpointConfig(
            self.shape(settings), diffusion, decoding=IN_BLOCKS_OF_32, start_token=False
        )


class SDAR(Qwen3):
    def card(self, settings: Settings, mask_token_id: int | None) -> CheckpointConfig:
        diffusion = masked(mask_token_id, settings.count("block_size", 4))
        return CheckpointConfig(self.shape(settings), diffusion, start_token=False)


def _rope(settings: Settings) -> Settings:
    """transformers 5 gathers in one section what 4 spread over the config."""
    outer = {
        key: settings[key] for key in ("rope_theta", "partial_rotary_factor") if key in settings
    }
    return Settings(outer | settings.section("rope_parameters") | settings.section("rope_scaling"))


def rotated_share(settings: Settings) -> float:
    return check("partial_rotary_factor", _rope(settings).get("partial_rotary_factor", 1), Positive)


def _positions(settings: Settings) -> dict[str, Any]:
    rope, context = _rope(settings), settings.count("max_position_embeddings")
    kind: Any = rope.get("rope_type") or rope.get("type") or "default"
    scaling = None
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise MercuryError(f"RoPE scaling of type '{kind}' is not implemented")
    if kind != "default":
        factor = check("factor", rope["factor"], Positive)
        original = rope.count("original_max_position_embeddings", context)
        turns, gain = (1.0, 32.0), 1.0
        if kind == "llama3":
            turns = rope["low_freq_factor"], rope["high_freq_factor"]
        elif kind == "yarn":
            rope.require(mscale=None, mscale_all_dim=None, truncate=True)
            turns = rope.get("beta_slow") or 1.0, rope.get("beta_fast") or 32.0
            gain = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
            context = max(context, int(original * factor))
        scaling = RopeScaling(kind, factor, original, *turns, gain)
    base = rope.get("rope_theta", 10_000)
    return {"context_length": context, "rope_base": base, "rope_scaling": scaling}
