"""The `config.json` with which transformers' own classes compute a model's causal stream."""

from typing import Any

from mercury.model.config import ModelConfig, RopeScaling

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def nearest_stock_config(model: ModelConfig) -> dict[str, Any]:
    """Return the config that comes nearest to `model`. Reading it back shows what it leaves out.

    Its keys are those of transformers 4, which 5 and vLLM also read.
    """
    model_type = _model_type(model)
    config = {
        "architectures": [_ARCHITECTURES[model_type]],
        "model_type": model_type,
        "vocab_size": model.vocab_size,
        "max_position_embeddings": model.context_length,
        "num_hidden_layers": model.layers,
        "hidden_size": model.width,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_width,
        "intermediate_size": model.mlp_width,
        "hidden_act": "silu",
        "rope_theta": model.rope_base,
        "rope_scaling": model.rope_scaling and _rope_scaling(model.rope_scaling),
        "rms_norm_eps": model.norm_eps,
        "tie_word_embeddings": model.tie_embeddings,
        "attention_bias": model.out_bias,
    }
    if model_type == "llama":
        config["mlp_bias"] = model.mlp_bias
    if moe := model.moe:
        config |= {
            "num_experts": moe.experts,
            "num_experts_per_tok": moe.active,
            "moe_intermediate_size": moe.expert_width,
            "norm_topk_prob": moe.normalises,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [x for x in range(model.layers) if not moe.is_in_layer(x)],
        }
    return config


def _model_type(model: ModelConfig) -> str:
    if model.moe is not None:
        return "qwen3_moe"
    if model.qk_norm:
        return "qwen3"
    return "qwen2" if model.qkv_bias and not model.out_bias else "llama"


def _rope_scaling(scaling: RopeScaling) -> dict[str, Any]:
    config = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "linear":
        return config
    config["original_max_position_embeddings"] = scaling.original_context
    if scaling.kind == "llama3":
        return config | {
            "low_freq_factor": scaling.beta_slow,
            "high_freq_factor": scaling.beta_fast,
        }
    return config | {
        "beta_slow": scaling.beta_slow,
        "beta_fast": scaling.beta_fast,
        "attention_factor": scaling.attention_factor,
    }
