"""Temperature schedules, which scale a request's `temperature` in each pass over a block.

    linear:   factor = 1 - progress
    learned:  factor = exp(weights . features), kept within [1/16, 2]

The features depend only on what earlier passes left behind. So the temperature is known before
this pass's logits are, and the fused sampling step applies it in its one sweep over the head.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mercury.engine.options import TemperatureSchedule

MIN_LOG_FACTOR = math.log(1 / 16)
MAX_LOG_FACTOR = math.log(2)


class Features(NamedTuple):
    """How far a block is from being finished. A checkpoint stores a weight for each field."""

    constant: float  # always 1
    progress: float  # the fraction of `refinement_steps` that is spent
    uncertainty: float  # 1 - the mean confidence of the masked positions; 1 before any pass
    log_tokens_per_pass: float  # the log of masked positions over passes left, and at least 0


def log_factor(features: Sequence[float], weights: Sequence[float]) -> float:
    """Return the log of the learned factor, before it is kept within its range."""
    return sum(weight * feature for weight, feature in zip(weights, features, strict=True))


def temperature_factor(
    schedule: TemperatureSchedule, features: Features, weights: Sequence[float] | None
) -> float:
    """Return the factor on the temperature. Only the learned schedule needs `weights`."""
    if schedule == "constant":
        return 1
    if schedule == "linear":
        return 1 - features.progress
    assert weights is not None
    return math.exp(min(max(log_factor(features, weights), MIN_LOG_FACTOR), MAX_LOG_FACTOR))
