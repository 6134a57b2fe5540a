"""What happens on a kernel's first use: a check against PyTorch, or a timing against a rival."""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mercury.errors import first_line

_TIMED_RUNS = 3
_THREAD = threading.local()  # Its `first_use_seconds` add up the time that `steady_clock` omits.


def steady_clock() -> float:
    """Return `time.perf_counter()`, less this thread's time in checks, timings and recordings."""
    return time.perf_counter() - getattr(_THREAD, "first_use_seconds", 0.0)


@contextlib.contextmanager
def _off_the_clock() -> Iterator[None]:
    stopped_at = steady_clock()
    try:
        yield
    finally:
        _THREAD.first_use_seconds = time.perf_counter() - stopped_at


def is_faster(first: Callable[[], object], second: Callable[[], object], gpu: torch.device) -> bool:
    """Return whether `first` takes less time than `second`, by the best of a few runs of each."""

    def seconds(work: Callable[[], object]) -> float:
        torch.cuda.synchronize(gpu)
        start = time.perf_counter()
        work()
        torch.cuda.synchronize(gpu)
        return time.perf_counter() - start

    with _off_the_clock():
        first_best, second_best = (min(map(seconds, [x] * _TIMED_RUNS)) for x in (first, second))
    return first_best < second_best


def passes_check(name: str, device: torch.device, check: Callable[[], None]) -> bool:
    """Run `check`. If it raises, warn that the kernel `name` is not used, and return False."""
    try:
        with _off_the_clock():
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
