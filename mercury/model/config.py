"""The shape of a model: `ModelConfig` for the whole, and a `LayerSpec` for each layer.

`ModelConfig` is what a user sets and what a checkpoint stores. Code that builds a layer, or sizes
anything by one, reads that layer's spec. So a model whose layers differ, for example in their head
width, needs only another way to derive the specs, in `ModelConfig._layer_spec`.

A new field also needs its key in `mercury.checkpoint.stored_config`.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Literal

from mercury.errors import MercuryError
from mercury.schema import Checked, Count, Index, NonNegative, Positive


@dataclass(frozen=True)
class MoEConfig(Checked):
    """The mixture of experts that takes the place of a layer's dense MLP."""

    experts: Count = 128
    active: Count = 2  # The router sends each token to this many experts.
    expert_width: Count = 64
    shared: Index = 0  # Every token also goes through this many shared experts.
    dense_layers: Index = 0  # This many of the first layers keep a dense MLP.
    router: Literal["softmax", "sigmoid"] = "softmax"
    # The experts form `groups` equal groups, and a token's come from `active_groups` of them.
    groups: Count = 1
    active_groups: Count = 1
    routed_scale: Positive = 1.0  # It multiplies the output of the routed experts.

    # The remaining fields are the ways in which imported families differ.
    # Whether the weights of a token's experts are divided by their sum. None does so if there are
    # several: a single weight would become one, which would leave the router no gradient.
    normalises_weights: bool | None = None
    # The layers with these indices keep a dense MLP too.
    other_dense_layers: tuple[Index, ...] = ()
    shared_width: Count | None = None  # of a shared expert, if it is not `expert_width`
    # As in Gemma 4, the router, the routed experts and the shared ones each normalise their own
    # input, the last two also their output, and each routed expert has a learnt gain.
    own_norms: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.experts % self.groups:
            raise MercuryError(
                f"model.moe.experts ({self.experts}) must be a multiple of model.moe.groups"
                f" ({self.groups})"
            )
        if self.active_groups > self.groups:
            raise MercuryError(f"model.moe.active_groups exceeds model.moe.groups ({self.groups})")
        if self.own_norms and not self.shared:
            raise MercuryError("model.moe.own_norms needs a shared expert")
        reachable = self.experts // self.groups * self.active_groups
        if self.active > reachable:
            raise MercuryError(
                f"model.moe.active ({self.active}) exceeds the {reachable} experts"
                " a token can reach"
            )

    @property
    def normalises(self) -> bool:
        return self.active > 1 if self.normalises_weights is None else self.normalises_weights

    @property
    def fused_shared_width(self) -> int:
        """The hidden width of the one MLP that holds all shared experts."""
        return self.shared * (self.shared_width or self.expert_width)

    def is_in_layer(self, index: int) -> bool:
        return index >= self.dense_layers and index not in self.other_dense_layers


@dataclass(frozen=True)
class RopeScaling(Checked):
    """How RoPE is stretched to a context that is `factor` times as long as `original_context`.

    A pair of dimensions that turns fewer than `beta_slow` times within the original context has its
    frequency divided by `factor`. One that turns more than `beta_fast` times keeps its frequency.
    Linear scaling divides every frequency, and reads neither bound.
    """

    kind: Literal["linear", "llama3", "yarn"]
    factor: Positive
    original_context: Count
    beta_slow: Positive
    beta_fast: Positive
    attention_factor: Positive = 1.0  # It multiplies the rotated queries and keys.
    # As in Llama 4, the query at position p is multiplied by
    # 1 + query_growth * ln(1 + floor(p / original_context)).
    query_growth: NonNegative = 0.0


@dataclass(frozen=True)
class GlobalAttention(Checked):
    """The attention of `ModelConfig.global_layers`, where it has another shape than the others'."""

    kv_heads: Count
    head_width: Count
    rope_base: Positive
    turning_pairs: Index  # RoPE turns only this many of a head's pairs, which are the fastest.
    keys_are_values: bool  # One projection gives both.


@dataclass(frozen=True)
class RopeSpec:
    """The rotary position embedding of a layer. Layers with equal specs share one rotation."""

    head_width: int
    rotated_width: int  # This many leading dimensions of a head are rotated.
    base: float
    scaling: RopeScaling | None
    turning_pairs: int | None = None  # The pairs after these have a frequency of zero.


@dataclass(frozen=True)
class LayerSpec:
    """The shape of one layer."""

    heads: int
    kv_heads: int
    head_width: int
    rope: RopeSpec
    mlp_width: int  # This is the hidden width of the dense MLP, which a layer of experts lacks.
    moe: MoEConfig | None  # It is None in a layer that has a dense MLP.
    window: int | None = None  # This is the length of its sliding window, if it has one.
    keys_are_values: bool = False

    @property
    def qkv_heads(self) -> list[int]:
        """The numbers of query, key and value heads."""
        return [self.heads, self.kv_heads, self.kv_heads]

    @property
    def projected_heads(self) -> list[int]:
        """Those of `qkv_heads` that the fused projection computes, in its order."""
        return self.qkv_heads[:2] if self.keys_are_values else self.qkv_heads


@dataclass(frozen=True)
class ModelConfig(Checked):
    """The architecture of a model. The defaults are a small Qwen3 with a tied embedding."""

    vocab_size: Count  # The embedding and the head have this many rows, the mask token's included.
    context_length: Count
    layers: Count = 4
    width: Count = 128
    heads: Count = 4
    kv_heads: Count = 1
    head_width: Count = 32
    mlp_width: Count = 384
    rope_base: Positive = 10_000.0
    norm_eps: Positive = 1e-6
    qk_norm: bool = True  # Each head's queries and keys are normalised before RoPE.
    tie_embeddings: bool = True
    time_conditioning: bool = False  # The noise level modulates every layer.
    time_width: Count = 64
    # A learnt vector is added to noisy tokens. Noise that has no mask token needs it, since nothing
    # else tells the two streams apart.
    stream_embedding: bool = False
    moe: MoEConfig | None = None
    quantize: Literal["fp8", "int8"] | None = None  # It applies to the matrices inside the layers.
    quantize_head: bool = False  # The embedding and the head are stored as int8 too.
    # Each dense matrix has a low-rank change of this rank, which applies to noisy tokens alone.
    drafter_rank: Count | None = None
    # A token attends to its own block, and to the `sliding_window` - 1 tokens before that block.
    sliding_window: Count | None = None
    global_layers: tuple[Index, ...] = ()  # The layers with these indices have no window.
    self_conditioning: bool = False  # A noisy token also reads the previous pass's prediction.

    # The remaining fields are the ways in which imported families differ.
    rope_width: Count | None = None  # RoPE rotates this many dimensions of a head; None is all.
    rope_scaling: RopeScaling | None = None
    norm: Literal["rms", "layer"] = "rms"
    mlp: Literal["swiglu", "geglu", "gelu"] = "swiglu"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    output_modulation: bool = False  # The noise level also modulates the last norm.
    time_is_zero: bool = False  # The time conditioning is there, but always reads a level of zero.
    logit_soft_cap: Positive | None = None  # Logits become cap * tanh(logits / cap).
    global_attention: GlobalAttention | None = None
    scales_embedding: bool = False  # Embeddings are multiplied by sqrt(width).
    scales_attention: bool = True  # Attention's logits are divided by sqrt(head_width).
    value_norm: bool = False  # Each head's values are normalised, with no gain.
    noisy_input_norm: bool = False  # So is a noisy token's embedding, after self-conditioning.
    post_norms: bool = False  # Each residual branch also normalises its output.
    layer_gains: bool = False  # A layer's output is multiplied by a learnt number for each stream.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_heads:
            raise MercuryError(
                f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})"
            )
        if self.moe is not None and not any(map(self.moe.is_in_layer, range(self.layers))):
            raise MercuryError(f"model.moe.dense_layers leaves no experts in {self.layers} layers")
        rotated_width = self.rope_width or self.head_width
        if rotated_width % 2 or rotated_width > self.head_width:
            raise MercuryError(
                f"RoPE needs an even width within model.head_width, got {rotated_width}"
            )
        if self.global_layers and max(self.global_layers) >= self.layers:
            raise MercuryError(f"model.global_layers must be below model.layers ({self.layers})")
        if self.global_layers and not (self.sliding_window or self.global_attention):
            raise MercuryError("model.global_layers has no effect without model.sliding_window")
        if self.global_attention and self.heads % self.global_attention.kv_heads:
            raise MercuryError("model.heads must be a multiple of the global layers' kv_heads")
        if self.quantize_head and (self.quantize != "int8" or self.head_bias):
            raise MercuryError("model.quantize_head needs quantize=int8 and a head with no bias")
        if self.head_bias and self.tie_embeddings:
            raise MercuryError("a head with a bias cannot be tied to the embedding")

    @functools.cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        """The spec of each layer, from the first to the last. Specs are derived, never stored."""
        return tuple(self._layer_spec(index) for index in range(self.layers))

    @functools.cached_property
    def rope_specs(self) -> tuple[RopeSpec, ...]:
        """The distinct rotary embeddings of the layers."""
        return tuple(dict.fromkeys(spec.rope for spec in self.layer_specs))

    @property
    def num_expert_layers(self) -> int:
        return sum(spec.moe is not None for spec in self.layer_specs)

    def _layer_spec(self, index: int) -> LayerSpec:
        has_experts = self.moe is not None and self.moe.is_in_layer(index)
        is_global = index in self.global_layers
        spec = LayerSpec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_width=self.head_width,
            rope=RopeSpec(
                head_width=self.head_width,
                rotated_width=self.rope_width or self.head_width,
                base=self.rope_base,
                scaling=self.rope_scaling,
            ),
            mlp_width=self.mlp_width,
            moe=self.moe if has_experts else None,
            window=None if is_global else self.sliding_window,
        )
        shape = self.global_attention
        if shape is None or not is_global:
            return spec
        return dataclasses.replace(
            spec,
            kv_heads=shape.kv_heads,
            head_width=shape.head_width,
            rope=RopeSpec(
                shape.head_width, shape.head_width, shape.rope_base, None, shape.turning_pairs
            ),
            keys_are_values=shape.keys_are_values,
        )
