"""Find the program in a reply, and grade it by tests or by its output."""

import re
from decimal import Decimal, InvalidOperation

from mercury.evaluation.grading.grade import Grade
from mercury.evaluation.grading.sandbox import Sandbox

_FENCED = re.compile(r"```[ \t]*(\w*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.S | re.M)


def programs_in(text: str) -> list[str]:
    """The fenced blocks of Python. With no fence, or only a closing one, the text itself."""
    before = text.partition("```")[0]
    if text.count("```") == 1 and re.match(r"\n*(?:[ \t]{2,}\S|def |import |from |class )", before):
        return [before]
    blocks = _FENCED.findall(text)
    python = [code for language, code in blocks if language.lower().startswith("py")]
    return python or [code for _, code in blocks] or [text]


def grade_by_tests(sandbox: Sandbox, text: str, tests: str, opening: str = "") -> Grade:
    """The first block that defines a function counts: a reply often goes on to show its use."""
    programs = programs_in(text)
    program = next((one for one in programs if re.search(r"^def ", one, re.M)), programs[0])
    if not program.strip():
        return Grade(None, False)
    failure = sandbox.run(opening + program, tests).failure
    return Grade(program, failure is None, note=failure)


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
