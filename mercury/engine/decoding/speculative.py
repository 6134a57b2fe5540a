"""A reply under `sampler=verified`: each pass checks one draft and makes the next.

After the final tokens come the draft, which the clean stream reads causally, and then a block of
masks. The block is a bet that the whole draft holds; if not, the next pass has no draft to check.
"""

import numpy as np

from mercury.diffusion.config import DiffusionConfig
from mercury.engine.kv_cache.block_manager import Feed
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.engine.request import Request
from mercury.engine.sequence import Outcome, Sequence, Slots
from mercury.model.config import ModelConfig


class CheckedReply(Sequence):
    def __init__(
        self, request: Request, model: ModelConfig, diffusion: DiffusionConfig, packs: bool
    ) -> None:
        super().__init__(request, model, diffusion)
        self._mask, self._packs = diffusion.mask_token_id, packs
        self._draft_end = self.block_start

    @property
    def block_end(self) -> int:
        return min(self._draft_end + self._block_size, self._canvas_end)

    def feed(self) -> Feed:
        keep = self.options.cache == "exact"
        return Feed(
            self.tokens[: self.block_end],
            self.block_start,
            keep,
            trial=self._draft_end - self.block_start,
        )

    def undecided(self) -> np.ndarray:
        return np.arange(self.block_start, self.block_end)

    def slots(self) -> list[Slots]:
        return [one._replace(lag=one.positions <= self._draft_end) for one in super().slots()]

    def most_open(self) -> int:
        return 2 * self._block_size + 1

    def _advance(self, outcome: Outcome) -> None:
        super()._advance(outcome)
        # With no count of passes, a position has the random numbers that `autoregressive` gives it.
        self.block_start, self.block_passes = self.num_committed, 0
        if self.finish_reason:
            return
        if self.block_table.length:  # the keys of the draft that held are in place
            self.block_table.length = self.block_start - 1
        last = min(self.eos_position, self._limit) - 1
        if self._packs:  # a later page reads this one packed, which a draft's keys cannot be
            last = min(last, self.block_start // PAGE * PAGE + PAGE - 1)
        drafted = self.tokens[self.block_start : last] != self._mask
        self._draft_end = self.block_start + int(drafted.cumprod().sum())
        self.tokens[self._draft_end :] = self._mask
