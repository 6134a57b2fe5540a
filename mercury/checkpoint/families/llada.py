"""LLaDA, whose tensors have OLMo's names, and its two mixtures of experts, with mostly Llama's."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.families.family import Family, TensorMap, Tensors, map_module, qkv_rows
from mercury.checkpoint.families.llama import Llama, map_swiglu, rope_parameters
from mercury.checkpoint.families.source_config import SourceConfig
from mercury.errors import MercuryError
from mercury.model.config import LayerSpec, ModelConfig, MoEConfig
from mercury.registry import register_class
from mercury.schema import Index, Positive, check

# LLaDA2.1 has the config of 2.0, so only its name says that it was trained to edit.
_NAME_OF_EDITING_MODEL = re.compile(r"llada[-_]?2[._]?1(?![\db])")
_EDITING_THRESHOLD = 0.9


@register_class
@dataclass(frozen=True)
class LLaDA(Family):
    """A masked diffusion model with Llama's architecture and full attention."""

    name = "llada"
    attention = "full"
    decoding_defaults: ClassVar = {"temperature": 0.0}

    def model_config(self, source: SourceConfig) -> ModelConfig:
        source.require(
            block_type="llama",
            activation_type="silu",
            layer_norm_type="rms",
            layer_norm_with_affine=True,
            bias_for_layer_norm=False,
            attention_layer_norm=False,
            input_emb_norm=False,
            include_bias=False,
            rope=True,
            rope_scaling=None,
            alibi=False,
            clip_qkv=None,
            scale_logits=False,
            multi_query_attention=False,
            block_group_size=1,
        )
        width = source.positive_int("d_model")
        heads = source.positive_int("n_heads")
        return ModelConfig(
            vocab_size=source.positive_int("embedding_size", source.positive_int("vocab_size")),
            context_length=source.positive_int("max_sequence_length"),
            layers=source.positive_int("n_layers"),
            width=width,
            heads=heads,
            kv_heads=source.positive_int("n_kv_heads", heads),
            head_width=width // heads,
            mlp_width=source.get("mlp_hidden_size") or source.positive_int("mlp_ratio") * width,
            rope_base=source.get("rope_theta", 10_000),
            norm_eps=source.get("rms_norm_eps", 1e-5),
            qk_norm=False,
            qkv_bias=source.get("include_qkv_bias") or False,
            tie_embeddings=source["weight_tying"],
        )

    def map_tensors(self, model: ModelConfig, ours: Tensors) -> TensorMap:
        mapping = map_module(ours, "norm", "ln_f")
        mapping["wte.weight"] = ours["embedding"]
        if not model.tie_embeddings:
            mapping["ff_out.weight"] = ours["untied_head"]
        for index, spec in enumerate(model.layer_specs):
            our = f"layers.{index}"
            their = f"blocks.{index}"
            qkv = f"{their}.q_proj", f"{their}.k_proj", f"{their}.v_proj"
            gate_and_up = f"{their}.ff_proj", f"{their}.up_proj"
            mapping |= map_module(ours, f"{our}.attention.norm", f"{their}.attn_norm")
            mapping |= map_module(ours, f"{our}.attention.body.qkv", *qkv, rows=qkv_rows(spec))
            mapping |= map_module(ours, f"{our}.attention.body.out", f"{their}.attn_out")
            mapping |= map_module(ours, f"{our}.mlp.norm", f"{their}.ff_norm")
            mapping |= map_module(ours, f"{our}.mlp.body.up", *gate_and_up)
            mapping |= map_module(ours, f"{our}.mlp.body.out", f"{their}.ff_out")
        return {f"model.transformer.{name}": target for name, target in mapping.items()}


@register_class
@dataclass(frozen=True)
class LLaDAMoE(Llama):
    """LLaDA with softmax-routed experts. Its `model_type` is LLaDA's, and its keys are not."""

    name = "llada_moe"
    architectures = ("LLaDAMoEModel", "LLaDAMoEModelLM")
    attention = "full"
    mlp_width_key = "dense_intermediate_size"
    default_mask_token_id = 156_895
    decoding_defaults: ClassVar = {"temperature": 0.0, "sampler": "confidence"}

    def variant_fields(self, source: SourceConfig, head_width: int) -> dict[str, Any]:
        source.require(clip_qkv=None, moe_router_enable_expert_bias=False)
        has_experts = check("moe_layer_freq", source["moe_layer_freq"], list[Index])
        if len(has_experts) != source["num_hidden_layers"]:
            raise MercuryError("moe_layer_freq must have an entry for each layer")
        shared_width = source.get("shared_expert_intermediate_size")
        moe = MoEConfig(
            experts=source.positive_int("num_experts"),
            active=source.positive_int("num_experts_per_tok"),
            expert_width=source.positive_int("expert_intermediate_size"),
            shared=int(shared_width is not None),
            shared_width=shared_width,
            normalises_weights=False,  # Its code ignores `norm_topk_prob`.
            other_dense_layers=tuple(index for index, x in enumerate(has_experts) if not x),
        )
        return super().variant_fields(source, head_width) | {
            "moe": moe if any(has_experts) else None,
            "qk_norm": source.get("qk_layernorm") or False,
        }

    def map_feed_forward(self, spec: LayerSpec, ours: Tensors, our: str, their: str) -> TensorMap:
        shared = map_swiglu(ours, f"{our}.shared", f"{their.removesuffix('mlp')}shared_expert")
        return super().map_feed_forward(spec, ours, our, their) | shared


@register_class
@dataclass(frozen=True)
class LLaDA2(Llama):
    """A block diffusion model with sigmoid-routed experts, which rotates part of each head."""

    name = "llada2_moe"
    attention = "block"
    embedding_name = "word_embeddings"
    decoding_defaults: ClassVar = {"temperature": 0.0, "threshold": 0.95}

    def checkpoint_config(
        self, source: SourceConfig, mask_token_id: int | None
    ) -> CheckpointConfig:
        config = super().checkpoint_config(source, mask_token_id)
        if not _NAME_OF_EDITING_MODEL.search(source.checkpoint_name):
            return config
        decoding = config.decoding | {"editing_threshold": _EDITING_THRESHOLD}
        return dataclasses.replace(config, decoding=decoding)

    def variant_fields(self, source: SourceConfig, head_width: int) -> dict[str, Any]:
        source.require(
            score_function="sigmoid",
            norm_topk_prob=True,
            moe_router_enable_expert_bias=True,
            use_rmsnorm=True,
            norm_head=False,
            norm_softmax=False,
            using_split_qkv_in_self_attention=False,
            num_nextn_predict_layers=0,
            expert_capacity=None,  # LLaDA2.2 first chooses the experts of a whole block.
        )
        rotated_fraction = rope_parameters(source).get("partial_rotary_factor", 1)
        rotated_fraction = check("partial_rotary_factor", rotated_fraction, Positive)
        moe = _moe_config(source)
        return {
            "moe": moe if moe.dense_layers < source["num_hidden_layers"] else None,
            "rope_width": int(head_width * rotated_fraction),
            "qk_norm": source.get("use_qk_norm", True),
            "qkv_bias": source.get("use_qkv_bias", False),
            "out_bias": source.get("use_bias", False),
        }

    def map_attention(
        self, spec: LayerSpec, ours: Tensors, our: str, their_layer: str
    ) -> TensorMap:
        their = f"{their_layer}.attention"
        return (
            map_module(ours, f"{our}.qkv", f"{their}.query_key_value")
            | map_module(ours, f"{our}.out", f"{their}.dense")
            | map_module(ours, f"{our}.query_norm", f"{their}.query_layernorm")
            | map_module(ours, f"{our}.key_norm", f"{their}.key_layernorm")
        )

    def map_feed_forward(self, spec: LayerSpec, ours: Tensors, our: str, their: str) -> TensorMap:
        mapping = super().map_feed_forward(spec, ours, our, their)
        if spec.moe is not None:
            mapping |= map_swiglu(ours, f"{our}.shared", f"{their}.shared_experts")
            mapping[f"{their}.gate.expert_bias"] = ours[f"{our}.router.bias"]
        return mapping


def _moe_config(source: SourceConfig) -> MoEConfig:
    dense_layers = source.get("first_k_dense_replace") or 0
    groups = source.positive_int("n_group", 1)
    return MoEConfig(
        experts=source.positive_int("num_experts"),
        active=source.positive_int("num_experts_per_tok"),
        expert_width=source.positive_int("moe_intermediate_size"),
        shared=source.get("num_shared_experts") or 0,
        dense_layers=check("first_k_dense_replace", dense_layers, Index),
        router="sigmoid",
        groups=groups,
        active_groups=source.positive_int("topk_group", groups),
        routed_scale=source.get("routed_scaling_factor", 1),
    )
