"""The pages of the layers that have a sliding window, which are freed as the window moves on.

A page of the other pools holds every layer without a window, and lives as long as its sequence.
These layers have a pool of their own, always in full precision, since its size does not grow with
the context. A prefix's keys in them are soon gone, so such a model shares no prefixes.
"""

from dataclasses import dataclass, field

from torch import Tensor

from mercury.engine.kv_cache.pool import Page, Pool
from mercury.engine.kv_cache.quantisation import PAGE, pages_for

# By its index among the pages of a sequence, each page that the sequence still has.
WindowPages = dict[int, Page]


@dataclass
class WindowTable:
    """The window's pages of one sequence."""

    pages: WindowPages = field(default_factory=dict)
    # While it is swapped out, these are the indices of its pages and their contents.
    swapped_indices: list[int] = field(default_factory=list)
    host_copies: list[Tensor] = field(default_factory=list)


@dataclass
class Windows:
    """The pool of the layers that have a window, and the rule for which pages they keep."""

    pool: Pool
    sizes: dict[int, int]  # the window of each such layer, in the order of the pool's layers

    @property
    def reach(self) -> int:
        """The most tokens before a block that any of the layers attends to."""
        return max(self.sizes.values()) - 1

    def first_kept(self, num_final_tokens: int) -> int:
        """Return the first page that later passes read, all of which begin after these tokens."""
        return max(num_final_tokens - self.reach, 0) // PAGE

    def pages_of_pass(self, table: WindowTable, num_final_tokens: int, length: int) -> WindowPages:
        """Return the pages that a pass reads, and new ones for the keys that later passes read.

        A long prompt attends to its own keys as they are computed, so most of it gets no page.
        """
        kept = range(self.first_kept(num_final_tokens), pages_for(length))
        missing = (index for index in (*table.swapped_indices, *kept) if index not in table.pages)
        return table.pages | {index: Page(self.pool) for index in missing}

    def bytes_for(self, length: int, recent_tokens: int) -> int:
        """Return a bound for a sequence whose later passes write up to `recent_tokens`."""
        num_pages = min(pages_for(length), pages_for(self.reach + recent_tokens) + 1)
        return num_pages * self.pool.page_bytes
