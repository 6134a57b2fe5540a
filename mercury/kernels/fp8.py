"""The e4m3 format: one byte per value, and a scale per row."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_GREATEST = 448.0


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [..., N] and float32 scales [...] whose product is close to `x`."""
    x = x.float()
    scale = x.abs().amax(-1).div_(_GREATEST).clamp_(min=torch.finfo(torch.float32).tiny)
    return (x / scale[..., None]).to(FP8), scale


def from_fp8(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if not codes.is_cpu:
        return codes.float().mul_(scale[..., None]).to(dtype)
    # PyTorch's CPU cast takes one value at a time. Moved into a float16's fields, the same bits
    # stand for the value over 256, subnormals included, and every step is vectorised.
    bits = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256 * scale[..., None]).to(dtype)
