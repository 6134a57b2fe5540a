"""HumanEval and MBPP, in which the model writes a function that must pass some tests."""

import dataclasses
from typing import ClassVar, NamedTuple

from mercury.data.rows import Fields, field, list_field, text_field
from mercury.errors import MercuryError
from mercury.evaluation.graders.code import grade_by_tests
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.sandbox import Sandbox
from mercury.evaluation.tasks.base import FileTask, Item, required_text
from mercury.registry import register_class
from mercury.schema import ByteSize, Positive

_DEFAULT_MEMORY = ByteSize(2 * 2**30)
_MBPP_ASSERTS_SHOWN = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class CodeTask(FileTask):
    """A task that runs the generated programs in a sandbox."""

    votes = False
    default_timeout: ClassVar[float] = 10

    timeout: Positive | None = None  # In seconds.
    memory: ByteSize = _DEFAULT_MEMORY  # For each process.
    allow_unsandboxed: bool = False

    @property
    def sandbox(self) -> Sandbox:
        return Sandbox(self.timeout or self.default_timeout, self.memory, self.allow_unsandboxed)

    def check(self) -> None:
        self.sandbox.check()


def fenced(code: str) -> str:
    """Return `code` as a fenced block of Python in Markdown."""
    return f"```python\n{code.strip()}\n```"


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class HumanEval(CodeTask):
    """HumanEval. A question is a function's signature and docstring, and `gold` is its tests."""

    name = "humaneval"
    columns = ("prompt", "entry_point", "test")
    hub = "hf:openai/openai_humaneval::test"

    def item(self, row: Fields) -> Item:
        # The column `test` only defines `check`, which takes the function to be tested.
        tests = f"{required_text(row, 'test')}\ncheck({required_text(row, 'entry_point')})"
        solution = field(row, "canonical_solution") or ""
        return Item(text_field(row, "prompt"), gold=tests, solution=solution)

    def ask(self, item: Item, chat: bool) -> str:
        instruction = "Complete this function. Give all of it in one block of Python code."
        return f"{instruction}\n\n{fenced(item.question)}" if chat else item.question

    def answer(self, item: Item, chat: bool) -> str:
        return fenced(item.question + item.solution) if chat else item.solution

    def stop(self, chat: bool) -> tuple[str, ...]:
        # A line that is not indented ends the function's body.
        return () if chat else ("\nclass", "\ndef", "\n#", "\nif", "\nprint")

    def grade(self, item: Item, text: str) -> Grade:
        prefix = item.question.rstrip(" \n") + "\n"
        return grade_by_tests(self.sandbox, text, tests=item.gold, prefix=prefix)


class _MBPPContext(NamedTuple):
    imports: list[str]  # The statements that the tests need.
    shown_asserts: list[str]  # The tests that the prompt shows, which name the function.


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class MBPP(CodeTask):
    """Mostly Basic Python Problems. A question describes a function, and `gold` is its tests."""

    name = "mbpp"
    default_timeout = 30  # One reference solution takes 8 s on a slow core.
    columns = ("prompt", "text", "test_list")
    hub = "hf:google-research-datasets/mbpp:sanitized:test"
    hub_examples = "hf:google-research-datasets/mbpp:sanitized:prompt"

    def item(self, row: Fields) -> Item:
        asserts = list_field(row, "test_list")
        imports = list_field(row, "test_imports")
        if not asserts:
            raise MercuryError("the row has no tests in 'test_list'")
        task_id = str(field(row, "task_id"))
        return Item(
            required_text(row, "prompt", "text"),
            gold="\n".join([*imports, field(row, "test_setup_code") or "", *asserts]),
            solution=field(row, "code") or "",
            groups={"split": _mbpp_split(int(task_id))} if task_id.isdecimal() else {},
            context=_MBPPContext(imports, asserts[:_MBPP_ASSERTS_SHOWN]),
        )

    def ask(self, item: Item, chat: bool) -> str:
        """Return the prompt of the MBPP paper."""
        asserts = "\n".join(item.context.shown_asserts)
        text = (
            f"You are an expert Python programmer, and here is your task: {item.question}"
            f" Your code should pass these tests:\n\n{asserts}"
        )
        return text if chat else f"{text}\n[BEGIN]\n"

    def answer(self, item: Item, chat: bool) -> str:
        return fenced(item.solution) if chat else f"{item.solution}\n[DONE]"

    def stop(self, chat: bool) -> tuple[str, ...]:
        return () if chat and self.shots_as_turns else ("[DONE]",)

    def grade(self, item: Item, text: str) -> Grade:
        imports = "".join(f"{line}\n" for line in item.context.imports)
        before_done, _, _ = text.partition("[DONE]")
        return grade_by_tests(self.sandbox, before_done, tests=item.gold, prefix=imports)


def _mbpp_split(task_id: int) -> str:
    """Return the split that a problem belongs to. MBPP's original file holds all four."""
    if task_id <= 10:
        return "prompt"
    if task_id <= 510:
        return "test"
    if task_id <= 600:
        return "validation"
    return "train"
