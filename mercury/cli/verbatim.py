"""Take a user's text out of the arguments before Hydra can parse it, or expand `${...}` in it."""

import re
from collections.abc import Collection
from typing import Any

from mercury.errors import MercuryError

_HYDRA_FORMS = re.compile(r"""(stop|suffix)=null|stop=[\['"].*|suffix=\[[\d, ]+\]""", re.DOTALL)


def take_verbatim(arguments: list[str], names: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The values of `--name TEXT`, `--name=TEXT` and `name=TEXT`, and the other arguments.

    `stop` may be repeated. `stop=[a,b]`, `stop='a'` and the ids `suffix=[1,2]` are left to Hydra.
    """
    typed: dict[str, Any] = {}
    rest, remaining = [], iter(arguments)
    for argument in remaining:
        key, equals, text = argument.partition("=")
        name = key.removeprefix("--")
        for_hydra = _HYDRA_FORMS.fullmatch(argument)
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
