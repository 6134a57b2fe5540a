"""Word problems, GSM8K, MATH and AIME."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from mercury.data.rows import Fields, field, text_field
from mercury.data.word_problems import WordProblems
from mercury.errors import MercuryError
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.latex import grade_latex, last_box
from mercury.evaluation.graders.numbers import grade_number, read_gold
from mercury.evaluation.tasks.base import FileTask, Item, QuestionTask, first_of
from mercury.registry import register_class

_SUBJECTS = "algebra counting_and_probability geometry intermediate_algebra number_theory"
_SUBJECTS += " prealgebra precalculus"
_BOX_IT = r"Please reason step by step, and put your final answer within \boxed{}."  # as Qwen asks


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class GSM8K(FileTask):
    name = "gsm8k"
    columns = "question", "answer"
    hub, hub_examples = "hf:openai/gsm8k:main:test", "hf:openai/gsm8k:main:train"

    def item(self, row: Fields) -> Item:
        return numeric_item(text_field(row, "question"), text_field(row, "answer"))

    def grade(self, item: Item, text: str) -> Grade:
        return grade_number(item.gold, text)


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class WordProblemsTask(WordProblems, QuestionTask):
    name = "word_problems"

    def items(self) -> dict[int, Item]:
        items = (numeric_item(*problem) for problem in self.generate("test"))
        return {
            index: dataclasses.replace(item, groups={"steps": item.solution.count("\n")})
            for index, item in enumerate(items)
        }

    def examples(self) -> Iterator[Item]:
        if self.shots_path:
            return GSM8K().read(self.shots_path)
        problems = dataclasses.replace(self, count=2 * self.shots).generate("train")
        return (numeric_item(*problem) for problem in problems)

    def grade(self, item: Item, text: str) -> Grade:
        return grade_number(item.gold, text)


def numeric_item(question: str, answer: str) -> Item:
    if (gold := read_gold(answer)) is None:
        raise MercuryError(f"an answer is a number, or ends in '#### number'; got {answer[-40:]!r}")
    return Item(question, gold, answer)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Boxed(FileTask):
    max_tokens = 1024
    columns = "problem", "question", "answer", "expected_answer", "solution"

    def item(self, row: Fields) -> Item:
        solution = str(field(row, "solution") or field(row, "reference_solution") or "")
        stated = any(field(row, name) not in (None, "") for name in ("answer", "expected_answer"))
        gold = first_of(row, "answer", "expected_answer") if stated else last_box(solution)
        if not gold or not gold.strip():
            raise MercuryError("the row has no 'answer', and no 'solution' with a boxed one")
        level = str(field(row, "level") or "").removeprefix("Level ")
        groups = {"subject": field(row, "subject") or field(row, "type"), "level": level}
        known = {name: value for name, value in groups.items() if value}
        return Item(first_of(row, "problem", "question"), gold.strip(), solution, known)

    def ask(self, item: Item, chat: bool) -> str:
        return (
            f"{item.question}\n\n{_BOX_IT}" if chat else f"Problem:\n{item.question}\n\nSolution:"
        )

    def stop(self, chat: bool) -> tuple[str, ...]:
        return () if chat and self.shots_as_turns else ("Problem:",)

    def grade(self, item: Item, text: str) -> Grade:
        return grade_latex(item.gold, text)


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class MATH(_Boxed):
    name = "math"
    hub, hub_examples = "hf:HuggingFaceH4/MATH-500::test", "hf:EleutherAI/hendrycks_math:algebra"

    full: bool = False

    def sources(self) -> list[str]:
        if self.full and self.path:
            raise MercuryError("task.full chooses what to fetch; task.path is read as it is")
        every = [f"hf:EleutherAI/hendrycks_math:{subject}:test" for subject in _SUBJECTS.split()]
        return every if self.full else super().sources()


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class AIME(_Boxed):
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
        if not (item.gold.isdecimal() and len(item.gold) <= 3):
            raise MercuryError(f"an AIME answer is a whole number up to 999, got {item.gold!r:.40}")
        return dataclasses.replace(item, gold=str(int(item.gold)))
