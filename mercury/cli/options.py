"""The top-level options that Python declares, and that no file in `conf/` repeats.

They are the decoding options of `engine/options.py`, which include those of plugin samplers, and
the options of plugin model families. On the command line each defaults to null, which leaves the
choice to the checkpoint and then to the declaration.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mercury.cli.configs import TRAINING_CONFIGS, config_entries, group_names
from mercury.engine.options import BUILT_IN_OPTIONS, TOOL_OPTIONS, decoding_options
from mercury.errors import MercuryError, first_line
from mercury.registry import plugin_options
from mercury.schema import Option, without_none

# The decoding options whose values are a user's text, which Hydra must not parse.
TEXT_OPTIONS = ("suffix", "stop", "response_format", "tools", "template")

# A training run saves its decoding options as the export's defaults, with these exceptions.
_NOT_SAVED_BY_TRAINING = {
    *("seed", "block_size"),  # In training these names have meanings of their own.
    *(*TEXT_OPTIONS, "ignore_eos", "cache"),  # These belong to a request.
    *(*TOOL_OPTIONS, "logprobs", "logit_bias"),  # So do these.
    "temperature_schedule",  # `mercury calibrate` chooses this one.
}
# Keys that a command reads or makes, although its YAML files do not have them.
_RESERVED_KEYS = {"hydra", "defaults", "decoding", "family_options", "choices", "typed"}
_UNLISTED_KEYS = {"sample": {"prompt"}, "evaluate": {"label", "published"}}
_NAMED_FORMATS = ("text", "json_object")


def command_decoding_options(config_name: str) -> dict[str, Option]:
    """Return the decoding options that the command with this config takes."""
    options = decoding_options()
    if config_name in TRAINING_CONFIGS:
        return {name: options[name] for name in options if name not in _NOT_SAVED_BY_TRAINING}
    if config_name == "bench":  # It sets the others itself, for each mode that it times.
        return {name: options[name] for name in ("temperature", "top_p")}
    if config_name in ("export", "info"):
        return {}
    return options


def declared_options(config_name: str) -> dict[str, Option]:
    """Return the options that a command takes besides those in its YAML files.

    A plugin's option is refused if the command already uses its name for something else.
    """
    decoding = command_decoding_options(config_name)
    sampler = [name for name in plugin_options("sampler") if name in decoding]
    family = plugin_options("family")
    if sampler or family:
        taken = _command_keys(config_name) | BUILT_IN_OPTIONS.keys()
        _refuse_taken(config_name, "sampler", taken.intersection(sampler))
        _refuse_taken(config_name, "family", taken.union(decoding_options()).intersection(family))
    return decoding | family


def _command_keys(config_name: str) -> set[str]:
    """Hydra reads `name=value` as a choice whenever a config group has that name."""
    listed = {name.partition(".")[0] for name in config_entries(config_name, {})}
    return listed | group_names() | _RESERVED_KEYS | _UNLISTED_KEYS.get(config_name, set())


def _refuse_taken(config_name: str, kind: str, names: set[str]) -> None:
    if names:
        raise MercuryError(
            f"a plugin {kind} has an option '{min(names)}', and mercury"
            f" {config_name.replace('_', '-')} already uses that name; rename the plugin's option"
        )


def with_family_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with the plugin families' options that are set under `family_options`."""
    chosen, others = _split(values, plugin_options("family"))
    return others | {"family_options": chosen} if chosen else others


def with_grouped_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `with_family_options` does, with the decoding options under `decoding` too."""
    decoding, others = _split(values, decoding_options())
    if isinstance(decoding.get("response_format"), str):
        decoding["response_format"] = _read_response_format(decoding["response_format"])
    if isinstance(decoding.get("tools"), str):
        tools = _read_json("tools", decoding["tools"], "JSON or a file that holds it")
        decoding["tools"] = [tools] if isinstance(tools, dict) else tools
    if isinstance(decoding.get("template"), str):
        expected = "a JSON list, or a file that holds one"
        decoding["template"] = _read_json("template", decoding["template"], expected)
    return with_family_options(others) | {"decoding": with_parsed_kwargs(decoding)}


def with_parsed_kwargs(decoding: dict[str, Any]) -> dict[str, Any]:
    """Parse `chat_template_kwargs` if it was given as JSON, which Hydra takes for text."""
    text = decoding.get("chat_template_kwargs")
    if not isinstance(text, str):
        return decoding
    try:
        return decoding | {"chat_template_kwargs": json.loads(text)}
    except (ValueError, RecursionError) as error:
        raise MercuryError(f"chat_template_kwargs is not JSON: {first_line(error)}") from error


def _split(
    values: Mapping[str, Any], options: Mapping[str, Option]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values of those `options` that are set, and the values that are not `options`."""
    chosen = without_none({name: values.get(name) for name in options})
    others = {name: value for name, value in values.items() if name not in options}
    return chosen, others


def _read_response_format(text: str) -> dict[str, Any]:
    """Return OpenAI's `response_format` object for a type's name, JSON text or a JSON file.

    The JSON may be that object, its `json_schema` part, or a bare schema.
    """
    if text in _NAMED_FORMATS:
        return {"type": text}
    value = _read_json("response_format", text, "json_object, a schema or a schema's file")
    if not isinstance(value, dict):
        raise MercuryError(f"{text} must hold a JSON object")
    if value.get("type") in (*_NAMED_FORMATS, "json_schema"):
        return value
    if not ("name" in value and "schema" in value):
        value = {"name": "reply", "schema": value}
    return {"type": "json_schema", "json_schema": value}


def _read_json(name: str, text: str, expected: str) -> Any:
    """Return the JSON in the option `name`, whose `text` is that JSON or the path of a file."""
    is_inline = text.lstrip().startswith(("{", "["))
    path = Path(text).expanduser()
    if not is_inline and (not path.exists() or path.is_dir()):
        raise MercuryError(f"{name}={text} is no file; give {expected}")
    try:
        return json.loads(text if is_inline else path.read_bytes())
    except (ValueError, RecursionError) as error:
        source = name if is_inline else text
        raise MercuryError(f"{source} is not valid JSON: {first_line(error)}") from error
