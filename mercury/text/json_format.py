"""`response_format`, in OpenAI's shape, and the grammar that llguidance makes of it."""

import functools
import json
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
_FIELDS = "schema", "name", "description", "strict"
# A space or an indented line. Unbounded, a model that is at a loss writes them until `max_tokens`.
_SPACING: Any = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,20}"}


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
        raise MercuryError(f"response_format of type {kind} has no field '{name}'")
    if kind != "json_schema":
        return None if kind == "text" else dict(value)
    named = check("response_format.json_schema", value.get("json_schema"), dict)
    for name in (name for name in named if name not in _FIELDS):
        raise unknown("json_schema field", name, _FIELDS)
    _check_schema(check("response_format.json_schema.schema", named.get("schema"), dict))
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise MercuryError(f"the schema is not JSON: {first_line(error)}") from error


def _check_schema(schema: dict[str, Any]) -> None:
    if "x-guidance" in schema:
        raise MercuryError("x-guidance is not supported, since it can let invalid JSON through")
    for count, part in enumerate(_objects(schema, MOST_LEVELS), 1):
        if count > MOST_OBJECTS:
            raise MercuryError(f"the schema has more than {MOST_OBJECTS} objects")
        least = part.get("minProperties")
        repeats = part.get("additionalProperties") is not False or "patternProperties" in part
        if isinstance(least, int | float) and least > 1 and repeats:  # a key could come twice
            raise MercuryError("minProperties above 1 needs additionalProperties to be false")


def _objects(value: Any, levels: int) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict | list | tuple):
        if not levels:
            raise MercuryError(f"the schema's depth is more than {MOST_LEVELS} levels")
        yield from [value] if isinstance(value, dict) else []
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _objects(inner, levels - 1)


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

        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, _SPACING)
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
