"""`sampler=entropy_bound`: each pass accepts as many tokens as their entropies allow.

Under absorbing noise an accepted token is unmasked for good. Under uniform noise this is
DiffusionGemma's sampler, in which nothing is final before its block is:

1. Every position of the block is drawn from the posterior, at this pass's temperature.
2. The positions within the bound keep their draws, and all others get new noise.
3. The block ends with its likeliest tokens, once they have been the same for `stable_passes`
   further passes and their mean entropy is below `stop_entropy`, or in its last pass.
"""

import dataclasses
from typing import Any, ClassVar

import numpy as np
import torch

from mercury.engine import random_streams
from mercury.engine.decoding import rules
from mercury.engine.decoding.base import NonFiniteLogitsError, Query, Result
from mercury.engine.decoding.block import RuleDecoder
from mercury.engine.options import ENTROPY_BOUND_OPTIONS
from mercury.engine.sequence import Sequence


@dataclasses.dataclass
class EntropyBound(RuleDecoder):
    """Denoises blocks by the entropy bound, under absorbing or uniform noise."""

    name = "entropy_bound"
    renoises = True
    rule: ClassVar[Any] = staticmethod(rules.within_entropy_bound)

    @classmethod
    def ignored_options(cls) -> set[str]:
        return super().ignored_options() - set(ENTROPY_BOUND_OPTIONS) | {"temperature_schedule"}

    def begin_block(self, start: int) -> None:
        super().begin_block(start)
        self._likeliest: np.ndarray | None = None  # in the previous pass
        self._repeats = 0
        self._is_finished = False

    def masked_positions(self, sequence: Sequence) -> np.ndarray:
        if self._has_masks:
            return super().masked_positions(sequence)
        positions = np.arange(self.block_start, self.block_end(sequence))
        return positions[~sequence.is_given[positions]]

    def block_query(self, sequence: Sequence) -> Query:
        options, query = sequence.options, super().block_query(sequence)
        query.threshold = options.entropy_bound
        ratio = options.final_temperature_ratio
        query.temperature *= ratio + (1 - ratio) * self.passes_left / self.max_block_passes
        if not self._has_masks:
            query.rule = rules.leave_undrawn
            # Greedy decoding has no entropy of its own, and uses the model's.
            query.posterior_temperature = query.temperature or 1.0
        return query

    def unmask(self, sequence: Sequence, result: Result) -> None:
        if self._has_masks:
            super().unmask(sequence, result)
            return
        result = self._renoised(sequence, result)
        if self._is_finished and self._constraint is not None:
            result = self._constraint.apply(sequence, result, len(result.positions))
        sequence.write(result.positions, result.tokens, result.unmasked, result.confidence)

    def commit_block(self, sequence: Sequence) -> None:
        if self._has_masks or self._is_finished:
            super().commit_block(sequence)

    @property
    def _has_masks(self) -> bool:
        return self.setup.diffusion.noise == "absorbing"

    def _renoised(self, sequence: Sequence, result: Result) -> Result:
        """Return what a block under uniform noise holds next, and note whether it has settled."""
        options, process = (
            sequence.options,
            self.setup.diffusion.process(self.setup.model.vocab_size),
        )
        logits = result.posterior(process)
        prediction = result.prediction()
        params = prediction.sampling_params
        # The logits are tempered already.
        params = params._replace(temperature=(params.temperature > 0).float())
        draw = prediction.draw_from(logits, params)
        mean_entropy = draw.entropy.mean().item()
        if not np.isfinite(mean_entropy):
            raise NonFiniteLogitsError
        result = result._replace(confidence=draw.confidence.numpy(force=True))

        likeliest = prediction.adjusted(logits).argmax(1).numpy(force=True)
        is_repeat = self._likeliest is not None and np.array_equal(likeliest, self._likeliest)
        self._likeliest, self._repeats = likeliest, self._repeats + 1 if is_repeat else 0
        is_stable = self._repeats >= options.stable_passes and mean_entropy < options.stop_entropy
        self._is_finished = is_stable or self.passes_left == 1
        if self._is_finished:
            return result._replace(tokens=likeliest, unmasked=np.ones(len(likeliest), bool))

        rank = draw.entropy.argsort(stable=True).argsort()
        one_block = torch.zeros_like(rank)
        is_within = rules.below_entropy_bound(draw.entropy, one_block, rank, options.entropy_bound)
        accepted = is_within.numpy(force=True)
        noise = process.pure_noise(torch.from_numpy(random_streams.new_noise(result.query.seeds)))
        tokens = np.where(accepted, draw.token.numpy(force=True), noise.numpy())
        return result._replace(tokens=tokens, unmasked=accepted)
