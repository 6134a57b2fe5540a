"""`x @ weight.T`, for one matrix or a stack of experts', in floating point, FP8 or int8.

FP8 weights meet FP8 activations on GPUs that multiply them, and are dequantised for each product
elsewhere. So are int8 weights, except in the C kernel. The GPU paths have never run.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.kernels import native
from mercury.kernels.quantised import FP8, dequantised, to_fp8


def linear(x: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
    """`weight` is [out, in], and holds codes if it has a `scale` [out]."""
    if scale is None:
        return F.linear(x, weight) if (out := native.linear(x, weight)) is None else out
    if weight.dtype == torch.int8 and (out := native.linear_int8(x, weight, scale)) is not None:
        return out
    if not multiplies_fp8(weight):
        return F.linear(x, dequantised(weight, scale, x.dtype))
    codes, row_scale = to_fp8(x.flatten(0, -2))
    out = torch._scaled_mm(
        codes, weight.T, row_scale[:, None], scale[None], out_dtype=torch.bfloat16
    )
    return out.to(x.dtype).unflatten(0, x.shape[:-1])


def grouped_linear(x: Tensor, weight: Tensor, scale: Tensor | None, counts: Tensor) -> Tensor:
    """The first `counts[0]` rows of `x` [N, in] by `weight[0]` [out, in], and so on."""
    if scale is not None and multiplies_fp8(weight):
        codes, row_scale = to_fp8(x)
        ends = counts.cumsum(0, dtype=torch.int32)
        return torch._scaled_grouped_mm(
            codes, weight.mT, row_scale, scale, ends, out_dtype=torch.bfloat16
        ).to(x.dtype)
    if scale is not None:  # a pass over a few tokens needs a few experts
        used = counts.nonzero()[:, 0]
        codes = weight.view(torch.uint8).index_select(0, used).view(weight.dtype)
        weight, counts = dequantised(codes, scale[used], x.dtype), counts[used]
    if torch.is_autocast_enabled(x.device.type):  # which `grouped_mm` ignores
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = x.to(dtype), weight.to(dtype)
    ends, (_, outputs, inputs) = counts.cumsum(0, dtype=torch.int32), weight.shape
    unit = 16 // x.element_size()  # rows must start on 16-byte boundaries
    if outputs % unit == inputs % unit == 0:
        return F.grouped_mm(x, weight.mT, offs=ends)
    weight = F.pad(weight, (0, -inputs % unit, 0, -outputs % unit))
    return F.grouped_mm(F.pad(x, (0, -inputs % unit)), weight.mT, offs=ends)[:, :outputs]


def multiplies_fp8(weight: Tensor) -> bool:
    """Ada, Hopper and Blackwell take one matrix with scales per row. Only Hopper takes a stack."""
    if not weight.is_cuda or weight.dtype != FP8 or weight.shape[-1] % 16 or weight.shape[-2] % 16:
        return False
    capability = _capability(weight.device)
    return capability >= (8, 9) if weight.ndim == 2 else capability == (9, 0)


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
