"""`task=custom`: questions from the user's file, with a choice of grader."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal

from mercury.data.examples import Columns, question_and_answer
from mercury.data.rows import Fields
from mercury.errors import MercuryError
from mercury.evaluation.graders.code import grade_by_tests
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.latex import grade_latex, last_box
from mercury.evaluation.graders.numbers import grade_number
from mercury.evaluation.graders.words import (
    grade_choice,
    grade_contains,
    grade_exact,
    grade_overlap,
)
from mercury.evaluation.tasks.base import Item, read_source
from mercury.evaluation.tasks.code import CodeTask
from mercury.evaluation.tasks.maths import numeric_gold
from mercury.registry import register_class
from mercury.text.chat import Message

# Every grader but `code`, which also needs a sandbox.
_TEXT_GRADERS: dict[str, Callable[[Any, str], Grade]] = {
    "exact": grade_exact,
    "contains": grade_contains,
    "overlap": grade_overlap,
    "number": grade_number,
    "math": grade_latex,
    "choice": grade_choice,
}
_CHOICE_LETTERS = frozenset("ABCDEFGHIJ")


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
        return read_source(source, self.item, self._columns().known())

    def item(self, row: Fields) -> Item:
        messages, answer = question_and_answer(row, self._columns())
        *earlier_messages, last_message = messages
        question = last_message["content"]
        if not question.strip() or not answer.strip():
            raise MercuryError("the prompt or the answer is empty")
        solution = "" if self.grader == "code" else answer  # Tests are no worked example.
        return Item(question, self._gold(answer), solution, context=earlier_messages)

    def opening(self, item: Item) -> list[Message]:
        return item.context

    def ask(self, item: Item, chat: bool) -> str:
        earlier_texts = [] if chat else [message["content"] for message in item.context]
        return "\n\n".join([*earlier_texts, item.question])

    def stop(self, chat: bool) -> tuple[str, ...]:
        # In a plain prompt, a blank line separates the worked examples.
        return ("\n\n",) if self.shots and not chat else ()

    def grade(self, item: Item, text: str) -> Grade:
        if self.grader == "code":
            return grade_by_tests(self.sandbox, text, tests=item.gold)
        return _TEXT_GRADERS[self.grader](item.gold, text)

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
