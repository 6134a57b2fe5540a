"""Interpret a file's record as a training example, or as a prompt.

An example has one of three shapes:

- a text (`str`), of which every token is a target;
- a chat (`list[Message]`), whose assistant turns are the targets. A prompt with a response is a
  chat of two turns;
- token ids (`Ids`), which are used as they are.
"""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mercury.data.rows import Fields, field, missing, parse_json_cell, read_rows, text_field
from mercury.errors import MercuryError
from mercury.schema import Checked, Index, check
from mercury.text.chat import Message, check_messages

# The usual column names for each part of an example. The first that a record has is used.
_USUAL_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction"),
    "response": ("response", "completion", "answer", "output"),
    "text": ("text", "sentence"),
    "input_ids": ("input_ids",),
}
# The text in these columns is appended to an `instruction`.
_INSTRUCTION_INPUTS = ("input", "context")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
# As in transformers, this label marks a token that is not a target.
_IGNORE_INDEX = -100


@dataclasses.dataclass(frozen=True)
class Ids:
    """An example that is already tokenised.

    `target` says which tokens the loss covers. If it is None, the example is treated as a text,
    and every token but the first is a target.

    A hash of its repr decides its split, so the names of the class and its fields must stay.
    """

    tokens: tuple[int, ...]
    target: tuple[bool, ...] | None


Example = str | list[Message] | Ids


@dataclasses.dataclass(frozen=True)
class Columns(Checked):
    """The columns that hold the parts of an example, for a file that lacks the usual names.

    Naming a column chooses its shape of example, and rules out the others.

    Its repr is part of `Source.identity`, so the names of the class and its fields must stay.
    """

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes = [name for name in (self.text, self.prompt or self.response, self.messages) if name]
        if len(shapes) > 1:
            raise MercuryError(
                "name the columns of one shape: text, messages, or prompt and response"
            )

    @functools.cached_property
    def _named(self) -> dict[str, str]:
        """The column of each part that the user has named."""
        return {part: name for part, name in dataclasses.asdict(self).items() if name is not None}

    def known(self) -> set[str]:
        """Return every column name that an example may be read from, in lower case."""
        usual = [name for names in _USUAL_COLUMNS.values() for name in names]
        named = [name.lower() for name in self._named.values()]
        return {*usual, *_INSTRUCTION_INPUTS, *named}

    def find(self, record: Fields, part: str) -> str | None:
        """Return the column of `record` that holds `part`, such as "prompt", or None."""
        if part in self._named:
            name = self._named[part]
            if field(record, name) is None:
                raise missing(record, name)
            return name
        # If one half of a prompt and a response is named, the other may still have a usual name.
        is_other_half = {part, *self._named} == {"prompt", "response"}
        if self._named and not is_other_half:
            return None
        for name in _USUAL_COLUMNS[part]:
            if field(record, name) is not None:
                return name
        return None


def read_examples(
    name: str | Path, separator: str | None = None, columns: Columns | None = None
) -> Iterator[Example]:
    """Yield the examples of a file, a folder or a glob pattern. Empty texts are skipped."""
    columns = columns or Columns()
    parse = functools.partial(example_of, columns=columns)
    examples = read_rows(name, parse, columns.known(), separator)
    return (example for example in examples if example != "")


def example_of(record: Fields, columns: Columns) -> Example:
    """Return a record as an example, in the first shape that fits it."""
    if column := columns.find(record, "messages"):
        return _check_has_reply(_parse_chat(field(record, column)))
    prompt_column = columns.find(record, "prompt")
    response_column = columns.find(record, "response")
    if prompt_column and response_column:
        prompt = _prompt_messages(record, prompt_column)
        response = _messages_in(record, response_column, "assistant")
        return _check_has_reply(prompt + response)
    if column := columns.find(record, "text"):
        return text_field(record, column)
    if column := columns.find(record, "input_ids"):
        input_ids = parse_json_cell(field(record, column))
        labels = parse_json_cell(field(record, "labels"))
        return _parse_ids(input_ids, labels)
    found = [key for key, value in record.items() if value is not None]
    raise MercuryError(
        "expected text, a prompt and a response, messages or input_ids, or named columns;"
        f" found {found}"
    )


def record_of(example: Example) -> Fields:
    """Return a record from which `example_of` reads `example` back."""
    if isinstance(example, str):
        return {"text": example}
    if isinstance(example, list):
        return {"messages": example}
    record = {"input_ids": list(example.tokens)}
    if example.target is not None:
        record["labels"] = [
            token if is_target else _IGNORE_INDEX
            for token, is_target in zip(example.tokens, example.target, strict=True)
        ]
    return record


def prompt_of(record: Fields, columns: Columns) -> Any:
    """Return the prompt in a record of any shape, as text, messages or token ids.

    A reply that the record ends with is left out.
    """
    if column := columns.find(record, "messages"):
        chat = _parse_chat(field(record, column))
        ends_with_reply = len(chat) > 1 and chat[-1]["role"] == "assistant"
        return chat[:-1] if ends_with_reply else chat
    if column := columns.find(record, "prompt") or columns.find(record, "input_ids"):
        value = field(record, column)
        if isinstance(value, list):
            return value
        chat = _prompt_messages(record, column)
        return chat if len(chat) > 1 else chat[0]["content"]
    # If there is no text either, the error says that "prompt" is missing.
    return text_field(record, columns.find(record, "text") or "prompt")


def question_and_answer(record: Fields, columns: Columns) -> tuple[list[Message], str]:
    """Return the messages before a record's last assistant turn, and the text of that turn."""
    chat = example_of(record, columns)
    if not isinstance(chat, list):
        raise MercuryError("expected a prompt and an answer, or a chat that ends in an answer")
    last = max(index for index, message in enumerate(chat) if message["role"] == "assistant")
    return chat[:last], chat[last]["content"]


def exchange(prompt: str, response: str) -> Example:
    """Return a chat of one user turn and the assistant's reply."""
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def texts_of(example: Example) -> list[str]:
    """Return all the text in an example. Token ids have none."""
    if isinstance(example, Ids):
        return []
    if isinstance(example, str):
        return [example]
    return [message["content"] for message in example]


def _prompt_messages(record: Fields, column: str) -> list[Message]:
    """Return the prompt in `column` as messages, after the record's system message, if any."""
    messages = _messages_in(record, column, "user")
    if column.lower() == "instruction":
        paragraphs = [messages[-1]["content"]]
        for name in _INSTRUCTION_INPUTS:
            if field(record, name) not in (None, ""):
                paragraphs.append(text_field(record, name))
        messages[-1] = {"role": "user", "content": "\n\n".join(paragraphs)}
    if field(record, "system"):
        return _messages_in(record, "system", "system") + messages
    return messages


def _messages_in(record: Fields, column: str, role: str) -> list[Message]:
    """Return the list of messages in a column, or its text as one message from `role`."""
    value = field(record, column)
    if isinstance(value, list):
        return _parse_chat(value)
    return [{"role": role, "content": text_field(record, column)}]


def _parse_chat(value: Any) -> list[Message]:
    turns = parse_json_cell(value)
    if isinstance(turns, list):
        turns = [_normalise_turn(turn) for turn in turns]
    return check_messages(turns)


def _normalise_turn(turn: Any) -> Any:
    """Return a message from OpenAI's `role` and `content`, or ShareGPT's `from` and `value`.

    Anything else is returned as it is, so that the error of `check_messages` can quote it.
    """
    if not isinstance(turn, dict):
        return turn
    role = field(turn, "role") or field(turn, "from")
    if not isinstance(role, str) or not role.strip():
        return turn
    role = role.strip().lower()
    content = field(turn, "content")
    if content is None:
        content = field(turn, "value")
    return {"role": _ROLE_ALIASES.get(role, role), "content": content}


def _check_has_reply(chat: list[Message]) -> list[Message]:
    if chat[0]["role"] == "assistant":
        raise MercuryError("a chat cannot open with the assistant's turn")
    if not any(message["role"] == "assistant" for message in chat):
        raise MercuryError("the chat has no assistant turn to learn from")
    return chat


def _parse_ids(input_ids: Any, labels: Any) -> Ids:
    tokens = check("input_ids", input_ids, tuple[Index, ...])
    if len(tokens) < 2:
        raise MercuryError("input_ids needs at least two tokens")
    if labels is None:
        return Ids(tokens, target=None)
    labels = check("labels", labels, tuple[int, ...])
    labels_match = len(labels) == len(tokens) and all(
        label in (token, _IGNORE_INDEX) for label, token in zip(labels, tokens, strict=True)
    )
    if not labels_match:
        raise MercuryError("labels must repeat input_ids, with -100 where a token is not learnt")
    # Nothing precedes the first token, so it is never a target.
    target = (False, *(label != _IGNORE_INDEX for label in labels[1:]))
    if not any(target):
        raise MercuryError("the labels leave no token to learn")
    return Ids(tokens, target)
