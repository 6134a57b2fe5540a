"""Lay documents out as the two streams that train in one forward pass.

The clean stream is the document itself. The noisy stream is a second copy of its targets, cut into
blocks. The blocks start where the targets do, just as decoding starts its first block at the end of
the prompt. For a prompt `p q`, a reply `a b c` with its end token `E`, and blocks of 3, a row is

    tokens       p q a b c E   a b c   E E E
    is_clean     1 1 1 1 1 1   0 0 0   0 0 0
    position     0 1 2 3 4 5   2 3 4   5 6 7
    block_start  0 1 2 3 4 5   2 2 2   5 5 5

The last two `E` are filler: end tokens that complete the block. They are scored, but are not
counted in `num_targets`. Noise hits a token when it masks or replaces it.

No noise is applied here, but its random numbers are drawn. They come from each row's seed, so a
row's noise never depends on the rest of its batch. Shapes: B is rows, and T is a row's length with
both streams, which is up to about twice `data.max_length`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.model.attention import PADDING, Layout

NO_TARGET = -1
REPEAT_LAST = -1
_MIN_FILL = 0.8  # A row shares a batch only if it has this fraction of the longest row's length.
_POSITION_BITS = 24
_DOCUMENT_BITS = 20

Item = TypeVar("Item")


class Document(NamedTuple):
    """A sequence of tokens that attends to no other. The fields name a stored corpus's columns."""

    tokens: np.ndarray
    # This is true for each token that is learnt, which the first token never is.
    target: np.ndarray
    # Whether each run of targets ends with an end token. If so, filler completes the run's last
    # block, since a block cut to fit would tell the model where the reply ends.
    ends: bool = True
    # A whole-sequence objective adds filler up to this length, which includes the prompt. It is 0
    # for a text, and above 0 for a prompt with its reply.
    canvas: int = 0
    # For a teacher's reply, this is the pass that unmasked each token. Noise hits the latest first.
    order: np.ndarray = np.zeros(0, np.int32)
    # The token of the filler. A chat's turn may end with one token, and be padded with another.
    filler: int = REPEAT_LAST
    # This many of the targets are learnt, but are not tokens that a likelihood is divided by.
    uncounted: int = 0
    # Whether it is a stretch of joined texts, which may therefore be cut anywhere.
    joined: bool = False

    @property
    def num_targets(self) -> int:
        return int(self.target.sum()) - self.uncounted


class Row(NamedTuple):
    """The documents that are packed into one row of a batch, and the seed of their noise."""

    documents: Sequence[Document]
    seed: Sequence[int]
    # The rows that differ only in `stratum`, from 0 to `num_strata` - 1, spread each block's times
    # evenly and mask different tokens. Their mean varies less than that of independent draws.
    stratum: int = 0
    num_strata: int = 1


def noise_seed(seed: int, epoch: int, row: int) -> tuple[int, int, int]:
    """Return the seed of the noise that the `row`-th row of a corpus gets in `epoch`."""
    return seed, epoch, row


class Uniforms(NamedTuple):
    """The random numbers from which noise is made. Each is float64 [B, T], uniform in [0, 1)."""

    time: Tensor  # chooses the time, and is the same throughout a block
    hit: Tensor  # decides whether noise hits the position
    replacement: Tensor  # chooses the token that uniform noise puts there


class Batch(NamedTuple):
    """Rows that are laid out and padded to one length. Tensors are [B, T] unless noted."""

    tokens: Tensor  # before any noise
    layout: Layout
    next_token: Tensor  # what the clean stream predicts at each position, or NO_TARGET
    can_be_hit: Tensor  # true for the noisy stream's targets and filler, and not for a prompt
    is_filler: Tensor
    uniforms: Uniforms
    num_targets: Tensor  # [B]: the tokens that the losses are a likelihood of, without filler

    def to(self, device: torch.device | str) -> "Batch":
        return self._map(lambda tensor: tensor.to(device))

    def repeat(self, copies: int) -> "Batch":
        """Return a batch of `copies` * B rows, which holds this one that many times in turn."""
        return self if copies == 1 else self._map(lambda tensor: torch.cat([tensor] * copies))

    def row_sums(self, indices: Tensor, values: Tensor) -> Tensor:
        """Sum `values` [N] by row, to [B]. Their `indices` [N] are into the flattened batch."""
        num_rows, length = self.tokens.shape
        return values.new_zeros(num_rows).index_add(0, indices // length, values)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(
            tokens=function(self.tokens),
            layout=Layout(*map(function, self.layout)),
            next_token=function(self.next_token),
            can_be_hit=function(self.can_be_hit),
            is_filler=function(self.is_filler),
            uniforms=Uniforms(*map(function, self.uniforms)),
            num_targets=function(self.num_targets),
        )


def flat_indices(is_chosen: Tensor) -> Tensor:
    """Return the indices [N] into the flattened batch at which `is_chosen` [B, T] is true."""
    return is_chosen.flatten().nonzero()[:, 0]


def position_keys(document: Tensor, position: Tensor) -> Tensor:
    """Return integers [B, T] that identify a row, a document and a position, and sort as those."""
    row = torch.arange(len(document), device=document.device)[:, None]
    return (row << _DOCUMENT_BITS | document) << _POSITION_BITS | position


def predicting_indices(layout: Layout, indices: Tensor, config: DiffusionConfig) -> Tensor:
    """Return the tokens whose hidden states predict the noisy tokens at `indices` [N].

    Both index the flattened batch. Under `logit_shift` it is the token before, where there is one.
    Before a noisy block lies another block with noise of its own, or another document. So a block's
    first token is predicted by the last token of the previous clean block, which cannot see it.
    """
    if not config.logit_shift:
        return indices
    is_shifted = (~layout.is_clean & (layout.position > 0)).take(indices)
    shifted = indices - is_shifted.long()
    if not config.block_causal:
        return shifted
    keys, clean = position_keys(layout.document, layout.position), flat_indices(layout.is_clean)
    in_clean_stream = clean[
        torch.searchsorted(keys.take(clean), keys.take(indices) - 1).clamp(max=len(clean) - 1)
    ]
    starts_block = (layout.position == layout.block_start).take(indices)
    return torch.where(is_shifted & starts_block, in_clean_stream, shifted)


# While a row is put together, it is a NumPy array with one of these records for each token.
_RECORD = np.dtype(
    [
        ("token", np.int64),
        ("document", np.int64),
        ("position", np.int64),
        ("block_start", np.int64),
        ("is_clean", np.bool_),
        ("next_token", np.int64),
        ("can_be_hit", np.bool_),
        ("is_filler", np.bool_),
        ("unmasked_in_pass", np.int64),  # zero unless the token is part of a teacher's reply
    ],
    align=True,
)


class _LaidOutRow(NamedTuple):
    row: Row
    records: np.ndarray


def make_batch(rows: Sequence[Row], config: DiffusionConfig) -> Batch:
    """Lay `rows` out as one batch, in their order."""
    return _collate([_lay_out(row, config) for row in rows])


def make_batches(rows: Sequence[Row], config: DiffusionConfig) -> list[Batch]:
    """Sort `rows` into batches of similar length, so that little work goes to padding."""
    laid_out = [_lay_out(row, config) for row in rows]
    return [_collate(group) for group in of_similar_length(laid_out, lambda row: len(row.records))]


def of_similar_length(items: Sequence[Item], length: Callable[[Item], int]) -> list[list[Item]]:
    """Return `items` in groups that need little padding, the longest first."""
    groups: list[list[Item]] = []
    for item in sorted(items, key=lambda item: -length(item)):
        if not groups or length(item) < _MIN_FILL * length(groups[-1][0]):
            groups.append([])
        groups[-1].append(item)
    return groups


def _collate(rows: Sequence[_LaidOutRow]) -> Batch:
    shape = len(rows), max(len(row.records) for row in rows)
    padded = _records(shape, document=PADDING)
    uniforms = np.zeros((len(Uniforms._fields), *shape))
    num_targets = []
    for index, (row, records) in enumerate(rows):
        padded[index, : len(records)] = records
        uniforms[:, index, : len(records)] = _rotate(_draw_uniforms(records, row.seed), row)
        num_targets.append(sum(document.num_targets for document in row.documents))

    def column(name: str) -> Tensor:
        return torch.from_numpy(padded[name].copy())

    return Batch(
        tokens=column("token"),
        layout=Layout(
            document=column("document"),
            position=column("position"),
            block_start=column("block_start"),
            is_clean=column("is_clean"),
        ),
        next_token=column("next_token"),
        can_be_hit=column("can_be_hit"),
        is_filler=column("is_filler"),
        uniforms=Uniforms(*map(torch.from_numpy, uniforms)),
        num_targets=torch.tensor(num_targets),
    )


def _lay_out(row: Row, config: DiffusionConfig) -> _LaidOutRow:
    pieces = []
    for number, document in enumerate(row.documents):
        streams = []
        size = config.clean_block_size
        offset = config.clean_block_offset(int(document.target.argmax()), size)
        if config.has_clean_stream:
            streams.append(_clean_stream(document, size, offset))
        if config.denoises and config.objective.whole_sequence:
            streams.append(_one_noisy_block(document))
        elif config.denoises:
            for start, end in _noisy_spans(document, size, offset):
                streams.append(_noisy_blocks(document, start, end, config.block_size))
        for records in streams:
            records["document"] = number
        pieces += streams
    return _LaidOutRow(row, np.concatenate(pieces, dtype=_RECORD))


def _noisy_spans(document: Document, block_size: int, offset: int) -> list[tuple[int, int]]:
    """Return the start and the end of each stretch that gets a noisy copy."""
    spans: list[tuple[int, int]] = []
    for start, end in _target_runs(document):
        # A block-causal model's first noisy block may hold the end of the prompt.
        aligned_start = start - (start - offset) % block_size
        if spans and aligned_start < spans[-1][1]:  # Two copies of a block would see each other.
            aligned_start, _ = spans.pop()
        spans.append((aligned_start, end))
    return spans


def _target_runs(document: Document) -> np.ndarray:
    """Return [runs, 2]: the start and the end of each unbroken run of targets, such as a reply."""
    edges = np.flatnonzero(np.diff(document.target, append=False)) + 1
    return edges.reshape(-1, 2)


def _records(shape: int | tuple[int, int], **fields: np.ndarray | int) -> np.ndarray:
    """Return records with these `fields`. The others are zero, and there is no next token."""
    records = np.zeros(shape, _RECORD)
    records["next_token"] = NO_TARGET
    for name, values in fields.items():
        records[name] = values
    return records


def _clean_stream(document: Document, block_size: int, offset: int) -> np.ndarray:
    position = np.arange(len(document.tokens))
    targets = np.where(document.target, document.tokens, NO_TARGET)
    return _records(
        len(position),
        token=document.tokens,
        position=position,
        block_start=np.maximum(position - (position - offset) % block_size, 0),
        is_clean=True,
        next_token=np.append(targets[1:], NO_TARGET),
    )


def _noisy_blocks(document: Document, start: int, end: int, block_size: int) -> np.ndarray:
    num_filler = (start - end) % block_size if document.ends else 0
    position = np.arange(start, end + num_filler)
    return _noisy_stream(document, position, end, position - (position - start) % block_size)


def _one_noisy_block(document: Document) -> np.ndarray:
    position = np.arange(max(len(document.tokens), document.canvas))
    return _noisy_stream(document, position, len(document.tokens), block_start=0)


def _noisy_stream(
    document: Document, position: np.ndarray, end: int, block_start: np.ndarray | int
) -> np.ndarray:
    """Copy the tokens at `position`. From `end` on, they are filler."""
    source = np.minimum(position, end - 1)
    filler = document.tokens[end - 1] if document.filler == REPEAT_LAST else document.filler
    return _records(
        len(position),
        token=np.where(position < end, document.tokens[source], filler),
        position=position,
        block_start=block_start,
        can_be_hit=document.target[source],
        is_filler=position >= end,
        unmasked_in_pass=document.order[source] if len(document.order) else 0,
    )


def _draw_uniforms(records: np.ndarray, seed: Sequence[int]) -> np.ndarray:
    """Return [3, length], with the fields of `Uniforms` in turn.

    The blocks' times are stratified, which lowers the variance: each of a row's n blocks falls into
    a different n-th of [0, 1).
    """
    rng = np.random.default_rng(seed)
    time, hit, replacement = rng.random((len(records), len(Uniforms._fields))).T
    is_noisy = ~records["is_clean"]
    block_keys = records["document"] << _POSITION_BITS | records["block_start"]
    blocks, block_index = np.unique(block_keys[is_noisy], return_inverse=True)
    block_times = (rng.permutation(len(blocks)) + rng.random(len(blocks))) / len(blocks)
    time[is_noisy] = block_times[block_index]

    # In a teacher's reply, each block's numbers are dealt out again, with the lowest going to the
    # token that was unmasked last. The count of masks stays, and they undo the teacher's order.
    ordered = records["unmasked_in_pass"].nonzero()[0]
    if len(ordered):
        block = block_keys[ordered]
        numbers = hit[ordered]
        latest_first = np.lexsort((numbers, -records["unmasked_in_pass"][ordered], block))
        hit[ordered[latest_first]] = numbers[np.lexsort((numbers, block))]
    return np.stack([time, hit, replacement])


def _rotate(uniforms: np.ndarray, row: Row) -> np.ndarray:
    """Shift `uniforms` [3, length] round the unit circle, which leaves their distribution as it is.

    The irrational steps never bring a token back to the same number.
    """
    steps = np.array([1 / row.num_strata, (np.sqrt(5) - 1) / 2, np.sqrt(2)])
    return (uniforms + row.stratum * steps[:, None]) % 1 if row.stratum else uniforms
