"""The output head, which turns hidden states into logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mercury.kernels.matmul import dense, linear, lookup


@dataclass(frozen=True)
class Head:
    """A matrix [vocabulary, width] as it is stored: in floating point, or as int8 with scales."""

    weight: Tensor
    scale: Tensor | None = None  # [vocabulary]

    @property
    def vocab_size(self) -> int:
        return self.weight.shape[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., vocabulary] for `hidden` [..., width]."""
        return linear(hidden, self.weight, self.scale)

    def rows(self, ids: Tensor) -> Tensor:
        """[..., width] in float32: the rows that give the logits of `ids` [...]."""
        return lookup(self.weight, self.scale, ids, torch.float32).float()

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """The plain matrix, for PyTorch to multiply by hidden states of `dtype`.

        It is the weight itself in training, and may be a copy where no gradient is wanted.
        """
        matrix = dense(self.weight, self.scale, dtype)
        return matrix.float() if dtype == torch.float32 else matrix
