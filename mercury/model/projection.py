"""A weight matrix inside a layer. These are what Muon trains and what `quantize` compresses."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from mercury.kernels.matmul import add_bias, grouped_linear, linear
from mercury.kernels.quantised import CODES
from mercury.model.config import ModelConfig

if TYPE_CHECKING:
    from mercury.model.lora import LowRank


class Projection(nn.Module):
    """A linear map with a `weight` [outputs, inputs], or [experts, outputs, inputs] for experts.

    In a quantised model the weight is a buffer of one-byte values, and `scale` holds a float32
    factor for each of its rows. `lora.dense_projection` makes a projection that has a `drafter`.
    """

    weight: Tensor
    scale: Tensor | None
    drafter: "LowRank | None"

    def __init__(
        self, config: ModelConfig, inputs: int, outputs: int, experts: int = 0, bias: bool = False
    ) -> None:
        super().__init__()
        shape = (experts, outputs, inputs) if experts else (outputs, inputs)
        if config.quantize is None:
            self.weight = nn.Parameter(torch.empty(shape))
            self.scale = None
        else:
            self.weight = nn.Buffer(torch.empty(shape, dtype=CODES[config.quantize]))
            self.scale = nn.Buffer(torch.empty(shape[:-1], dtype=torch.float32))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.drafter = None

    def forward(
        self, x: Tensor, counts: Tensor | None = None, noisy: Tensor | None = None
    ) -> Tensor:
        """Return [..., outputs] for `x` [..., inputs].

        A projection for experts takes the rows of `x` sorted by expert, and `counts` [experts],
        the number of rows that each expert has.

        A drafter adapter adds its output to the rows where `noisy` [..., 1] is true. To the other
        rows it adds an exact zero, so the clean stream is that of the model without it.
        """
        if counts is not None:
            return grouped_linear(x, self.weight, self.scale, counts)
        out = linear(x, self.weight, self.scale)
        if self.drafter is not None and noisy is not None:
            out = out + self.drafter(x, gain=noisy)
        return out if self.bias is None else add_bias(out, self.bias)
