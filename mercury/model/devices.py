"""The machine that a model runs on: choosing a device and a precision, and using them well."""

import contextlib
import mmap
import os
from pathlib import Path

import numpy as np
import torch

from mercury.errors import MercuryError, unknown

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_AMPERE = (8, 0)
_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


def choose_device(name: str | torch.device) -> torch.device:
    """Return the device that a user names: "auto", "cpu", "cuda" or "cuda:N".

    The meta device is for Mercury's own use, so it is accepted as a `torch.device` and not as text.
    """
    if name == torch.device("meta"):
        return torch.device(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = str(name).partition(":")
    index = index or "0"
    if device_type not in ("cpu", "cuda") or not index.isdecimal():
        raise unknown("device", name, ["auto", "cpu", "cuda"])
    if device_type == "cuda" and int(index) >= (count := torch.cuda.device_count()):
        raise MercuryError(f"device={name} is not available: PyTorch sees {count} CUDA devices")
    return torch.device(name)


def choose_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """Return the precision that a user names: "float32", "bfloat16", "float16" or "auto".

    "auto" is bfloat16 on a GPU that has it, and float32 elsewhere.
    """
    if name == "auto":
        return torch.bfloat16 if has_bfloat16(device) else torch.float32
    if dtype_name(name) not in _DTYPES:
        raise unknown("dtype", name, ["auto", *_DTYPES])
    return _DTYPES[dtype_name(name)]


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` is a GPU whose tensor cores multiply bfloat16."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _AMPERE


def total_memory(device: torch.device) -> int:
    """Return the bytes of a GPU's memory, or of the machine's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def device_line(first: torch.device, precision: str, count: int = 1, advice: str = "") -> str:
    """Return the line with which a command opens: its devices, its precision and any idle GPUs.

    The command uses `count` devices of this machine, and `advice` says how it could use more.
    """
    if first.type == "cuda":
        index = first.index or 0
        indices = f"{index}-{index + count - 1}" if count > 1 else index
        name = f"cuda:{indices} ({torch.cuda.get_device_name(first)})"
    else:
        name = f"cpu ({count} processes)" if count > 1 else "cpu"
    line = f"device: {name}, {precision}"
    num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    num_idle = num_gpus - count if first.type == "cuda" else num_gpus
    if num_idle:
        line += f"; {num_idle} of {num_gpus} GPUs left idle"
        if first.type != "cuda":
            return f"{line} (see device=auto)"
        return f"{line} ({advice})" if advice else line
    if not num_gpus and _NVIDIA_DRIVER.exists():
        line += f"; this machine has an NVIDIA driver, but torch {torch.__version__} can use no GPU"
    return line


def on_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `array` as a tensor on `device`, without waiting for the work that is queued there.

    On a CPU the tensor shares the array's memory.
    """
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)


def prefer_huge_pages(memory: mmap.mmap, size: int) -> None:
    """Ask the operating system to back the first `size` bytes of `memory` with huge pages.

    A pass reads each byte of the weights once, so with small pages it misses the TLB on every one.
    """
    # Only Linux has this advice, and its kernel may be built without it.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, 0, size)


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
