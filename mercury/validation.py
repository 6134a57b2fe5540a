"""Validate a value against a type annotation with pydantic, and word its errors in one line.

Validation is strict: "3" is not 3, True is not 1, and a float must be finite. There are two
conveniences. Any number type, such as NumPy's, becomes a Python number, and a single item stands
for a list of one. Importing pydantic takes a few tenths of a second, so `schema.py` imports this
module only when it first checks a value.
"""

import functools
import numbers
import sys
import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic
from pydantic import BeforeValidator, PlainValidator, ValidationInfo, WrapValidator
from pydantic_core import ErrorDetails, PydanticCustomError, PydanticKnownError

from mercury.errors import MercuryError, unknown

STRICT = pydantic.ConfigDict(strict=True, allow_inf_nan=False)

# For each of pydantic's errors about a value's type, what the value should have been.
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}


def validate(name: str, value: Any, hint: Any) -> Any:
    """Return `value` as the type `hint`, or raise a `MercuryError` that calls it `name`."""
    try:
        # The validators that word their own errors read the name from the context.
        return _adapter(hint).validate_python(value, context=name)
    except pydantic.ValidationError as error:
        raise explain(name, error.errors()[0]) from None


def explain(name: str, error: ErrorDetails) -> MercuryError:
    """Return one of pydantic's errors as a line about the setting `name`."""
    context = error.get("ctx", {})
    if isinstance(context.get("error"), MercuryError):
        return context["error"]
    if error["type"] in _EXPECTED:
        return _wrong_type(name, _EXPECTED[error["type"]], error["input"])
    if error["type"] == "unknown_choice":
        return unknown(name, str(error["input"])[:80], map(str, context["choices"]))
    if error["type"] == "missing":
        return MercuryError(f"{name} is required")
    if error["type"] == "refused":
        return MercuryError(f"{name} {context['reason']}")
    return MercuryError(f"{name} is not valid: {error['msg']}")


def refused(reason: str) -> PydanticCustomError:
    """Return an error for a validator to raise. `explain` puts the setting's name before it."""
    return PydanticCustomError("refused", "{reason}", {"reason": reason})


def require_choice(choices: tuple[Any, ...], value: Any) -> Any:
    """Validate that `value` is one of `choices`. The error suggests the nearest one."""
    if value not in choices:
        raise PydanticCustomError("unknown_choice", "not a choice", {"choices": choices})
    return value


def require_within(bounds: Any, value: float) -> float:
    """Validate that `value` is within `bounds`, which is a `schema.Range`."""
    if value not in bounds:
        raise refused(f"must be {bounds}, got {value}")
    return value


def _carrying(error: MercuryError) -> PydanticCustomError:
    """Pass a finished error through pydantic, which fails on a message that is not valid UTF-8."""
    return PydanticCustomError("mercury_error", "not valid", {"error": error})


def _wrong_type(name: str, expected: str, value: Any) -> MercuryError:
    return MercuryError(f"{name} must be {expected}, got {value!r:.200}")


@functools.cache
def _adapter(hint: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_with_validators(hint), config=STRICT)


def _with_validators(hint: Any) -> Any:
    """Return `hint` with the validators that give it this module's rules, at every depth."""
    origin = get_origin(hint)
    arguments = get_args(hint)
    if hint in (Any, object, bool, str, types.NoneType, ...):
        return hint
    if hint is int:
        return Annotated[int, BeforeValidator(_python_int)]
    if hint is float:
        return Annotated[float, BeforeValidator(_python_float)]
    if origin is Literal:
        return Annotated[Any, PlainValidator(lambda value: require_choice(arguments, value))]
    if origin is Annotated:
        return Annotated[(_with_validators(arguments[0]), *arguments[1:])]
    if origin in (Union, types.UnionType):
        union = Union[tuple(map(_with_validators, arguments))]  # type: ignore[valid-type]  # noqa: UP007
        if len(arguments) == 2 and types.NoneType in arguments:
            return union
        return Annotated[union, WrapValidator(_one_error_for_union)]
    if origin in (list, tuple):
        sequence = origin[tuple(map(_with_validators, arguments))]
        return Annotated[sequence, BeforeValidator(lambda value: origin(_items(value)))]
    if origin is dict and arguments[1] is not Any:
        return origin[tuple(map(_with_validators, arguments))]
    return Annotated[Any, PlainValidator(functools.partial(_instance_of, origin or hint))]


def _instance_of(cls: type, value: Any, info: ValidationInfo) -> Any:
    """A class with a `_from_setting` method converts a user's value itself."""
    if hasattr(cls, "_from_setting"):
        try:
            value = cls._from_setting(info.context, value)
        except MercuryError as error:
            raise _carrying(error) from None
    if not isinstance(value, cls):
        raise PydanticKnownError("dict_type")  # A user writes any class's settings as a mapping.
    return value


def _python_int(value: Any) -> int:
    # An integer beyond the range of a float would overflow in the first division.
    if not isinstance(value, numbers.Integral) or abs(int(value)) > sys.float_info.max:
        raise PydanticKnownError("int_type")
    return value if isinstance(value, int) else int(value)  # pydantic itself refuses a bool.


def _python_float(value: Any) -> Any:
    # Even in strict mode, pydantic would convert anything with `__float__`, such as an array.
    if not isinstance(value, numbers.Real):
        raise PydanticKnownError("float_type")
    return value


def _items(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [value]


def _one_error_for_union(value: Any, validate_union: Any, info: ValidationInfo) -> Any:
    """Report a member's own error if the value has its type, and otherwise list the members."""
    name = str(info.context)
    try:
        return validate_union(value)
    except pydantic.ValidationError as failure:
        errors = failure.errors()
    expected = []
    for error in errors:
        if error["input"] is not value and error["type"] in _EXPECTED:
            raise _carrying(explain(name, error))  # The value is a list with a bad item.
        if error["type"] in _EXPECTED:
            expected.append(_EXPECTED[error["type"]])
        elif error["type"] == "unknown_choice":
            expected += map(repr, error["ctx"]["choices"])
        else:
            raise _carrying(explain(name, error))
    raise _carrying(_wrong_type(name, " or ".join(dict.fromkeys(expected)), value))
