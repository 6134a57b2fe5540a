"""The matrices inside the layers: what Muon trains, and what `quantize=fp8` stores in a byte."""

import torch
from torch import Tensor, nn

from mercury.kernels.fp8 import FP8
from mercury.kernels.matmul import grouped_linear, linear
from mercury.model.config import ModelConfig


class Projection(nn.Module):
    """A weight [outputs, inputs], or one for each of `experts` in a single tensor."""

    weight: Tensor
    scale: Tensor | None

    def __init__(self, config: ModelConfig, inputs: int, outputs: int, experts: int = 0) -> None:
        super().__init__()
        shape = (experts, outputs, inputs) if experts else (outputs, inputs)
        if config.quantize is None:
            self.weight, self.scale = nn.Parameter(torch.empty(shape)), None
        else:
            self.weight = nn.Buffer(torch.empty(shape, dtype=FP8))
            self.scale = nn.Buffer(torch.empty(shape[:-1]))

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        """For experts, the rows of `x` are sorted by expert and `counts` says how many each has."""
        if counts is None:
            return linear(x, self.weight, self.scale)
        return grouped_linear(x, self.weight, self.scale, counts)


class GatedMLP(nn.Module):
    def __init__(self, config: ModelConfig, inner: int, experts: int = 0) -> None:
        super().__init__()
        self.gate_up = Projection(config, config.width, 2 * inner, experts)
        self.out = Projection(config, inner, config.width, experts)

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        gate, up = self.gate_up(x, counts).chunk(2, -1)
        return self.out(nn.functional.silu(gate) * up, counts)
