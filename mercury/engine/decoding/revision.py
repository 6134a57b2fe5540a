"""A reply under `revision`: a block is reviewed by the clean stream before it is final.

A finished block must be read by that stream anyway, for the cache. That reading rides along with
the next block's first pass, so a review that objects to nothing is free. One that objects counts
among its block's passes, and what it found for the next block is dropped.
"""

from typing import NamedTuple

import numpy as np

from mercury.diffusion.config import DiffusionConfig
from mercury.engine.decoding.rules import LEAST_DRAFTING, REVIEW
from mercury.engine.kv_cache.block_manager import Feed
from mercury.engine.request import Request
from mercury.engine.sequence import Outcome, Sequence, Slots
from mercury.kernels.sampling.contract import split_seed
from mercury.model.config import ModelConfig


class _Held(NamedTuple):
    """The block under review. The reply's own `start` has moved on to the next."""

    start: int
    passes: int


class RevisingReply(Sequence):
    def __init__(self, request: Request, model: ModelConfig, diffusion: DiffusionConfig) -> None:
        super().__init__(request, model, diffusion)
        assert diffusion.mask_token_id is not None
        self._mask = diffusion.mask_token_id
        self._held: _Held | None = None
        self._dropped_pass = 0

    def feed(self) -> Feed:
        """The token before the block is fed each time, since it predicts the block's first."""
        stored = (self._held.start if self._held else self.block_start) - 1
        end = self.block_end if self.block_start < self.eos_position else self.block_start
        keep = self.options.cache == "exact"
        return Feed(self.tokens[:end], stored, keep, trial=self.block_start - stored)

    def most_open(self) -> int:
        return 2 * self._block_size + 1

    def slots(self) -> list[Slots]:
        drafting = super().slots() if self.block_start < self.eos_position else []
        if self._held is None:
            return drafting
        positions, options = np.arange(self.num_committed, self.block_start), self.options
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
            self._commit(self.block_start)
            if self.options.cache == "exact":  # the block's keys are in place
                self.block_table.length = self.block_start - 1
            return
        else:
            self._revise(*outcome)
        self.block_passes += 1
        if self.finish_reason or len(self.undecided()):
            return
        if (
            self.block_passes < self.options.refinement_steps
            and self.num_committed < self.block_end
        ):
            self._held = _Held(self.block_start, self.block_passes)
        else:
            self._commit(self.block_end)
        if not self.finish_reason:
            self.block_start, self.block_passes = min(self.block_end, self.eos_position + 1), 0

    def _revise(
        self, positions: np.ndarray, tokens: np.ndarray, stands: np.ndarray, confidence: np.ndarray
    ) -> None:
        """The first token that fell has a sound past, so its replacement is final."""
        assert self._held is not None
        (self.block_start, self.block_passes), self._held = self._held, None
        self._dropped_pass, first = self.forward_passes, int(positions[stands.argmin()])
        if self.block_passes + 1 < self.options.refinement_steps:
            fallen, decided = ~stands, positions == first
        else:  # no pass is left to fill a mask, nor what an end token has left open
            fallen = decided = ~stands & (positions != self.eos_position)
        tokens, self.eos_position = np.where(decided, tokens, self._mask), self._canvas_end
        self._write(Outcome(*(x[fallen] for x in (positions, tokens, decided, confidence))))
        self._commit(first + 1)
