"""From the body of a call, in OpenAI's or Mercury's words, to prompts and decoding options."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from mercury.api.prompts import Prompt
from mercury.engine.options import decoding_options
from mercury.errors import MercuryError, first_line, unknown
from mercury.schema import Count, Index, check, without_none
from mercury.text.tokenizer import Message

EFFORTS = {"instant": 1, "low": 2, "medium": 4, "high": 16}  # as `refinement_steps`

_LABELS = "model", "user", "safety_identifier", "prompt_cache_key"  # they ask nothing of a reply
_OWN = *_LABELS, "n", "stream", "diffusing", "stream_options"
_ALIASES = "max_completion_tokens", "reasoning_effort"
# What is not supported, and the values that ask for nothing. Many programs always send those.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "top_logprobs"], (0,)),
    **dict.fromkeys(["repetition_penalty", "best_of"], (1,)),
    **dict.fromkeys(["logprobs", "echo", "store", "realtime"], (False,)),
    **dict.fromkeys(["reasoning_summary", "reasoning_summary_wait"], (False,)),
    **dict.fromkeys(["tools", "functions"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["logit_bias", "metadata"], ({},)),
    **dict.fromkeys(["audio", "prediction", "web_search_options", "verbosity"], ()),
    "parallel_tool_calls": (False, True),
    "top_k": (0, -1),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
}
_SAID = "role", "content", "parsed"  # the clients' `parse` adds the last, which repeats the content
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Call(NamedTuple):
    prompts: list[Prompt]
    options: dict[str, Any]
    samples: int  # replies to each prompt
    stream: bool
    diffusing: bool
    include_usage: bool


def read_body(body: bytes | str, what: str = "the body") -> dict[str, Any]:
    """Without its nulls, which stand for a parameter that is not given."""
    try:
        values = json.loads(body)
        json.dumps(values, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError as error:
        raise MercuryError(f"{what} is nested too deeply") from error
    except ValueError as error:
        raise MercuryError(f"{what} is not valid JSON: {first_line(error)}") from error
    if not isinstance(values, dict):
        raise MercuryError(f"{what} must be a JSON object")
    # inceptionai sends its `extra_params` under this name.
    extra = check("extra_body", values.pop("extra_body", None), dict | None) or {}
    return without_none(values | extra)


def chat_call(values: Mapping[str, Any]) -> Call:
    if "suffix" in values:
        raise MercuryError("suffix goes with a prompt; use /v1/fim/completions")
    messages = values.get("messages")
    if not isinstance(messages, list) or not messages:
        raise MercuryError("messages must be a list with at least one message")
    return _call(values, "messages", [[_message(*pair) for pair in enumerate(messages)]])


def text_call(values: Mapping[str, Any]) -> Call:
    """`prompt` is text or token ids, or a list of either."""
    if (prompt := values.get("prompt")) is None:
        raise MercuryError("prompt is required")
    many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return _call(values, "prompt", [_text("prompt", one) for one in (prompt if many else [prompt])])


def fill_in_call(values: Mapping[str, Any]) -> Call:
    return text_call({"suffix": "", **values})


def chosen_options(values: Mapping[str, Any], others: list[str]) -> dict[str, Any]:
    """Those among `values`, which may hold `others` besides and nothing else."""
    known = [*decoding_options(), *_ALIASES, *others]
    for name, value in values.items():
        if name not in known and name not in _UNSUPPORTED:
            raise unknown("parameter", name[:80], known)
        if name not in known and not any(_same(value, x) for x in _UNSUPPORTED[name]):
            raise MercuryError(f"{name} is not supported")
    options = {name: values[name] for name in decoding_options() if name in values}
    if "max_completion_tokens" in values:  # which wins, in both APIs
        most = values["max_completion_tokens"]
        options["max_tokens"] = check("max_completion_tokens", most, Count)
    if "reasoning_effort" in values:
        if (effort := check("reasoning_effort", values["reasoning_effort"], str)) not in EFFORTS:
            raise unknown("reasoning_effort", effort[:80], EFFORTS)
        if "refinement_steps" in options:
            raise MercuryError("reasoning_effort sets refinement_steps; give only one")
        options["refinement_steps"] = EFFORTS[effort]
    if "suffix" in options:
        options["suffix"] = _text("suffix", options["suffix"])
    if _same(options.get("top_p"), 0):  # OpenAI's way to ask for the likeliest token alone
        options["top_p"] = 1e-9
    if isinstance(seed := options.get("seed"), int) and -(2**63) <= seed < 0:  # OpenAI's is signed
        options["seed"] = seed + 2**64
    return options


def _call(values: Mapping[str, Any], subject: str, prompts: list[Prompt]) -> Call:
    options = chosen_options(values, [subject, *_OWN])
    for name in _LABELS:
        check(name, values.get(name), str | None)
    stream, diffusing = (check(x, values.get(x, False), bool) for x in ("stream", "diffusing"))
    extras = check("stream_options", values.get("stream_options", {}), dict)
    for name, asks in {"diffusing": diffusing, "stream_options": any(extras.values())}.items():
        if asks and not stream:
            raise MercuryError(f"{name} needs stream to be true")
    for name in (name for name, value in extras.items() if value and name != "include_usage"):
        raise MercuryError(f"stream_options.{name} is not supported")
    usage = check("stream_options.include_usage", extras.get("include_usage"), bool | None)
    samples = check("n", values.get("n", 1), Count)
    return Call(prompts, options, samples, stream, diffusing, bool(usage))


def _same(value: Any, idle: Any) -> bool:
    """In Python 0 is false, but `logprobs: 0` asks for something."""
    return value == idle and isinstance(value, bool) == isinstance(idle, bool)


def _text(name: str, value: Any) -> Prompt:
    if not isinstance(value, str | list):
        raise MercuryError(f"{name} must be text or a list of token ids")
    return (
        value if isinstance(value, str) else [check(f"a token of {name}", x, Index) for x in value]
    )


def _message(index: int, message: Any) -> Message:
    where = f"messages[{index}]"
    role = check(f"{where}.role", check(where, message, dict).get("role"), str)
    if role not in _ROLES:
        raise unknown(f"{where}.role", role[:80], _ROLES)
    for name in (name for name in message if message[name] and name not in _SAID):
        raise MercuryError(f"{where}.{name} is not supported")
    if isinstance(content := message.get("content"), list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise MercuryError(f"{where}.content may hold only parts of type text")
        content = "\n".join(check(f"{where}.content", part.get("text"), str) for part in content)
    return {"role": _ROLES[role], "content": check(f"{where}.content", content, str)}
