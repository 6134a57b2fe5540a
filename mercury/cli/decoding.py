"""Gather a command's decoding options, which Hydra has at the top level."""

import json
from pathlib import Path
from typing import Any

from mercury.errors import MercuryError, first_line
from mercury.schema import without_none

# Users' text, which `take_verbatim` keeps from Hydra.
VERBATIM = "suffix", "stop", "response_format"

_NAMED = "text", "json_object"


def with_decoding(values: dict[str, Any]) -> dict[str, Any]:
    """`values`, with the options that are set moved under `decoding`."""
    from mercury.engine.options import decoding_options

    decoding = without_none({name: values.get(name) for name in decoding_options()})
    if isinstance(named := decoding.get("response_format"), str):
        decoding["response_format"] = _response_format(named)
    rest = {name: value for name, value in values.items() if name not in decoding_options()}
    return {**rest, "decoding": decoding}


def _response_format(text: str) -> Any:
    """A type's name, or JSON, or a file of it. The JSON may be a bare schema."""
    if text in _NAMED:
        return {"type": text}
    inline, path = text.lstrip().startswith("{"), Path(text).expanduser()
    if not inline and not path.exists():
        raise MercuryError(
            f"response_format={text} is no file; give json_object, a schema or a schema's file"
        )
    try:
        value = json.loads(text if inline else path.read_bytes())
    except (ValueError, RecursionError) as error:
        source = "response_format" if inline else text
        raise MercuryError(f"{source} is not valid JSON: {first_line(error)}") from error
    if not isinstance(value, dict):
        raise MercuryError(f"{text} must hold a JSON object")
    if value.get("type") in (*_NAMED, "json_schema"):
        return value
    named = value if value.keys() >= {"name", "schema"} else {"name": "reply", "schema": value}
    return {"type": "json_schema", "json_schema": named}
