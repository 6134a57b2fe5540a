"""A block drafter's training pass and its loss.

One pass denoises every block of a row. Each block is all masks after its anchor, as in decoding,
and attends to itself and to the target's states before the anchor. The loss is the cross-entropy
against the target's own distribution, within the drafter's vocabulary.

Shapes: B rows of T tokens have A blocks each, and a block has S rows. The last D of those predict.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.diffusion.loss_output import LossOutput
from mercury.kernels.head_loss import HeadTerm
from mercury.model.attention import PADDING, Layout
from mercury.model.block_drafter import BlockDrafter
from mercury.model.head import Head
from mercury.model.rope import rotation
from mercury.model.transformer import Transformer
from mercury.training.block_drafter.batches import NO_ANCHOR, DrafterBatch

# A token counts only if all before it in its block are right, so each weighs less than the last.
_DEPTH_DECAY = 0.8
_NOT_DRAFTED = -1


class Drafts(NamedTuple):
    """The predictions of all blocks, each given the reply's own token before it."""

    hidden: Tensor  # [B, A, D, width]
    exists: Tensor  # [B, A, D]: whether the reply has a token there
    label: Tensor  # [B, A, D]: that token's row in the drafter's head, or _NOT_DRAFTED
    target_hidden: Tensor  # [B, A, D, width]: the target's state that predicted that token
    layout: Layout


def draft_all_blocks(drafter: BlockDrafter, batch: DrafterBatch) -> Drafts:
    """Run the drafter on every block of `batch`, which has its states."""
    assert batch.states is not None
    block, tokens = drafter.block, batch.tokens
    *features, last_hidden = batch.states.to(drafter.dtype).unbind(2)
    place = torch.arange(block.block_size, device=tokens.device)
    has_block = batch.anchors != NO_ANCHOR
    anchor = batch.anchors.clamp(min=1)[..., None]
    row = torch.arange(len(tokens), device=tokens.device)[:, None, None]

    def flat(values: Tensor) -> Tensor:
        """Return [B, A * S, ...] for values that broadcast to [B, A, S, ...]."""
        return values.expand(*has_block.shape, len(place), *values.shape[3:]).flatten(1, 2)

    layout = Layout(
        document=flat(torch.where(has_block[..., None], row, PADDING)),
        position=flat(anchor + place),
        block_start=flat(anchor),
        is_clean=flat(torch.zeros_like(anchor, dtype=torch.bool)),
    )
    context = drafter.context(features)
    context_position = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    rotate = rotation(context_position, drafter.config.layer_specs[0].rope, context.dtype)
    is_later = context_position[:, None] >= anchor

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # The context's keys are made inside the layer's call, where sharded weights are whole.
        of_context = drafter.key_and_value(layer, context, rotate)
        return _block_attention(query, key, value, *of_context, is_later)

    given = flat(torch.where(place == 0, tokens[row, anchor], block.mask_token_id))
    offset = drafter.input_offset(flat(place[None, None]), flat(last_hidden[row, anchor - 1]))
    hidden = drafter(given, layout, attend=attend, offset=offset)
    hidden = hidden.unflatten(1, (-1, len(place)))[:, :, -block.depth :]

    predicted = anchor + 1 + place[: block.depth]
    exists = has_block[..., None] & (predicted < batch.lengths[row])
    predicted = predicted.clamp(max=tokens.shape[1] - 1)
    if drafter.correction is not None:
        hidden = drafter.correction(hidden, drafter.embed(tokens[row, predicted - 1]))
    label = tokens[row, predicted]
    if block.vocabulary is not None:
        label = _head_rows(block.vocabulary, drafter.config.vocab_size, tokens.device)[label]
    return Drafts(hidden, exists, label, last_hidden[row, predicted - 1], layout)


def _block_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    context_key: Tensor,
    context_value: Tensor,
    is_later: Tensor,
) -> Tensor:
    """Return `Attend`'s result for blocks that see themselves and their context.

    `is_later` [B, A, T] marks the context that a block must not see. Scoring each block against
    its own keys alone avoids a mask over all pairs of blocks, which would be nearly all hidden.
    """
    num_blocks, context_length = is_later.shape[1:]
    # The indices are batch, block, query row, key row, KV head, its query heads, and width.
    key, value = (x.unflatten(1, (num_blocks, -1)) for x in (key, value))
    scaled = query.unflatten(1, (num_blocks, -1)).unflatten(3, (key.shape[3], -1))
    scaled = scaled * query.shape[-1] ** -0.5
    to_context = torch.einsum("baqhgd,bkhd->bhaqgk", scaled, context_key)
    to_context = to_context.masked_fill(is_later[:, None, :, None, None], -torch.inf)
    to_block = torch.einsum("baqhgd,bakhd->bhaqgk", scaled, key)
    weights = torch.cat([to_context, to_block], -1).softmax(-1).to(value.dtype)
    out = torch.einsum("bhaqgk,bkhd->baqhgd", weights[..., :context_length], context_value)
    out = out + torch.einsum("bhaqgk,bakhd->baqhgd", weights[..., context_length:], value)
    return out.reshape(query.shape)


@functools.lru_cache(maxsize=1)
def _head_rows(vocabulary: tuple[int, ...], vocab_size: int, device: torch.device) -> Tensor:
    """Return [vocab_size]: each token's row in the drafter's head."""
    rows = torch.full((vocab_size,), _NOT_DRAFTED)
    rows[list(vocabulary)] = torch.arange(len(vocabulary))
    return rows.to(device)


class DrafterObjective:
    """The loss of a block drafter, as the Lightning module calls it. Its targets are the blocks."""

    def __init__(self, label_temperature: float) -> None:
        self._label_temperature = label_temperature

    def loss(self, model: Transformer, batch: DrafterBatch, observer: object = None) -> LossOutput:
        assert isinstance(model, BlockDrafter)
        drafts, head = draft_all_blocks(model, batch), model.head
        is_learnt = drafts.exists & (drafts.label != _NOT_DRAFTED)
        depth = is_learnt.nonzero()[:, 2]
        weights = _DEPTH_DECAY ** torch.arange(model.block.depth, device=depth.device).double()
        weight = (weights / weights.sum())[depth]
        inputs = drafts.label[is_learnt], drafts.target_hidden[is_learnt]
        term = HeadTerm(functools.partial(self._cross_entropy, head), weight, inputs)
        total, (nats,) = head.loss(drafts.hidden[is_learnt], [term])

        num_blocks = (batch.anchors != NO_ANCHOR).sum(1)
        # A batch of empty replies has no block, and a step must still report a loss.
        metrics = {"loss": torch.stack([total.detach(), num_blocks.sum().clamp(min=1).to(total)])}
        for index in range(model.block.depth):
            at_depth = depth == index
            sums = [(nats * at_depth).sum(), at_depth.sum().to(nats)]
            metrics[f"loss_token_{index + 1}"] = torch.stack(sums)
        return LossOutput(
            total=total[None],
            terms={},
            metrics=metrics,
            num_targets=num_blocks,
            num_predictions=num_blocks.new_tensor([len(depth)]),
            layouts=[drafts.layout],
        )

    def _cross_entropy(self, head: Head, logits: Tensor, label: Tensor, state: Tensor) -> Tensor:
        if not self._label_temperature:
            return F.cross_entropy(logits, label, reduction="none")
        with torch.no_grad():
            wanted = (head.logits(state).float() / self._label_temperature).softmax(1)
        return F.cross_entropy(logits, wanted, reduction="none")
