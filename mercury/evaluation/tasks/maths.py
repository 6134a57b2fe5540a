"""The mathematics tasks: GSM8K and generated word problems, then MATH and AIME.

The first two are answered by a number, and the last two by a formula in a box.
"""

import dataclasses
from collections.abc import Iterator
from fractions import Fraction
from typing import Literal

from mercury.data.rows import Fields, field, text_field
from mercury.data.word_problems import WordProblems
from mercury.errors import MercuryError
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.latex import (
    grade_latex,
    last_box,
    normalise,
    read_formulas,
    same_formula,
)
from mercury.evaluation.graders.numbers import grade_number, is_flexible_match, read_gold
from mercury.evaluation.scores import SameValue
from mercury.evaluation.tasks.base import FileTask, Item, QuestionTask, required_text
from mercury.registry import register_class
from mercury.text.reasoning import answer_of

_MATH_SUBJECTS = (
    "algebra",
    "counting_and_probability",
    "geometry",
    "intermediate_algebra",
    "number_theory",
    "prealgebra",
    "precalculus",
)
# This is the instruction that Qwen's models are evaluated with.
_BOX_INSTRUCTION = r"Please reason step by step, and put your final answer within \boxed{}."
_AIME_ANSWERS = range(1000)


def numeric_gold(answer: str) -> Fraction:
    """Return the number that a reference answer gives, or raise an error if it is not plain."""
    gold = read_gold(answer)
    if gold is None:
        raise MercuryError(f"an answer is a number, or ends in '#### number'; got {answer[-40:]!r}")
    return gold


def _numeric_item(question: str, answer: str) -> Item:
    return Item(question, gold=numeric_gold(answer), solution=answer)


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class GSM8K(FileTask):
    """Grade-school word problems. A row's `answer` is a worked solution that ends in `#### 42`."""

    name = "gsm8k"
    columns = ("question", "answer")
    hub = "hf:openai/gsm8k:main:test"
    hub_examples = "hf:openai/gsm8k:main:train"

    def item(self, row: Fields) -> Item:
        return _numeric_item(text_field(row, "question"), text_field(row, "answer"))

    def assess(self, item: Item, text: str) -> Fields:
        flexible = is_flexible_match(item.gold, answer_of(text))
        return super().assess(item, text) | {"flexible": flexible}

    def grade(self, item: Item, text: str) -> Grade:
        return grade_number(item.gold, text)


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class WordProblemsTask(WordProblems, QuestionTask):
    """The test split of the generated word problems, which are written in GSM8K's format."""

    name = "word_problems"

    def items(self) -> dict[int, Item]:
        items = {}
        for item_id, (question, answer) in enumerate(self.generate("test")):
            steps = answer.count("\n")  # Each step has a line, and the result has the last one.
            items[item_id] = Item(question, numeric_gold(answer), answer, groups={"steps": steps})
        return items

    def examples(self) -> Iterator[Item]:
        if self.shots_path:
            return GSM8K(encoding=self.encoding).read(self.shots_path)
        return self.training_items(2 * self.shots)

    def training_items(self, count: int) -> Iterator[Item]:
        problems = dataclasses.replace(self, count=count).generate("train")
        return (_numeric_item(question, answer) for question, answer in problems)

    def grade(self, item: Item, text: str) -> Grade:
        return grade_number(item.gold, text)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BoxedAnswerTask(FileTask):
    """Problems whose answer is a LaTeX formula. Data sets name the columns in several ways."""

    max_tokens = 1024
    columns = ("problem", "question", "answer", "expected_answer", "solution")

    def item(self, row: Fields) -> Item:
        solution = str(field(row, "solution") or field(row, "reference_solution") or "")
        answer_columns = ("answer", "expected_answer")
        has_answer = any(field(row, name) not in (None, "") for name in answer_columns)
        gold = required_text(row, *answer_columns) if has_answer else last_box(solution)
        if not gold or not gold.strip():
            raise MercuryError("the row has no 'answer', and no 'solution' with a boxed one")
        groups = {
            "subject": field(row, "subject") or field(row, "type"),
            "level": str(field(row, "level") or "").removeprefix("Level "),
        }
        return Item(
            required_text(row, "problem", "question"),
            gold=gold.strip(),
            solution=solution,
            groups={name: value for name, value in groups.items() if value},
        )

    def ask(self, item: Item, chat: bool) -> str:
        if chat:
            return f"{item.question}\n\n{_BOX_INSTRUCTION}"
        return f"Problem:\n{item.question}\n\nSolution:"

    def stop(self, chat: bool) -> tuple[str, ...]:
        return () if chat and self.shots_as_turns else ("Problem:",)

    def grade(self, item: Item, text: str) -> Grade:
        grade = grade_latex(item.gold, text)
        # Published protocols take a solution's last box as the answer, even where it lists several.
        listed = [] if grade.correct else read_formulas(item.solution)
        if len(listed) > 1 and listed[-1] == item.gold:
            return grade_latex(", ".join(listed), text)._replace(strict=False)
        return grade

    def same_value(self) -> SameValue:
        return same_formula


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class MATH(_BoxedAnswerTask):
    """Competition problems: the subset MATH-500, or with `full` the whole test set."""

    name = "math"
    hub = "hf:HuggingFaceH4/MATH-500::test"
    hub_examples = "hf:EleutherAI/hendrycks_math:algebra"

    full: bool = False

    def sources(self) -> list[str]:
        if not self.full:
            return super().sources()
        if self.path:
            raise MercuryError("task.full chooses what to fetch; task.path is read as it is")
        return [f"hf:EleutherAI/hendrycks_math:{subject}:test" for subject in _MATH_SUBJECTS]


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class AIME(_BoxedAnswerTask):
    """One year of the American Invitational Mathematics Examination, by default 2025."""

    name = "aime"
    max_tokens = 4096

    year: Literal[2024, 2025] | None = None

    def sources(self) -> list[str]:
        if self.year and self.path:
            raise MercuryError("task.year chooses what to fetch; task.path is read as it is")
        hub = "hf:Maxwell-Jia/AIME_2024" if self.year == 2024 else "hf:math-ai/aime25::test"
        return [self.path or hub]

    def item(self, row: Fields) -> Item:
        item = super().item(row)
        gold = read_gold(normalise(last_box(item.gold) or item.gold))  # as in 025 or 120^\circ
        if gold not in _AIME_ANSWERS:
            raise MercuryError(f"an AIME answer is a whole number up to 999, got {item.gold!r:.40}")
        return dataclasses.replace(item, gold=str(gold))
