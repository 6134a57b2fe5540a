"""Quantisation to one byte per value, as FP8 (e4m3) or int8, with a float32 scale for each row.

    x[..., i] ~= codes[..., i] * scale[...]

The scale maps a row's largest magnitude to the largest code.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
# The dtype of the codes for each value of the option `quantize`.
CODES = {"fp8": FP8, "int8": torch.int8}

FP8_MAX = 448.0
_INT8_MAX = 127
MIN_SCALE = torch.finfo(torch.float32).tiny  # This keeps a row of zeros from giving 0 / 0.


def quantised(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the codes [..., N] in `dtype` (FP8 or int8) and the scales [...] of `x` [..., N]."""
    if dtype == FP8:
        return to_fp8(x)
    scale = x.float().abs().amax(-1).div_(_INT8_MAX).clamp_(min=MIN_SCALE)
    return (x / scale[..., None]).round_().to(dtype), scale


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the FP8 codes [..., N] and the scales [...] of `x` [..., N]."""
    x = x.float()
    scale = x.abs().amax(-1).div_(FP8_MAX).clamp_(min=MIN_SCALE)
    return (x / scale[..., None]).to(FP8), scale


def dequantised(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `codes` [..., N] times `scale` [...], in `dtype`."""
    if not codes.is_cpu or codes.dtype != FP8:
        return codes.float().mul_(scale[..., None]).to(dtype)
    # On a CPU, PyTorch casts FP8 one value at a time, so vectorised integer operations move its
    # bits into a float16's fields instead. Widening the sign fills the top exponent bit, which is
    # cleared. The exponent's bias is then 15 and not 7, so the float16 is the value divided by 256,
    # for subnormal numbers too.
    bits = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256 * scale[..., None]).to(dtype)
