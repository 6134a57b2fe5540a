"""Find the program in a reply, and grade it by tests or by its output."""

import re
from decimal import Decimal, InvalidOperation

from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.sandbox import Sandbox

_FENCED = re.compile(
    r"(^[ \t]*)?```[ \t]*(\w*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.S | re.M
)
_CODE = re.compile(r"\n*(?:[ \t]{2,}\S|def |import |from |class )")
_DEFINED = re.compile(r"^(?:def|class) +(\w+)", re.M)


def programs_in(text: str) -> list[str]:
    """The fenced blocks of Python, or else the text, which a fence may close."""
    before, _, after = text.partition("```")
    if _CODE.match(before) and not after[:1].isalpha():
        return [before]
    blocks = [
        (language.lower(), re.sub(f"(?m)^{indent}", "", code))
        for indent, language, code in _FENCED.findall(text)
    ]
    python = [code for language, code in blocks if language.startswith("py")]
    return python or [code for _, code in blocks] or [text]


def grade_by_tests(sandbox: Sandbox, text: str, tests: str, opening: str = "") -> Grade:
    """A body continues `opening`. Whole definitions follow it, and so keep its imports."""
    if not (program := _solution(programs_in(text), tests)).strip():
        return Grade(None, False)
    if program.lstrip("\n")[:1].isspace():
        failure = sandbox.run(opening + program, tests).failure
    else:
        failure = sandbox.run(program, tests, preamble=opening).failure
    return Grade(program, failure is None, note=failure)


def _solution(blocks: list[str], tests: str) -> str:
    """The definitions up to the last that the tests name. A reply often goes on to show its use."""
    named = set(re.findall(r"\w+", tests)) - set(_DEFINED.findall(tests))
    defining = [block for block in blocks if _DEFINED.search(block)]
    needed = [n for n, block in enumerate(defining) if named.intersection(_DEFINED.findall(block))]
    return "\n".join(defining[: needed[-1] + 1]) if needed else blocks[0]


def same_output(found: str, wanted: str) -> bool:
    """LiveCodeBench's rule: line by line, as text or as exact decimals."""
    ours, theirs = (text.strip().split("\n") for text in (found, wanted))
    return len(ours) == len(theirs) and all(map(_same_line, ours, theirs))


def _same_line(found: str, wanted: str) -> bool:
    try:
        return found.strip() == wanted.strip() or _decimals(found) == _decimals(wanted)
    except InvalidOperation:
        return False


def _decimals(line: str) -> list[Decimal]:
    return list(map(Decimal, line.split()))
