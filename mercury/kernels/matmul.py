"""Matrix products and embedding lookups, for weights in floating point, FP8 or int8.

A quantised weight is a tensor of codes with a `scale` for each row (see `quantised.py`). A GPU that
multiplies FP8 quantises the activations to FP8 too, and the C kernels multiply int8 directly.
Everywhere else the weight is dequantised for each product.

When the C kernels run a bfloat16 model, its activations are float32 from the embedding onwards. So
a fallback to PyTorch may have to cast between the dtype of `x` and that of the weight.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.kernels import native
from mercury.kernels.checks import require_close
from mercury.kernels.dispatch import c_kernels_for, multiplies_fp8, trusted
from mercury.kernels.quantised import dequantised, to_fp8

_GROUPED_MM_ALIGNMENT = 16  # `F.grouped_mm` needs each row to start at a multiple of this in bytes.


def linear(x: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T`, [..., outputs].

    `x` is [..., inputs] and `weight` is [outputs, inputs]. A quantised one has a `scale` [outputs].
    """
    if kernels := c_kernels_for(x, weight=weight):
        if kernels.multiplies(weight):
            return kernels.linear(x, weight, scale)
        if scale is None:
            return F.linear(x.to(weight.dtype), weight).to(x.dtype)
    if scale is not None and multiplies_fp8(weight):
        x_codes, x_scale = _activations_in_fp8(x.flatten(0, -2))
        out = torch._scaled_mm(
            x_codes, weight.T, x_scale[:, None], scale[None], out_dtype=torch.bfloat16
        )
        return out.to(x.dtype).unflatten(0, x.shape[:-1])
    return F.linear(x, dense(weight, scale, x.dtype))


def grouped_linear(x: Tensor, weight: Tensor, scale: Tensor | None, counts: Tensor) -> Tensor:
    """Multiply each row of `x` [N, inputs] by its expert's matrix, and return [N, outputs].

    The rows are sorted by expert, and `counts` [experts] says how many each has. `weight` is
    [experts, outputs, inputs], and a quantised one has a `scale` [experts, outputs].
    """
    if kernels := c_kernels_for(x, weight=weight):
        if kernels.multiplies(weight):
            return kernels.linear(x, weight, scale, counts)
        if scale is None and weight.dtype != x.dtype:
            return grouped_linear(x.to(weight.dtype), weight, None, counts).to(x.dtype)
    weight = native.unpacked(weight)
    if scale is not None and multiplies_fp8(weight):
        x_codes, x_scale = _activations_in_fp8(x)
        group_ends = counts.cumsum(0, dtype=torch.int32)
        out = torch._scaled_grouped_mm(
            x_codes, weight.mT, x_scale, scale, group_ends, out_dtype=torch.bfloat16
        )
        return out.to(x.dtype)
    if scale is not None:
        # A pass over a few tokens uses few experts, so only those are dequantised.
        used = counts.nonzero()[:, 0]
        codes = weight.view(torch.uint8).index_select(0, used).view(weight.dtype)
        weight = dequantised(codes, scale[used], x.dtype)
        counts = counts[used]
    return _grouped_mm(x, weight, counts)


def _activations_in_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    if len(x) and trusted("the FP8 kernel", x.device, (x.dtype, x.shape[1]), lambda: _check_fp8(x)):
        from mercury.kernels.fp8_rows import fp8_rows

        return fp8_rows(x)
    return to_fp8(x)


def _check_fp8(like: Tensor) -> None:
    """Raise unless the kernel has the reference's scales, and rounds about as closely."""
    from mercury.kernels.fp8_rows import fp8_rows

    x = torch.randn(8, like.shape[1], generator=torch.Generator().manual_seed(0)).to(like)
    actual, expected = fp8_rows(x), to_fp8(x)
    require_close(actual[1], expected[1], torch.float32)
    errors = [(dequantised(*pair, torch.float32) - x).norm() for pair in (actual, expected)]
    if not errors[0] <= 1.01 * errors[1]:
        raise ArithmeticError("it rounds worse than its reference")


def _grouped_mm(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Call `F.grouped_mm`, which ignores autocast and takes only aligned rows."""
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x = x.to(dtype)
        weight = weight.to(dtype)
    if weight.is_cuda and weight.requires_grad and torch.is_grad_enabled():
        # On some GPUs the gradient of an expert without rows is left uninitialised.
        weight = weight.view_as(weight)
        weight.register_hook(lambda grad: grad.masked_fill(counts[:, None, None] == 0, 0))
    group_ends = counts.cumsum(0, dtype=torch.int32)
    _, outputs, inputs = weight.shape
    alignment = _GROUPED_MM_ALIGNMENT // x.element_size()
    input_padding = -inputs % alignment
    output_padding = -outputs % alignment
    if input_padding == 0 and output_padding == 0:
        return F.grouped_mm(x, weight.mT, offs=group_ends)
    x = F.pad(x, (0, input_padding))
    weight = F.pad(weight, (0, input_padding, 0, output_padding))
    return F.grouped_mm(x, weight.mT, offs=group_ends)[:, :outputs]


def lookup(weight: Tensor, scale: Tensor | None, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the rows of the embedding `weight` [vocab_size, width] at `ids`, as [..., width].

    `dtype` is the model's precision. The rows are float32 instead if the C kernels run the model.
    """
    kernels = c_kernels_for(weight=weight) if dtype in native.FLOAT_DTYPES else None
    if kernels and kernels.reads(weight):
        return kernels.lookup(weight, scale, ids.long())
    rows = F.embedding(ids, native.unpacked(weight))
    if scale is not None:
        return dequantised(rows, scale[ids], torch.float32 if kernels else dtype)
    return rows.float() if kernels else rows


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """Return `x` [..., width] plus `bias` [width], in the dtype of `x`."""
    kernels = c_kernels_for(x, weight=bias)
    if kernels and bias.dtype in native.FLOAT_DTYPES:
        return kernels.add(x, bias)
    return x + bias.to(x.dtype)


def dense(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return `weight` as PyTorch multiplies it: unpacked, and dequantised to `dtype` if need be."""
    weight = native.unpacked(weight)
    return weight if scale is None else dequantised(weight, scale, dtype)
