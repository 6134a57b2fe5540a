"""Read a record as the first release did, so that one of its runs resumes on the same examples.

That release kept only a turn's role and content, learnt empty replies, and added an input or a
context to an `instruction` alone. Reading more would change the run's rows and its held-out split.
"""

from typing import Any

from mercury.data.columns import Columns
from mercury.data.examples import Example
from mercury.data.records import example_of
from mercury.data.rows import Fields, field, parse_json_cell, text_field
from mercury.text.chat import Chat, Message, check_messages

_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}


def first_release_example(record: Fields, columns: Columns) -> Example:
    """Return the example that the first release made of `record`."""
    if column := columns.find(record, "messages"):
        return check_messages([_turn(turn) for turn in parse_json_cell(field(record, column))])
    prompt, response = columns.find(record, "prompt"), columns.find(record, "response")
    if not (prompt and response):
        return example_of(record, columns)  # Texts and token ids are read as they were.
    messages = _messages(record, prompt, "user")
    if prompt.lower() == "instruction":
        names = [name for name in ("input", "context") if field(record, name) not in (None, "")]
        paragraphs = [messages[-1]["content"], *(text_field(record, name) for name in names)]
        messages[-1] = {"role": "user", "content": "\n\n".join(paragraphs)}
    system = _messages(record, "system", "system") if field(record, "system") else []
    return Chat([*system, *messages, *_messages(record, response, "assistant")])


def _messages(record: Fields, column: str, role: str) -> list[Message]:
    value = field(record, column)
    if isinstance(value, list):
        return [_turn(turn) for turn in value]
    return [{"role": role, "content": text_field(record, column)}]


def _turn(turn: dict[str, Any]) -> Message:
    role = (field(turn, "role") or field(turn, "from")).strip().lower()
    content = field(turn, "value") if field(turn, "content") is None else field(turn, "content")
    return {"role": _ROLE_ALIASES.get(role, role), "content": content}
