"""What every back end of the sampling step shares, so that all give one seed the same token.

A draw takes two random numbers, whatever the size of the vocabulary: one picks a tile by its mass
and one picks a token inside the tile. Top-p needs no sort either: see `keep_in_nucleus`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

TILE = 128
MIN_TEMPERATURE = 1e-6  # below this a row is greedy

GOLDEN, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class SamplingParams(NamedTuple):
    """Each tensor is [N]."""

    temperature: Tensor
    top_p: Tensor
    seed: Tensor  # int64
    banned: int | None = None  # a token that has no probability, such as the mask
    least_top_p: float = 0.0  # of the sampled rows, for a kernel that must not wait for the device

    def rows(self, rows: slice) -> "SamplingParams":
        return SamplingParams(self.temperature[rows], self.top_p[rows], self.seed[rows], *self[3:])


class Draw(NamedTuple):
    """Each is [N]. All but `token` describe the raw distribution, before temperature and top-p."""

    token: Tensor
    confidence: Tensor  # the greatest probability
    entropy: Tensor
    log_normaliser: Tensor


def split_seed(seed: np.ndarray, counter: np.ndarray | int) -> np.ndarray:
    """The `counter`-th output of SplitMix64 from each `seed`, as int64."""
    steps = np.array(counter, np.uint64, ndmin=1) + np.uint64(1)
    z = seed.view(np.uint64) + steps * np.uint64(GOLDEN)
    z = (z ^ z >> np.uint64(30)) * np.uint64(MIX_1)
    z = (z ^ z >> np.uint64(27)) * np.uint64(MIX_2)
    return (z ^ z >> np.uint64(31)).view(np.int64)


def uniform(seed: np.ndarray, counter: np.ndarray | int) -> np.ndarray:
    """float64 numbers in [0, 1). With float32 ones, a long tail of tokens is never drawn."""
    return (split_seed(seed, counter).view(np.uint64) >> np.uint64(11)) * 2.0**-53


# (rows, their tokens, attempt) -> a draw among the tokens ranked above those, and their probability
Redraw = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]


def keep_in_nucleus(token: Tensor, best: Tensor, top_p: Tensor, redraw: Redraw) -> Tensor:
    """Exact top-p by rejection.

    A token is in the nucleus if the tokens ranked above it (ties go to the lower id) hold less than
    `top_p`. If it is not, the nucleus lies wholly among those, so the next draw is from them alone.
    That takes about 1 - log(top_p) attempts.
    """
    rows = ((top_p < 1) & (token != best)).nonzero()[:, 0]
    attempt = 0
    while len(rows):
        attempt += 1
        candidate, mass_above = redraw(rows, token[rows], attempt)
        outside = (mass_above >= top_p[rows]) & (mass_above > 0)
        token[rows] = torch.where(outside, candidate, token[rows])
        rows = rows[outside & (candidate != best[rows])]
    return token
