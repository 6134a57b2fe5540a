from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from mercury.extend import Family, ModelConfig, SourceConfig, option, register

# Phi-3 fuses queries, keys and values, and the gate with the up projection, as Mercury does.
LAYER_MODULES = {
    "input_layernorm": "attention.norm",
    "self_attn.qkv_proj": "attention.body.qkv",
    "self_attn.o_proj": "attention.body.out",
    "post_attention_layernorm": "mlp.norm",
    "mlp.gate_up_proj": "mlp.body.up",
    "mlp.down_proj": "mlp.body.out",
}


@register
@dataclass(frozen=True)
class Phi3(Family):
    """Mercury has no sliding window, so the context ends where the window would start to slide."""

    name = "phi3"
    ignore_sliding_window: bool = option(False, "use the whole context, and attend to all of it")

    def model_config(self, source: SourceConfig) -> ModelConfig:
        source.require(hidden_act="silu", rope_scaling=None)
        rope = source.section("rope_parameters") or source
        rope.require(rope_type="default", partial_rotary_factor=1)
        context = source.positive_int("max_position_embeddings")
        window = source.positive_int("sliding_window", context)
        width = source.positive_int("hidden_size")
        heads = source.positive_int("num_attention_heads")
        return ModelConfig(
            vocab_size=source["vocab_size"],
            context_length=context if self.ignore_sliding_window else min(context, window),
            layers=source["num_hidden_layers"],
            width=width,
            heads=heads,
            kv_heads=source.positive_int("num_key_value_heads", heads),
            head_width=source.positive_int("head_dim", width // heads),
            mlp_width=source["intermediate_size"],
            rope_base=rope["rope_theta"],
            norm_eps=source["rms_norm_eps"],
            qk_norm=False,
            tie_embeddings=source.get("tie_word_embeddings", False),
        )

    def map_tensors(self, model: ModelConfig, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
        mapping = {"model.embed_tokens": ours["embedding"], "model.norm": ours["norm.weight"]}
        if not model.tie_embeddings:
            mapping["lm_head"] = ours["untied_head"]
        for layer in range(model.layers):
            for their, our in LAYER_MODULES.items():
                mapping[f"model.layers.{layer}.{their}"] = ours[f"layers.{layer}.{our}.weight"]
        return {f"{module}.weight": tensor for module, tensor in mapping.items()}
