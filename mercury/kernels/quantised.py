"""One byte per value and a scale per row, as e4m3 or as int8."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_GREATEST = 448.0

CODES = {"fp8": FP8, "int8": torch.int8}


def quantised(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if dtype == FP8:
        return to_fp8(x)
    scale = x.float().abs().amax(-1).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
    return (x / scale[..., None]).round_().to(dtype), scale


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [..., N] and float32 scales [...] whose product is close to `x`."""
    x = x.float()
    scale = x.abs().amax(-1).div_(_GREATEST).clamp_(min=torch.finfo(torch.float32).tiny)
    return (x / scale[..., None]).to(FP8), scale


def dequantised(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if not codes.is_cpu or codes.dtype != FP8:
        return codes.float().mul_(scale[..., None]).to(dtype)
    # PyTorch's CPU cast takes one value at a time. Moved into a float16's fields, the same bits
    # stand for the value over 256, subnormals included, and every step is vectorised.
    bits = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256 * scale[..., None]).to(dtype)
