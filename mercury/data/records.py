"""Interpret a file's record as a training example, or as a prompt."""

import contextlib
import functools
import itertools
import string
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mercury.data.choices import choice_lines, parse_choices
from mercury.data.columns import USUAL_COLUMNS, Columns
from mercury.data.examples import Example, Ids
from mercury.data.omissions import Omissions
from mercury.data.rows import (
    Fields,
    as_text,
    field,
    key_of,
    missing,
    parse_json_cell,
    read_rows,
)
from mercury.data.turns import is_learnt, parse_chat, parse_history, parse_tools
from mercury.errors import MercuryError
from mercury.schema import Index, check
from mercury.text.chat import Chat, Message
from mercury.text.chat_reply import REASONING_FIELDS

# These columns are part of a prompt. A passage comes before a question, and after an instruction.
_INPUTS = ("input",)
_PASSAGES = ("context", "passage")
_CHOICES = ("choices", "options")
_ROLES = ("system", "user", "assistant", "tool")
# A prompt that holds a longer text than this already does not get it again.
_MIN_REPEATED_LENGTH = 20
_EMPTY: tuple[Any, ...] = (None, "", [], {})
# As in transformers, this label marks a token that is not a target.
_IGNORE_INDEX = -100


def read_examples(
    name: str | Path,
    separator: str | None = None,
    columns: Columns | None = None,
    encoding: str | None = None,
    omissions: Omissions | None = None,
) -> Iterator[Example]:
    """Yield the examples of a file, a folder or a glob pattern. Empty ones go to `omissions`."""
    columns, omissions = columns or Columns(), omissions or Omissions()
    parse = functools.partial(example_of, columns=columns, omissions=omissions)
    options: dict[str, Any] = {"encoding": encoding, "note": omissions.note}
    examples = read_rows(name, parse, columns.known(), separator, **options)
    return (example for example in examples if example != "")


def example_of(record: Fields, columns: Columns, omissions: Omissions | None = None) -> Example:
    """Return a record as an example, in the first shape that fits it, or "" if it is empty."""
    reader = _RecordReader(record, columns, omissions or Omissions())
    example = reader.example()
    reader.report_unused_columns()
    return example


def record_of(example: Example) -> Fields:
    """Return a record from which `example_of` reads `example` back."""
    if isinstance(example, str):
        return {"text": example}
    if isinstance(example, Chat):
        variables = dict(example.variables)
        parts = {"tools": variables.pop("tools", None), "chat_template_kwargs": variables}
        return {"messages": example} | {name: part for name, part in parts.items() if part}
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
    return _RecordReader(record, columns, Omissions()).prompt()


def prompt_example(record: Fields, columns: Columns) -> Example:
    """Return `prompt_of(record)` in the shape of an example."""
    prompt = prompt_of(record, columns)
    if isinstance(prompt, str | Chat):
        return prompt
    return Ids(check("input_ids", prompt, tuple[Index, ...]), target=None)


def read_prompts(
    name: str | Path,
    separator: str | None,
    columns: Columns,
    encoding: str | None,
    omissions: Omissions | None,
) -> Iterator[Example]:
    """Yield the prompts of a file, a folder or a glob pattern. Empty ones go to `omissions`."""
    omissions = omissions or Omissions()
    parse = functools.partial(prompt_example, columns=columns)
    options: dict[str, Any] = {"encoding": encoding, "note": omissions.note}
    for prompt in read_rows(name, parse, columns.known(), separator, **options):
        if prompt in ("", Ids((), None)):
            omissions.count("rows with an empty prompt")
        else:
            yield prompt


def question_and_answers(
    record: Fields, columns: Columns, omissions: Omissions
) -> tuple[Chat, list[Any]]:
    """Return the messages before a record's last reply, and the answers that it accepts.

    An answer is that reply's text, or a value of the answer's column as the file has it.
    """
    reader = _RecordReader(record, columns, omissions)
    chat = reader.chat()
    if chat is None:
        raise MercuryError("expected a prompt and an answer, or a chat that ends in an answer")
    reader.report_unused_columns()
    last = max(index for index, message in enumerate(chat) if message["role"] == "assistant")
    omissions.see(chat.before(last))
    return chat.before(last), reader.answers or [chat[last]["content"]]


class _RecordReader:
    """Reads one record, and remembers which of its columns it has used."""

    def __init__(self, record: Fields, columns: Columns, omissions: Omissions) -> None:
        self._record = record
        self._columns = columns
        self._omissions = omissions
        self._used: set[str | None] = set()
        self.answers: list[Any] = []  # those in the response's column, once `chat` has read it

    def example(self) -> Example:
        chat = self.chat()
        if chat is not None:
            if len(self.answers) > 1:
                self._omissions.count("the further answers of rows that list several")
            return self._learnable(chat)
        if not self._find("text") and (column := self._find("input_ids")):
            input_ids, labels = self._take(column), self._take("labels")
            return _parse_ids(parse_json_cell(input_ids), parse_json_cell(labels))
        if column := self._find("text") or self._null_column("text"):
            text = self._text(column)
            if not text:
                self._omissions.count("rows with no text")
            return text
        found = [key for key in self._record if field(self._record, key) is not None]
        raise MercuryError(
            "expected text, a prompt and a response, messages or input_ids, or named columns;"
            f" found {found}"
        )

    def chat(self) -> Chat | None:
        """Return the record's messages, or its prompt with its response, or else None."""
        if column := self._find("messages"):
            return _check_has_reply(self._with_opening(parse_chat(self._take(column))))
        response = self._find("response")
        prompt = self._find("prompt") or self._input_as_prompt()
        if not (self._find("text") or self._find("input_ids")):
            response = response or self._null_column("response")
            prompt = prompt or self._null_column("prompt")
        if not (prompt and response):
            return None
        self._used.add(key_of(self._record, response))
        messages = self._prompt_messages(prompt) + self._response_messages(response)
        return _check_has_reply(self._with_opening(messages))

    def prompt(self) -> Any:
        if column := self._find("messages"):
            chat = self._with_opening(parse_chat(self._take(column)))
            ends_with_reply = len(chat) > 1 and chat[-1]["role"] == "assistant"
            return chat.before(-1) if ends_with_reply else chat
        column = self._find("prompt") or self._find("input_ids") or self._input_as_prompt()
        if column is None:
            # If there is no text either, the error says that "prompt" is missing.
            column = self._find("text") or "prompt"
        value = self._take(column)
        if value is None:
            raise missing(self._record, column)
        if isinstance(value, list) and not _holds_messages(value):
            return value
        chat = self._with_opening(self._prompt_messages(column))
        is_text = len(chat) == 1 and not chat.variables and not isinstance(value, list)
        return chat[0]["content"] if is_text else chat

    def report_unused_columns(self) -> None:
        unused = (key for key in self._record if key not in self._used)
        self._omissions.unused(key for key in unused if field(self._record, key) not in _EMPTY)

    def _find(self, part: str) -> str | None:
        return self._columns.find(self._record, part)

    def _null_column(self, part: str) -> str | None:
        """Return a usual column of `part` that the record has, though its value is null."""
        return next((name for name in USUAL_COLUMNS[part] if key_of(self._record, name)), None)

    def _input_as_prompt(self) -> str | None:
        """Return "input" if the record has that and no other column that could be its prompt."""
        has_other = self._null_column("prompt") or self._find("text") or self._columns.messages
        return "input" if not has_other and field(self._record, "input") is not None else None

    def _take(self, column: str) -> Any:
        self._used.add(key_of(self._record, column))
        return field(self._record, column)

    def _unread(self, column: str) -> Any:
        """Return the value in `column`, or None if it has been read as another part already."""
        return None if key_of(self._record, column) in self._used else field(self._record, column)

    def _parsed_if_possible(self, column: str, parse: Callable[[Any], list[Any]]) -> list[Any]:
        """A column may have a usual name and another meaning. It is then reported as unused."""
        with contextlib.suppress(MercuryError):
            parsed = parse(self._unread(column))
            self._take(column)
            return parsed
        return []

    def _text(self, column: str) -> str:
        value = self._take(column)
        return "" if value is None else as_text(value, column)

    def _with_opening(self, messages: list[Message]) -> Chat:
        """Return the record's system prompt, its history and `messages`, with its tools."""
        own_system = messages[:1] if messages[0]["role"] == "system" else []
        opening = own_system
        for column in ("system", "system_prompt"):
            if not opening and self._unread(column):
                opening = self._messages(column, "system")
            elif opening and field(self._record, column) == opening[0]["content"]:
                self._take(column)
        history = self._parsed_if_possible("history", parse_history)
        kwargs = parse_json_cell(self._take("chat_template_kwargs"))
        variables = check("chat_template_kwargs", kwargs, dict | None) or {}
        variables = {name: value for name, value in variables.items() if value is not None}
        column = "tools" if self._unread("tools") else "functions"
        if tools := self._parsed_if_possible(column, parse_tools):
            variables["tools"] = tools
        return Chat([*opening, *history, *messages[len(own_system) :]], variables)

    def _messages(self, column: str, role: str) -> list[Message]:
        """Return the list of messages in a column, or its text as one message from `role`."""
        value = _messages_if_written_out(self._take(column))
        if isinstance(value, list):
            return list(parse_chat(value))
        return [{"role": role, "content": self._text(column)}]

    def _prompt_messages(self, column: str) -> list[Message]:
        """Return the prompt in `column`, with the record's passage, input and choices added."""
        messages = self._messages(column, "user")
        is_instruction = column.lower() == "instruction"
        if self._columns.is_named("prompt") and not is_instruction:
            return messages
        prompt = messages[-1]["content"]

        def texts(names: tuple[str, ...]) -> list[str]:
            unused = [name for name in names if key_of(self._record, name) not in self._used]
            found = [text for name in unused for text in self._paragraphs(name) if text]
            return [x for x in found if is_instruction or not _is_part_of(x, prompt)]

        inputs, passages = texts(_INPUTS), texts(_PASSAGES)
        before, after = ([], inputs + passages) if is_instruction else (passages, inputs)
        choices = [lines] if (lines := self._choices(prompt)) else []
        messages[-1] = {**messages[-1], "content": "\n\n".join([*before, prompt, *after, *choices])}
        return messages

    def _paragraphs(self, column: str) -> list[str]:
        value = field(self._record, column)
        values = value if isinstance(value, list) else [value]
        if any(isinstance(one, dict | list) for one in values):
            return []  # It is not text, and is reported as unused.
        self._take(column)
        return [as_text(one, column) for one in values if one is not None]

    def _choices(self, prompt: str) -> str:
        """Return the record's options as lines such as "A) Paris", unless `prompt` lists them."""
        choices: dict[str, str] = {}
        for column in _CHOICES:
            choices = choices or dict(self._parsed_if_possible(column, parse_choices))
        if not choices and self._unread("A") is not None and {"A", "B"} <= self._record.keys():
            letters = itertools.takewhile(self._record.__contains__, string.ascii_uppercase)
            choices = {letter: text for letter in letters if (text := self._text(letter))}
        return choice_lines(choices, prompt)

    def _response_messages(self, column: str) -> list[Message]:
        """Return the reply in `column`. Of a list of accepted answers, it is the first."""
        value = _messages_if_written_out(self._take(column))
        if column.lower() == "answers" and isinstance(value, str) and value.startswith(("[", "{")):
            value = parse_json_cell(value)
        if isinstance(value, dict) and "text" in value:  # as in SQuAD
            value = value["text"]
        if _holds_messages(value):
            return list(parse_chat(value))
        values = value if isinstance(value, list) else [value]
        self.answers = [one for one in values if one is not None]
        texts = [as_text(one, column) for one in self.answers]
        reply = {"role": "assistant", "content": texts[0] if texts else ""}
        if reasoning := self._text("reasoning_content"):
            reply["reasoning_content"] = reasoning
        return [reply]

    def _learnable(self, chat: Chat) -> Example:
        """Return `chat` with no weight on its empty replies, or "" if it has none to learn."""
        asked = [message for message in chat if message["role"] != "assistant"]
        asked = [message for message in asked if message["role"] != "system"] or asked
        if not any(message["content"].strip() for message in asked):
            self._omissions.count("rows with an empty prompt")
            return ""
        empty = [n for n, message in enumerate(chat) if is_learnt(message) and _is_empty(message)]
        for index in empty:
            chat[index] = {**chat[index], "weight": 0}
        learnt = [index for index, message in enumerate(chat) if is_learnt(message)]
        if not learnt:
            cause = "an empty answer" if empty else "weight 0 on every reply"
            self._omissions.count(f"rows with {cause}")
            return ""
        if empty:
            self._omissions.count("the empty replies of chats that also have others")
        if roles := {message["role"] for message in chat[learnt[-1] + 1 :]} - {"assistant"}:
            self._omissions.count(f"turns from {min(roles)!r:.40} after a chat's last reply")
        self._omissions.see(chat.before(learnt[-1] + 1))
        return chat


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _messages_if_written_out(value: Any) -> Any:
    """Return the messages that a table's cell holds as JSON text, or else `value` as it is."""
    if not (isinstance(value, str) and value.startswith("[{")):
        return value
    with contextlib.suppress(MercuryError):
        turns = parse_json_cell(value)
        if _holds_messages(turns) and all(
            isinstance(turn, dict) and turn.get("role") in _ROLES and "content" in turn
            for turn in turns
        ):
            return turns
    return value


def _is_part_of(text: str, prompt: str) -> bool:
    return len(text) >= _MIN_REPEATED_LENGTH and text in prompt


def _is_empty(reply: Message) -> bool:
    has_more = any(reply.get(name) for name in ("tool_calls", *REASONING_FIELDS))
    return not reply["content"].strip() and not has_more


def _check_has_reply(chat: Chat) -> Chat:
    if chat[0]["role"] == "assistant":
        raise MercuryError("a chat cannot open with the assistant's turn")
    if not any(message["role"] == "assistant" for message in chat):
        roles = list(dict.fromkeys(message["role"] for message in chat))
        raise MercuryError(f"the chat has no assistant turn to learn from; it has {roles!r:.80}")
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
