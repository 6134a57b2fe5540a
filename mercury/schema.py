"""Frozen dataclasses that check their own annotations.

Settings arrive from Python, Hydra and JSON. Declaring the type and range of each once, on its
field, gives all three the same one-line errors.
"""

import dataclasses
import functools
import math
import numbers
import re
import sys
import types
from collections.abc import Mapping
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from mercury.errors import MercuryError, unknown


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers a field admits. `ends` is interval notation: "(]" leaves `low` out."""

    low: float
    high: float = math.inf
    ends: str = "[]"

    def __contains__(self, value: float) -> bool:
        above = value >= self.low if self.ends[0] == "[" else value > self.low
        below = value <= self.high if self.ends[1] == "]" else value < self.high
        return above and below

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"{'at least' if self.ends[0] == '[' else 'above'} {self.low}"
        return f"in {self.ends[0]}{self.low}, {self.high}{self.ends[1]}"


Count = Annotated[int, Range(1)]
Index = Annotated[int, Range(0)]
Seed = Annotated[int, Range(0, 2**64, "[)")]
Positive = Annotated[float, Range(0, ends="(]")]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1, "[)")]


class ByteSize(int):
    """Written as a count of bytes, or as 80GB or 1.5GiB."""

    @classmethod
    def parse(cls, name: str, value: Any) -> "ByteSize":
        match = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?))?B?", str(value).upper())
        if match:
            unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
            if size := round(float(match[1]) * unit):
                return cls(size)
        raise MercuryError(f"{name} must be a size such as 80GB or 512MiB, got {value!r}")

    def readable(self) -> str:
        power = min((len(f"{self:d}") - 1) // 3, 4)
        return f"{self / 1000**power:.4g} {['', 'k', 'M', 'G', 'T'][power]}B"


class Checked:
    """Base of a frozen dataclass whose fields are validated on construction."""

    def __post_init__(self) -> None:
        for name, hint in _hints(cast(type, type(self))).items():
            object.__setattr__(self, name, check(name, getattr(self, name), hint))


Record = TypeVar("Record", bound=Checked)


def build(cls: type[Record], values: Mapping[str, Any], prefix: str = "") -> Record:
    """Make `cls` from plain values. Errors name a field as `prefix` + its name."""
    hints = _hints(cast(type, cls))
    for name in values:
        if name not in hints:
            raise unknown("option", f"{prefix}{name}", (prefix + valid for valid in hints))
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and values.get(field.name) is None:
            raise MercuryError(f"{prefix}{field.name} is required")
    return cls(**{name: check(prefix + name, value, hints[name]) for name, value in values.items()})


def build_named(
    kind: str, classes: Mapping[str, type[Record]], values: Mapping[str, Any]
) -> Record:
    """Make the one of `classes` that `values["name"]` names, from the other values."""
    settings = dict(values)
    name = settings.pop("name", None)
    if name not in classes:
        raise unknown(kind, name, classes)
    return build(classes[name], settings, f"{kind}.")


def without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    """At the top level alone, for values that hold a user's JSON, in which null has a meaning."""
    return {name: value for name, value in values.items() if value is not None}


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are set. None means "use the default" everywhere."""
    nested = {name: given(v) or None for name, v in values.items() if isinstance(v, Mapping)}
    return without_none({**values, **nested})


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    flat = {}
    for name, value in values.items():
        is_group = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{name}.") if is_group else {prefix + name: value})
    return flat


def as_arguments(values: Mapping[str, Any]) -> str:
    """Return settings as they are typed on the command line."""
    return " ".join(f"{name}={value}" for name, value in values.items())


class Option(NamedTuple):
    """What a field of a `Checked` class declares, for `--help` and for the command line."""

    hint: Any  # its type annotation
    default: Any  # None if it has none
    help: str


def option(default: Any = dataclasses.MISSING, help: str = "") -> Any:
    """Declare a dataclass field with the text that `--help` shows for it."""
    return dataclasses.field(default=default, metadata={"help": help})


def options_of(cls: Any) -> dict[str, Option]:
    """Return what each field of the dataclass `cls` declares, by name."""
    options = {}
    for field in dataclasses.fields(cls):
        default = None if field.default is dataclasses.MISSING else field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        options[field.name] = Option(
            _hints(cls)[field.name], default, field.metadata.get("help", "")
        )
    return options


def check(name: str, value: Any, hint: Any) -> Any:
    """Return `value` as the type `hint` describes, or raise an error that names it."""
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):  # `X | None` is the only union in use
        return None if value is None else check(name, value, args[args[0] is types.NoneType])
    if origin is Annotated:
        value = check(name, value, args[0])
        if value not in args[1]:
            raise MercuryError(f"{name} must be {args[1]}, got {value}")
        return value
    if origin is Literal:
        if value not in args:
            raise unknown(name, value, args)
        return value
    if origin is tuple:  # one item stands for a list of one
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(check(name, item, args[0]) for item in items)
    if hint is ByteSize:
        return ByteSize.parse(name, value)
    if origin is None and issubclass(hint, Checked) and isinstance(value, Mapping):
        return build(hint, value, f"{name}.")
    return _check_plain(name, value, origin or hint)


def unchecked_fields(cls: type) -> list[str]:
    """Those whose type is none that settings can have."""

    def known(hint: Any) -> bool:
        origin, args = get_origin(hint), get_args(hint)
        if origin in (Union, types.UnionType):
            return len(args) == 2 and types.NoneType in args and all(map(known, args))
        if origin is tuple:
            return args[1:] == (...,) and known(args[0])
        plain = int, float, bool, str, dict, types.NoneType, ByteSize, Literal, Annotated
        return (origin or hint) in plain

    return [name for name, hint in _hints(cls).items() if not known(hint)]


def _check_plain(name: str, value: Any, kind: type) -> Any:
    if kind in (int, float):
        number = isinstance(value, numbers.Integral if kind is int else numbers.Real)
        if number and not isinstance(value, bool) and abs(value) <= sys.float_info.max:
            return kind(value)
    elif isinstance(value, kind):
        return value
    wanted = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}
    raise MercuryError(f"{name} must be {wanted.get(kind, 'a mapping')}, got {value!r:.200}")


@functools.cache
def _hints(cls: Any) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
