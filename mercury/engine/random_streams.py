"""Where the random numbers of decoding come from.

No generator is shared. A request's seed is split into a seed for each position of its sequence,
and each use of randomness splits that again with a counter of its own. So what is drawn at a
position does not depend on the batch, on the device or on how many other positions the same pass
predicts. This is why speculative decoding gives the very tokens of autoregressive decoding.

The counters are part of what a seed means: changing one changes every seeded reply.
"""

import numpy as np

from mercury.kernels.sampling.contract import split_seed, uniform

# These counters are applied to a position's seed.
_INITIAL_NOISE = 0
_FIRST_PASS = 1
_FIRST_REVIEW = 2**33
# These are applied to the seed of one pass at one position. Its low counters draw the token.
_REVERSE_STEP = 2**32
_GRAMMAR_REDRAW = 2**34
_NEW_NOISE = 2**35


def position_seeds(request_seed: np.ndarray, length: int) -> np.ndarray:
    """Return a seed for each of the first `length` positions."""
    return split_seed(request_seed, np.arange(length))


def initial_noise(seeds: np.ndarray) -> np.ndarray:
    """Return a number in [0, 1) for each position's seed, which picks its token of pure noise."""
    return uniform(seeds, _INITIAL_NOISE)


def pass_seeds(seeds: np.ndarray, pass_index: int) -> np.ndarray:
    """Return the seeds that draw these positions' tokens in a block's `pass_index`-th pass."""
    return split_seed(seeds, _FIRST_PASS + pass_index)


def review_seeds(seeds: np.ndarray, pass_index: int) -> np.ndarray:
    """Return the seeds that draw replacements when the clean stream reviews these positions."""
    return split_seed(seeds, _FIRST_REVIEW + pass_index)


def reverse_step_seeds(seeds_of_pass: np.ndarray) -> np.ndarray:
    """Return the seeds with which an ancestral sampler decides whether each position changes."""
    return split_seed(seeds_of_pass, _REVERSE_STEP)


def grammar_redraw_seeds(seeds_of_pass: np.ndarray) -> np.ndarray:
    """Return the seeds that draw again where the grammar has refused a token."""
    return split_seed(seeds_of_pass, _GRAMMAR_REDRAW)


def new_noise(seeds_of_pass: np.ndarray) -> np.ndarray:
    """Return the numbers in [0, 1) that pick new noise for the positions which a pass rejects."""
    return uniform(split_seed(seeds_of_pass, _NEW_NOISE), 0)
