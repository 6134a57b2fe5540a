"""The one place that decides between a kernel and its PyTorch reference.

A kernel is trusted on a device only after it has agreed with its reference there. The environment
can overrule the device: MERCURY_KERNELS=off uses no kernel of ours, and MERCURY_KERNELS=on uses
Triton's on a CPU too, which needs TRITON_INTERPRET=1.
"""

import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from mercury.errors import first_line, unknown

VERDICTS: dict[tuple[str, torch.device, Hashable, bool], bool] = {}


@functools.cache
def choice() -> str:
    if (chosen := os.environ.get("MERCURY_KERNELS") or "auto") not in ("auto", "on", "off"):
        raise unknown("MERCURY_KERNELS", chosen, ["auto", "on", "off"])
    return chosen


def has_kernels(device: torch.device) -> bool:
    return choice() in ("on", "auto" if device.type == "cuda" else "on") and _has_triton()


def trusted(
    name: str,
    device: torch.device,
    variant: Hashable,
    check: Callable[[], None],
    in_c: bool = False,
) -> bool:
    """`check` raises if the kernel differs from its reference. It runs once for each `variant`."""
    if not (has_kernels(device) or in_c):
        return False
    if (key := (name, device, variant, has_kernels(device))) not in VERDICTS:
        VERDICTS[key] = passes(name, device, check)
    return VERDICTS[key]


def passes(name: str, device: torch.device, check: Callable[[], None]) -> bool:
    try:
        check()
    except Exception as error:  # a compiler or a driver can raise nearly anything
        message = f"{name} failed its check on {device}, and is not used: {first_line(error)}"
        warnings.warn(message, stacklevel=2)
        return False
    return True


def require_close(found: Tensor, wanted: Tensor, dtype: torch.dtype) -> None:
    """Within the rounding of `dtype`, at the scale of the largest value."""
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-3) * wanted.abs().max().item()
    if not (error := (found.double() - wanted.double()).abs().max().item()) <= tolerance:
        raise ArithmeticError(f"it differs from its reference by {error:.3g}")


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
