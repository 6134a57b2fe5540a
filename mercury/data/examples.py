"""What a model learns from: a text, or a chat whose assistant turns are the targets."""

import re
from collections.abc import Iterator
from pathlib import Path

from mercury.data.files import Fields, field, holds_rows, read_rows, read_text, text_field
from mercury.errors import MercuryError
from mercury.text.tokenizer import Message, check_messages

Example = str | list[Message]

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
    found = [key for key, value in row.items() if value is not None]
    raise MercuryError(
        f"expected text, prompt and response, question and answer, or messages; found {found}"
    )
