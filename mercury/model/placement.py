"""Where a model runs and in what precision, from the names that users type."""

import os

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


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
