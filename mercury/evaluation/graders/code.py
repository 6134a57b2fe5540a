"""Find the program in a reply, and grade it by running tests or by comparing its output."""

import re
from decimal import Decimal, InvalidOperation

from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.sandbox import Sandbox
from mercury.evaluation.graders.trial_lines import without_trial_lines

_FENCED_BLOCK = re.compile(
    r"(^[ \t]*)?```"  # The opening fence. Group 1 is its indentation, if it starts a line.
    r"[ \t]*(\w*)[ \t]*\r?\n"  # Group 2 is the language, which may be empty.
    r"(.*?)"  # Group 3 is the code.
    r"(?:^[ \t]*```|```[ \t]*$|\Z)",  # A fence that starts or ends a line, or the end of the text.
    re.DOTALL | re.MULTILINE,
)
# After any blank lines comes an indented line, a definition or an import.
_STARTS_AS_CODE = re.compile(r"\n*(?:[ \t]{2,}\S|def |import |from |class )")
# The name of a function or a class that is defined at the top level.
_DEFINED_NAME = re.compile(r"^(?:def|class) +(\w+)", re.MULTILINE)


def programs_in(text: str) -> list[str]:
    """Return the pieces of code in a reply. There is always at least one.

    They are its fenced blocks of Python, or else its fenced blocks of any language, or else the
    whole text. A reply that starts as code is one piece, up to a fence that closes it.
    """
    before_fence, _, after_fence = text.partition("```")
    fence_names_a_language = after_fence[:1].isalpha()
    if _STARTS_AS_CODE.match(before_fence) and not fence_names_a_language:
        return [before_fence]
    all_blocks = []
    python_blocks = []
    for indentation, language, code in _FENCED_BLOCK.findall(text):
        dedented = re.sub(f"^{indentation}", "", code, flags=re.MULTILINE)
        all_blocks.append(dedented)
        if language.lower().startswith("py"):
            python_blocks.append(dedented)
    return python_blocks or all_blocks or [text]


def grade_by_tests(sandbox: Sandbox, text: str, tests: str, prefix: str = "") -> Grade:
    """Run the program in the reply `text`, and then `tests`. It is correct if they all pass.

    `prefix` is code from the prompt, such as imports and a function's signature. An indented
    program is that function's body, and is appended to it. Any other program runs after the prefix,
    and so can still use its imports. The lines with which a reply tries its own code are not run.
    """
    program = _select_solution(programs_in(text), tests)
    if not program.strip():
        return Grade(None, correct=False)
    is_function_body = program.lstrip("\n")[:1].isspace()
    if is_function_body:
        result = sandbox.run(without_trial_lines(prefix + program, tests), tests)
    else:
        result = sandbox.run(without_trial_lines(program, tests), tests, preamble=prefix)
    return Grade(program, correct=result.failure is None, note=result.failure)


def _select_solution(blocks: list[str], tests: str) -> str:
    """Join the blocks that hold definitions, up to the last that defines a name in the tests.

    Later blocks are dropped, since a reply often goes on to show how its code is used. If no block
    defines such a name, the first block is taken.
    """
    names_in_tests = set(re.findall(r"\w+", tests)) - set(_DEFINED_NAME.findall(tests))
    with_definitions = [block for block in blocks if _DEFINED_NAME.search(block)]
    for index in reversed(range(len(with_definitions))):
        if names_in_tests.intersection(_DEFINED_NAME.findall(with_definitions[index])):
            return "\n".join(with_definitions[: index + 1])
    return blocks[0]


def same_output(output: str, expected: str) -> bool:
    """Compare by LiveCodeBench's rule: each line must be equal as text or as exact decimals."""
    lines = output.strip().split("\n")
    expected_lines = expected.strip().split("\n")
    return len(lines) == len(expected_lines) and all(map(_same_line, lines, expected_lines))


def _same_line(line: str, expected: str) -> bool:
    try:
        return line.strip() == expected.strip() or _decimals(line) == _decimals(expected)
    except InvalidOperation:
        return False


def _decimals(line: str) -> list[Decimal]:
    return [Decimal(word) for word in line.split()]
