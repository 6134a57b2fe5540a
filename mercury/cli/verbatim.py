"""Take a user's text out of the arguments before Hydra can parse it, or expand `${...}` in it."""

from collections.abc import Collection
from typing import Any

from mercury.errors import MercuryError


def take_verbatim(arguments: list[str], names: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The values of `--name TEXT`, `--name=TEXT` and `name=TEXT`, and the other arguments.

    `stop` may be repeated. `stop=[a,b]` and `stop='a'` are Hydra's own forms and are left to it.
    """
    typed: dict[str, Any] = {}
    rest, remaining = [], iter(arguments)
    for argument in remaining:
        key, equals, text = argument.partition("=")
        name = key.removeprefix("--")
        for_hydra = argument in ("stop=null", "suffix=null") or (
            key == "stop" and text.startswith(("[", "'", '"'))
        )
        if name not in names or for_hydra or not (equals or key.startswith("--")):
            rest.append(argument)
            continue
        value = text if equals else next(remaining, None)
        if value is None:
            raise MercuryError(f"{key} needs text after it")
        if name == "stop":
            typed.setdefault(name, []).append(value)
        elif name in typed:
            raise MercuryError(f"{name} is given twice")
        else:
            typed[name] = value
    return typed, rest
