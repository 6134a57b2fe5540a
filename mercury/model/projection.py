"""The matrices inside the layers: what Muon trains, and what `quantize` stores in a byte."""

import dataclasses

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mercury.kernels import native
from mercury.kernels.matmul import add_bias, grouped_linear, linear
from mercury.kernels.quantised import CODES
from mercury.model.config import ModelConfig

# By the width and never by the batch: under ZeRO-3 every device must make the same calls.
_WORTH_RECOMPUTING = 1024


class Projection(nn.Module):
    """A weight [outputs, inputs], or one for each of `experts` in a single tensor."""

    weight: Tensor
    scale: Tensor | None

    def __init__(
        self, config: ModelConfig, inputs: int, outputs: int, experts: int = 0, bias: bool = False
    ) -> None:
        super().__init__()
        shape = (experts, outputs, inputs) if experts else (outputs, inputs)
        if config.quantize is None:
            self.weight, self.scale = nn.Parameter(torch.empty(shape)), None
        else:
            self.weight = nn.Buffer(torch.empty(shape, dtype=CODES[config.quantize]))
            self.scale = nn.Buffer(torch.empty(shape[:-1], dtype=torch.float32))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        rank = None if experts else config.drafter_rank
        self.drafter = LowRank(config, inputs, outputs, rank) if rank else None

    def forward(
        self, x: Tensor, counts: Tensor | None = None, noisy: Tensor | None = None
    ) -> Tensor:
        """For experts, the rows of `x` are sorted by expert and `counts` says how many each has.

        The drafter adds to the rows that are `noisy` [..., 1], and an exact zero to the others.
        """
        if counts is not None:
            return grouped_linear(x, self.weight, self.scale, counts)
        out = linear(x, self.weight, self.scale)
        if self.drafter is not None and noisy is not None:
            out = out + self.drafter(x, gain=noisy)
        return out if self.bias is None else add_bias(out, self.bias)


class LowRank(nn.Module):
    """A change to a matrix (Hu et al., 2021).

    Its halves are `Projection`s, so whatever optimises, shards or routes a matrix does so for them.
    """

    def __init__(
        self, config: ModelConfig, inputs: int, outputs: int, rank: int, experts: int = 0
    ) -> None:
        super().__init__()
        plain = dataclasses.replace(config, drafter_rank=None)
        self.a = Projection(plain, inputs, rank, experts)
        self.b = Projection(plain, rank, outputs, experts)

    def start(self, device: torch.device) -> "LowRank":
        """As no change."""
        bound = self.to_empty(device=device).a.weight.shape[-1] ** -0.5
        nn.init.uniform_(self.a.weight, -bound, bound)
        nn.init.zeros_(self.b.weight)
        return self

    def forward(self, x: Tensor, counts: Tensor | None = None, *, gain: Tensor | float) -> Tensor:
        return self.b(self.a(x, counts) * gain, counts)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, inner: int, experts: int = 0) -> None:
        super().__init__()
        self.gated, bias = config.mlp == "swiglu", config.mlp_bias and not experts
        self.recomputes = inner >= _WORTH_RECOMPUTING and not experts
        self.up = Projection(config, config.width, (1 + self.gated) * inner, experts, bias)
        self.out = Projection(config, inner, config.width, experts, bias)

    def forward(
        self, x: Tensor, counts: Tensor | None = None, noisy: Tensor | None = None
    ) -> Tensor:
        inputs = self.up(x, counts, noisy), counts, noisy
        if self.recomputes and inputs[0].requires_grad:
            # The activation is made again for the gradient. That stops short of the last product.
            return checkpoint(
                self._activated, *inputs, use_reentrant=False, preserve_rng_state=False
            )
        return self._activated(*inputs)

    def _activated(self, x: Tensor, counts: Tensor | None, noisy: Tensor | None) -> Tensor:
        if not self.gated:
            return self.out(nn.functional.gelu(x, approximate="tanh"), counts, noisy)
        if kernels := native.kernels_for(x):
            return self.out(kernels.swiglu(x), counts, noisy)
        gate, up = x.chunk(2, -1)
        return self.out(nn.functional.silu(gate) * up, counts, noisy)
