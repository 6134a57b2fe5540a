"""Temperature schedules: the factor on a request's `temperature` in one pass over a block.

The learned one reads only what the previous pass left behind. So it is known before this pass's
logits are, and the fused step applies it in its one sweep over the head.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mercury.engine.options import TemperatureSchedule

LOG_RANGE = math.log(1 / 16), math.log(2)  # of a learned factor


class Stage(NamedTuple):
    """How far a block is. The log of the learned factor is linear in these."""

    one: float
    progress: float  # the share of `refinement_steps` that is spent
    doubt: float  # 1 - the open slots' mean confidence; 1 before any pass
    crowding: float  # the log of the open slots for each pass that is left, from 0

    def log_factor(self, weights: Sequence[float]) -> float:
        return sum(w * x for w, x in zip(weights, self, strict=True))


def factor(schedule: TemperatureSchedule, stage: Stage, weights: Sequence[float] | None) -> float:
    if schedule != "learned":
        return 1 - stage.progress * (schedule == "linear")
    assert weights is not None
    return math.exp(min(max(stage.log_factor(weights), LOG_RANGE[0]), LOG_RANGE[1]))
