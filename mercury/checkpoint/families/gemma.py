"""DiffusionGemma's text model: Gemma 4 as block diffusion with uniform noise.

What transformers calls its encoder is the clean stream, and its decoder is the noisy one. They
share every weight but one gain in each layer, so the checkpoint stores the decoder's alone.
"""

from dataclasses import dataclass
from typing import Any

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.families.family import Family, TensorMap, Tensors, map_module, qkv_rows
from mercury.checkpoint.families.llama import map_swiglu
from mercury.checkpoint.families.source_config import SourceConfig
from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.errors import MercuryError
from mercury.model.config import GlobalAttention, LayerSpec, ModelConfig, MoEConfig
from mercury.registry import register_class
from mercury.schema import NonNegative, Positive, check, without_none

_SLIDING, _GLOBAL = "sliding_attention", "full_attention"
_GLOBAL_EVERY = 6  # layers, unless the config lists their types
# These are transformers' values for the keys that a config leaves out.
_TEXT_DEFAULTS = {
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        _SLIDING: {"rope_theta": 1e4},
        _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_GENERATION_DEFAULTS = {
    "max_denoising_steps": 48,
    "t_max": 0.8,
    "t_min": 0.4,
    "stability_threshold": 1,
    "confidence_threshold": 0.005,
}
# Each norm of a layer, and the module that stores it.
_NORMS = {
    "attention.norm": "input_layernorm",
    "attention.post_norm": "post_attention_layernorm",
    "attention.body.query_norm": "self_attn.q_norm",
    "attention.body.key_norm": "self_attn.k_norm",
    "mlp.body.shared_norm": "pre_feedforward_layernorm",
    "mlp.body.shared_post_norm": "post_feedforward_layernorm_1",
    "mlp.body.experts_norm": "pre_feedforward_layernorm_2",
    "mlp.body.experts_post_norm": "post_feedforward_layernorm_2",
    "mlp.post_norm": "post_feedforward_layernorm",
}


@register_class
@dataclass(frozen=True)
class DiffusionGemma(Family):
    name = "diffusion_gemma"
    attention = "two_streams"
    block_size_key = "canvas_length"
    default_block_size = 256
    unused_tensors = ("model.encoder.vision_tower.", "model.encoder.embed_vision.")

    def model_config(self, source: SourceConfig) -> ModelConfig:
        source.require(tie_word_embeddings=True)
        text = SourceConfig(_TEXT_DEFAULTS | without_none(source.section("text_config")))
        text.require(hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention="vision")
        text.require(attention_bias=False)  # Each stream would have biases of its own.
        global_layers = _global_layers(text)
        rope = text.section("rope_parameters").section(_SLIDING)
        rope.require(rope_type="default", partial_rotary_factor=1)
        return ModelConfig(
            vocab_size=text.positive_int("vocab_size"),
            context_length=text.positive_int("max_position_embeddings"),
            layers=text.positive_int("num_hidden_layers"),
            width=text.positive_int("hidden_size"),
            heads=text.positive_int("num_attention_heads"),
            kv_heads=text.positive_int("num_key_value_heads"),
            head_width=text.positive_int("head_dim"),
            mlp_width=text.positive_int("intermediate_size"),
            rope_base=rope.get("rope_theta", 1e4),
            norm_eps=text["rms_norm_eps"],
            moe=MoEConfig(
                experts=text.positive_int("num_experts"),
                active=text.positive_int("top_k_experts"),
                expert_width=text.positive_int("moe_intermediate_size"),
                shared=1,
                shared_width=text.positive_int("intermediate_size"),
                normalises_weights=True,
                own_norms=True,
            ),
            sliding_window=text.positive_int("sliding_window"),
            global_layers=global_layers,
            global_attention=_global_attention(text, global_layers),
            self_conditioning=True,
            mlp="geglu",
            logit_soft_cap=text["final_logit_softcapping"],
            scales_embedding=True,
            scales_attention=False,
            value_norm=True,
            noisy_input_norm=True,
            post_norms=True,
            layer_gains=True,
        )

    def checkpoint_config(
        self, source: SourceConfig, mask_token_id: int | None
    ) -> CheckpointConfig:
        diffusion = DiffusionConfig(
            noise="uniform",
            objective=ObjectiveConfig(scores="posterior"),
            block_size=source.positive_int(self.block_size_key, self.default_block_size),
        )
        end_token_ids = source.section("text_config").token_ids("eos_token_id")
        return CheckpointConfig(self.model_config(source), diffusion, end_token_ids)

    def generation_defaults(self, generation: SourceConfig) -> dict[str, Any]:
        values = _GENERATION_DEFAULTS | without_none(generation)
        first = check("t_max", values["t_max"], Positive)
        return {
            "sampler": "entropy_bound",
            "refinement_steps": values["max_denoising_steps"],
            "temperature": first,
            "final_temperature_ratio": check("t_min", values["t_min"], NonNegative) / first,
            "top_p": 1.0,
            "entropy_bound": generation.section("sampler_config").get("entropy_bound", 0.1),
            "stable_passes": values["stability_threshold"],
            "stop_entropy": values["confidence_threshold"],
        }

    def map_tensors(self, model: ModelConfig, ours: Tensors) -> TensorMap:
        conditioning = "model.decoder.self_conditioning"
        mapping: TensorMap = {
            "model.decoder.embed_tokens.weight": ours["embedding"],
            **map_module(ours, "norm", "model.decoder.norm"),
            **map_module(ours, "self_conditioning.norm", f"{conditioning}.pre_norm"),
            **map_swiglu(ours, "self_conditioning.mlp", conditioning),
        }
        for index, spec in enumerate(model.layer_specs):
            layer = f"layers.{index}"
            mapping |= _map_layer(spec, ours, layer, f"model.decoder.{layer}")
            clean_gain, noisy_gain = ours[f"{layer}.stream_gains"].chunk(2)
            mapping[f"model.encoder.language_model.{layer}.layer_scalar"] = clean_gain
            mapping[f"model.decoder.{layer}.layer_scalar"] = noisy_gain
        return mapping


def _map_layer(spec: LayerSpec, ours: Tensors, our: str, their: str) -> TensorMap:
    rows, mixture = qkv_rows(spec), f"{our}.mlp.body"
    projections = [f"{their}.self_attn.{name}_proj" for name in "qkv"[: len(rows)]]
    mapping: TensorMap = {
        **map_module(ours, f"{our}.attention.body.qkv", *projections, rows=rows),
        **map_module(ours, f"{our}.attention.body.out", f"{their}.self_attn.o_proj"),
        **map_swiglu(ours, f"{mixture}.shared", f"{their}.mlp"),
        f"{their}.router.proj.weight": ours[f"{mixture}.router.weight"],
        f"{their}.router.scale": ours[f"{mixture}.router_norm.weight"],
        f"{their}.router.per_expert_scale": ours[f"{mixture}.expert_gains"],
        f"{their}.experts.gate_up_proj": ours[f"{mixture}.experts.up.weight"],
        f"{their}.experts.down_proj": ours[f"{mixture}.experts.out.weight"],
    }
    for our_norm, their_norm in _NORMS.items():
        mapping |= map_module(ours, f"{our}.{our_norm}", f"{their}.{their_norm}")
    return mapping


def _global_layers(text: SourceConfig) -> tuple[int, ...]:
    """Return the layers without a window. The last is one of them, whatever the config says."""
    count = text.positive_int("num_hidden_layers")
    usual = [_SLIDING if (index + 1) % _GLOBAL_EVERY else _GLOBAL for index in range(count)]
    types = check("layer_types", text.get("layer_types", usual), list[str])
    if len(types) != count or not set(types) <= {_SLIDING, _GLOBAL}:
        raise MercuryError(f"layer_types must give {_SLIDING} or {_GLOBAL} for each layer")
    return (*(index for index, kind in enumerate(types[:-1]) if kind == _GLOBAL), count - 1)


def _global_attention(text: SourceConfig, global_layers: tuple[int, ...]) -> GlobalAttention:
    """Read the global layers' heads, from their own keys or from the overrides for each layer."""
    own = {
        "head_dim": text["global_head_dim"],
        "num_key_value_heads": text.get("num_global_key_value_heads"),
    }
    if "per_layer_config" in text:
        # The keys are indices, which may be padded with zeros.
        by_layer = {
            key.lstrip("0") or "0": x for key, x in text.section("per_layer_config").items()
        }
        overrides = [by_layer.pop(str(index), {}) for index in global_layers]
        own = check("per_layer_config", overrides[0], dict)
        is_alike = all(other == own for other in overrides) and not any(by_layer.values())
        if not is_alike or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise MercuryError("per_layer_config may only give all global layers the same heads")
    heads = SourceConfig(text | without_none(own))
    rope = text.section("rope_parameters").section(_GLOBAL)
    rope.require(rope_type=("default", "proportional"), factor=1)
    if rope.get("rope_type") != "proportional":
        rope.require(partial_rotary_factor=1)
    share = check("partial_rotary_factor", rope.get("partial_rotary_factor", 1), NonNegative)
    return GlobalAttention(
        kv_heads=heads.positive_int("num_key_value_heads"),
        head_width=heads.positive_int("head_dim"),
        rope_base=rope["rope_theta"],
        turning_pairs=int(share * heads["head_dim"] // 2),
        keys_are_values=True,
    )
