"""How a page of keys and values is stored.

In one layer, a page is [PAGE, 2 * kv_heads, head_width], with the keys first. It stays at full
precision until its last token is final, and is then quantised once. The format depends on the
page's place in the sequence and not on its age, so every request that shares a page reads the same
numbers from it.
"""

import itertools
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mercury.kernels.quantised import FP8, dequantised, to_fp8

PAGE = 64  # tokens

Precision = Literal["full", "fp8", "int4", "adaptive"]


class Format(NamedTuple):
    """A way to store N pages as a few tensors, each [N, ...]."""

    quantise: Callable[[Tensor], list[Tensor]]
    dequantise: Callable[[list[Tensor], torch.dtype], Tensor]
    num_tensors: int


def _quantise_fp8(pages: Tensor) -> list[Tensor]:
    """Return FP8 codes, their scales, and the keys' mean in each channel.

    The mean is subtracted first, since a large bias, as Qwen2 has, would use up the keys' bits.
    """
    key, value = pages.float().chunk(2, 2)
    mean = key.mean(1, keepdim=True).bfloat16()
    codes, scale = to_fp8(torch.cat([key - mean, value], 2))
    return [codes.view(torch.uint8), scale, mean]


def _dequantise_fp8(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    codes, scale, mean = parts
    pages = dequantised(codes.view(FP8), scale, torch.float32)
    pages[:, :, : mean.shape[2]] += mean
    return pages.to(dtype)


def _quantise_int4(pages: Tensor) -> list[Tensor]:
    """Return 4-bit codes, a key's and a value's in each byte, and the minimum and step of each.

    Keys have outlying channels, so each channel has its own range. Attention picks out single
    tokens' values, so there each token has its own (as in KIVI, Liu et al., 2024).
    """
    key, value = pages.float().chunk(2, 2)
    key_codes, key_minimum, key_step = _sixteen_levels(key, dim=1)
    value_codes, value_minimum, value_step = _sixteen_levels(value, dim=3)
    return [key_codes << 4 | value_codes, key_minimum, key_step, value_minimum, value_step]


def _sixteen_levels(x: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return codes, minimum and step such that x is about minimum + codes * step along `dim`."""
    limit = torch.finfo(torch.float16).max
    minimum = x.amin(dim, keepdim=True).clamp_(-limit, limit).half()
    x = x - minimum
    step = x.amax(dim, keepdim=True).div_(15).clamp_(2.0**-24, limit).half()
    return x.div_(step).round_().clamp_(0, 15).to(torch.uint8), minimum, step


def _dequantise_int4(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    codes, key_minimum, key_step, value_minimum, value_step = parts
    key = torch.addcmul(key_minimum.float(), (codes >> 4).float(), key_step.float())
    value = torch.addcmul(value_minimum.float(), (codes & 15).float(), value_step.float())
    return torch.cat([key, value], 2).to(dtype)


# The attention kernel is given the addresses of these formats' tensors in this order.
FORMATS = {
    "full": Format(lambda pages: [pages], lambda parts, dtype: parts[0], num_tensors=1),
    "fp8": Format(_quantise_fp8, _dequantise_fp8, num_tensors=3),
    "int4": Format(_quantise_int4, _dequantise_int4, num_tensors=5),
}
# For each format, the index of its first tensor among those addresses.
_STARTS = itertools.accumulate((x.num_tensors for x in FORMATS.values()), initial=0)
FIRST_ADDRESS = dict(zip(FORMATS, _STARTS, strict=False))

# For each precision, how many of a sequence's first pages are FP8. The rest are int4.
FP8_PAGES = {"fp8": 2**20, "int4": 0, "adaptive": 4}


def format_of(precision: Precision, page: int) -> str:
    """Return the format of a sequence's `page`-th page, once it is finished."""
    if precision == "full":
        return precision
    return "fp8" if page < FP8_PAGES[precision] else "int4"


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold `tokens`."""
    return -(-tokens // PAGE)
