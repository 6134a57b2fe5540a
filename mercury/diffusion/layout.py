"""Lay documents out as the two streams that train in one pass.

The clean stream is the document. The noisy stream is a second copy of its targets, cut into blocks
that start where the targets do, just as decoding starts its first block at the end of the prompt.
A row's random numbers come from its own seed, so its noise never depends on its neighbours.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.model.attention import PADDING, Layout

NO_TARGET = -1
_LEAST_FILL = 0.8  # of a batch's longest row, by each of the others


class Document(NamedTuple):
    tokens: np.ndarray
    target: np.ndarray  # bool; never the first token
    # Whether each run of targets ends with an end token. If so, that token fills the rest of the
    # run's last block, since a block cut to fit would tell the model where the answer ends.
    ends: bool = True
    # For whole-sequence objectives: the length to which the end token fills the document.
    canvas: int = 0
    # For a model's own reply: the pass that settled each token. Noise then undoes the latest first.
    order: np.ndarray = np.zeros(0, np.int32)


class Row(NamedTuple):
    documents: Sequence[Document]
    seed: Sequence[int]


class Batch(NamedTuple):
    """Every field is [B, T], except `targets`."""

    tokens: Tensor  # before noise
    layout: Layout
    next_token: Tensor  # NO_TARGET where the clean stream predicts nothing
    noised: Tensor  # the slots that noise may hit
    chance: Tensor  # [B, T, 3] uniform numbers: the block's time, a hit, a replacement
    targets: Tensor  # [B], the tokens that the losses are a likelihood of; no filler counts

    def to(self, device: torch.device | str) -> "Batch":
        layout = Layout(*(field.to(device) for field in self.layout))
        return Batch(self.tokens.to(device), layout, *(field.to(device) for field in self[2:]))

    def row_sums(self, slots: Tensor, values: Tensor) -> Tensor:
        """[B], from `values` at `slots`, which index the flattened batch."""
        rows, width = self.tokens.shape
        return values.new_zeros(rows).index_add(0, slots // width, values)


def predicting_rows(layout: Layout, rows: Tensor, config: DiffusionConfig) -> Tensor:
    """Return the rows whose hidden states predict the noisy tokens at `rows` [N].

    Both index the flattened batch. Under `logit_shift` that is the row before, where there is one.
    """
    if not config.logit_shift:
        return rows
    return rows - (~layout.is_clean & (layout.position > 0)).take(rows).long()


# A slot is a column of these eight numbers while a row is being put together.
_PAD = np.array([0, PADDING, 0, 0, False, NO_TARGET, False, 0])


def make_batches(rows: Sequence[Row], config: DiffusionConfig) -> list[Batch]:
    """`rows` sorted into batches of similar length, so that little work goes to padding."""
    laid_out = [(row, _lay_out(row.documents, config)) for row in rows]
    groups: list[list[tuple[Row, np.ndarray]]] = []
    for row, slots in sorted(laid_out, key=lambda pair: -pair[1].size):
        if not groups or slots.size < _LEAST_FILL * groups[-1][0][1].size:
            groups.append([])
        groups[-1].append((row, slots))
    return [_stack(*zip(*group, strict=True)) for group in groups]


def make_batch(rows: Sequence[Row], config: DiffusionConfig) -> Batch:
    return _stack(rows, [_lay_out(row.documents, config) for row in rows])


def _stack(rows: Sequence[Row], laid_out: Sequence[np.ndarray]) -> Batch:
    width = max(slots.shape[1] for slots in laid_out)
    table = np.tile(_PAD[:, None, None], (1, len(rows), width))
    chance = np.zeros((len(rows), width, 3))
    for index, (row, slots) in enumerate(zip(rows, laid_out, strict=True)):
        table[:, index, : slots.shape[1]] = slots
        chance[index, : slots.shape[1]] = _random_numbers(slots, np.random.default_rng(row.seed))
    tokens, document, position, block, clean, next_token, noised, _ = torch.from_numpy(table)
    targets = [sum(int(document.target.sum()) for document in row.documents) for row in rows]
    layout = Layout(document, position, block, clean.bool())
    return Batch(
        tokens, layout, next_token, noised.bool(), torch.from_numpy(chance), torch.tensor(targets)
    )


def _lay_out(documents: Sequence[Document], config: DiffusionConfig) -> np.ndarray:
    parts = []
    for number, document in enumerate(documents):
        if config.has_clean_stream:
            parts.append(_clean(number, document, config.clean_block_size))
        if config.denoises and config.objective.whole_sequence:
            parts.append(_whole(number, document))
        elif config.denoises:
            edges = np.flatnonzero(np.diff(document.target, append=False)) + 1
            for start, end in edges.reshape(-1, 2):
                first = start - start % config.clean_block_size
                parts.append(_blocks(number, document, first, end, config.block_size))
    return np.concatenate(parts, 1)


def _slots(*fields: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*fields)).astype(np.int64)


def _clean(number: int, document: Document, size: int) -> np.ndarray:
    position = np.arange(len(document.tokens))
    next_token = np.append(np.where(document.target, document.tokens, NO_TARGET)[1:], NO_TARGET)
    return _slots(
        document.tokens, number, position, position - position % size, True, next_token, False, 0
    )


def _blocks(number: int, document: Document, start: int, end: int, size: int) -> np.ndarray:
    filler = (start - end) % size if document.ends else 0
    position = np.arange(start, end + filler)
    return _noisy(number, document, position, end, position - (position - start) % size)


def _whole(number: int, document: Document) -> np.ndarray:
    position = np.arange(max(len(document.tokens), document.canvas))
    return _noisy(number, document, position, len(document.tokens), 0)


def _noisy(
    number: int, document: Document, position: np.ndarray, end: int, block: np.ndarray | int
) -> np.ndarray:
    source = np.minimum(position, end - 1)
    tokens, noised = document.tokens[source], document.target[source]
    order = document.order[source] if len(document.order) else 0
    return _slots(tokens, number, position, block, False, NO_TARGET, noised, order)


def _random_numbers(slots: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One time per block, spread evenly over the row's blocks to lower the variance."""
    _, document, _, block, clean, _, _, order = slots
    noisy = clean == 0
    blocks, member = np.unique(document[noisy] << 32 | block[noisy], return_inverse=True)
    chance = rng.random((slots.shape[1], 3))
    times = (rng.permutation(len(blocks)) + rng.random(len(blocks))) / len(blocks)
    chance[noisy, 0] = times[member]
    if len(ordered := order.nonzero()[0]):  # a block's own numbers, the lowest to the latest token
        own, hit = member[order[noisy] > 0], chance[ordered, 1]
        chance[ordered[np.lexsort((hit, -order[ordered], own))], 1] = hit[np.lexsort((hit, own))]
    return chance
