"""`task=custom`: questions from the user's file, with a choice of grader."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

from mercury.data.columns import Columns
from mercury.data.omissions import Omissions
from mercury.data.records import question_and_answers
from mercury.data.rows import Fields, as_text, parse_json_cell
from mercury.errors import MercuryError
from mercury.evaluation.graders.code import grade_by_tests
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.latex import grade_latex, last_box, same_formula
from mercury.evaluation.graders.numbers import grade_number, read_gold
from mercury.evaluation.graders.words import (
    grade_choice,
    grade_contains,
    grade_exact,
    grade_overlap,
)
from mercury.evaluation.scores import SameValue
from mercury.evaluation.tasks.base import Item, read_source
from mercury.evaluation.tasks.code import CodeTask
from mercury.evaluation.tasks.maths import numeric_gold
from mercury.registry import register_class
from mercury.text.chat import Chat, Message, as_chat
from mercury.text.reasoning import answer_of

# Every grader but `code`, which also needs a sandbox.
_TEXT_GRADERS: dict[str, Callable[[Any, str], Grade]] = {
    "exact": grade_exact,
    "contains": grade_contains,
    "overlap": grade_overlap,
    "number": grade_number,
    "math": grade_latex,
    "choice": grade_choice,
}
_WORD_GRADERS = ("exact", "contains", "overlap")
_CHOICE_LETTERS = frozenset("ABCDEFGHIJ")


@dataclasses.dataclass(frozen=True)
class _CustomItem(Item):
    """An item whose `gold` is one answer, or a list of the accepted ones."""

    # The message that holds the question. It may have more fields, or be a tool's.
    message: Message = dataclasses.field(default_factory=dict)
    is_number: bool = False  # The file had a number, so its spelling is unknown: 1.1 or 1.10.


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Custom(CodeTask):
    """Prompts with answers, or chats that end in an answer. A prompt is asked as it is.

    An item's `context` holds the messages that come before its question. The class is a `CodeTask`
    because `grader=code` needs the sandbox's options.
    """

    name = "custom"

    grader: Literal["exact", "contains", "overlap", "number", "math", "choice", "code"] = "exact"
    prompt_column: str | None = None
    answer_column: str | None = None

    @property
    def votes(self) -> bool:  # type: ignore[override]
        return self.grader not in ("code", "contains", "overlap")

    @property
    def keeps_gold(self) -> bool:
        return self.grader != "code"

    def check(self) -> None:
        if self.grader == "code":
            super().check()

    def read(self, source: str) -> Iterator[Item]:
        omissions = Omissions()
        parse = functools.partial(self.item, omissions=omissions)
        yield from read_source(source, parse, self._columns().known(), encoding=self.encoding)
        omissions.warn()

    def item(self, row: Fields, omissions: Omissions | None = None) -> Item:
        chat, values = question_and_answers(row, self._columns(), omissions or Omissions())
        question = chat[-1]["content"]
        if self.grader in _WORD_GRADERS and str(values[0]).startswith(("['", '["')):
            # A table's cell can hold a list of accepted answers only as text.
            with contextlib.suppress(MercuryError):
                values = [*values, *parse_json_cell(values[0])]
        texts = [as_text(value, "answer") for value in values]
        answers = [answer for answer in map(answer_of, texts) if answer.strip()]
        if not question.strip() or not answers:
            raise MercuryError("the prompt or the answer is empty")
        if self.grader == "code":  # A list holds the tests, which are no worked example.
            golds, solution = [self._gold("\n".join(answers))], ""
        else:
            golds, solution = [self._gold(answer) for answer in answers], texts[0]
        return _CustomItem(
            question,
            golds[0] if len(golds) == 1 else golds,
            solution,
            context=chat.before(-1),
            message=chat[-1],
            is_number=any(isinstance(value, float) for value in values),
        )

    def last_message(self, item: Item) -> Message:
        assert isinstance(item, _CustomItem)
        return item.message

    def same_value(self) -> SameValue | None:
        return same_formula if self.grader == "math" else None

    def opening(self, item: Item) -> list[Message]:
        if self.shots_as_turns:
            return item.context
        return Chat([], as_chat(item.context).variables)  # `ask` puts the texts in one message.

    def ask(self, item: Item, chat: bool) -> str:
        earlier_texts = [] if chat else [message["content"] for message in item.context]
        return "\n\n".join([*earlier_texts, item.question])

    def stop(self, chat: bool) -> tuple[str, ...]:
        # In a plain prompt, a blank line separates the worked examples.
        return ("\n\n",) if self.shots and not chat else ()

    def grade(self, item: Item, text: str) -> Grade:
        if self.grader == "code":
            return grade_by_tests(self.sandbox, text, tests=item.gold)
        assert isinstance(item, _CustomItem)
        golds = item.gold if isinstance(item.gold, list) else [item.gold]
        if item.is_number and self.grader in _WORD_GRADERS:
            # 42.0 may be how pandas wrote 42, and a reply that is only a number counts by value.
            value = read_gold(text.strip().removesuffix("."))
            equal = [text] if value is not None and value in map(read_gold, golds) else []
            golds = [*golds, *(gold.removesuffix(".0") for gold in golds), *equal]
        grades = [_TEXT_GRADERS[self.grader](gold, text) for gold in golds]
        return max(grades, key=lambda grade: (grade.correct, bool(grade.strict)))

    def _columns(self) -> Columns:
        return Columns(prompt=self.prompt_column, response=self.answer_column)

    def _gold(self, answer: str) -> Any:
        """Return the file's `answer` in the form that the grader takes, or raise an error."""
        if self.grader == "number":
            return numeric_gold(answer)
        if self.grader == "math":
            return last_box(answer) or answer.strip()
        if self.grader == "choice":
            letter = answer.strip().strip("().").upper()
            if letter not in _CHOICE_LETTERS:
                raise MercuryError(
                    f"task.grader=choice needs a letter from A to J, got {answer!r:.40}"
                )
            return letter
        if self.grader == "code" and "assert" not in answer:
            raise MercuryError(f"task.grader=code needs asserts as the answer, got {answer!r:.40}")
        return answer.strip()
