"""A block drafter: a few layers that guess a target model's next tokens, all in one pass.

It follows DFlash (arXiv:2602.06036). Its input is one noisy block: the newest token of the reply,
and masks after it. It never reads the text before that block. Instead, the outputs of some of the
target's layers are projected to one context vector for each earlier token, and every layer of the
drafter takes further keys and values from those vectors. The embedding and the head are the
target's own.

`BlockDrafterConfig` has several additions to DFlash, which help most when training is short.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mercury.errors import MercuryError
from mercury.kernels import dispatch
from mercury.kernels.matmul import lookup
from mercury.kernels.native import Packed, unpacked
from mercury.kernels.quantised import quantised
from mercury.model.config import ModelConfig
from mercury.model.norm import Norm
from mercury.model.projection import Projection
from mercury.model.rope import Rotate
from mercury.model.transformer import Transformer
from mercury.schema import Checked, Count, Index

# A trained head turns an untrained state of the usual size into confident and wrong predictions.
_INITIAL_OUTPUT_SCALE = 0.3
_ROWS_AT_ONCE = 4096  # of a vocabulary's matrix, when it is converted


@dataclass(frozen=True)
class BlockDrafterConfig(Checked):
    """What a block drafter has besides the `ModelConfig` of its layers. The defaults are DFlash."""

    target_layers: tuple[Index, ...]  # It reads the outputs of these, counted from 0.
    num_target_layers: Count  # The target has this many in all.
    block_size: Count  # The rows of its block, the given token's included.
    mask_token_id: Index  # The embedding of this token stands for a mask.
    # Each row predicts the token after it, so that the given token's row drafts one as well.
    logit_shift: bool = False
    # Each target layer's output is normalised before they are mixed, since their scales differ.
    normalises_features: bool = False
    # Each row's input also has a learnt vector for its place in the block, and a projection of the
    # target's last hidden state, from which the given token was drawn.
    reads_last_hidden: bool = False
    correction_rank: Count | None = None  # See `Correction`.
    vocabulary: tuple[Index, ...] | None = None  # It drafts only these tokens; None is all.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.target_layers or max(self.target_layers) >= self.num_target_layers:
            raise MercuryError(
                f"a block drafter must read some of its target's layers, 0 to"
                f" {self.num_target_layers - 1}; got {list(self.target_layers)}"
            )
        if not self.depth:
            raise MercuryError("a block drafter's block of one row has no mask to fill")

    @property
    def depth(self) -> int:
        """The number of tokens that one block drafts, which its last rows predict."""
        return self.block_size if self.logit_shift else self.block_size - 1


class LayerOutputs:
    """A `tap` for the target's pass, which keeps the outputs of some layers."""

    def __init__(self, layers: Sequence[int]) -> None:
        self._layers = layers
        self._outputs: list[Tensor | None] = []

    def __call__(self, output: Tensor) -> None:
        self._outputs.append(output if len(self._outputs) in self._layers else None)

    def kept(self) -> list[Tensor]:
        """Return the outputs in the order of `layers`."""
        return [cast(Tensor, self._outputs[layer]) for layer in self._layers]


class Correction(nn.Module):
    """Adjusts a row's hidden state once the token before its own has been chosen.

        hidden + up(silu(from_hidden(hidden) + from_token(embedding of the token before)))

    A block's rows are predicted independently, so alone they would mix the words of different
    phrases. This step is cheap enough to take for each node of a draft tree.
    """

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.from_hidden = nn.Linear(width, rank)
        self.from_token = nn.Linear(width, rank, bias=False)
        self.up = nn.Linear(rank, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def token_input(self, embedding: Tensor) -> Tensor:
        """Return [..., rank] for the `embedding` [..., width] of the token before."""
        embedding = embedding.to(self.from_token.weight.dtype)
        return self.from_token(F.rms_norm(embedding, embedding.shape[-1:], eps=1e-6))

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        return hidden + self.up(F.silu(self.from_hidden(hidden) + self.token_input(embedding)))


class CorrectionTables(NamedTuple):
    """With these, a correction adds `to_logits @ silu(from_hidden(hidden) + by_token[token])`.

    They are in host memory, since a tree grows there, with one correction for each of its nodes.
    """

    by_token: Tensor  # [the target's vocabulary, rank]
    to_logits: Tensor  # [the drafter's vocabulary, rank]
    scale: Tensor | None  # of `to_logits`, which is int8 if the head is and the C kernels run


class BlockDrafter(Transformer):
    """The backbone with a context of target states. It needs `borrow` before its first pass."""

    def __init__(self, config: ModelConfig, block: BlockDrafterConfig) -> None:
        super().__init__(config)
        self.block = block
        width = config.width
        self.feature_norms = nn.ModuleList(
            Norm(config, width) if block.normalises_features else nn.Identity()
            for _ in block.target_layers
        )
        self.feature_projections: Any = nn.ModuleList(
            Projection(config, width, width) for _ in block.target_layers
        )
        self.context_norm = Norm(config, width)
        self.place_embedding = self.last_hidden = None
        if block.reads_last_hidden:
            self.place_embedding = nn.Parameter(torch.zeros(block.block_size, width))
            self.last_hidden = Projection(config, width, width)
        rank = block.correction_rank
        self.correction = Correction(width, rank) if rank else None

    def _add_embedding_and_head(self) -> None:
        """Add neither. `borrow` takes the target's, which are not trained or stored here."""

    def initialise_own_weights(self) -> None:
        """Draw the weights that the backbone lacks, and scale its output for a borrowed head."""
        with torch.no_grad():
            self.norm.weight.fill_(_INITIAL_OUTPUT_SCALE)
            for projection in self.feature_projections:
                nn.init.normal_(projection.weight, std=self.config.width**-0.5)
            if self.last_hidden is not None:
                nn.init.zeros_(self.last_hidden.weight)

    def borrow(self, target: Transformer) -> None:
        """Use the embedding of `target`, and those rows of its head that the drafter predicts."""
        self._check_fits(target.config)
        # A prepacked matrix is slow wherever PyTorch reads it, as it does in training.
        take = unpacked if self.training else lambda tensor: tensor
        self.embedding = take(target.embedding.detach())
        self.embedding_scale = target.embedding_scale
        head = target.head
        if self.block.vocabulary is None:
            self.untied_head, self.untied_head_scale = take(head.weight.detach()), head.scale
            if head.scale is None and head.weight.dtype != self.dtype:  # as in training on a GPU
                self.untied_head = self.untied_head.to(self.dtype)
            return
        with torch.no_grad():
            ids = torch.tensor(self.block.vocabulary, device=target.device)
            rows, scale = lookup(head.weight, head.scale, ids, self.dtype).to(self.dtype), None
        if self.config.quantize_head:
            rows, scale = quantised(rows, torch.int8)
        kernels = (
            dispatch.c_kernels() if isinstance(head.weight, Packed) and not self.training else None
        )
        if kernels is not None and kernels.multiplies(rows):
            rows = kernels.pack(rows)
        self.untied_head, self.untied_head_scale = rows, scale

    def _check_fits(self, target: ModelConfig) -> None:
        sizes = {
            "width": (self.config.width, target.width),
            "vocabulary size": (self.config.vocab_size, target.vocab_size),
            "number of layers": (self.block.num_target_layers, target.layers),
        }
        for name, (expected, found) in sizes.items():
            if expected != found:
                raise MercuryError(
                    f"it drafts for a model whose {name} is {expected}, and this one's is {found}"
                )
        if max([self.block.mask_token_id, *(self.block.vocabulary or ())]) >= target.vocab_size:
            raise MercuryError("it names a token that the model does not have")

    def context(self, features: Sequence[Tensor]) -> Tensor:
        """Return [B, T, width], given the output [B, T, width] of each of `block.target_layers`."""
        parts = zip(features, self.feature_norms, self.feature_projections, strict=True)
        projected = (projection(norm(feature)) for feature, norm, projection in parts)
        return self.context_norm(functools.reduce(operator.add, projected))

    def key_and_value(self, layer: int, context: Tensor, rotate: Rotate) -> tuple[Tensor, Tensor]:
        """Return what one of the drafter's layers attends to for the tokens of `context`."""
        return self.layers[layer].attention.body.key_and_value(context, rotate)

    def input_offset(self, place: Tensor, last_hidden: Tensor) -> Tensor | None:
        """Return the backbone's `offset`, for rows at `place` [B, T] within their blocks.

        `last_hidden` [B, T, width] has, in every row, the state that predicted its block's token.
        """
        if self.last_hidden is None or self.place_embedding is None:
            return None
        learnt = lookup(self.place_embedding, None, place, self.dtype)
        return learnt + self.last_hidden(last_hidden.to(learnt.dtype))

    @functools.cached_property
    def correction_tables(self) -> CorrectionTables:
        """The correction, folded into the embedding and the head. This is for decoding."""
        correction, width = self.correction, self.config.width
        assert correction is not None

        def by_rows(
            weight: Tensor, scale: Tensor | None, apply: Callable[[Tensor], Tensor]
        ) -> Tensor:
            ids = torch.arange(len(weight), device=self.device).split(_ROWS_AT_ONCE)
            return torch.cat([apply(lookup(weight, scale, x, self.dtype)).float() for x in ids])

        head, up = self.head, correction.up.weight.detach().float()
        with torch.no_grad():
            by_token = by_rows(self.embedding, self.embedding_scale, correction.token_input)
            to_logits = by_rows(head.weight, head.scale, lambda x: x[:, :width].float() @ up)
        to_logits, scale = to_logits.cpu(), None
        if kernels := dispatch.c_kernels():
            if self.config.quantize_head:
                to_logits, scale = quantised(to_logits, torch.int8)
            if kernels.multiplies(to_logits):
                to_logits = kernels.pack(to_logits)
        return CorrectionTables(by_token.cpu(), to_logits, scale)

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the target's embeddings [..., width] of `tokens` [...]."""
        return lookup(self.embedding, self.embedding_scale, tokens, self.dtype)
