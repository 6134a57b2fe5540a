"""Ten JSON schemas that differ in what they need of a grammar."""


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def wrapped(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


WORD = {"type": "string", "maxLength": 6}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
SCHEMAS = [
    record(name=WORD, age=AGE),
    {"enum": ["red", "绿色", "😀", None, 3.5, {"a": [1]}]},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 5},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, none={"const": None}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    {"anyOf": [record(ok={"const": True}), record(error=WORD), {"type": "null"}]},
    {"type": "array", "prefixItems": [AGE, WORD, {"type": "null"}], "items": False, "minItems": 3},
    {
        "$defs": {"link": record(n=AGE, next={"anyOf": [{"$ref": "#/$defs/link"}, {"const": 0}]})},
        "$ref": "#/$defs/link",
    },
    record(**{"名字": WORD, 'a"b': record(tags={"type": "array", "items": WORD, "maxItems": 2})}),
    {"type": "integer", "minimum": -50, "exclusiveMaximum": 700, "multipleOf": 7},
]
