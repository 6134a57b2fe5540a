from dataclasses import dataclass

import torch

from mercury.extend import Schedule, register


@register
@dataclass(frozen=True)
class Power(Schedule):
    """A token is hit with probability about t ** exponent."""

    name = "power"
    exponent: float = 2.0

    def sigma(self, t: torch.Tensor) -> torch.Tensor:
        return -torch.log1p(-0.999 * t**self.exponent)
