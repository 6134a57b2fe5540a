"""HumanEval and MBPP: functions that must pass their tests."""

import bisect
import dataclasses
from typing import ClassVar

from mercury.data.rows import Fields, field, list_field, text_field
from mercury.errors import MercuryError
from mercury.evaluation.graders.code import grade_by_tests
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.sandbox import Sandbox
from mercury.evaluation.tasks.base import FileTask, Item, first_of
from mercury.registry import register_class
from mercury.schema import ByteSize, Positive

_SPLITS = "prompt", "test", "validation", "train"  # of MBPP, in the order of its ids


@dataclasses.dataclass(frozen=True, kw_only=True)
class CodeTask(FileTask):
    votes = False
    usual_timeout: ClassVar[float] = 10

    timeout: Positive | None = None  # seconds
    memory: ByteSize = ByteSize(2**31)  # noqa: RUF009 (it is an int)
    allow_unsandboxed: bool = False

    @property
    def sandbox(self) -> Sandbox:
        return Sandbox(self.timeout or self.usual_timeout, self.memory, self.allow_unsandboxed)

    def check(self) -> None:
        self.sandbox.check()


def fenced(code: str) -> str:
    return f"```python\n{code.strip()}\n```"


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class HumanEval(CodeTask):
    name = "humaneval"
    columns = "prompt", "entry_point", "test"
    hub = "hf:openai/openai_humaneval::test"

    def item(self, row: Fields) -> Item:
        tests = f"{first_of(row, 'test')}\ncheck({first_of(row, 'entry_point')})"
        return Item(text_field(row, "prompt"), tests, field(row, "canonical_solution") or "")

    def ask(self, item: Item, chat: bool) -> str:
        request = "Complete this function. Give all of it in one block of Python code."
        return f"{request}\n\n{fenced(item.question)}" if chat else item.question

    def answer(self, item: Item, chat: bool) -> str:
        return fenced(item.question + item.solution) if chat else item.solution

    def stop(self, chat: bool) -> tuple[str, ...]:
        return () if chat else ("\nclass", "\ndef", "\n#", "\nif", "\nprint")

    def grade(self, item: Item, text: str) -> Grade:
        return grade_by_tests(self.sandbox, text, item.gold, item.question.rstrip(" \n") + "\n")


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class MBPP(CodeTask):
    name = "mbpp"
    usual_timeout = 30  # one reference solution takes 8 s on a slow core
    columns = "prompt", "text", "test_list"
    hub = "hf:google-research-datasets/mbpp:sanitized:test"
    hub_examples = "hf:google-research-datasets/mbpp:sanitized:prompt"

    def item(self, row: Fields) -> Item:
        asserts, imports = list_field(row, "test_list"), list_field(row, "test_imports")
        if not asserts:
            raise MercuryError("the row has no tests in 'test_list'")
        tests = "\n".join([*imports, field(row, "test_setup_code") or "", *asserts])
        solution, shown = field(row, "code") or "", (imports, asserts[:3])
        number = str(field(row, "task_id"))
        groups = (
            {"split": _SPLITS[bisect.bisect((11, 511, 601), int(number))]}
            if number.isdecimal()
            else {}
        )
        return Item(first_of(row, "prompt", "text"), tests, solution, groups, shown)

    def ask(self, item: Item, chat: bool) -> str:
        """The prompt of the MBPP paper."""
        task = f"You are an expert Python programmer, and here is your task: {item.question}"
        text = f"{task} Your code should pass these tests:\n\n" + "\n".join(item.context[1])
        return text if chat else f"{text}\n[BEGIN]\n"

    def answer(self, item: Item, chat: bool) -> str:
        return fenced(item.solution) if chat else f"{item.solution}\n[DONE]"

    def stop(self, chat: bool) -> tuple[str, ...]:
        return () if chat and self.shots_as_turns else ("[DONE]",)

    def grade(self, item: Item, text: str) -> Grade:
        imports = "".join(f"{line}\n" for line in item.context[0])
        return grade_by_tests(self.sandbox, text.partition("[DONE]")[0], item.gold, imports)
