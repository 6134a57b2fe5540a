"""Low-rank changes to a weight matrix (LoRA; Hu et al., 2021).

    W x  becomes  W x + B (gain * A x),    with A [rank, inputs] and B [outputs, rank].

Fine-tuning with LoRA uses a constant gain, and merges B A into W when it exports. A drafter adapter
uses a gain of one for noisy tokens and zero for clean ones, so it cannot be merged and is part of
the model. `mercury.training.adapters` trains both.
"""

import torch
from torch import Tensor, nn

from mercury.model.config import ModelConfig
from mercury.model.projection import Projection


class LowRank(nn.Module):
    """The change B (gain * A x) to one matrix, or to the matrix of each of `experts`.

    A and B are `Projection`s, so they are optimised, sharded and quantised as any matrix is.
    """

    def __init__(
        self, config: ModelConfig, inputs: int, outputs: int, rank: int, experts: int = 0
    ) -> None:
        super().__init__()
        self.a = Projection(config, inputs, rank, experts)
        self.b = Projection(config, rank, outputs, experts)

    def initialise(self, device: torch.device) -> None:
        """Allocate A and B on `device`, with B zero, so that the change starts as nothing."""
        self.to_empty(device=device)
        bound = self.a.weight.shape[-1] ** -0.5
        nn.init.uniform_(self.a.weight, -bound, bound)
        nn.init.zeros_(self.b.weight)

    def forward(self, x: Tensor, counts: Tensor | None = None, *, gain: Tensor | float) -> Tensor:
        """Return the change for `x`. `gain` is a number or [..., 1]; `counts` is for experts."""
        return self.b(self.a(x, counts) * gain, counts)


def dense_projection(config: ModelConfig, inputs: int, outputs: int, bias: bool) -> Projection:
    """Return a projection that every token goes through, with any drafter adapter."""
    projection = Projection(config, inputs, outputs, bias=bias)
    if config.drafter_rank:
        projection.drafter = LowRank(config, inputs, outputs, config.drafter_rank)
    return projection
