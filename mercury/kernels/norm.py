"""RMS normalisation.

PyTorch has a fused kernel for CUDA. On CPU it differentiates through six separate operations,
which at small widths costs more than the matmuls around it, so training there gets a backward pass
that leans on LayerNorm's fused one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.kernels import native


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    kernels = native.kernels_for(x, weight=weight)
    if kernels and weight.dtype in native.FLOAT_DTYPES:
        return kernels.rms_norm(x, weight, eps)
    eager = not torch.compiler.is_compiling()
    if eager and x.is_cpu and x.requires_grad and x.dtype == weight.dtype:
        return _RMSNorm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = scale.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, (True, True, False)
        )
        # With a mean of zero, LayerNorm's gradient is ours less the term for subtracting the mean.
        centring = (grad @ (weight / x.shape[-1]))[..., None] * scale
        return grad_x.add_(centring), grad_weight, None
