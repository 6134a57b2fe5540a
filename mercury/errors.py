"""The exception that means "the input is wrong", and helpers that word its one-line message."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator

# A name of one of these kinds may be unknown only because its plugin is not loaded.
_PLUGIN_KINDS = ("schedule", "sampler", "task", "loss")
# This is how the allocators of PyTorch for a GPU and for a CPU, and cuBLAS, say it.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED")


class MercuryError(ValueError):
    """An option, a file or a prompt is bad. The command line prints this with no traceback."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> MercuryError:
    """Return an error for a `name` that is not in `valid`, which suggests the nearest that is."""
    choices = sorted(valid)
    # A user who writes `max_steps` most likely means `trainer.max_steps`.
    nearest = sorted((choice for choice in choices if choice.endswith(f".{name}")), key=len)
    nearest += difflib.get_close_matches(str(name), choices, n=1)
    if nearest:
        advice = f"did you mean '{nearest[0]}'?"
    elif kind == "option":
        advice = "the manual and --help list them"
    else:
        advice = f"choose from {', '.join(choices)}"
        if kind in _PLUGIN_KINDS:
            advice += ", or set MERCURY_PLUGINS"
    return MercuryError(f"unknown {kind} '{name}'; {advice}")


def first_line(error: BaseException) -> str:
    """Return the first line of another library's exception, to quote in a `MercuryError`."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextlib.contextmanager
def out_of_memory_explained(advice: str) -> Iterator[None]:
    """Turn a failed allocation into a `MercuryError` that ends with `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
        raise MercuryError(f"out of memory; {advice}") from error


@contextlib.contextmanager
def errors_prefixed(name: str) -> Iterator[None]:
    """Put `name`, such as a checkpoint's, before the message of any `MercuryError`."""
    try:
        yield
    except MercuryError as error:
        raise MercuryError(f"{name}: {error}") from error
