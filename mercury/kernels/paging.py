"""What the attention kernels are told of a pass.

In decoding every query sees a prefix of its sequence, so a mask is one number for each. The pools
are reached through a table of addresses, so a recorded CUDA graph outlives their being resized.
"""

from typing import NamedTuple

from torch import Tensor

# A row is a query with one of the heads that share a head of keys. Triton's tiles have this many,
# and the C kernel takes all of a sequence's as one tile.
ROWS = 16


class Paging(NamedTuple):
    """Where one pass's tokens write and what they read. All are int64."""

    slot_mapping: Tensor  # [T]: the full-precision slot of its key, or -1
    visible_end: Tensor  # [T]: it sees the positions below this
    first_unquantised_page: Tensor  # [T]: it reads the pages below this in their packed form
    tiles: Tensor  # [tiles, 4]: first row, end row, where its packed and its open pages are listed
    pages: Tensor  # the slots of those pages
    addresses: Tensor  # [layers, 9]: of the tensors of the full, the FP8 and the int4 pool
