"""The shape of the backbone."""

from dataclasses import dataclass
from typing import Literal

from mercury.errors import MercuryError
from mercury.schema import Checked, Count, Index, Positive


@dataclass(frozen=True)
class MoEConfig(Checked):
    experts: Count = 128
    active: Count = 2  # per token
    expert_width: Count = 64
    shared: Index = 0  # experts that every token takes
    dense_layers: Index = 0  # the first layers keep a plain MLP
    router: Literal["softmax", "sigmoid"] = "softmax"
    groups: Count = 1
    active_groups: Count = 1  # a token's experts come from this many groups
    routed_scale: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.experts % self.groups:
            raise MercuryError(
                f"model.moe.experts ({self.experts}) must be a multiple of model.moe.groups"
                f" ({self.groups})"
            )
        if self.active_groups > self.groups:
            raise MercuryError(f"model.moe.active_groups exceeds model.moe.groups ({self.groups})")
        if self.active > (reach := self.experts // self.groups * self.active_groups):
            raise MercuryError(
                f"model.moe.active ({self.active}) exceeds the {reach} experts a token can reach"
            )


@dataclass(frozen=True)
class RopeScaling(Checked):
    kind: Literal["linear", "llama3", "yarn"]
    factor: Positive
    original_context: Count
    beta_slow: Positive  # within the original context: pairs below this are slowed in full
    beta_fast: Positive  # and pairs above this not at all
    attention_factor: Positive = 1.0


@dataclass(frozen=True)
class ModelConfig(Checked):
    vocab_size: Count  # rows of the embedding and the head, the mask included
    context_length: Count
    layers: Count = 4
    width: Count = 128
    heads: Count = 4
    kv_heads: Count = 1
    head_width: Count = 32
    mlp_width: Count = 384
    rope_base: Positive = 10_000.0
    norm_eps: Positive = 1e-6
    qk_norm: bool = True
    tie_embeddings: bool = True
    time_conditioning: bool = False
    time_width: Count = 64
    # A learned offset on noisy tokens, for noise that has no mask token to tell the streams apart.
    stream_embedding: bool = False
    moe: MoEConfig | None = None
    quantize: Literal["fp8", "int8"] | None = None  # how the matrices inside the layers are stored
    quantize_head: bool = False  # with int8, the embedding and the head are stored so too
    drafter_rank: Count | None = None  # of the change to each dense matrix that noisy tokens meet

    # Ways in which imported families differ.
    rope_width: Count | None = None  # the leading part of a head that is rotated; None is all
    rope_scaling: RopeScaling | None = None
    norm: Literal["rms", "layer"] = "rms"
    mlp: Literal["swiglu", "gelu"] = "swiglu"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    output_modulation: bool = False  # the time modulates the last norm too
    time_is_zero: bool = False  # the time's layers are there, and always read zero
    logit_soft_cap: Positive | None = None  # logits are squashed by tanh to within this size

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_heads:
            raise MercuryError(
                f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})"
            )
        if self.moe is not None and self.moe.dense_layers >= self.layers:
            raise MercuryError(f"model.moe.dense_layers leaves no experts in {self.layers} layers")
        if (rotated := self.rope_width or self.head_width) % 2 or rotated > self.head_width:
            raise MercuryError(f"RoPE needs an even width within model.head_width, got {rotated}")
        if self.quantize_head and (self.quantize != "int8" or self.head_bias):
            raise MercuryError("model.quantize_head needs quantize=int8 and a head with no bias")
        if self.head_bias and self.tie_embeddings:
            raise MercuryError("a head with a bias cannot be tied to the embedding")
