"""LLaDA, which has OLMo's names, and LLaDA2, a mixture of experts with mostly Llama's."""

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
from mercury.checkpoint.families.llama import Llama, rotated_share
from mercury.checkpoint.tensors import Views
from mercury.model.config import ModelConfig, MoEConfig
from mercury.schema import Index, check


class LLaDA(Family):
    def shape(self, settings: Settings) -> ModelConfig:
        settings.require(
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
        width, heads = settings.count("d_model"), settings.count("n_heads")
        return ModelConfig(
            vocab_size=settings.count("embedding_size", settings.count("vocab_size")),
            context_length=settings.count("max_sequence_length"),
            layers=settings.count("n_layers"),
            width=width,
            heads=heads,
            kv_heads=settings.count("n_kv_heads", heads),
            head_width=width // heads,
            mlp_width=settings.get("mlp_hidden_size") or settings.count("mlp_ratio") * width,
            rope_base=settings.get("rope_theta", 10_000),
            norm_eps=settings.get("rms_norm_eps", 1e-5),
            qk_norm=False,
            qkv_bias=settings.get("include_qkv_bias") or False,
            tie_embeddings=settings["weight_tying"],
        )

    def card(self, settings: Settings, mask_token_id: int | None) -> CheckpointConfig:
        diffusion = masked(mask_token_id)
        return CheckpointConfig(
            self.shape(settings), diffusion, decoding=IN_BLOCKS_OF_32, start_token=False
        )

    def views(self, shape: ModelConfig, ours: Tensors) -> Views:
        views = module(ours, "norm", "ln_f") | {"wte.weight": [ours["embedding"]]}
        if not shape.tie_embeddings:
            views["ff_out.weight"] = [ours["untied_head"]]
        for index in range(shape.layers):
            own, their = f"layers.{index}", f"blocks.{index}"
            qkv = (f"{their}.{part}_proj" for part in "qkv")
            views |= module(ours, f"{own}.attention.norm", f"{their}.attn_norm")
            views |= module(ours, f"{own}.attention.body.qkv", *qkv, sizes=qkv_sizes(shape))
            views |= module(ours, f"{own}.attention.body.out", f"{their}.attn_out")
            views |= module(ours, f"{own}.mlp.norm", f"{their}.ff_norm")
            views |= module(ours, f"{own}.mlp.body.up", f"{their}.ff_proj", f"{their}.up_proj")
            views |= module(ours, f"{own}.mlp.body.out", f"{their}.ff_out")
        return {f"model.transformer.{name}": parts for name, parts in views.items()}


class LLaDA2(Llama):
    embedding = "model.word_embeddings"

    def features(self, settings: Settings, head_width: int) -> dict[str, Any]:
        rope_width = int(head_width * rotated_share(settings))
        settings.require(
            score_function="sigmoid",
            norm_topk_prob=True,
            moe_router_enable_expert_bias=True,
            use_rmsnorm=True,
            norm_head=False,
            norm_softmax=False,
            using_split_qkv_in_self_attention=False,
            num_nextn_predict_layers=0,
        )
        dense = check("first_k_dense_replace", settings.get("first_k_dense_replace") or 0, Index)
        groups = settings.count("n_group", 1)
        moe = MoEConfig(
            experts=settings.count("num_experts"),
            active=settings.count("num_experts_per_tok"),
            expert_width=settings.count("moe_intermediate_size"),
            shared=settings.get("num_shared_experts") or 0,
            dense_layers=dense,
            router="sigmoid",
            groups=groups,
            active_groups=settings.count("topk_group", groups),
            routed_scale=settings.get("routed_scaling_factor", 1),
        )
        return {
            "moe": moe if dense < settings["num_hidden_layers"] else None,
            "rope_width": rope_width,
            "qk_norm": settings.get("use_qk_norm", True),
            "qkv_bias": settings.get("use_qkv_bias", False),
            "out_bias": settings.get("use_bias", False),
        }

    def card(self, settings: Settings, mask_token_id: int | None) -> CheckpointConfig:
        diffusion = masked(mask_token_id, settings.count("block_size", 32))
        return CheckpointConfig(self.shape(settings), diffusion, start_token=False)

    def attention(self, shape: ModelConfig, ours: Tensors, own: str, layer: str) -> Views:
        their = f"{layer}.attention"
        return (
            module(ours, f"{own}.qkv", f"{their}.query_key_value")
            | module(ours, f"{own}.out", f"{their}.dense")
            | module(ours, f"{own}.query_norm", f"{their}.query_layernorm")
            | module(ours, f"{own}.key_norm", f"{their}.key_layernorm")
        )

    def mlp(self, ours: Tensors, own: str, their: str) -> Views:
        if f"{own}.router.weight" not in ours:
            return super().mlp(ours, own, their)
        views = super().mlp(ours, f"{own}.shared", f"{their}.shared_experts")
        views[f"{their}.gate.weight"] = [ours[f"{own}.router.weight"]]
        views[f"{their}.gate.expert_bias"] = [ours[f"{own}.router.bias"]]
        stacks = ours[f"{own}.experts.up.weight"], ours[f"{own}.experts.out.weight"]
        for index, (up, out) in enumerate(zip(*stacks, strict=True)):
            expert = {"one.up.weight": up, "one.out.weight": out}
            views |= super().mlp(expert, "one", f"{their}.experts.{index}")
        return views
