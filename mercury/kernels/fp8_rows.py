"""`quantised.to_fp8` as one Triton kernel, for the activations of each product in FP8.

In PyTorch it takes seven kernels. Only a GPU that multiplies FP8 can compile this one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury.kernels.quantised import FP8, FP8_MAX, MIN_SCALE

COLUMNS = 1024  # A program reads this many values at a time.

_FP8_MAX = tl.constexpr(FP8_MAX)
_MIN_SCALE = tl.constexpr(MIN_SCALE)


@triton.jit
def fp8_kernel(
    x: tl.tensor,  # [N, WIDTH]
    codes: tl.tensor,  # the same shape, written
    scales: tl.tensor,  # [N], written
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Quantise one row. The grid is [N]."""
    row = tl.program_id(0).to(tl.int64)
    largest = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(values))
    scale = tl.maximum(tl.max(largest, 0) / _FP8_MAX, _MIN_SCALE).to(tl.float32)
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        tl.store(codes + row * WIDTH + column, (values / scale).to(tl.float8e4nv), column < WIDTH)


def fp8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the FP8 codes [N, width] and the scales [N] of `x` [N, width]."""
    x = x.contiguous()
    codes, scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), dtype=torch.float32)
    with torch.cuda.device_of(x):
        fp8_kernel[(len(x),)](x, codes, scales, WIDTH=x.shape[1], COLUMNS=COLUMNS)
    return codes, scales
