"""`response_format`, in OpenAI's shape, and the grammar that llguidance makes of it."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from mercury.errors import MercuryError, first_line, unknown
from mercury.schema import check

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from mercury.text.tokenizer import Tokenizer

# llguidance follows references by recursion, and a long enough chain overflows the stack.
MOST_LEVELS, MOST_OBJECTS = 64, 1000

_TYPES = "text", "json_object", "json_schema"
_FIELDS = {"schema": dict, "name": str, "description": str, "strict": bool}
_COMPILING: Any = {
    # A space or an indented line. Unbounded, a model at a loss writes them until `max_tokens`.
    "whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,20}",
    # With \u, a second spelling of a key could replace its value.
    "json_allowed_escapes": 'nrbtf\\"',
}
_BY_NAME = "properties", "patternProperties", "$defs", "definitions", "dependentSchemas"
_DATA, _NOTES = ("const", "enum"), ("default", "examples")
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_EXACT = 2**53  # up to here, a float holds every whole number
_NEGATED = re.compile(r"\\.|(\[\^)([\]-])?", re.DOTALL)


class FormatError(MercuryError):
    """A reply that is under way cannot be held to its schema."""


def check_format(value: Any) -> dict[str, Any] | None:
    """`value` as plain JSON values, or None for free text. A type's name stands for the type."""
    value = {"type": value} if isinstance(value, str) else value
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise MercuryError('response_format must be a mapping such as {"type": "json_object"}')
    if (kind := value.get("type")) not in _TYPES:
        raise unknown("response_format type", kind, _TYPES)
    fields = ("type", "json_schema") if kind == "json_schema" else ("type",)
    for name in (name for name in value if name not in fields):
        shape = '{"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}'
        raise MercuryError(f"response_format has no field '{name}'; a schema goes in {shape}")
    if kind != "json_schema":
        return None if kind == "text" else dict(value)
    named = check("response_format.json_schema", value.get("json_schema"), dict)
    for name, field in named.items():
        if name not in _FIELDS:
            raise unknown("json_schema field", name, _FIELDS)
        check(f"response_format.json_schema.{name}", field, _FIELDS[name] | None)
    _check_schema(check("response_format.json_schema.schema", named.get("schema"), dict))
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise MercuryError(f"the schema is not JSON: {first_line(error)}") from error


def _check_schema(schema: dict[str, Any]) -> None:
    if "x-guidance" in schema:
        raise MercuryError("x-guidance is not supported, since it can let invalid JSON through")
    if sum(isinstance(part, dict) for part in _within(schema, MOST_LEVELS)) > MOST_OBJECTS:
        raise MercuryError(f"the schema has more than {MOST_OBJECTS} objects")
    for part in _subschemas(schema):
        least = part.get("minProperties")
        repeats = part.get("additionalProperties") is not False or "patternProperties" in part
        if isinstance(least, int | float) and least > 1 and repeats:  # a key could come twice
            raise MercuryError("minProperties above 1 needs additionalProperties to be false")
        for value in _within([part.get(name) for name in _DATA], MOST_LEVELS + 1):
            if isinstance(value, int) and abs(value) > _EXACT:
                raise MercuryError(f"{value} is too large to be enforced exactly; make it a string")
        for name, sign in _BOUNDS.items():
            if isinstance(bound := part.get(name), int) and sign * bound > _EXACT:
                raise MercuryError(f"{name} {bound} is too large to be enforced exactly")


def _within(value: Any, levels: int) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list | tuple):
        if not levels:
            raise MercuryError(f"the schema's depth is more than {MOST_LEVELS} levels")
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _within(inner, levels - 1)


def _subschemas(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        for key, inner in value.items():
            if key not in _DATA + _NOTES:
                named = key in _BY_NAME and isinstance(inner, dict)
                yield from _subschemas(list(inner.values()) if named else inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _subschemas(inner)


def _narrowed(schema: dict[str, Any]) -> dict[str, Any]:
    """In place, where llguidance 1.9 would let more through than the schema does.

    It rounds bounds to floats. And a class that has every control character gains an escaped quote
    and backslash, so each negated class is made to lack NUL.
    """

    def without_nul(match: re.Match[str]) -> str:
        return "[^\\x00" + (f"\\{match[2]}" if match[2] else "") if match[1] else match[0]

    for part in _subschemas(schema):
        if isinstance(part.get("pattern"), str):
            part["pattern"] = _NEGATED.sub(without_nul, part["pattern"])
        if isinstance(keyed := part.get("patternProperties"), dict):
            part["patternProperties"] = {_NEGATED.sub(without_nul, k): v for k, v in keyed.items()}
        for name in (name for name in _BOUNDS if isinstance(part.get(name), int)):
            part[name] = max(min(part[name], _EXACT), -_EXACT)
    return schema


class Grammars:
    """Of one model's vocabulary."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int) -> None:
        from llguidance import LLTokenizer

        size = max(vocab_size, len(tokenizer))
        try:
            self._tokens = LLTokenizer(tokenizer.rules() or "", size, tokenizer.end_id)
        except ValueError as error:
            raise MercuryError(
                f"response_format cannot read this tokenizer: {first_line(error)}"
            ) from error
        self._compiled = functools.lru_cache(16)(self._compile)

    def start(self, response_format: Mapping[str, Any]) -> "LLMatcher":
        """A matcher at the start of a reply. It is shared, so advance only a copy."""
        named = response_format.get("json_schema", {"schema": {"type": "object"}})
        return self._compiled(json.dumps(named["schema"]))

    def _compile(self, schema: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        narrowed = json.dumps(_narrowed(json.loads(schema)))
        try:
            grammar = LLMatcher.grammar_from_json_schema(narrowed, _COMPILING)
        except ValueError as error:
            raise MercuryError(f"the schema cannot be enforced: {first_line(error)}") from error
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        (trial := matcher.deep_copy()).compute_bitmask()  # which finds a schema that nothing meets
        if trial.is_error():
            raise MercuryError(f"the schema cannot be enforced: {complaint(trial)}")
        return matcher


def complaint(matcher: "LLMatcher") -> str:
    words = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())
    if words.startswith("NoExtension"):
        return "no text can continue it"
    return words.partition(". Enable")[0][:300]
