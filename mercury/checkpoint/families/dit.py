"""MDLM, BD3-LM and SEDD, which are diffusion transformers (DiT): LayerNorm, GELU, modulation."""

from dataclasses import dataclass
from typing import ClassVar

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.families.family import (
    Attention,
    Family,
    TensorMap,
    Tensors,
    map_module,
    masked_diffusion,
)
from mercury.checkpoint.families.source_config import SourceConfig
from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.diffusion.schedules import Geometric, LogLinear, Schedule
from mercury.model.config import ModelConfig
from mercury.registry import register_class

_GPT2_VOCAB_SIZE = 50_257
_GPT2_END_TOKEN_ID = 50_256
_DECODING = {"refinement_steps": 1024}  # Both papers sample in about a thousand steps.


class _DiT(Family):
    """The tensors and the tokenizer that these families share."""

    attention: ClassVar[Attention] = "full"
    tensor_prefix: ClassVar[str] = ""
    unused_tensors: ClassVar[tuple[str, ...]] = ("rotary_emb.", "backbone.rotary_emb.")

    def default_tokenizer(self, model: ModelConfig) -> str | None:
        return "openai-community/gpt2" if _has_gpt2_vocabulary(model) else None

    def map_tensors(self, model: ModelConfig, ours: Tensors) -> TensorMap:
        mapping: TensorMap = {
            "vocab_embed.embedding": ours["embedding"],
            # Mercury keeps a head's bias as one more column of its matrix.
            "output_layer.linear.weight": ours["untied_head"][:, : model.width],
            "output_layer.linear.bias": ours["untied_head"][:, model.width],
            **map_module(ours, "norm", "output_layer.norm_final"),
            **map_module(ours, "modulation", "output_layer.adaLN_modulation"),
            **map_module(ours, "time.first", "sigma_map.mlp.0"),
            **map_module(ours, "time.second", "sigma_map.mlp.2"),
        }
        for index in range(model.layers):
            our = f"layers.{index}"
            their = f"blocks.{index}"
            mapping |= map_module(ours, f"{our}.attention.norm", f"{their}.norm1")
            mapping |= map_module(ours, f"{our}.attention.body.qkv", f"{their}.attn_qkv")
            mapping |= map_module(ours, f"{our}.attention.body.out", f"{their}.attn_out")
            mapping |= map_module(ours, f"{our}.mlp.norm", f"{their}.norm2")
            mapping |= map_module(ours, f"{our}.mlp.body.up", f"{their}.mlp.0")
            mapping |= map_module(ours, f"{our}.mlp.body.out", f"{their}.mlp.2")
            # One stored matrix modulates both branches of a layer.
            for parameter in ("weight", "bias"):
                mapping[f"{their}.adaLN_modulation.{parameter}"] = [
                    ours[f"{our}.attention.modulation.{parameter}"],
                    ours[f"{our}.mlp.modulation.{parameter}"],
                ]
        return {self.tensor_prefix + name: target for name, target in mapping.items()}


@register_class
@dataclass(frozen=True)
class MDLM(_DiT):
    """A masked diffusion model whose last token is the mask."""

    name = "mdlm"
    tensor_prefix = "backbone."

    def model_config(self, source: SourceConfig) -> ModelConfig:
        return _dit_config(
            source,
            vocab_size=source.positive_int("vocab_size"),
            context_length=source.positive_int("model_length"),
            width=source.positive_int("hidden_dim"),
            time_is_zero=not source.get("time_conditioning", False),
        )

    def checkpoint_config(
        self, source: SourceConfig, mask_token_id: int | None
    ) -> CheckpointConfig:
        model = self.model_config(source)
        diffusion = masked_diffusion(model.vocab_size - 1)
        return CheckpointConfig(model, diffusion, _end_token_ids(model), decoding=dict(_DECODING))


@register_class
@dataclass(frozen=True)
class BD3LM(MDLM):
    """MDLM with block-causal attention."""

    name = "bd3lm"
    attention = "block"
    # Training narrows its range of noise levels, and keeps the two ends beside the weights.
    unused_tensors = (*MDLM.unused_tensors, "sampling_eps_min", "sampling_eps_max")

    def model_config(self, source: SourceConfig) -> ModelConfig:
        source.require(adaln=True, cross_attn=True, causal=False, time_conditioning=False)
        return super().model_config(source)

    def checkpoint_config(
        self, source: SourceConfig, mask_token_id: int | None
    ) -> CheckpointConfig:
        model, block_size = self.model_config(source), source.positive_int("block_size")
        diffusion = masked_diffusion(model.vocab_size - 1, block_size)
        decoding = {"sampler": "first_hitting", "temperature": 1.0, "top_p": 0.9}
        decoding["refinement_steps"] = block_size
        return CheckpointConfig(model, diffusion, _end_token_ids(model), decoding=decoding)


@register_class
@dataclass(frozen=True)
class SEDD(_DiT):
    """A model of free scores, with absorbing or uniform noise. Its config calls that the graph."""

    name = "sedd"

    def model_config(self, source: SourceConfig) -> ModelConfig:
        sizes = source.section("model")
        graph = source.section("graph")
        graph.require(type=("absorb", "uniform"))
        is_absorbing = graph["type"] == "absorb"
        # Mercury's free scores are relative to 1 / (e^sigma - 1) under absorbing noise, and under
        # uniform noise they are not. A checkpoint that lacks the key did not scale its scores.
        scaling = SourceConfig(scale_by_sigma=sizes.get("scale_by_sigma", False))
        scaling.require(scale_by_sigma=is_absorbing)
        num_tokens = source.positive_int("tokens")
        return _dit_config(
            sizes,
            vocab_size=num_tokens + 1 if is_absorbing else num_tokens,
            context_length=sizes.positive_int("length"),
            width=sizes.positive_int("hidden_size"),
            time_is_zero=False,
        )

    def checkpoint_config(
        self, source: SourceConfig, mask_token_id: int | None
    ) -> CheckpointConfig:
        model = self.model_config(source)
        noise = source.section("noise")
        noise.require(type=("loglinear", "geometric"))
        schedule: Schedule = LogLinear()
        if noise["type"] == "geometric":
            schedule = Geometric(noise["sigma_min"], noise["sigma_max"])
        is_absorbing = source["graph"]["type"] == "absorb"
        diffusion = DiffusionConfig(
            noise="absorbing" if is_absorbing else "uniform",
            mask_token_id=source["tokens"] if is_absorbing else None,
            schedule=schedule,
            objective=ObjectiveConfig(next_token_weight=0, scores="free", whole_sequence=True),
        )
        return CheckpointConfig(model, diffusion, _end_token_ids(model), decoding=dict(_DECODING))


def _dit_config(
    source: SourceConfig, *, vocab_size: int, context_length: int, width: int, time_is_zero: bool
) -> ModelConfig:
    """Return the architecture. The keywords are what the families store under other keys."""
    heads = source.positive_int("n_heads")
    return ModelConfig(
        vocab_size=vocab_size,
        context_length=context_length,
        layers=source.positive_int("n_blocks"),
        width=width,
        heads=heads,
        kv_heads=heads,
        head_width=width // heads,
        mlp_width=4 * width,
        norm_eps=1e-5,
        qk_norm=False,
        tie_embeddings=False,
        time_conditioning=True,
        time_width=source.positive_int("cond_dim"),
        norm="layer",
        mlp="gelu",
        mlp_bias=True,
        head_bias=True,
        output_modulation=True,
        time_is_zero=time_is_zero,
    )


def _has_gpt2_vocabulary(model: ModelConfig) -> bool:
    """Return whether the vocabulary has the size of GPT-2's, with or without a mask token."""
    return model.vocab_size in (_GPT2_VOCAB_SIZE, _GPT2_VOCAB_SIZE + 1)


def _end_token_ids(model: ModelConfig) -> tuple[int, ...]:
    return (_GPT2_END_TOKEN_ID,) if _has_gpt2_vocabulary(model) else ()
