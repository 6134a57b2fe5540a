"""A user's own questions, with a choice of grader."""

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
from mercury.evaluation.tasks.base import Item, rows_of
from mercury.evaluation.tasks.code import CodeTask
from mercury.evaluation.tasks.maths import numeric_item
from mercury.registry import register_class
from mercury.text.tokenizer import Message

_GRADERS: dict[str, Callable[[Any, str], Grade]] = {"number": grade_number}
_GRADERS |= {"exact": grade_exact, "contains": grade_contains, "choice": grade_choice}
_GRADERS |= {"math": grade_latex, "overlap": grade_overlap}


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Custom(CodeTask):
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
        return rows_of(source, self.item, self._columns().known())

    def _columns(self) -> Columns:
        return Columns(prompt=self.prompt_column, response=self.answer_column)

    def item(self, row: Fields) -> Item:
        (*earlier, asked), answer = question_and_answer(row, self._columns())
        if not (asked["content"].strip() and answer.strip()):
            raise MercuryError("the prompt or the answer is empty")
        gold = (last_box(answer) if self.grader == "math" else None) or answer.strip()
        if self.grader == "code" and "assert" not in answer:
            raise MercuryError(f"task.grader=code needs asserts as the answer, got {answer!r:.40}")
        if self.grader == "number":
            gold = numeric_item("", answer).gold
        elif self.grader == "choice" and (gold := gold.strip("().").upper()) not in set(
            "ABCDEFGHIJ"
        ):
            raise MercuryError(f"task.grader=choice needs a letter from A to J, got {answer!r:.40}")
        return Item(
            asked["content"], gold, "" if self.grader == "code" else answer, context=earlier
        )

    def opening(self, item: Item) -> list[Message]:
        return item.context

    def ask(self, item: Item, chat: bool) -> str:
        earlier = [] if chat else [turn["content"] for turn in item.context]
        return "\n\n".join([*earlier, item.question])

    def stop(self, chat: bool) -> tuple[str, ...]:
        return ("\n\n",) if self.shots and not chat else ()

    def grade(self, item: Item, text: str) -> Grade:
        if self.grader == "code":
            return grade_by_tests(self.sandbox, text, item.gold)
        return _GRADERS[self.grader](item.gold, text)
