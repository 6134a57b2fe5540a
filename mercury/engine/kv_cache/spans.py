"""One sequence's part in a pass: the tokens that its decoder gives, and the span to compute."""

from typing import NamedTuple

import numpy as np

from mercury.engine.kv_cache.pool import Page
from mercury.engine.kv_cache.windows import WindowPages


class PassInput(NamedTuple):
    """The tokens of one sequence that a pass reads, and in which stream.

        | final tokens | draft | noisy block | branches |

    The noisy stream reads the noisy block, and the clean stream the rest. The pass computes only
    the tokens whose keys are not cached yet, and afterwards the final ones are cached.
    """

    tokens: np.ndarray  # from the start of the prompt
    # The keys of this prefix are kept after the pass. It leaves out the block that is being
    # denoised, even where that block's first tokens are committed already.
    num_final_tokens: int
    num_draft_tokens: int = 0
    use_cache: bool = True  # false keeps no keys for later passes
    clean_block_size: int = 1  # 1 is causal; a block-causal model's clean tokens see their block
    # The fields below serve whole-sequence models, which read all tokens in the noisy stream.
    full_attention: bool = False
    refresh_cache: bool = False  # drop the cached keys first
    compute_end: int | None = None  # tokens from here on are not computed: their cached keys serve
    # A draft that is a tree has one path as its `num_draft_tokens`, and its other tokens as
    # branches. This holds, for each of those, the index in `tokens` of the token that it follows.
    branch_parents: tuple[int, ...] = ()
    has_draft_model: bool = False  # whether the draft model's layers need these tokens' keys too
    clean_block_offset: int = 0  # clean blocks start at this position, modulo their size

    @property
    def clean_end(self) -> int:
        """The number of tokens that the clean stream reads, apart from any branches."""
        return 0 if self.full_attention else self.num_final_tokens + self.num_draft_tokens


class Span(NamedTuple):
    """The positions `start` to `stop` of one sequence, which a pass computes, and their pages."""

    start: int
    stop: int
    clean_end: int  # the positions below this are in the clean stream
    num_visible_tokens: int  # with the branches, which no noisy token sees
    clean_block_size: int
    # The pages before the one that holds `start`, and then any that this pass quantises.
    finished: list[Page]
    # The full-precision pages from the one that holds `start` on. None stands for a page that is
    # computed whole and quantised at once, and so needs no room in the full-precision pool.
    written: list[Page | None]
    branch_parents: tuple[int, ...] = ()  # for the last of the positions, as in `PassInput`
    clean_block_offset: int = 0
    window_pages: WindowPages = {}  # noqa: RUF012 (It is never changed.)
