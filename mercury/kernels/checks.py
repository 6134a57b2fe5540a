"""The self-check that a kernel must pass, against its PyTorch reference, before it is used."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from mercury.errors import first_line


def passes_check(name: str, device: torch.device, check: Callable[[], None]) -> bool:
    """Run `check`. If it raises, warn that the kernel `name` is not used, and return False."""
    try:
        check()
    except Exception as error:  # A compiler or a driver can raise nearly anything.
        message = f"{name} failed its check on {device}, and is not used: {first_line(error)}"
        warnings.warn(message, stacklevel=2)
        return False
    return True


def require_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Raise unless the two agree within the rounding of `dtype`, relative to the largest value."""
    relative_tolerance = max(8 * torch.finfo(dtype).eps, 1e-3)
    tolerance = relative_tolerance * expected.abs().max().item()
    error = (actual.double() - expected.double()).abs().max().item()
    if not error <= tolerance:  # Written so, this also catches NaN.
        raise ArithmeticError(f"it differs from its reference by {error:.3g}")
