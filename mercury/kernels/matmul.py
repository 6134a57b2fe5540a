"""`x @ weight.T`, for one matrix or a stack of experts', in floating point, FP8 or int8.

FP8 weights meet FP8 activations on GPUs that multiply them, and are dequantised for each product
elsewhere. So are int8 weights, except in the C kernel. The GPU paths have never run.

Where the C kernels run a bfloat16 model, its activations are float32 from the embedding on.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.kernels import native
from mercury.kernels.quantised import FP8, dequantised, to_fp8


def linear(x: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
    """`weight` is [out, in], and holds codes if it has a `scale` [out]."""
    if kernels := native.kernels_for(x, weight=weight):
        if kernels.multiplies(weight):
            return kernels.linear(x, weight, scale)
        if scale is None:
            return F.linear(x.to(weight.dtype), weight).to(x.dtype)
    if scale is None or not multiplies_fp8(weight):
        return F.linear(x, dense(weight, scale, x.dtype))
    codes, row_scale = to_fp8(x.flatten(0, -2))
    out = torch._scaled_mm(
        codes, weight.T, row_scale[:, None], scale[None], out_dtype=torch.bfloat16
    )
    return out.to(x.dtype).unflatten(0, x.shape[:-1])


def grouped_linear(x: Tensor, weight: Tensor, scale: Tensor | None, counts: Tensor) -> Tensor:
    """The first `counts[0]` rows of `x` [N, in] by `weight[0]` [out, in], and so on."""
    if kernels := native.kernels_for(x, weight=weight):
        if kernels.multiplies(weight):
            return kernels.linear(x, weight, scale, counts)
        if scale is None and weight.dtype != x.dtype:
            return grouped_linear(x.to(weight.dtype), weight, None, counts).to(x.dtype)
    weight = native.unpacked(weight)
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


def lookup(weight: Tensor, scale: Tensor | None, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows of `weight` at `ids`, as the activations of a model whose precision is `dtype`."""
    kernels = native.kernels_for(weight=weight) if dtype in native.FLOAT_DTYPES else None
    if kernels and kernels.reads(weight):
        return kernels.lookup(weight, scale, ids.long())
    rows = F.embedding(ids, native.unpacked(weight))
    if scale is not None:
        return dequantised(rows, scale[ids], torch.float32 if kernels else dtype)
    return rows.float() if kernels else rows


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    kernels = native.kernels_for(x, weight=bias)
    if kernels and bias.dtype in native.FLOAT_DTYPES:
        return kernels.add(x, bias)
    return x + bias.to(x.dtype)


def dense(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`weight` as PyTorch multiplies it: unpacked, and dequantised to `dtype` if it has a scale."""
    weight = native.unpacked(weight)
    return weight if scale is None else dequantised(weight, scale, dtype)


def multiplies_fp8(weight: Tensor) -> bool:
    """Ada, Hopper and Blackwell take one matrix with scales per row. Only Hopper takes a stack."""
    if not weight.is_cuda or weight.dtype != FP8 or weight.shape[-1] % 16 or weight.shape[-2] % 16:
        return False
    capability = _capability(weight.device)
    return capability >= (8, 9) if weight.ndim == 2 else capability == (9, 0)


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
