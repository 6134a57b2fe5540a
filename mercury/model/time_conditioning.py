"""Conditioning on the noise level, by adaptive layer normalisation as in a diffusion transformer.

`TimeEmbedding` turns each token's noise level sigma into a vector, once for a pass. From that
vector, each branch of each layer computes a shift, a scale and a gate:

    x + gate * body(shift + (1 + scale) * norm(x))
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mercury.model.config import ModelConfig

_NUM_FREQUENCIES = 128
_MAX_PERIOD = 10_000


class TimeEmbedding(nn.Module):
    """Sinusoidal features of the noise level, followed by an MLP of two layers."""

    def __init__(self, time_width: int) -> None:
        super().__init__()
        self.first = nn.Linear(2 * _NUM_FREQUENCIES, time_width)
        self.second = nn.Linear(time_width, time_width)

    def forward(self, sigma: Tensor) -> Tensor:
        """Return [B, T, time_width] for the noise levels `sigma` [B, T]."""
        exponents = torch.arange(_NUM_FREQUENCIES, device=sigma.device) / _NUM_FREQUENCIES
        angles = sigma.float()[..., None] * torch.exp(-math.log(_MAX_PERIOD) * exponents)
        features = torch.cat([angles.cos(), angles.sin()], -1).to(self.first.weight.dtype)
        return F.silu(self.second(F.silu(self.first(features))))


class Modulation(nn.Module):
    """A linear map from the time embedding to a shift, a scale and, if it is `gated`, a gate.

    It starts with a shift and a scale of zero and a gate of one, and so changes nothing at first.
    """

    def __init__(self, config: ModelConfig, gated: bool = True) -> None:
        super().__init__()
        self.gated = gated
        outputs = (3 if gated else 2) * config.width
        bias = torch.zeros(outputs)
        bias[2 * config.width :] = 1
        self.weight = nn.Parameter(torch.zeros(outputs, config.time_width))
        self.bias = nn.Parameter(bias)

    def forward(self, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return `shift + (1 + scale) * x` and the gate, which have the shape of `x`."""
        parts = F.linear(time, self.weight, self.bias).split(x.shape[-1], -1)
        shift, scale = parts[:2]
        gate = parts[2] if self.gated else None
        return torch.addcmul(shift, x, 1 + scale), gate
