"""Read the forms of argument that Hydra lacks: literal text, `--name value`, and bare words."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from mercury.errors import MercuryError

# The spellings of a text option that are not literal text, and so are left to Hydra.
_HYDRA_SPELLING = re.compile(
    r"""
      (stop|suffix|response_format|tools|template|name|system)=null  # The option is unset.
    | stop=[\['"].*                            # A list, or a quoted string.
    | suffix=\[[\d,\ ]+\]                      # Token ids.
    """,
    re.DOTALL | re.VERBOSE,
)
_HYDRA_FLAGS = ("--cfg", "--config-dir", "--multirun")
_OVERRIDE = re.compile(r"[\w.+]+=")


def take_text_options(
    arguments: list[str], names: Collection[str]
) -> tuple[dict[str, Any], list[str]]:
    """Return the values of the text options `names`, exactly as typed, and the other arguments.

    Hydra would split a user's text at commas and expand `${...}` in it. An option may be written
    as `--name TEXT`, `--name=TEXT` or `name=TEXT`. Only `stop` may be repeated, and it is a list.
    """
    texts: dict[str, Any] = {}
    others = []
    remaining = iter(arguments)
    for argument in remaining:
        key, equals, after_equals = argument.partition("=")
        name = _option_name(key)
        is_option = equals or key.startswith("--")
        if name not in names or not is_option or _HYDRA_SPELLING.fullmatch(argument):
            others.append(argument)
            continue
        text = after_equals if equals else next(remaining, None)
        if text is None:
            raise MercuryError(f"{key} needs text after it")
        if name == "stop":
            texts.setdefault(name, []).append(text)
        elif name in texts:
            raise MercuryError(f"{name} is given twice")
        else:
            texts[name] = text
    return texts, others


def flags_as_overrides(arguments: list[str], positional: Sequence[str]) -> list[str]:
    """Rewrite `--some-name VALUE` as `some_name=VALUE`, and bare words as the `positional` options.

    From the first of Hydra's own flags on, the arguments are left as they are.
    """
    rewritten: list[str] = []
    unfilled = list(positional)
    remaining = iter(arguments)
    for argument in remaining:
        key, equals, after_equals = argument.partition("=")
        if key in _HYDRA_FLAGS:
            return [*rewritten, argument, *remaining]
        if key.startswith("--"):
            value = after_equals if equals else next(remaining, None)
            if value is None or (not equals and value.startswith("--")):
                raise MercuryError(f"{key} needs a value after it")
            rewritten.append(f"{_option_name(key)}={value}")
        elif unfilled and not argument.startswith("-") and not _OVERRIDE.match(argument):
            rewritten.append(f"{unfilled.pop(0)}={argument}")
        else:
            rewritten.append(argument)
    return rewritten


def name_the_model(arguments: list[str]) -> list[str]:
    """Rewrite a first bare word: a folder or a hub id as `checkpoint=`, and else as `model=`."""
    if not arguments or "=" in arguments[0] or arguments[0].startswith("-"):
        return arguments
    word, *others = arguments
    key = "checkpoint" if "/" in word or Path(word).exists() else "model"
    return [f"{key}={word}", *others]


def _option_name(key: str) -> str:
    return key.removeprefix("--").replace("-", "_")
