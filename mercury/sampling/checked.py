"""A reply under `sampler=verified`: each pass checks one draft and makes the next.

After the final tokens come the draft, which the clean stream reads causally, and then a block of
masks. The block is a bet that the whole draft holds; if not, the next pass has no draft to check.
"""

import numpy as np

from mercury.cache.formats import PAGE
from mercury.cache.tables import Feed
from mercury.diffusion.config import DiffusionConfig
from mercury.model.config import ModelConfig
from mercury.sampling.reply import Outcome, Reply, Slots
from mercury.sampling.request import Request


class CheckedReply(Reply):
    def __init__(
        self, request: Request, model: ModelConfig, diffusion: DiffusionConfig, packs: bool
    ) -> None:
        super().__init__(request, model, diffusion)
        self._mask, self._packs = diffusion.mask_token_id, packs
        self._draft_end = self.start

    @property
    def end(self) -> int:
        return min(self._draft_end + self._block_size, self._canvas_end)

    def feed(self) -> Feed:
        keep = self.options.cache == "exact"
        return Feed(self.tokens[: self.end], self.start, keep, trial=self._draft_end - self.start)

    def undecided(self) -> np.ndarray:
        return np.arange(self.start, self.end)

    def slots(self) -> list[Slots]:
        return [one._replace(lag=one.positions <= self._draft_end) for one in super().slots()]

    def most_open(self) -> int:
        return 2 * self._block_size + 1

    def _advance(self, outcome: Outcome) -> None:
        super()._advance(outcome)
        # With no count of passes, a position has the random numbers that `autoregressive` gives it.
        self.start, self.block_passes = self.settled, 0
        if self.finish_reason:
            return
        if self.table.length:  # the keys of the draft that held are in place
            self.table.length = self.start - 1
        last = min(self.horizon, self._limit) - 1
        if self._packs:  # a later page reads this one packed, which a draft's keys cannot be
            last = min(last, self.start // PAGE * PAGE + PAGE - 1)
        drafted = self.tokens[self.start : last] != self._mask
        self._draft_end = self.start + int(drafted.cumprod().sum())
        self.tokens[self._draft_end :] = self._mask
