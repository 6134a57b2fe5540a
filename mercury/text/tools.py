"""Tools that a model may call: their definitions, and the text in which a model writes a call.

Each chat template has its own text for a call, which `find_call_format` reads off the template by
rendering some calls. If a template has no place for tools, `with_tools_as_text` rewrites a chat as
plain messages in the convention of Hermes and Qwen. Training and inference both use that fallback.
"""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mercury.errors import MercuryError, unknown

MAX_TOOLS = 128

Message = Mapping[str, Any]
Tool = Mapping[str, Any]  # in OpenAI's shape: {"type": "function", "function": {"name": ...}}

_NAME = re.compile(r"[\w.-]{1,128}")
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_CHOICES = ("auto", "required", "none")


class CallFormat(NamedTuple):
    """The text around a reply's calls, whose arguments are JSON objects.

    opening NAME middle ARGUMENTS [separator NAME middle ARGUMENTS]... closing
    """

    opening: str
    middle: str
    separator: str | None  # None if the template takes only one call in a message
    closing: str

    @property
    def has_tag(self) -> bool:
        """Whether calls open with a tag. If not, as in Llama 3, no text may come before them."""
        return _TAG.match(self.opening) is not None

    @property
    def marker(self) -> str:
        """The start of `opening` that commits a reply to a call."""
        tag = _TAG.match(self.opening)
        return tag[0] if tag else self.opening


FALLBACK_FORMAT = CallFormat(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
)
_FALLBACK_INSTRUCTION = (
    "You may call these tools:\n<tools>\n{definitions}\n</tools>\nTo call one, write:\n{example}"
)


def check_tools(tools: Sequence[Any] | None) -> list[dict[str, Any]] | None:
    """Return a request's tools in OpenAI's shape, or None if it has none.

    A tool may also be given as its `function` alone.
    """
    if not tools:
        return None
    if len(tools) > MAX_TOOLS:
        raise MercuryError(f"tools takes at most {MAX_TOOLS} tools, got {len(tools)}")
    functions: dict[str, Any] = {}
    for index, tool in enumerate(tools):
        if tool.get("type", "function") != "function":
            raise MercuryError(f"tools[{index}].type must be 'function', got {tool['type']!r:.40}")
        function = function_of(tool)
        name = function.get("name") if isinstance(function, Mapping) else None
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise MercuryError(
                f"tools[{index}] needs a function whose name has only letters, digits, '_', '-'"
                f" and '.', got {name!r:.40}"
            )
        if name in functions:
            raise MercuryError(f"tools has two functions named '{name}'")
        functions[name] = dict(function)
    return [{"type": "function", "function": function} for function in functions.values()]


def function_of(tool: Mapping[str, Any]) -> Any:
    """Return a tool's `function`, whose fields may also stand in the tool itself."""
    return tool.get("function", {key: tool[key] for key in tool if key != "type"})


def check_choice(choice: str | Mapping[str, Any], tools: Sequence[Tool] | None) -> None:
    """Refuse a `tool_choice` that is not in OpenAI's shape, or that `tools` cannot meet."""
    names = [tool["function"]["name"] for tool in tools or ()]
    if isinstance(choice, str) and choice not in _CHOICES:
        raise unknown("tool_choice", choice[:80], _CHOICES)
    if choice not in ("auto", "none") and not names:
        raise MercuryError("tool_choice asks for a call, and there are no tools")
    if isinstance(choice, Mapping) and (name := chosen_name(choice)) not in names:
        if not isinstance(name, str):
            shape = '{"type": "function", "function": {"name": ...}}'
            raise MercuryError(f"tool_choice must be auto, required, none or {shape}")
        raise unknown("tool_choice", name[:80], names)


def chosen_name(choice: str | Mapping[str, Any]) -> Any:
    """Return the name of the one tool that `tool_choice` demands, or None."""
    function = choice.get("function") if isinstance(choice, Mapping) else None
    return function.get("name") if isinstance(function, Mapping) else None


def uses_tools(messages: Sequence[Message], tools: Any) -> bool:
    """Return whether a chat offers tools or holds a call."""
    return bool(tools) or any(message.get("tool_calls") for message in messages)


def with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[Tool] | None, has_system_role: bool
) -> list[Message]:
    """Return a chat whose tools, calls and results are all in the content of ordinary turns."""
    plain: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{one['content']}\n</tool_response>" for one in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    first = plain[0]
    # Some data sets list the tools in the system message already.
    if not tools or (first["role"] == "system" and "<tools>" in first["content"]):
        return plain
    instruction = _FALLBACK_INSTRUCTION.format(
        definitions="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
        example=_call_text({"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}),
    )
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instruction}"}, *plain[1:]]
    if has_system_role:
        return [{"role": "system", "content": instruction}, *plain]
    return [{**first, "content": f"{instruction}\n\n{first['content']}"}, *plain[1:]]


def _with_calls_as_text(message: Message) -> Message:
    fields = dict(message)
    calls = [_call_text(call["function"]) for call in fields.pop("tool_calls", None) or ()]
    return fields | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _call_text(function: Mapping[str, Any]) -> str:
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    opening, middle, _, closing = FALLBACK_FORMAT
    return opening + function["name"] + middle + arguments + closing


_PROBE_NAMES = ("first_probe", "second_probe")
_PROBE_ID = "probeID00"
_PROBE_ARGUMENTS = re.compile(r'\{\s*"key":\s*"value"\s*\}')
_PROBE_DESCRIPTION, _PROBE_CONTENT, _PROBE_RESULT = "probed tool", "probed reply", "probed result"


def find_call_format(
    render: Callable[[list[Message], list[Tool]], str], turn_end: str | None
) -> CallFormat | None:
    """Return how a template writes calls, or None if it must use the fallback.

    `render` applies the template to messages and tools, and `turn_end` is the special token after
    an assistant's turn. The template must show the tools, the results, and each call as its name
    and then its arguments in JSON. It may not make the model write a call's id.
    """
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "."}}}
    described = {"description": _PROBE_DESCRIPTION, "parameters": parameters}
    tools: list[Tool] = [
        {"type": "function", "function": {"name": name, **described}} for name in _PROBE_NAMES
    ]

    def rendered(*messages: Message) -> str:
        try:
            return render([{"role": "user", "content": "?"}, *messages], tools)
        except MercuryError:
            return ""

    def calling(count: int) -> Message:
        functions = [{"name": name, "arguments": {"key": "value"}} for name in _PROBE_NAMES[:count]]
        calls = [{"id": _PROBE_ID, "type": "function", "function": x} for x in functions]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    plain_reply = rendered({"role": "assistant", "content": _PROBE_CONTENT})
    before, _, after = plain_reply.partition(_PROBE_CONTENT)
    result = {"role": "tool", "content": _PROBE_RESULT, "tool_call_id": _PROBE_ID}
    if _PROBE_DESCRIPTION not in before or _PROBE_RESULT not in rendered(calling(1), result):
        return None

    def text_around_calls(count: int) -> list[str] | None:
        text = rendered(calling(count))
        pairs = enumerate(zip(before, text, strict=False))
        reply = text[next((index for index, (x, y) in pairs if x != y), len(before)) :]
        if ending := turn_end or after.strip():
            reply, has_ending, _ = reply.partition(ending)
            if not has_ending:
                return None
        calls = (f"(.+){name}(.+){_PROBE_ARGUMENTS.pattern}" for name in _PROBE_NAMES[:count])
        match = re.fullmatch("".join(calls) + "(.*)", reply.strip(), re.DOTALL)
        return list(match.groups()) if match and _PROBE_ID not in reply else None

    one, two = text_around_calls(1), text_around_calls(2)
    if one is None:
        return None
    opening, middle, closing = one
    repeats = two is not None and [*two[:2], *two[3:]] == [opening, middle, middle, closing]
    return CallFormat(opening, middle, two[2] if two and repeats else None, closing)
