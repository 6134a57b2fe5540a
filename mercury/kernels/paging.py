"""What a paged attention kernel, in C or in Triton, is told about one pass.

The pass's T tokens lie end to end, one sequence after another. In decoding every query sees a
prefix of its sequence, so its attention mask is a single number. Only a token on a branch of a
draft tree needs a second number, whose bits mark the rest of its path.

The KV cache has a pool of pages for each format: full precision, FP8 and int4. The kernels reach
the pools through a table of addresses, so a recorded pass stays valid when a pool is resized.

Under grouped-query attention, `group = heads // kv_heads` query heads share one KV head. The
kernels stack those heads as query rows: row `token * group + i` is the i-th of them for `token`.
"""

from typing import NamedTuple

from torch import Tensor

# The query rows in one query tile of the Triton kernel: few for single tokens, and many where a
# sequence has more. The C kernel takes all the rows of a sequence as one query tile.
FEW_ROWS, MANY_ROWS = 16, 64
# The bits of a tree mask. The sign bit stays clear.
TREE_BITS = 63


class Tiling(NamedTuple):
    """How the Triton kernel shares out a pass among its programs."""

    rows: int = FEW_ROWS  # in a query tile
    key_splits: int = 1  # A tile's keys are divided among this many programs.


class Paging(NamedTuple):
    """Where the tokens of one pass store their keys and values, and which ones they read.

    Every tensor is int64.

    Attributes:
        slot_mapping: [T]. Where a token's key and value go in the full-precision pool, as
            `page * page_size + offset`. With -1 they are not stored.
        visible_end: [T]. A token sees the positions of its sequence that are below this.
        tree_mask: [T]. For each bit i that is set, a token also sees the key that is stored at
            position `visible_end + i`. These keys are never quantised.
        first_unquantised_page: [T]. A token reads the pages of its sequence that are below this
            from the quantised pools, and the others from the full-precision pool.
        tiles: [query tiles, 4]. For each query tile: its first query row, the end of its
            sequence's query rows, and two offsets into `pages`. Page p of its sequence is
            `pages[offset + p]`, with the first offset if it is read quantised, and otherwise with
            the second.
        pages: The block tables of all the sequences, end to end. An entry is an index into a pool.
        addresses: [layers, 9]. The memory addresses of each layer's pools. 0 is the full-precision
            pages. 1 to 3 are FP8's codes, scales and key means. 4 to 8 are int4's codes, key
            minima, key steps, value minima and value steps.
    """

    slot_mapping: Tensor
    visible_end: Tensor
    tree_mask: Tensor
    first_unquantised_page: Tensor
    tiles: Tensor
    pages: Tensor
    addresses: Tensor
