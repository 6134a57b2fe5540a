"""What a row means: a text, a chat whose assistant turns are learnt, token ids, or a prompt."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mercury.data.rows import Fields, field, missing, read_rows, text_field, unquoted
from mercury.errors import MercuryError
from mercury.schema import Checked, Index, check, given
from mercury.text.tokenizer import Message, check_messages

# The usual names of each part of a row, in order of trust.
_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction"),
    "response": ("response", "completion", "answer", "output"),
    "text": ("text", "sentence"),
    "input_ids": ("input_ids",),
}
_DETAIL = ("input", "context")  # what follows an `instruction`
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}


@dataclasses.dataclass(frozen=True)
class Ids:
    """Tokens that are used as they are."""

    tokens: tuple[int, ...]
    target: tuple[bool, ...] | None  # None: a text, of which every token but the first is learnt


Example = str | list[Message] | Ids


@dataclasses.dataclass(frozen=True)
class Columns(Checked):
    """A file's own names for the parts of a row. Naming one rules out the other shapes."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.text, self.prompt or self.response, self.messages))) > 1:
            raise MercuryError(
                "name the columns of one shape: text, messages, or prompt and response"
            )

    @functools.cached_property
    def _named(self) -> dict[str, str]:
        return given(dataclasses.asdict(self))

    def known(self) -> set[str]:
        usual = [name for names in (*_NAMES.values(), _DETAIL) for name in names]
        return {*usual, *(name.lower() for name in self._named.values())}

    def find(self, row: Fields, part: str) -> str | None:
        """The column of `row` that holds `part`."""
        named = self._named
        if part in named:
            if field(row, named[part]) is None:
                raise missing(row, named[part])
            return named[part]
        if named and not {part, *named} <= {"prompt", "response"}:
            return None
        return next((name for name in _NAMES[part] if field(row, name) is not None), None)


def read_examples(
    name: str | Path, separator: str | None = None, columns: Columns | None = None
) -> Iterator[Example]:
    named = columns or Columns()
    rows = read_rows(name, lambda row: example_of(row, named), named.known(), separator)
    return filter(None, rows)


def prompt_of(row: Fields, columns: Columns) -> Any:
    """What a model is asked by a row of any shape, less an answer that the row may end with."""
    if name := columns.find(row, "messages"):
        chat = _chat(field(row, name))
        return chat[:-1] if len(chat) > 1 and chat[-1]["role"] == "assistant" else chat
    if name := columns.find(row, "prompt") or columns.find(row, "input_ids"):
        if isinstance(field(row, name), list):
            return field(row, name)
        chat = _opening(row, name)
        return chat if len(chat) > 1 else chat[0]["content"]
    return text_field(row, columns.find(row, "text") or "prompt")


def question_and_answer(row: Fields, columns: Columns) -> tuple[list[Message], str]:
    """The turns up to a row's last answer, and that answer."""
    chat = example_of(row, columns)
    if not isinstance(chat, list):
        raise MercuryError("expected a prompt and an answer, or a chat that ends in an answer")
    last = max(index for index, turn in enumerate(chat) if turn["role"] == "assistant")
    return chat[:last], chat[last]["content"]


def exchange(prompt: str, response: str) -> Example:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def texts_of(example: Example) -> list[str]:
    if isinstance(example, Ids):
        return []
    return [example] if isinstance(example, str) else [turn["content"] for turn in example]


def example_of(row: Fields, columns: Columns) -> Example:
    if name := columns.find(row, "messages"):
        return _answered(_chat(field(row, name)))
    prompt, response = columns.find(row, "prompt"), columns.find(row, "response")
    if prompt and response:
        return _answered(_opening(row, prompt) + _turns(row, response, "assistant"))
    if name := columns.find(row, "text"):
        return text_field(row, name)
    if name := columns.find(row, "input_ids"):
        return _ids(unquoted(field(row, name)), unquoted(field(row, "labels")))
    found = [key for key, value in row.items() if value is not None]
    raise MercuryError(
        "expected text, a prompt and a response, messages or input_ids, or named columns;"
        f" found {found}"
    )


def row_of(example: Example) -> Fields:
    """What `example_of` reads back."""
    if not isinstance(example, Ids):
        return {"text" if isinstance(example, str) else "messages": example}
    if example.target is None:
        return {"input_ids": list(example.tokens)}
    pairs = zip(example.tokens, example.target, strict=True)
    return {"input_ids": list(example.tokens), "labels": [t if on else -100 for t, on in pairs]}


def _opening(row: Fields, prompt: str) -> list[Message]:
    turns = _turns(row, prompt, "user")
    if prompt.lower() == "instruction":
        details = [text_field(row, name) for name in _DETAIL if field(row, name) not in (None, "")]
        turns[-1] = {"role": "user", "content": "\n\n".join([turns[-1]["content"], *details])}
    return (_turns(row, "system", "system") if field(row, "system") else []) + turns


def _turns(row: Fields, name: str, role: str) -> list[Message]:
    if isinstance(field(row, name), list):
        return _chat(field(row, name))
    return [{"role": role, "content": text_field(row, name)}]


def _chat(turns: Any) -> list[Message]:
    """From OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""

    def message(turn: Any) -> Any:
        if not isinstance(turn, dict):
            return turn
        role, content = field(turn, "role") or field(turn, "from"), field(turn, "content")
        role = role.strip().lower() if isinstance(role, str) else None
        content = field(turn, "value") if content is None else content
        return {"role": _ROLES.get(role, role), "content": content} if role else turn

    turns = unquoted(turns)
    return check_messages(list(map(message, turns)) if isinstance(turns, list) else turns)


def _answered(chat: list[Message]) -> list[Message]:
    if chat[0]["role"] == "assistant":
        raise MercuryError("a chat cannot open with the assistant's turn")
    if not any(message["role"] == "assistant" for message in chat):
        raise MercuryError("the chat has no assistant turn to learn from")
    return chat


def _ids(tokens: object, labels: object) -> Ids:
    """As in transformers, a label is its token, or -100 for one that is not learnt."""
    ids = check("input_ids", tokens, tuple[Index, ...])
    if len(ids) < 2:
        raise MercuryError("input_ids needs at least two tokens")
    if labels is None:
        return Ids(ids, None)
    marks = check("labels", labels, tuple[int, ...])
    if len(marks) != len(ids) or any(m not in (-100, t) for m, t in zip(marks, ids, strict=True)):
        raise MercuryError("labels must repeat input_ids, with -100 where a token is not learnt")
    target = (False, *(mark != -100 for mark in marks[1:]))
    if not any(target):
        raise MercuryError("the labels leave no token to learn")
    return Ids(ids, target)
