"""What a model learns from: a text, a chat whose assistant turns are the targets, or ids."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mercury.data.files import Fields, field, holds_rows, read_rows, read_text, text_field
from mercury.errors import MercuryError
from mercury.schema import Index, check
from mercury.text.tokenizer import Message, check_messages


@dataclass(frozen=True)
class Ids:
    """Tokens that are used as they are."""

    tokens: tuple[int, ...]
    target: tuple[bool, ...] | None  # None: a text, of which every token but the first is learnt


Example = str | list[Message] | Ids

_PAIRS = [("prompt", "response"), ("prompt", "completion"), ("question", "answer")]
_BLANK_LINE = re.compile(r"\n\s*\n")


def read_examples(path: Path, separator: str | None = None) -> Iterator[Example]:
    """The rows of a JSON file, or the documents of a text file.

    Documents end at `separator`. Without one they end at blank lines, or else at every line.
    """
    if holds_rows(path):
        if separator is not None:
            raise MercuryError(f"a separator applies to plain text, and {path} holds JSON rows")
        yield from (example for example in read_rows(path, _example) if example)
        return
    text = read_text(path).strip()
    if not text:
        raise MercuryError(f"{path} is empty")
    if separator:
        documents = text.split(separator.replace("\\n", "\n"))
    else:
        documents = _BLANK_LINE.split(text) if _BLANK_LINE.search(text) else text.split("\n")
    yield from filter(None, map(str.strip, documents))


def exchange(prompt: str, response: str) -> Example:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def texts_of(example: Example) -> list[str]:
    if isinstance(example, Ids):
        return []
    return [example] if isinstance(example, str) else [turn["content"] for turn in example]


def _example(row: Fields) -> Example:
    if field(row, "messages") is not None:
        messages = check_messages(field(row, "messages"))
        if messages[0]["role"] == "assistant":
            raise MercuryError("a chat cannot open with the assistant's turn")
        if not any(message["role"] == "assistant" for message in messages):
            raise MercuryError("the chat has no assistant turn to learn from")
        return messages
    for prompt, response in _PAIRS:
        if field(row, prompt) is not None and field(row, response) is not None:
            return exchange(text_field(row, prompt), text_field(row, response))
    if field(row, "text") is not None:
        return text_field(row, "text")
    if field(row, "input_ids") is not None:
        return _ids(field(row, "input_ids"), field(row, "labels"))
    found = [key for key, value in row.items() if value is not None]
    raise MercuryError(
        f"expected text, prompt and response, question and answer, messages or input_ids;"
        f" found {found}"
    )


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
