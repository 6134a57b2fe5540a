"""How long a run is: what it has used so far, and its limits in steps, tokens, FLOPs and time."""

import math
from typing import NamedTuple

from mercury.training.config import LIMITS, TrainerConfig


class Totals(NamedTuple):
    """What a run has used, on all its devices and over all its resumes."""

    steps: int = 0
    tokens: float = 0.0
    flops: float = 0.0
    seconds: float = 0.0  # in steps, so without validating and saving

    def after_step(self, tokens: float, flops: float, seconds: float) -> "Totals":
        # An earlier release's checkpoint has no totals, so its steps are taken to be like this one.
        count = 1 if self.seconds else self.steps + 1
        return Totals(
            self.steps + 1,
            self.tokens + count * tokens,
            self.flops + count * flops,
            self.seconds + count * seconds,
        )

    def reached_limit(self, settings: TrainerConfig) -> str | None:
        """Return the name of a limit that ends the run here, or None if it goes on."""
        limits = settings.limits.items()
        return next((name for name, limit in limits if getattr(self, LIMITS[name]) >= limit), None)

    def expected_steps(self, settings: TrainerConfig) -> float:
        """Return the steps that the whole run will have, if the later ones cost as much on average.

        The schedule follows this, so it decays as the limit is used up. It is infinite while
        nothing is known.
        """
        expected: list[float] = [settings.max_steps or math.inf]
        for name, limit in settings.limits.items():
            if name != "max_steps" and (used := getattr(self, LIMITS[name])):
                expected.append(limit * (self.steps / used))
        return min(expected)
