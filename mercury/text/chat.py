"""Chat messages, and the template that renders them as one text.

A rendered chat holds special tokens, such as `<|assistant|>`, which the template put there. A
message may spell out the same characters, and those must stay ordinary text, or a user could forge
a turn. So `ChatTemplate.render` breaks each such spelling with `ESCAPE`, and
`Tokenizer.encode_rendered` removes `ESCAPE` once it has found the template's special tokens.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from mercury.errors import MercuryError, first_line

# One turn of a chat, with the keys "role" and "content".
Message = Mapping[str, str]

# These are Unicode non-characters, which no text is meant to hold.
ESCAPE = "\ufdd0\ufdd1\ufdd0"

# A tokenizer that has no chat template gets this one, which needs no token but the end token.
DEFAULT_TEMPLATE = (
    "{{ bos_token or eos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)


def check_messages(messages: Any) -> list[Message]:
    """Return `messages` as a chat, or raise an error that says what is wrong with it.

    Each message keeps its role and its content. Any other key is dropped.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise MercuryError("messages must be a list with at least one message")
    for message in messages:
        if not _is_message(message):
            raise MercuryError(f"a message needs text in 'role' and 'content', got {message!r:.80}")
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return isinstance(value.get("role"), str) and isinstance(value.get("content"), str)


class ChatTemplate:
    """The Jinja chat template of a Hugging Face tokenizer.

    `special_tokens` matches the spelling of any special token of `backend`.
    """

    def __init__(self, backend: Any, special_tokens: re.Pattern[str]) -> None:
        self._backend = backend
        self._special_tokens = special_tokens

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """Return the chat as one text, with the special tokens in its messages escaped.

        With `add_generation_prompt`, the text ends where the assistant's reply begins. Without it,
        the last message is left open, so that a model continues that message.
        """
        escaped = [{**message, "content": self._escape(message["content"])} for message in messages]
        try:
            return self._backend.apply_chat_template(
                escaped,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
            )
        except TemplateError as error:
            raise MercuryError(f"the chat template refused: {first_line(error)}") from error

    def turn_end_token(self) -> str | None:
        """Return the special token that the template puts after an assistant's turn, if any."""
        # `ESCAPE` serves as a reply that cannot be mistaken for the template's own text.
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": ESCAPE}]
        try:
            rendered = self._backend.apply_chat_template(probe, tokenize=False)
        except TemplateError:
            return None
        _, _, after_reply = rendered.rpartition(ESCAPE)
        match = self._special_tokens.match(after_reply.lstrip())
        return match[0] if match else None

    def _escape(self, content: str) -> str:
        def break_spelling(match: re.Match[str]) -> str:
            spelling = match[0]
            return spelling[0] + ESCAPE + spelling[1:]

        return self._special_tokens.sub(break_spelling, content)
