"""Measure the FLOPs per second that a device reaches on large matrix products."""

import time
from collections.abc import Callable

import torch

from mercury.kernels import dispatch
from mercury.kernels.native.operations import FLOAT_DTYPES

_GPU_MATRIX_SIZE = 8192
_CPU_MATRIX_SIZE = 2048
_KERNEL_ROWS = 128
_MAX_TRIALS = 5
_MAX_SECONDS = 2


def measured_peak(
    device: torch.device, dtype: torch.dtype, cpu_size: int = _CPU_MATRIX_SIZE
) -> float:
    """Return the device's peak FLOPs per second, as the best of a few products of square matrices.

    On a CPU the matrices have `cpu_size` rows.
    """
    size = _GPU_MATRIX_SIZE if device.type == "cuda" else cpu_size
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    # Reading a value waits for the device.
    return 2 * size**3 / least_seconds(lambda: (matrix @ matrix)[0, 0].item())


@torch.inference_mode()
def decoding_peak(device: torch.device, dtype: torch.dtype, int8: bool = False) -> float:
    """Return the peak FLOPs per second of the products that decoding can use.

    On some processors the C kernels have twice the speed of PyTorch's product, so both are timed.
    With `int8`, the C kernels multiply int8 weights, which PyTorch's product cannot.
    """
    peak = measured_peak(device, dtype)
    kernels = dispatch.c_kernels() if device.type == "cpu" else None
    if kernels is None or dtype not in FLOAT_DTYPES:
        return peak
    rows, size = _KERNEL_ROWS, _CPU_MATRIX_SIZE
    x = torch.ones(rows, size)
    weight = kernels.pack(torch.ones(size, size, dtype=torch.int8 if int8 else dtype))
    scale = torch.ones(size) if int8 else None
    return max(peak, 2 * rows * size**2 / least_seconds(lambda: kernels.linear(x, weight, scale)))


def least_seconds(work: Callable[[], object]) -> float:
    """Return the shortest time that `work` takes in a few trials."""
    # A CPU that only emulates a precision would take very long over all the trials.
    deadline = time.perf_counter() + _MAX_SECONDS
    times = []
    for _ in range(_MAX_TRIALS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
    return min(times)
