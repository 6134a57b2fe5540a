"""A reply under `revision`: a block is reviewed by the clean stream before it is final.

A finished block must be read by that stream anyway, for the cache. That reading rides along with
the next block's first pass, so a review that objects to nothing is free. One that objects counts
among its block's passes, and what it found for the next block is dropped.
"""

from typing import NamedTuple

import numpy as np

from mercury.cache.tables import Feed
from mercury.diffusion.config import DiffusionConfig
from mercury.kernels.sampling.contract import split_seed
from mercury.model.config import ModelConfig
from mercury.sampling.reply import Outcome, Reply, Slots
from mercury.sampling.request import Request
from mercury.sampling.rules import LEAST_DRAFTING, REVIEW


class _Held(NamedTuple):
    """The block under review. The reply's own `start` has moved on to the next."""

    start: int
    passes: int


class RevisingReply(Reply):
    def __init__(self, request: Request, model: ModelConfig, diffusion: DiffusionConfig) -> None:
        super().__init__(request, model, diffusion)
        assert diffusion.mask_token_id is not None
        self._mask = diffusion.mask_token_id
        self._held: _Held | None = None
        self._dropped_pass = 0

    def feed(self) -> Feed:
        """The token before the block is fed each time, since it predicts the block's first."""
        stored = (self._held.start if self._held else self.start) - 1
        end = self.end if self.start < self.horizon else self.start
        keep = self.options.cache == "exact"
        return Feed(self.tokens[:end], stored, keep, trial=self.start - stored)

    def most_open(self) -> int:
        return 2 * self._block_size + 1

    def slots(self) -> list[Slots]:
        drafting = super().slots() if self.start < self.horizon else []
        if self._held is None:
            return drafting
        positions, options = np.arange(self.settled, self.start), self.options
        seeds = split_seed(self._seeds[positions], 2**33 + self._held.passes)
        settings = options.temperature, options.revision, 1
        return [Slots(self, REVIEW, positions, True, seeds, *settings), *drafting]

    def _passes_left(self) -> int:
        steps = self.options.refinement_steps
        return max(min(steps, max(steps // 2, LEAST_DRAFTING)) - self.block_passes, 1)

    def _advance(self, outcome: Outcome) -> None:
        if self._dropped_pass == self.forward_passes:
            return
        if self._held is None:
            self._write(outcome)
        elif outcome.settled.all():
            self._held = None
            self._commit(self.start)
            if self.options.cache == "exact":  # the block's keys are in place
                self.table.length = self.start - 1
            return
        else:
            self._revise(*outcome)
        self.block_passes += 1
        if self.finish_reason or len(self.undecided()):
            return
        if self.block_passes < self.options.refinement_steps and self.settled < self.end:
            self._held = _Held(self.start, self.block_passes)
        else:
            self._commit(self.end)
        if not self.finish_reason:
            self.start, self.block_passes = min(self.end, self.horizon + 1), 0

    def _revise(
        self, positions: np.ndarray, tokens: np.ndarray, stands: np.ndarray, confidence: np.ndarray
    ) -> None:
        """The first token that fell has a sound past, so its replacement is final."""
        assert self._held is not None
        (self.start, self.block_passes), self._held = self._held, None
        self._dropped_pass, first = self.forward_passes, int(positions[stands.argmin()])
        if self.block_passes + 1 < self.options.refinement_steps:
            fallen, decided = ~stands, positions == first
        else:  # no pass is left to fill a mask, nor what an end token has left open
            fallen = decided = ~stands & (positions != self.horizon)
        tokens, self.horizon = np.where(decided, tokens, self._mask), self._canvas_end
        self._write(Outcome(*(x[fallen] for x in (positions, tokens, decided, confidence))))
        self._commit(first + 1)
