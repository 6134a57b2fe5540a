"""How a page of keys and values is stored.

A page is [PAGE, 2 * kv_heads, head_width], keys first. It stays at full precision until its last
token is final, and is then packed once. The format depends on the page's place in the sequence and
not on its age, so every request that shares a page reads the same numbers from it.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mercury.kernels.quantised import FP8, dequantised, to_fp8

PAGE = 64  # tokens

Precision = Literal["full", "fp8", "int4", "adaptive"]


class Format(NamedTuple):
    pack: Callable[[Tensor], list[Tensor]]  # N pages -> parts, each [N, ...]
    unpack: Callable[[list[Tensor], torch.dtype], Tensor]


def _pack_fp8(pages: Tensor) -> list[Tensor]:
    """Keys lose each channel's mean first: a large bias, as Qwen2 has, would use up their bits."""
    key, value = pages.float().chunk(2, 2)
    mean = key.mean(1, keepdim=True).bfloat16()
    codes, scale = to_fp8(torch.cat([key - mean, value], 2))
    return [codes.view(torch.uint8), scale, mean]


def _unpack_fp8(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    codes, scale, mean = parts
    pages = dequantised(codes.view(FP8), scale, torch.float32)
    pages[:, :, : mean.shape[2]] += mean
    return pages.to(dtype)


def _pack_int4(pages: Tensor) -> list[Tensor]:
    """A byte holds a key's code and a value's.

    Keys have outlying channels, so each channel has its own range. Attention picks out single
    tokens' values, so there each token has its own (as in KIVI, Liu et al., 2024).
    """
    key, value = pages.float().chunk(2, 2)
    (high, *key_range), (low, *value_range) = _sixteen_levels(key, 1), _sixteen_levels(value, 3)
    return [high << 4 | low, *key_range, *value_range]


def _sixteen_levels(x: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    limit = torch.finfo(torch.float16).max
    least = x.amin(dim, keepdim=True).clamp_(-limit, limit).half()
    x = x - least
    step = x.amax(dim, keepdim=True).div_(15).clamp_(2.0**-24, limit).half()
    return x.div_(step).round_().clamp_(0, 15).to(torch.uint8), least, step


def _unpack_int4(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    codes, key_least, key_step, value_least, value_step = parts
    key = torch.addcmul(key_least.float(), (codes >> 4).float(), key_step.float())
    value = torch.addcmul(value_least.float(), (codes & 15).float(), value_step.float())
    return torch.cat([key, value], 2).to(dtype)


FORMATS = {
    "full": Format(lambda pages: [pages], lambda parts, dtype: parts[0]),
    "fp8": Format(_pack_fp8, _unpack_fp8),
    "int4": Format(_pack_int4, _unpack_int4),
}

FP8_PAGES = {"fp8": 2**20, "int4": 0, "adaptive": 4}  # how many of a sequence's; the rest are int4


def format_of(precision: Precision, page: int) -> str:
    """The format of a sequence's `page`-th page, once it is finished."""
    if precision == "full":
        return precision
    return "fp8" if page < FP8_PAGES[precision] else "int4"


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
