"""JSON replies: OpenAI's `response_format`, and the grammar that llguidance compiles from it.

`check_format` validates a request's format, and refuses the schemas that could not be enforced
exactly. `Grammars` compiles a format, or a reply with reasoning or tool calls, into a matcher,
which says which tokens may come next.
"""

import copy
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mercury.errors import MercuryError, first_line, unknown
from mercury.schema import check
from mercury.text.reply_grammar import ReplyGrammar
from mercury.text.reply_parts import ReplyLayout
from mercury.text.tools import MAX_TOOLS, Tool

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from mercury.text.tokenizer import Tokenizer

# llguidance follows references by recursion, and a long enough chain overflows the stack.
MAX_DEPTH = 64
MAX_OBJECTS = 1000

_FORMAT_TYPES = ("text", "json_object", "json_schema")
_JSON_SCHEMA_FIELDS = {"schema": dict, "name": str, "description": str, "strict": bool}
_COMPILER_OPTIONS: Any = {
    # Whitespace is one space or one indented line. If it had no bound, a model that does not know
    # what to write would write whitespace until `max_tokens`.
    "whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,20}",
    # \u is left out, since a second spelling of a key could replace that key's value.
    "json_allowed_escapes": 'nrbtf\\"',
}
_CACHED_GRAMMARS = 16

# A schema that has none of the first kind of keyword admits any value.
_CONSTRAINING_KEYWORDS = set(
    """type enum const $ref allOf anyOf oneOf not if properties patternProperties required
    additionalProperties propertyNames minProperties maxProperties dependentRequired
    dependentSchemas items prefixItems contains minItems maxItems uniqueItems minLength maxLength
    pattern format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf""".split()
)
_DESCRIBING_KEYWORDS = (
    "$schema $id $comment $defs definitions title description default examples".split()
)
# The value of each of these keywords maps names to schemas.
_MAPPING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
# The values of these keywords are data and not schemas. The first kind constrains the reply.
_LITERAL_KEYWORDS = ("const", "enum")
_ANNOTATION_KEYWORDS = ("default", "examples")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
# With any of these keywords, an object may have keys that its `properties` do not list.
_OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}
# llguidance keeps numbers as floats, which hold every integer up to this one.
_MAX_EXACT_INTEGER = 2**53
# This finds the start of a negated character class, with a "]" or "-" that is literal because it
# comes first. An escaped character is matched too, so that an escaped "[" starts no class.
_NEGATED_CLASS = re.compile(r"\\.|(?P<opening>\[\^)(?P<literal>[\]-])?", re.DOTALL)


class FormatError(MercuryError):
    """A reply that is under way cannot be held to its schema."""


def check_format(value: Any) -> dict[str, Any] | None:
    """Return a valid `response_format` as plain JSON values, or None if it asks for free text.

    The name of a type, such as "json_object", is short for `{"type": "json_object"}`.
    """
    if value is None:
        return None
    if isinstance(value, str):
        value = {"type": value}
    if not isinstance(value, Mapping):
        raise MercuryError('response_format must be a mapping such as {"type": "json_object"}')
    format_type = value.get("type")
    if format_type not in _FORMAT_TYPES:
        raise unknown("response_format type", format_type, _FORMAT_TYPES)
    allowed = ("type", "json_schema") if format_type == "json_schema" else ("type",)
    for name in value:
        if name not in allowed:
            shape = '{"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}'
            raise MercuryError(f"response_format has no field '{name}'; a schema goes in {shape}")
    if format_type == "text":
        return None
    if format_type == "json_object":
        return dict(value)

    json_schema = check("response_format.json_schema", value.get("json_schema"), dict)
    for name, field in json_schema.items():
        if name not in _JSON_SCHEMA_FIELDS:
            raise unknown("json_schema field", name, _JSON_SCHEMA_FIELDS)
        check(f"response_format.json_schema.{name}", field, _JSON_SCHEMA_FIELDS[name] | None)
    schema = check("response_format.json_schema.schema", json_schema.get("schema"), dict)
    schema = _parameters_of_tool(schema) or schema
    _check_schema(schema)
    try:
        checked = {**value, "json_schema": {**json_schema, "schema": schema}}
        return json.loads(json.dumps(checked, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise MercuryError(f"the schema is not JSON: {first_line(error)}") from error


def _parameters_of_tool(schema: dict[str, Any]) -> dict[str, Any] | None:
    """Return the schema of the arguments, if `schema` is in fact the definition of a tool."""
    tool = schema.get("function") if schema.get("type") == "function" else schema
    if not isinstance(tool, dict) or _CONSTRAINING_KEYWORDS & tool.keys():
        return None
    parameters = tool.get("parameters", tool.get("input_schema"))
    return parameters if isinstance(parameters, dict) else None


def _schema_of_arguments(tool: Tool) -> dict[str, Any]:
    """Return what a call must meet. A function takes no argument that its schema does not name."""
    parameters = check("parameters", tool["function"].get("parameters"), dict | None)
    schema = {"type": "object", **(parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise MercuryError(f"parameters must have the type 'object', got {schema['type']!r:.40}")
    _check_schema(schema)
    properties, required = schema.get("properties"), schema.get("required") or []
    if isinstance(properties, dict) and not _OPENING_KEYWORDS & schema.keys():
        names = check("parameters.required", required, list[str])
        schema["additionalProperties"] = any(name not in properties for name in names)
    return schema


def _check_schema(schema: dict[str, Any]) -> None:
    """Refuse a schema that is too large, or under which llguidance could write an invalid reply."""
    if "x-guidance" in schema:
        raise MercuryError("x-guidance is not supported, since it can let invalid JSON through")
    num_objects = sum(isinstance(value, dict) for value in _nested_values(schema, MAX_DEPTH))
    if num_objects > MAX_OBJECTS:
        raise MercuryError(f"the schema has more than {MAX_OBJECTS} objects")
    unknown_keys = [key for key in schema if key not in _DESCRIBING_KEYWORDS]
    if unknown_keys and not _CONSTRAINING_KEYWORDS & schema.keys():
        raise MercuryError(
            f"response_format constrains nothing, since {unknown_keys[0]!r:.40} is no keyword of"
            " JSON Schema; give a schema, and not an example of a reply"
        )
    for subschema in _subschemas(schema):
        _check_min_properties(subschema)
        _check_integers(subschema)


def _check_min_properties(schema: dict[str, Any]) -> None:
    """Where keys are free, a reply could repeat one, and so have too few once it is parsed."""
    minimum = schema.get("minProperties")
    keys_are_free = schema.get("additionalProperties") is not False or "patternProperties" in schema
    if keys_are_free and isinstance(minimum, int | float) and minimum > 1:
        raise MercuryError("minProperties above 1 needs additionalProperties to be false")


def _check_integers(schema: dict[str, Any]) -> None:
    """Refuse a schema that demands an integer which a float cannot hold."""
    literals = [schema.get(keyword) for keyword in _LITERAL_KEYWORDS]
    for value in _nested_values(literals, MAX_DEPTH + 1):
        if isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER:
            raise MercuryError(f"{value} is too large to be enforced exactly; make it a string")
    for keyword in _LOWER_BOUNDS + _UPPER_BOUNDS:
        bound = schema.get(keyword)
        if not isinstance(bound, int):
            continue
        # A bound that is huge in the other direction is harmless: `_tighten` clamps it.
        distance = bound if keyword in _LOWER_BOUNDS else -bound
        if distance > _MAX_EXACT_INTEGER:
            raise MercuryError(f"{keyword} {bound} is too large to be enforced exactly")


def _nested_values(value: Any, levels_left: int) -> Iterator[Any]:
    """Yield `value` and every value inside it, and raise if they nest too deeply."""
    yield value
    if not isinstance(value, dict | list | tuple):
        return
    if levels_left == 0:
        raise MercuryError(f"the schema's depth is more than {MAX_DEPTH} levels")
    children = value.values() if isinstance(value, dict) else value
    for child in children:
        yield from _nested_values(child, levels_left - 1)


def _subschemas(value: Any) -> Iterator[dict[str, Any]]:
    """Yield every schema in `value`, itself included."""
    if isinstance(value, list | tuple):
        for child in value:
            yield from _subschemas(child)
    elif isinstance(value, dict):
        yield value
        for keyword, child in value.items():
            if keyword in _MAPPING_KEYWORDS and isinstance(child, dict):
                yield from _subschemas(list(child.values()))
            elif keyword not in _LITERAL_KEYWORDS + _ANNOTATION_KEYWORDS:
                yield from _subschemas(child)


def _tighten(schema: dict[str, Any]) -> None:
    """Edit `schema` in place wherever llguidance 1.9 would admit more than the schema does."""
    for subschema in _subschemas(schema):
        if isinstance(subschema.get("pattern"), str):
            subschema["pattern"] = _exclude_nul(subschema["pattern"])
        if isinstance(subschema.get("patternProperties"), dict):
            subschema["patternProperties"] = {
                _exclude_nul(pattern): child
                for pattern, child in subschema["patternProperties"].items()
            }
        # llguidance rounds a bound to a float, which could loosen a huge one.
        for keyword in _LOWER_BOUNDS + _UPPER_BOUNDS:
            bound = subschema.get(keyword)
            if isinstance(bound, int):
                subschema[keyword] = max(min(bound, _MAX_EXACT_INTEGER), -_MAX_EXACT_INTEGER)


def _exclude_nul(pattern: str) -> str:
    """Return a regular expression in which every negated character class also excludes NUL.

    To a class that has all the control characters, llguidance adds the escaped quote and the
    escaped backslash, even if the class excludes them.
    """

    def replace(match: re.Match[str]) -> str:
        if not match["opening"]:
            return match[0]
        if match["literal"]:  # It no longer comes first, so it needs an escape.
            return "[^\\x00\\" + match["literal"]
        return "[^\\x00"

    return _NEGATED_CLASS.sub(replace, pattern)


class Grammars:
    """Compiles grammars for one model's vocabulary, and caches the latest of them."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int) -> None:
        from llguidance import LLTokenizer

        vocab_size = max(vocab_size, len(tokenizer))
        try:
            self._vocabulary = LLTokenizer(tokenizer.to_json() or "", vocab_size, tokenizer.end_id)
        except ValueError as error:
            raise MercuryError(
                f"response_format and tools cannot read this tokenizer: {first_line(error)}"
            ) from error
        added = tokenizer.added_tokens().items()
        self._special_ids = {x: i for x, i in added if self._vocabulary.is_special_token(i)}
        self._text_ids = [
            i for x, i in self._special_ids.items() if tokenizer.special_id(x) is None
        ]
        self._compile_cached = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._check_cached = functools.lru_cache(_CACHED_GRAMMARS * MAX_TOOLS)(self._check)

    def start(
        self,
        response_format: Mapping[str, Any] | None,
        layout: ReplyLayout | None = None,
        tools: Sequence[Tool] = (),
        allows_several_calls: bool = True,
    ) -> "LLMatcher":
        """Return a matcher at the start of a reply. Requests share it, so advance only a copy.

        The reply has the parts of `layout`, or without one it is JSON alone.
        """
        schema = None
        if response_format is not None:
            wrapper = response_format.get("json_schema", {"schema": {"type": "object"}})
            schema = _for_llguidance(wrapper["schema"])
            # Compiling it alone also refuses a schema that no text meets.
            only_json = self._compile_cached(json.dumps(schema))
            if layout is None or not (layout.reasoning_tags or layout.calls):
                return only_json
        assert layout is not None
        arguments = {tool["function"]["name"]: self._arguments_of(tool) for tool in tools}
        grammar = ReplyGrammar(layout, self._special_ids, self._text_ids)
        return self._compile_cached(grammar.lark(schema, arguments, allows_several_calls))

    def _arguments_of(self, tool: Tool) -> dict[str, Any]:
        try:
            schema = _for_llguidance(_schema_of_arguments(tool))
            self._check_cached(json.dumps(schema, allow_nan=False))
        except (TypeError, ValueError) as error:
            name = tool["function"]["name"]
            raise MercuryError(f"tools: for '{name}', {first_line(error)}") from error
        return schema

    def _check(self, schema_json: str) -> None:
        self._compile(schema_json)

    def _compile(self, source: str) -> "LLMatcher":
        """Compile a JSON schema, or a grammar in Lark."""
        from llguidance import LLMatcher, LLParserLimits

        try:
            if source.startswith("{"):
                grammar = LLMatcher.grammar_from_json_schema(source)
            else:
                grammar = LLMatcher.grammar_from_lark(source)
        except ValueError as error:
            raise MercuryError(f"the schema cannot be enforced: {first_line(error)}") from error
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        # A schema that no text meets is found only when the first token's mask is computed.
        probe = matcher.deep_copy()
        probe.compute_bitmask()
        if probe.is_error():
            raise MercuryError(f"the schema cannot be enforced: {matcher_error(probe)}")
        return matcher


def _for_llguidance(schema: Mapping[str, Any]) -> dict[str, Any]:
    tightened = copy.deepcopy(dict(schema))
    _tighten(tightened)
    return tightened | {"x-guidance": _COMPILER_OPTIONS}


def matcher_error(matcher: "LLMatcher") -> str:
    """Return a failed matcher's error as one short line, without advice on llguidance's options."""
    message = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())
    if message.startswith("NoExtension"):
        return "no text can continue it"
    return message.partition(". Enable")[0][:300]
