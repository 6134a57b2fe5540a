"""Llama, and the families whose tensors have its names: Qwen2, Qwen3 and Qwen3-MoE."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from mercury.checkpoint.families.family import Family, TensorMap, Tensors, map_module, qkv_rows
from mercury.checkpoint.families.source_config import SourceConfig
from mercury.errors import MercuryError
from mercury.model.config import LayerSpec, ModelConfig, MoEConfig, RopeScaling
from mercury.registry import register_class
from mercury.schema import Index, NonNegative, Positive, check

# These are YaRN's defaults. Linear scaling stores them too, and does not read them.
_BETA_SLOW = 1.0
_BETA_FAST = 32.0


@register_class
@dataclass(frozen=True)
class Llama(Family):
    """An autoregressive transformer with RMSNorm, SwiGLU, RoPE and grouped-query attention."""

    name = "llama"
    body_name: ClassVar[str] = "model"
    embedding_name: ClassVar[str] = "embed_tokens"
    head_name: ClassVar[str] = "lm_head"
    mlp_width_key: ClassVar[str] = "intermediate_size"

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
            mlp_width=source.positive_int(self.mlp_width_key),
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
        mapping = map_module(ours, "norm", f"{self.body_name}.norm")
        mapping[f"{self.body_name}.{self.embedding_name}.weight"] = ours["embedding"]
        if not model.tie_embeddings:
            mapping[f"{self.head_name}.weight"] = ours["untied_head"]
        for index, spec in enumerate(model.layer_specs):
            our = f"layers.{index}"
            their = f"{self.body_name}.layers.{index}"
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
        if spec.moe is None:
            return map_swiglu(ours, our, their)
        mapping: TensorMap = {f"{their}.gate.weight": ours[f"{our}.router.weight"]}
        # Each expert is stored apart, and is one slice of our stacked matrices.
        for index in range(spec.moe.experts):
            expert = f"{their}.experts.{index}"
            gate, up = ours[f"{our}.experts.up.weight"][index].chunk(2)
            mapping[f"{expert}.gate_proj.weight"] = gate
            mapping[f"{expert}.up_proj.weight"] = up
            mapping[f"{expert}.down_proj.weight"] = ours[f"{our}.experts.out.weight"][index]
        return mapping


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
class Qwen3MoE(Qwen3):
    """Qwen3 with softmax-routed experts."""

    name = "qwen3_moe"

    def variant_fields(self, source: SourceConfig, head_width: int) -> dict[str, Any]:
        layers = range(source.positive_int("num_hidden_layers"))
        step = source.positive_int("decoder_sparse_step", 1)
        listed = check("mlp_only_layers", source.get("mlp_only_layers") or (), tuple[Index, ...])
        dense = tuple(index for index in layers if index in listed or (index + 1) % step)
        # transformers 5 writes the count under another key than it had in 4.
        experts = "num_experts" if "num_experts" in source else "num_local_experts"
        moe = MoEConfig(
            experts=source.positive_int(experts),
            active=source.positive_int("num_experts_per_tok"),
            expert_width=source.positive_int("moe_intermediate_size"),
            normalises_weights=source.get("norm_topk_prob") or False,
            other_dense_layers=dense,
        )
        fields = super().variant_fields(source, head_width)
        return fields | {"moe": moe if len(dense) < len(layers) else None}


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
    rope.require(truncate=True)
    return RopeScaling(
        "yarn",
        factor,
        original_context,
        beta_slow=rope.get("beta_slow") or _BETA_SLOW,
        beta_fast=rope.get("beta_fast") or _BETA_FAST,
        attention_factor=rope.get("attention_factor") or _yarn_attention_factor(rope, factor),
    )


def _yarn_attention_factor(rope: SourceConfig, factor: float) -> float:
    """Return YaRN's default, or the ratio of two such factors if the config weighs both."""
    slope = 0.1 * math.log(max(factor, 1))
    own, shared = (
        check(key, rope.get(key) or 0, NonNegative) for key in ("mscale", "mscale_all_dim")
    )
    return (1 + own * slope) / (1 + shared * slope) if own and shared else 1 + slope
