"""Chat messages, and the template that renders them as one text.

A rendered chat holds special tokens, such as `<|assistant|>`, which the template put there. A
message may spell out the same characters, and those must stay ordinary text, or a user could forge
a turn. So `ChatTemplate.render` breaks each such spelling with `ESCAPE`, and
`Tokenizer.encode_rendered` removes `ESCAPE` once it has found the template's special tokens.
"""

import functools
import inspect
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from mercury.errors import MercuryError, first_line
from mercury.text import reasoning, tools

# One turn of a chat. It has "role" and "content", and may have more, such as "tool_calls".
Message = tools.Message

# These are Unicode non-characters, which no text is meant to hold.
ESCAPE = "\ufdd0\ufdd1\ufdd0"

# A tokenizer that has no chat template gets this one, which needs no token but the end token.
DEFAULT_TEMPLATE = (
    "{{ bos_token or eos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)


# The variables that a template gets from transformers, and that a user may therefore not set.
_RESERVED_VARIABLES = {"self", "messages", "conversations"}
_MARKER = re.compile(r"<\|\w+\|>")


class Chat(list[Message]):
    """A list of messages, with the other `variables` that its template is given.

    Those are its `tools` and its `chat_template_kwargs`, such as `enable_thinking`.
    """

    def __init__(
        self, messages: Iterable[Message] = (), variables: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(messages)
        self.variables = dict(variables or {})

    def before(self, index: int) -> "Chat":
        """Return the chat up to the message at `index`."""
        return Chat(self[:index], self.variables)

    def with_defaults(self, variables: Mapping[str, Any] | None) -> "Chat":
        """Return the chat with those of `variables` that it does not set itself."""
        return Chat(self, {**(variables or {}), **self.variables})


def as_chat(messages: Sequence[Message]) -> Chat:
    """Return `messages` itself if it is a `Chat`, or else a chat of them with no variables."""
    return messages if isinstance(messages, Chat) else Chat(messages)


def check_messages(messages: Any) -> Chat:
    """Return messages in OpenAI's shape as a template takes them, or raise an error.

    Every field that is not null is kept. Content in parts is joined, and the arguments of a tool
    call are parsed.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise MercuryError("messages must be a list with at least one message")
    return Chat(map(_checked_message, messages), getattr(messages, "variables", None))


def _checked_message(message: Any) -> Message:
    fields = dict(message) if isinstance(message, Mapping) else {}
    fields = {name: value for name, value in fields.items() if value is not None}
    if calls := fields.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise MercuryError(f"tool_calls must be a list, got {calls!r:.80}")
        fields = {"content": "", **fields, "tool_calls": [_checked_call(call) for call in calls]}
    if isinstance(fields.get("content"), list | tuple):
        fields["content"] = "\n".join(map(_text_of_part, fields["content"]))
    if not (isinstance(fields.get("role"), str) and isinstance(fields.get("content"), str)):
        raise MercuryError(f"a message needs text in 'role' and 'content', got {message!r:.80}")
    return fields


def _text_of_part(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise MercuryError(f"a message's content may hold only parts of text, got {part!r:.80}")
    return text


def _checked_call(call: Any) -> dict[str, Any]:
    """Return a call, or a bare `{"name": ..., "arguments": ...}`, with its arguments as a dict."""
    if isinstance(call, Mapping) and "function" not in call:
        call = {"function": call}
    function = call["function"] if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise MercuryError(f"a tool call needs a function with a name, got {call!r:.80}")
    # Llama 3 calls them parameters, and LangChain args.
    spellings = (function.get(name) for name in ("arguments", "parameters", "args", "input"))
    arguments: Any = next(filter(None, spellings), {})
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise MercuryError(
                f"the arguments of the call to {function['name']} are not JSON: {arguments!r:.60}"
            ) from error
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


class ChatTemplate:
    """The Jinja chat template of a Hugging Face tokenizer.

    `special_tokens` matches the spelling of any special token of `backend`.
    """

    def __init__(self, backend: Any, special_tokens: re.Pattern[str]) -> None:
        self._backend = backend
        self._special_tokens = special_tokens
        parameters = set(inspect.signature(backend.apply_chat_template).parameters)
        self._reserved = (parameters | _RESERVED_VARIABLES) - {"tools", "documents"}

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """Return the chat as one text, with the special tokens in its messages escaped.

        With `add_generation_prompt`, the text ends where the assistant's reply begins. Without it,
        the last message is left open, so that a model continues that message.
        """
        return self._apply(
            as_chat(messages),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def render_finished(self, messages: Sequence[Message]) -> str:
        """Return the chat as one text, up to the end of its last message."""
        return self._apply(as_chat(messages))

    def has_text(self, text: str) -> bool:
        """Return whether the template's source holds `text`."""
        return text in str(self._backend.chat_template)

    def mentions(self, name: str) -> bool:
        """Return whether the template's source has the variable `name`."""
        return re.search(rf"\b{re.escape(name)}\b", str(self._backend.chat_template)) is not None

    @property
    def call_format(self) -> tools.CallFormat:
        """The text in which a model writes its calls under this template."""
        return self._own_call_format or tools.FALLBACK_FORMAT

    def turn_end_token(self) -> str | None:
        """Return the special token that the template puts after an assistant's turn, if any."""
        match = self._special_tokens.match(self._around_reply()[1])
        return match[0] if match else None

    def missing_turn_end(self) -> str | None:
        """Return the marker, such as `<|eot_id|>`, that ends a turn, if it is not a token."""
        match = _MARKER.match(self._around_reply()[1])
        return match[0] if match and match[0] in self.missing_markers() else None

    def missing_markers(self) -> list[str]:
        """Return the template's markers of the form `<|name|>` that are not tokens."""
        markers = dict.fromkeys(_MARKER.findall("".join(self._around_reply())))
        return [x for x in markers if len(self._backend.encode(x, add_special_tokens=False)) > 1]

    def escape(self, value: Any) -> Any:
        """Return `value` with every special token broken, in all the text that it holds."""
        if isinstance(value, str):
            return self._special_tokens.sub(_break_spelling, value)
        if isinstance(value, Mapping):
            return {self.escape(name): self.escape(inner) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(inner) for inner in value]
        return value

    @functools.cached_property
    def _own_call_format(self) -> tools.CallFormat | None:
        return tools.find_call_format(
            lambda messages, offered: self._apply_as_is(Chat(messages, {"tools": offered})),
            self.turn_end_token(),
        )

    @functools.cached_property
    def _has_system_role(self) -> bool:
        probe = Chat([{"role": "system", "content": ESCAPE}, {"role": "user", "content": "?"}])
        try:
            return ESCAPE in self._apply_as_is(probe)
        except MercuryError:
            return False

    def _apply(self, chat: Chat, **options: bool) -> str:
        variables = dict(chat.variables)
        offered = variables.pop("tools", None)
        if tools.uses_tools(chat, offered) and self._own_call_format is None:
            chat = Chat(tools.with_tools_as_text(chat, offered, self._has_system_role), variables)
        return self._apply_as_is(chat, **options)

    def _apply_as_is(self, chat: Chat, **options: bool) -> str:
        if reserved := self._reserved & chat.variables.keys():
            raise MercuryError(f"chat_template_kwargs may not set '{min(reserved)}'")
        try:
            messages, variables = self.escape([chat, chat.variables])
            return self._backend.apply_chat_template(
                messages, tokenize=False, **options, **variables
            )
        except (TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise MercuryError(f"the chat template refused: {first_line(error)}") from error

    def _around_reply(self) -> tuple[str, str]:
        """Return what the template writes before the reply of a short chat, and after it."""
        # `ESCAPE` serves as a reply that cannot be mistaken for the template's own text.
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": ESCAPE}]
        try:
            before, _, after = self.render_finished(probe).rpartition(ESCAPE)
        except MercuryError:
            return "", ""
        return before, after.lstrip()


def _break_spelling(match: re.Match[str]) -> str:
    """The tags around reasoning cannot forge a turn, and a reply needs them as they are."""
    spelling = match[0]
    return spelling if spelling in reasoning.TAGS else spelling[0] + ESCAPE + spelling[1:]
