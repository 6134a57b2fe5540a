"""Read the turns and the tools of a chat, in the shapes that data sets give them.

Those are OpenAI's (`role`, `content`, `tool_calls`), ShareGPT's (`from`, `value`, with turns from
`function_call` and `observation`) and Alpaca's `history`. All become OpenAI's shape.
"""

from typing import Any

from mercury.data.rows import field, parse_json_cell
from mercury.errors import MercuryError
from mercury.text.chat import Chat, Message, check_messages
from mercury.text.tools import function_of

_ROLE_ALIASES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "chatbot", "ai"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
    "developer": "system",
}
_CALLING_ROLES = ("function_call", "tool_call")
_ROLE_FIELDS = ("role", "from")
_CONTENT_FIELDS = ("content", "value")


def parse_chat(value: Any) -> Chat:
    """Return a list of turns, or the JSON text of one, as a chat."""
    turns = parse_json_cell(value)
    if isinstance(turns, list):
        turns = [_normalised_turn(turn) for turn in turns]
    return check_messages(turns)


def parse_history(value: Any) -> list[Message]:
    """Return the turns before an instruction, given as messages or as pairs of texts."""
    entries = parse_json_cell(value) or []
    if not isinstance(entries, list):
        raise MercuryError(f"'history' must be a list of [prompt, reply] pairs, got {value!r:.40}")
    turns: list[Any] = []
    for entry in entries:
        is_pair = isinstance(entry, list | tuple) and len(entry) == 2
        turns += exchange(*entry) if is_pair else [entry]
    return list(parse_chat(turns)) if turns else []


def parse_tools(value: Any) -> list[dict[str, Any]]:
    """Return the definitions of tools, each as `{"type": "function", "function": ...}`."""
    tools = parse_json_cell(value) or []
    wrapped = []
    for tool in tools if isinstance(tools, list) else [tools]:
        function = function_of(tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise MercuryError(f"a tool needs a function with a name, got {tool!r:.60}")
        wrapped.append({"type": "function", "function": function})
    return wrapped


def exchange(prompt: str, response: str) -> Chat:
    """Return a chat of one user turn and the assistant's reply."""
    return Chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": response}])


def is_learnt(message: Message) -> bool:
    """Return whether `message` is a reply whose tokens are targets."""
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def _normalised_turn(turn: Any) -> Any:
    """What is not a turn is returned as it is, so that `check_messages` can quote it."""
    if not isinstance(turn, dict):
        return turn
    role, content = _first_of(turn, _ROLE_FIELDS), _first_of(turn, _CONTENT_FIELDS)
    if not isinstance(role, str) or not role.strip():
        return turn
    role = role.strip().lower()
    renamed = (*_ROLE_FIELDS, *_CONTENT_FIELDS)
    others = {name: field(turn, name) for name in turn if name.strip().lower() not in renamed}
    message = {"role": _ROLE_ALIASES.get(role, role), "content": content, **others}

    calls = message.pop("function_call", None)  # This is OpenAI's older name for one call.
    calls = parse_json_cell(message.pop("tool_calls", None) or calls)
    if role in _CALLING_ROLES:
        calls = parse_json_cell(content)
        message |= {"role": "assistant", "content": ""}
    if calls:
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if message.get("weight") not in (None, 0, 1):
        raise MercuryError(f"a turn's weight is 0 or 1, got {message['weight']!r:.40}")
    return message


def _first_of(turn: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((field(turn, name) for name in names if field(turn, name) is not None), None)
