"""The normalisation that a model uses throughout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mercury.kernels.norm import rms_norm
from mercury.model.config import ModelConfig


class Norm(nn.Module):
    """RMSNorm or LayerNorm over the last dimension, as `config.norm` says. Neither has a bias."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = config.norm_eps
        self.subtracts_mean = config.norm == "layer"

    def forward(self, x: Tensor) -> Tensor:
        if self.subtracts_mean:
            return F.layer_norm(x, self.weight.shape, self.weight.to(x.dtype), eps=self.eps)
        return rms_norm(x, self.weight, self.eps)


def unit_rms(x: Tensor, eps: float) -> Tensor:
    """Return RMSNorm of `x` over its last dimension, with no gain."""
    return F.rms_norm(x, x.shape[-1:], eps=eps)
