"""Where each row of a forward pass belongs, what it may see, and where its keys are written.

A pass has no padding: the tokens of its sequences lie end to end, and each is one row. The
metadata is built once for a pass. The reference attention, the kernels and the FLOP count all read
it, so the rule for what a row sees in decoding is stated here, apart from sliding windows:

    a clean row sees its sequence up to the end of its own block, which under causal attention is
    itself; a noisy row sees all of its sequence.

That is `model.attention.sees` for a sequence with one noisy block at its end. Every row sees a
prefix, so a mask is one number for each row.

The branches of a draft tree are the exception. They are stored after all other tokens of their
sequence, and each is read as if it came straight after its parent: it has the next position, and
sees what its parent sees, and itself.
"""

import bisect
from collections.abc import Iterable, Iterator

import numpy as np

from mercury.engine.kv_cache.block_manager import KVCache
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.engine.kv_cache.spans import Span
from mercury.errors import MercuryError


class AttentionMetadata:
    """The description of one pass.

    Its fields are lists. Between two passes the processor's caches are cold, and one call of NumPy
    then costs more than building a whole list for a few tokens.
    """

    def __init__(self, spans: list[Span]) -> None:
        # These have an entry for each sequence.
        self.spans = spans
        self.query_start = [0]  # its first row; a last entry is the number of rows
        # The slots of `Span.written`. A page that is quantised at once has no slot in the pool,
        # and is given one past the pool's end, in memory that lasts only for this pass.
        self.written_slots: list[list[int]] = []

        # These have an entry for each row.
        self.sequence_index: list[int] = []
        self.positions: list[int] = []  # in its sequence, which RoPE encodes
        self.block_start: list[int] = []  # the first position of its block
        self.is_clean: list[bool] = []
        self.visible_end: list[int] = []  # it sees the positions below this
        self.tree_mask: list[int] = []  # for each bit i, it also sees the key at `visible_end + i`
        self.slot_mapping: list[int] = []  # where its key is written: page slot * PAGE + offset
        # It reads earlier pages in their quantised form, even in the pass that quantises them. So
        # what a row sees does not depend on how its sequence was cut into passes.
        self.first_unquantised_page: list[int] = []

        # This has an entry for each token to predict: the row whose hidden state goes to the head.
        self.predicting_rows: list[int] = []

    def attention_pairs(self, index: int, window: int | None = None) -> int:
        """Return how many pairs of a query and a key the `index`-th sequence has in this pass.

        In a layer with a sliding `window`, a row sees only `window` - 1 keys before its block.
        """
        rows = slice(self.query_start[index], self.query_start[index + 1])
        pairs = sum(self.visible_end[rows]) + sum(map(int.bit_count, self.tree_mask[rows]))
        if window is not None:
            pairs -= sum(max(start - (window - 1), 0) for start in self.block_start[rows])
        return pairs

    def sequences_in(self, rows: slice) -> range:
        """Return the indices of the sequences that have any of `rows`."""
        return range(self.sequence_index[rows.start], self.sequence_index[rows.stop - 1] + 1)

    def chunks(self, max_rows: int) -> Iterator[slice]:
        """Cut the pass into runs of at most `max_rows` that give its result if run in turn.

        Rows that see one another must share a chunk, so a block that is longer stays whole.
        """
        num_rows = len(self.positions)
        cuts = [
            row
            for row in range(1, num_rows)
            if self.sequence_index[row] != self.sequence_index[row - 1]
            or self.visible_end[row - 1] <= self.positions[row]
            or self.tree_mask[row]
        ]
        cuts.append(num_rows)
        start, next_cut = 0, 0
        while start < num_rows:
            last_that_fits = bisect.bisect_right(cuts, start + max_rows) - 1
            chosen = max(last_that_fits, next_cut)
            yield slice(start, cuts[chosen])
            start, next_cut = cuts[chosen], chosen + 1


def attention_metadata(
    cache: KVCache, spans: list[Span], predicting: Iterable[tuple[int, np.ndarray]] = ()
) -> AttentionMetadata:
    """Describe the pass over `spans`, whose pages `cache` has allocated.

    `predicting` holds pairs of a span's index and those of its positions that go to the head.
    """
    metadata = AttentionMetadata(spans)
    next_temporary_slot = cache.full.capacity
    for index, span in enumerate(spans):
        slots = []
        for page in span.written:
            if page is None:
                slots.append(next_temporary_slot)
                next_temporary_slot += 1
            else:
                slots.append(page.slot)
        _add_rows(metadata, index, slots, cache.quantises)
    for index, positions in predicting:
        span, wanted = spans[index], positions.tolist()
        if not wanted or min(wanted) < span.start or max(wanted) >= span.stop:
            raise MercuryError(
                f"a decoder asked for the hidden states at {wanted!r:.80}, but its pass computes"
                f" positions {span.start} to {span.stop - 1}"
            )
        offset = metadata.query_start[index] - span.start
        metadata.predicting_rows.extend([position + offset for position in wanted])
    return metadata


def _add_rows(metadata: AttentionMetadata, index: int, slots: list[int], quantises: bool) -> None:
    """Append the rows of the `index`-th span, which writes to the pages at `slots`."""
    span = metadata.spans[index]
    size, clean_end, first_page = span.clean_block_size, span.clean_end, span.start // PAGE
    branches_start = span.stop - len(span.branch_parents)
    positions = list(range(span.start, branches_start))
    clean_positions = range(span.start, min(span.stop, clean_end))
    # Under an offset, the first block is short, and so seems to start before position 0.
    clean_blocks = [p - (p - span.clean_block_offset) % size for p in clean_positions]
    num_noisy = len(positions) - len(clean_blocks)
    block_start = [max(start, 0) for start in clean_blocks] + [clean_end] * num_noisy
    visible_end = [min(start + size, clean_end) for start in clean_blocks]
    visible_end += [span.num_visible_tokens - len(span.branch_parents)] * num_noisy
    tree_mask = [0] * len(positions)
    for stored_at, parent in enumerate(span.branch_parents, branches_start):
        row = parent - span.start
        positions.append(positions[row] + 1)
        block_start.append(positions[-1])
        visible_end.append(visible_end[row])
        tree_mask.append(tree_mask[row] | (1 << (stored_at - visible_end[row])))

    metadata.query_start.append(metadata.query_start[-1] + len(positions))
    metadata.written_slots.append(slots)
    metadata.sequence_index.extend([index] * len(positions))
    metadata.positions.extend(positions)
    metadata.block_start.extend(block_start)
    metadata.is_clean.extend([True] * len(clean_blocks) + [False] * num_noisy)
    metadata.is_clean.extend([True] * len(span.branch_parents))
    metadata.visible_end.extend(visible_end)
    metadata.tree_mask.extend(tree_mask)
    metadata.slot_mapping.extend(
        [slots[p // PAGE - first_page] * PAGE + p % PAGE for p in range(span.start, span.stop)]
    )
    if quantises:
        metadata.first_unquantised_page.extend([max(b, span.start) // PAGE for b in block_start])
    else:
        metadata.first_unquantised_page.extend([0] * len(positions))
