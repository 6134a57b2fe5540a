"""The one place that decides between a kernel and its PyTorch reference.

A kernel is trusted on a device only after it has agreed with its reference there. The environment
can overrule the device: MERCURY_KERNELS=off uses no kernel of ours, and MERCURY_KERNELS=on uses
Triton's on a CPU too, which needs TRITON_INTERPRET=1. The name of an instruction set, such as avx2,
forces that build of the C kernels.
"""

import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from mercury.errors import first_line, unknown

_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The builds of the C kernels, best first, and the compiler's names for the features they use.
INSTRUCTION_SETS = {
    "avx512_bf16": (*_AVX512, "avx512vnni", "avx512bf16"),
    "avx512_vnni": (*_AVX512, "avx512vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}

VERDICTS: dict[tuple[str, torch.device, Hashable, str], bool] = {}


@functools.cache
def choice() -> str:
    known = ["auto", "on", "off", *INSTRUCTION_SETS]
    if (chosen := os.environ.get("MERCURY_KERNELS") or "auto") not in known:
        raise unknown("MERCURY_KERNELS", chosen, known)
    return chosen


def has_kernels(device: torch.device) -> bool:
    """Whether Triton's kernels run on `device`."""
    wanted = choice() != "off" if device.type == "cuda" else choice() == "on"
    return wanted and _has_triton()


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
    if (key := (name, device, variant, choice())) not in VERDICTS:
        VERDICTS[key] = passes_check(name, device, check)
    return VERDICTS[key]


def passes_check(name: str, device: torch.device, check: Callable[[], None]) -> bool:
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
