"""What every back end of the sampling step shares, so that one seed gives one token in all of them.

A draw takes two uniform numbers, whatever the size of the vocabulary. The first picks a vocab tile
in proportion to its total weight, and the second picks a token inside that tile. They are
`uniform(seed, 2 * attempt)` and `uniform(seed, 2 * attempt + 1)`. Attempt 0 is the first draw, and
top-p may make more attempts: see `keep_in_nucleus`. Nothing is ever sorted.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# `native/sampling.c` repeats these constants, and `native/operations.py` the first.
VOCAB_TILE = 128
MIN_TEMPERATURE = 1e-6  # A row with a lower temperature is greedy.

# These are the increment and the two multipliers of the SplitMix64 generator.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB


class SamplingParams(NamedTuple):
    """How to sample each of N rows of logits.

    Attributes:
        temperature: [N], float32.
        top_p: [N], float32.
        seed: [N], int64.
        banned: A token that gets no probability in any row, such as the mask token.
        least_top_p: A lower bound on `top_p` over the rows that are not greedy. The Triton kernel
            takes its number of attempts from this, since reading `top_p` would wait for the GPU.
    """

    temperature: Tensor
    top_p: Tensor
    seed: Tensor
    banned: int | None = None
    least_top_p: float = 0.0

    def rows(self, rows: slice | list[int]) -> "SamplingParams":
        """Return the parameters of these rows alone."""
        return self._replace(
            temperature=self.temperature[rows], top_p=self.top_p[rows], seed=self.seed[rows]
        )


class Draw(NamedTuple):
    """The token that was drawn for each of N rows, and statistics of each row's distribution.

    The statistics are those of softmax(logits) without the banned token, before temperature and
    top-p. Every tensor is [N].

    Attributes:
        token: The drawn token, as int64.
        confidence: The greatest probability, whichever token was drawn.
        entropy: The entropy in nats.
        log_normaliser: logsumexp(logits).
    """

    token: Tensor
    confidence: Tensor
    entropy: Tensor
    log_normaliser: Tensor

    @staticmethod
    def concatenate(draws: Sequence["Draw"]) -> "Draw":
        """Return one `Draw` that has the rows of all of `draws`, in order."""
        return Draw(*(torch.cat(tensors) for tensors in zip(*draws, strict=True)))


def split_seed(seed: np.ndarray, counter: np.ndarray | int) -> np.ndarray:
    """Return output number `counter` of SplitMix64 from each `seed`, as int64.

    The result serves as a new seed. `seed` has 64-bit integers, and broadcasts with `counter`.
    """
    steps = np.array(counter, np.uint64, ndmin=1) + np.uint64(1)
    z = seed.view(np.uint64) + steps * np.uint64(GOLDEN_GAMMA)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(MIX_1)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(MIX_2)
    return (z ^ (z >> np.uint64(31))).view(np.int64)


def uniform(seed: np.ndarray, counter: np.ndarray | int) -> np.ndarray:
    """Return float64 numbers in [0, 1), made from the top 53 bits of `split_seed(seed, counter)`.

    float32 numbers are too coarse: a long tail of unlikely tokens would never be drawn.
    """
    return (split_seed(seed, counter).view(np.uint64) >> np.uint64(11)) * 2.0**-53


# `redraw(rows, pivots, attempt)` draws again for `rows`, among the tokens that rank above each
# row's pivot token. It returns the new tokens, and the total probability of those above the pivot.
Redraw = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]


def keep_in_nucleus(token: Tensor, best: Tensor, top_p: Tensor, redraw: Redraw) -> Tensor:
    """Apply top-p exactly, by rejection sampling. `token` is updated in place and returned.

    Tokens rank by probability, and then by lower id. A token is in the nucleus if those that rank
    above it hold less than `top_p`. If it is not, the whole nucleus lies among those, so the next
    draw is from them alone. That takes about 1 - log(top_p) draws.

    Args:
        token: [N]. A draw from the whole distribution, after temperature.
        best: [N]. The likeliest token, which is always in the nucleus.
        top_p: [N].
    """
    rows = ((top_p < 1) & (token != best)).nonzero()[:, 0]
    attempt = 0
    while len(rows) > 0:
        attempt += 1
        candidate, mass_above = redraw(rows, token[rows], attempt)
        rejected = (mass_above >= top_p[rows]) & (mass_above > 0)
        token[rows] = torch.where(rejected, candidate, token[rows])
        rows = rows[rejected & (candidate != best[rows])]
    return token
