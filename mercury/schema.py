"""Declare settings as frozen dataclasses that check their fields against their annotations.

Settings arrive from Python, from Hydra and from JSON. Declaring the type, range, default and help
text of each once, on its field, gives all three the same one-line errors. `validation.py` does the
checking, with pydantic. It is imported late, so that `--help` can read declarations without it.
"""

import dataclasses
import functools
import math
import re
import types
from collections.abc import Mapping
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from mercury.errors import MercuryError, unknown


@dataclasses.dataclass(frozen=True)
class Range:
    """The interval that a number must lie in, as in `Annotated[float, Range(0, 1)]`.

    `ends` has the interval's two brackets: "(]" excludes `low` and includes `high`.
    """

    low: float
    high: float = math.inf
    ends: str = "[]"

    def __contains__(self, value: float) -> bool:
        above_low = value >= self.low if self.ends[0] == "[" else value > self.low
        below_high = value <= self.high if self.ends[1] == "]" else value < self.high
        return above_low and below_high

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"at least {self.low}" if self.ends[0] == "[" else f"above {self.low}"
        return f"in {self.ends[0]}{self.low}, {self.high}{self.ends[1]}"

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core.core_schema import no_info_after_validator_function

        from mercury.validation import require_within

        validator = functools.partial(require_within, self)
        return no_info_after_validator_function(validator, handler(source))


Count = Annotated[int, Range(1)]
Index = Annotated[int, Range(0)]
Seed = Annotated[int, Range(0, 2**64, "[)")]
Positive = Annotated[float, Range(0, ends="(]")]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1, "[)")]

_SIZE = re.compile(r"(?P<number>\d+\.?\d*) ?(?:(?P<prefix>[KMGT])(?P<binary>I?))?B?")
_SIZE_POWERS = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}
_SIZE_UNITS = ("B", "kB", "MB", "GB", "TB")


class ByteSize(int):
    """A positive number of bytes, which a user may write as 1000, 80GB or 1.5GiB."""

    @classmethod
    def parse(cls, name: str, value: Any) -> "ByteSize":
        """Return the size that `value` spells, or raise an error about the setting `name`."""
        if match := _SIZE.fullmatch(str(value).upper()):
            base = 1024 if match["binary"] else 1000
            size = round(float(match["number"]) * base ** _SIZE_POWERS[match["prefix"]])
            if size > 0:
                return cls(size)
        raise MercuryError(f"{name} must be a size such as 80GB or 512MiB, got {value!r}")

    _from_setting = parse  # The hook that `validation.py` calls for a field of this type.

    def readable(self) -> str:
        """Return the size to four digits in decimal units, such as "1.611 GB"."""
        power = min((len(f"{self:d}") - 1) // 3, len(_SIZE_UNITS) - 1)
        return f"{self / 1000**power:.4g} {_SIZE_UNITS[power]}"


_DURATION = re.compile(r"(?:(\d+\.?\d*)d)?(?:(\d+\.?\d*)h)?(?:(\d+\.?\d*)m)?(?:(\d+\.?\d*)s?)?")
_CLOCK_TIME = re.compile(r"(?:(\d+)[:-])?(\d+):(\d+):(\d+)")  # as Lightning and Slurm write it
_SECONDS_IN = (86400, 3600, 60, 1)


class Duration(float):
    """A positive number of seconds, which a user may write as 90, 10m, 1h30m or 01:30:00."""

    @classmethod
    def _from_setting(cls, name: str, value: Any) -> "Duration":
        if match := _DURATION.fullmatch(str(value)) or _CLOCK_TIME.fullmatch(str(value)):
            parts = zip(match.groups("0"), _SECONDS_IN, strict=True)
            if seconds := sum(float(number) * unit for number, unit in parts):
                return cls(seconds)
        raise MercuryError(f"{name} must be a time such as 90s, 1h30m or 01:30:00, got {value!r}")


class Checked:
    """The base of a frozen dataclass whose fields are validated and converted on construction.

    A field's type may be int, float, bool, str, dict, `ByteSize`, a `Literal`, a number with a
    `Range`, another `Checked` class, or a list, tuple or union of those. A subclass that has rules
    between its fields overrides `__post_init__`, and calls this one first.
    """

    def __post_init__(self) -> None:
        from mercury.validation import validate

        for name, hint in _field_hints(type(self)).items():  # type: ignore[arg-type]
            object.__setattr__(self, name, validate(name, getattr(self, name), hint))

    @classmethod
    def _from_setting(cls, name: str, value: Any) -> Any:
        """The hook that `validation.py` calls for a field of this type, which may be a mapping."""
        return build(cls, value, f"{name}.") if isinstance(value, Mapping) else value


Settings = TypeVar("Settings", bound=Checked)


def check(name: str, value: Any, hint: Any) -> Any:
    """Return `value` as the type `hint`, or raise a `MercuryError` that calls it `name`."""
    from mercury.validation import validate

    return validate(name, value, hint)


def build(cls: type[Settings], values: Mapping[str, Any], prefix: str = "") -> Settings:
    """Make `cls` from a user's values. An error names a field with `prefix`, such as "task."."""
    hints = _field_hints(cls)  # type: ignore[arg-type]
    for name in values:
        if name not in hints:
            raise unknown("option", f"{prefix}{name}", (prefix + valid for valid in hints))
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and values.get(field.name) is None:
            raise MercuryError(f"{prefix}{field.name} is required")
    # The constructor checks the values too, but its errors would lack the prefix.
    return cls(**{name: check(prefix + name, value, hints[name]) for name, value in values.items()})


def build_named(
    kind: str, classes: Mapping[str, type[Settings]], values: Mapping[str, Any]
) -> Settings:
    """Make the one of `classes` that `values["name"]` selects, from the other values."""
    settings = dict(values)
    name = settings.pop("name", None)
    if name not in classes:
        raise unknown(kind, name, classes)
    return build(classes[name], settings, f"{kind}.")


class Option(NamedTuple):
    """What a field of a `Checked` class declares, for `--help` and for the command line."""

    hint: Any  # The type annotation.
    default: Any  # None if the field is required.
    help: str


def option(default: Any = dataclasses.MISSING, help: str = "") -> Any:
    """Declare a dataclass field with the text that `--help` shows for it."""
    return dataclasses.field(default=default, metadata={"help": help})


def options_of(cls: Any) -> dict[str, Option]:
    """Return what each field of the dataclass `cls` declares, by name."""
    options = {}
    for field in dataclasses.fields(cls):
        options[field.name] = Option(
            hint=_field_hints(cls)[field.name],
            default=_default_of(field),
            help=field.metadata.get("help", ""),
        )
    return options


def unchecked_fields(cls: type) -> list[str]:
    """Return the fields of `cls` whose values could not be written in YAML or JSON."""
    return [name for name, hint in _field_hints(cls).items() if not _is_plain_type(hint)]


def _is_plain_type(hint: Any) -> bool:
    origin = get_origin(hint)
    if origin in (Union, types.UnionType, list, tuple):
        return all(_is_plain_type(member) for member in get_args(hint) if member is not ...)
    if origin is Annotated:
        return _is_plain_type(get_args(hint)[0])
    return (origin or hint) in (int, float, bool, str, dict, types.NoneType, ByteSize, Literal)


def _default_of(field: dataclasses.Field[Any]) -> Any:
    """Return a field's default, or None if it is required."""
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


@functools.cache
def _field_hints(cls: Any) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that are not None, and leave nested values as they are.

    Use this, and not `given`, where a value may be a user's JSON, in which null has a meaning.
    """
    return {name: value for name, value in values.items() if value is not None}


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a user has set, at every depth. None means "use the default"."""
    result = {}
    for name, value in values.items():
        if not isinstance(value, Mapping):
            result[name] = value
        elif nested := given(value):
            result[name] = nested
    return without_none(result)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings as one mapping from dotted names, such as "trainer.max_steps"."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def as_arguments(values: Mapping[str, Any]) -> str:
    """Return settings as they are typed on the command line."""
    return " ".join(f"{name}={value}" for name, value in values.items())
