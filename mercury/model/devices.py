"""Where a model runs and in what precision, from the names that users type."""

import contextlib
import mmap
import os
import time

import numpy as np
import torch

from mercury.errors import MercuryError, unknown

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str | torch.device) -> torch.device:
    if name == torch.device("meta"):  # shapes alone
        return torch.device(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise unknown("device", name, ["auto", "cpu", "cuda"])
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise MercuryError(f"device={name} is not available: PyTorch sees {count} CUDA devices")
    return torch.device(name)


def choose_dtype(name: str | torch.dtype) -> torch.dtype:
    short = str(name).removeprefix("torch.")
    if short not in _DTYPES:
        raise unknown("dtype", name, _DTYPES)
    return _DTYPES[short]


def on_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without waiting for the device's queue."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)


def prefer_huge_pages(memory: mmap.mmap, size: int) -> None:
    """For its first `size` bytes. A pass reads each small page once, and misses the TLB on each."""
    with contextlib.suppress(AttributeError, OSError):  # Linux alone has them, and not always
        memory.madvise(mmap.MADV_HUGEPAGE, 0, size)


def measured_peak(device: torch.device, dtype: torch.dtype, cpu_size: int = 2048) -> float:
    """FLOPs per second: the best of a few large products."""
    size, best = 8192 if device.type == "cuda" else cpu_size, 0.0
    x, deadline = torch.ones(size, size, device=device, dtype=dtype), time.perf_counter() + 2
    for _ in range(5):
        began = time.perf_counter()
        (x @ x)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - began))
        if time.perf_counter() > deadline:  # a CPU may only emulate this precision
            break
    return best


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
