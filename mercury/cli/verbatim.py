"""Arguments in forms that are not Hydra's. It must not parse a user's text, or expand `${...}`."""

import re
from collections.abc import Collection
from typing import Any

from mercury.errors import MercuryError

_HYDRA_FORMS = re.compile(
    r"""(stop|suffix|response_format|name)=null|stop=[\['"].*|suffix=\[[\d, ]+\]""", re.DOTALL
)

_HYDRA_FLAGS = "--cfg", "--config-dir", "--multirun"


def take_verbatim(arguments: list[str], names: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The values of `--name TEXT`, `--name=TEXT` and `name=TEXT`, and the other arguments.

    `stop` may be repeated. `stop=[a,b]`, `stop='a'` and the ids `suffix=[1,2]` are left to Hydra.
    """
    typed: dict[str, Any] = {}
    rest, remaining = [], iter(arguments)
    for argument in remaining:
        key, equals, text = argument.partition("=")
        name = key.removeprefix("--").replace("-", "_")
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


def as_options(arguments: list[str], positional: list[str]) -> list[str]:
    """For commands that also take bare words in this order, and `--some-name VALUE`."""
    options, remaining, names = list[str](), iter(arguments), iter(positional)
    for argument in remaining:
        key, equals, value = argument.partition("=")
        if key.startswith("--") and key not in _HYDRA_FLAGS:
            if not equals and (value := next(remaining, "--")).startswith("--"):
                raise MercuryError(f"{key} needs a value after it")
            argument = f"{key[2:].replace('-', '_')}={value}"
        elif key in _HYDRA_FLAGS:  # what follows is Hydra's
            return [*options, argument, *remaining]
        elif not key.startswith("-") and not (equals and re.fullmatch(r"[\w.+]+", key)):
            argument = f"{name}={argument}" if (name := next(names, None)) else argument
        options.append(argument)
    return options
