"""The one exception that means "the input is wrong". Its message is a single line."""

import difflib
from collections.abc import Iterable


class MercuryError(ValueError):
    """Bad input: an option, a file or a prompt. The command line prints it with no traceback."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> MercuryError:
    """An error for a name that is not in `valid`, pointing to the nearest one that is."""
    choices = sorted(valid)
    nearest = sorted((one for one in choices if one.endswith(f".{name}")), key=len)
    nearest += difflib.get_close_matches(str(name), choices, n=1)
    listing = (
        "the manual and --help list them"
        if kind == "option"
        else f"choose from {', '.join(choices)}"
    )
    listing += ", or set MERCURY_PLUGINS" * (kind in ("schedule", "sampler", "task", "loss"))
    hint = f"did you mean '{nearest[0]}'?" if nearest else listing
    return MercuryError(f"unknown {kind} '{name}'; {hint}")


def first_line(error: BaseException) -> str:
    """What another library's exception says, cut down to fit into one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
