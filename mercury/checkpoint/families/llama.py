"""Llama, and the families whose tensors have its names: Qwen2, Qwen3, Dream and SDAR."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from mercury.checkpoint.families.family import Family, TensorMap, Tensors, map_module, qkv_rows
from mercury.checkpoint.families.source_config import SourceConfig
from mercury.errors import MercuryError
from mercury.model.config import LayerSpec, ModelConfig, RopeScaling
from mercury.registry import register_class
from mercury.schema import Positive, check

# These are YaRN's defaults. Linear scaling stores them too, and does not read them.
_BETA_SLOW = 1.0
_BETA_FAST = 32.0


@register_class
@dataclass(frozen=True)
class Llama(Family):
    """An autoregressive transformer with RMSNorm, SwiGLU, RoPE and grouped-query attention."""

    name = "llama"
    embedding_name: ClassVar[str] = "model.embed_tokens"

    def model_config(self, source: SourceConfig) -> ModelConfig:
        layers = source.positive_int("num_hidden_layers")
        source.require(
            hidden_act="silu",
            use_sliding_window=False,
            layer_types=["full_attention"] * layers,
            rope_interleaved=False,
            use_mrope=False,
        )
        width = source.positive_int("hidden_size")
        heads = source.positive_int("num_attention_heads")
        head_width = source.positive_int("head_dim", width // heads)
        rope = rope_parameters(source)
        context_length = source.positive_int("max_position_embeddings")
        scaling = _rope_scaling(rope, context_length)
        if scaling is not None and scaling.kind == "yarn":
            # A config with YaRN may still give the context from before the scaling.
            context_length = max(context_length, int(scaling.original_context * scaling.factor))
        return ModelConfig(
            vocab_size=source.positive_int("vocab_size"),
            context_length=context_length,
            layers=layers,
            width=width,
            heads=heads,
            kv_heads=source.positive_int("num_key_value_heads", heads),
            head_width=head_width,
            mlp_width=source.positive_int("intermediate_size"),
            rope_base=rope.get("rope_theta", 10_000),
            rope_scaling=scaling,
            norm_eps=source.get("rms_norm_eps", 1e-6),
            tie_embeddings=source.get("tie_word_embeddings", False),
            **self.variant_fields(source, head_width),
        )

    def variant_fields(self, source: SourceConfig, head_width: int) -> dict[str, Any]:
        """Return the fields of `ModelConfig` in which Llama and its subclasses differ."""
        rope_parameters(source).require(partial_rotary_factor=1)
        attention_bias = source.get("attention_bias", False)
        return {
            "qk_norm": False,
            "qkv_bias": attention_bias,
            "out_bias": attention_bias,
            "mlp_bias": source.get("mlp_bias", False),
        }

    def map_tensors(self, model: ModelConfig, ours: Tensors) -> TensorMap:
        mapping = map_module(ours, "norm", "model.norm")
        mapping[f"{self.embedding_name}.weight"] = ours["embedding"]
        if not model.tie_embeddings:
            mapping["lm_head.weight"] = ours["untied_head"]
        for index, spec in enumerate(model.layer_specs):
            our = f"layers.{index}"
            their = f"model.layers.{index}"
            mapping |= map_module(ours, f"{our}.attention.norm", f"{their}.input_layernorm")
            mapping |= map_module(ours, f"{our}.mlp.norm", f"{their}.post_attention_layernorm")
            mapping |= self.map_attention(spec, ours, f"{our}.attention.body", their)
            mapping |= self.map_feed_forward(spec, ours, f"{our}.mlp.body", f"{their}.mlp")
        return mapping

    def map_attention(
        self, spec: LayerSpec, ours: Tensors, our: str, their_layer: str
    ) -> TensorMap:
        """Map the attention of the stored layer `their_layer` to the module named `our`."""
        their = f"{their_layer}.self_attn"
        projections = f"{their}.q_proj", f"{their}.k_proj", f"{their}.v_proj"
        return (
            map_module(ours, f"{our}.qkv", *projections, rows=qkv_rows(spec))
            | map_module(ours, f"{our}.out", f"{their}.o_proj")
            | map_module(ours, f"{our}.query_norm", f"{their}.q_norm")
            | map_module(ours, f"{our}.key_norm", f"{their}.k_norm")
        )

    def map_feed_forward(self, spec: LayerSpec, ours: Tensors, our: str, their: str) -> TensorMap:
        """Map the stored feed-forward network `their` to the module named `our`."""
        return map_swiglu(ours, our, their)


@register_class
@dataclass(frozen=True)
class Qwen2(Llama):
    """Llama with a bias on queries, keys and values."""

    name = "qwen2"

    def variant_fields(self, source: SourceConfig, head_width: int) -> dict[str, Any]:
        return super().variant_fields(source, head_width) | {"qkv_bias": True, "out_bias": False}


@register_class
@dataclass(frozen=True)
class Qwen3(Llama):
    """Llama with a norm on each head's queries and keys."""

    name = "qwen3"

    def variant_fields(self, source: SourceConfig, head_width: int) -> dict[str, Any]:
        return super().variant_fields(source, head_width) | {"qk_norm": True}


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


def map_swiglu(ours: Tensors, our: str, their: str) -> TensorMap:
    """Map a stored MLP with Llama's three matrices to the module named `our`."""
    gate_and_up = map_module(ours, f"{our}.up", f"{their}.gate_proj", f"{their}.up_proj")
    return gate_and_up | map_module(ours, f"{our}.out", f"{their}.down_proj")


def rope_parameters(source: SourceConfig) -> SourceConfig:
    """Return all settings of RoPE. transformers 5 keeps them in one section, and 4 did not."""
    top_level = {
        key: source[key] for key in ("rope_theta", "partial_rotary_factor") if key in source
    }
    sections = source.section("rope_parameters") | source.section("rope_scaling")
    return SourceConfig(top_level | sections)


def _rope_scaling(rope: SourceConfig, context_length: int) -> RopeScaling | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    if kind not in ("linear", "llama3", "yarn"):
        raise MercuryError(f"RoPE scaling of type '{kind}' is not implemented")
    factor = check("factor", rope["factor"], Positive)
    original_context = rope.positive_int("original_max_position_embeddings", context_length)
    if kind == "linear":
        return RopeScaling("linear", factor, original_context, _BETA_SLOW, _BETA_FAST)
    if kind == "llama3":
        return RopeScaling(
            "llama3",
            factor,
            original_context,
            beta_slow=rope["low_freq_factor"],
            beta_fast=rope["high_freq_factor"],
        )
    rope.require(mscale=None, mscale_all_dim=None, truncate=True)
    return RopeScaling(
        "yarn",
        factor,
        original_context,
        beta_slow=rope.get("beta_slow") or _BETA_SLOW,
        beta_fast=rope.get("beta_fast") or _BETA_FAST,
        attention_factor=rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1)),
    )
