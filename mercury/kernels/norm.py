"""RMSNorm: `x / sqrt(mean(x^2) + eps) * weight`, over the last dimension.

PyTorch has a fused kernel for CUDA. On a CPU it differentiates through six separate operations,
which at small widths costs more than the matmuls around them. So training on a CPU uses a backward
pass that is built on LayerNorm's fused one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.kernels import native
from mercury.kernels.dispatch import c_kernels_for


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise `x` [..., width], and scale it by `weight` [width]."""
    kernels = c_kernels_for(x, weight=weight)
    if kernels and weight.dtype in native.FLOAT_DTYPES:
        return kernels.rms_norm(x, weight, eps)
    is_eager = not torch.compiler.is_compiling()
    dtype_suits = x.dtype == weight.dtype != torch.float16  # whose squared norm would overflow
    if is_eager and x.is_cpu and x.requires_grad and dtype_suits:
        return _CpuRMSNorm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


class _CpuRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse_rms = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x * inverse_rms).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        grad_out = grad_out.contiguous()
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad_out,
            x,
            normalized_shape=weight.shape,
            mean=torch.zeros_like(inverse_rms),
            rstd=inverse_rms,
            weight=weight,
            bias=None,
            output_mask=(True, True, False),
        )
        # Given a mean of zero, LayerNorm's gradient is RMSNorm's minus one term, which comes from
        # subtracting the mean. That term is added back.
        mean_term = (grad_out @ (weight / x.shape[-1]))[..., None] * inverse_rms
        return grad_x.add_(mean_term), grad_weight, None
