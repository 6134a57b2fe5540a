"""The exception that means "the input is wrong", and helpers that word its one-line message."""

import difflib
from collections.abc import Iterable

# A name of one of these kinds may be unknown only because its plugin is not loaded.
_PLUGIN_KINDS = ("schedule", "sampler", "task", "loss")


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
