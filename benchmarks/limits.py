"""What this processor can do at best: the bytes that it reads and the FLOPs in a second."""

import mmap
import time
from collections.abc import Callable

import torch
from torch import Tensor

from mercury.kernels import dispatch
from mercury.model.devices import measured_peak, prefer_huge_pages

WEIGHT_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}


@torch.inference_mode()
def bytes_per_second() -> float:
    """Time PyTorch's sum and our one-row product on 1 GB in huge pages, and take the faster."""
    memory = mmap.mmap(-1, 2**30, mmap.MAP_PRIVATE)
    prefer_huge_pages(memory, len(memory))
    values = torch.frombuffer(memory, dtype=torch.float32).fill_(1).view(-1, 1024)
    return len(memory) / min(_least_seconds(values.sum), _product_seconds(1, values))


@torch.inference_mode()
def flops_per_second(precision: str) -> float:
    """Time a large product in PyTorch and in our kernel, which alone has int8. Take the faster."""
    dtype, rows, size = WEIGHT_DTYPES[precision], 128, 2048
    ours = 2 * rows * size**2 / _product_seconds(rows, torch.ones(size, size, dtype=dtype))
    return ours if dtype == torch.int8 else max(ours, measured_peak(torch.device("cpu"), dtype))


def _product_seconds(rows: int, weight: Tensor) -> float:
    kernels = dispatch.c_kernels()
    assert kernels is not None, "this needs the C kernels"
    x, packed = torch.ones(rows, weight.shape[1]), kernels.pack(weight)
    scale = torch.ones(len(weight)) if weight.dtype == torch.int8 else None
    return _least_seconds(lambda: kernels.linear(x, packed, scale))


def _least_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(10):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
