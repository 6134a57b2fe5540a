"""The shape of the backbone."""

from dataclasses import dataclass

from mercury.errors import MercuryError
from mercury.schema import Checked, Count, Positive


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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_heads:
            raise MercuryError(
                f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})"
            )
        if self.head_width % 2:
            raise MercuryError(f"model.head_width must be even for RoPE, got {self.head_width}")
