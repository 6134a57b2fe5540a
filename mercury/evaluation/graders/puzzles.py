"""The graders of Countdown and Sudoku. A reply is parsed, and never run."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from fractions import Fraction

from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.latex import last_box
from mercury.evaluation.graders.syntax import parse_expression

_MAX_EXPRESSION_LENGTH = 400  # Python's parser takes a text of this length, however it is nested.
_SPELLINGS = [
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)\b|\\[,;:! ]|[$\s]", " "),
    (r"\\(?:times|cdot|ast)|[\u00d7\u00b7x]", "*"),
    (r"\\div|\u00f7", "/"),
    (r"[\u2212\u2013]", "-"),
]
_INNERMOST_FRACTION = re.compile(r"\\[dt]?frac *\{([^{}]*)\} *\{([^{}]*)\}")
_BRACKETS = str.maketrans("[]{}", "()()")
_ARITHMETIC = re.compile(r"[0-9+\-*/() ]+")
_OPERATIONS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}

_TAGGED_ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# Digits with nothing between them but what is used to lay a grid out.
_DIGITS_OF_A_GRID = re.compile(r"[0-9][0-9\s,|&+\-\[\]\\]*")


def grade_countdown(numbers: Sequence[int], target: int, text: str) -> Grade:
    """Grade the expression in the last box. It must use each number once, and equal `target`."""
    box = last_box(text)
    if box is None or not box.strip():
        return Grade(None, False)
    if len(box) > _MAX_EXPRESSION_LENGTH:
        return Grade(None, False, note="too long")
    # An equation, such as "1 + 2 = 3", is graded by its side with the most numbers.
    expression = max(_as_arithmetic(box).split("="), key=lambda side: len(_numbers_in(side)))
    answer = expression.replace(" ", "")
    try:
        value = _value_of(expression)
    except (SyntaxError, ValueError):
        return Grade(answer, False, note="not arithmetic")
    except ZeroDivisionError:
        return Grade(answer, False, note="division by zero")
    if sorted(_numbers_in(expression)) != sorted(numbers):
        return Grade(answer, False, note="other numbers")
    return Grade(answer, value == target)


def read_grid(text: str, num_cells: int) -> str | None:
    """Return the digits of the grid that a reply gives, or None if it has no digits.

    That is the last run of `num_cells` digits, which may be spaced out in rows. If no run has that
    length, it is the longest. Only the last `<answer>` tag or box is read, if there is one.
    """
    tagged = _TAGGED_ANSWER.findall(text)
    answer = tagged[-1] if tagged else last_box(text) or text
    runs = []
    for run in _DIGITS_OF_A_GRID.findall(answer):
        # A reply may repeat the puzzle just before its solution.
        for part in [run, *re.split(r"\n\s*\n", run), *run.split()]:
            runs.append(re.sub("[^0-9]", "", part))
    whole = [run for run in runs if len(run) == num_cells]
    return whole[-1] if whole else max(runs, key=len, default=None)


def _as_arithmetic(latex: str) -> str:
    for pattern, replacement in _SPELLINGS:
        latex = re.sub(pattern, replacement, latex)
    while _INNERMOST_FRACTION.search(latex):
        latex = _INNERMOST_FRACTION.sub(r"((\1)/(\2))", latex)
    return latex.translate(_BRACKETS)


def _numbers_in(expression: str) -> list[int]:
    return [int(digits) for digits in re.findall("[0-9]+", expression)]


def _value_of(expression: str) -> Fraction:
    """Return the exact value, or raise `ValueError` for anything but the four operations."""

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return Fraction(node.value)
        if isinstance(node, ast.UnaryOp):
            return -value(node.operand) if isinstance(node.op, ast.USub) else value(node.operand)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATIONS:
            return _OPERATIONS[type(node.op)](value(node.left), value(node.right))
        raise ValueError

    if not _ARITHMETIC.fullmatch(expression):
        raise ValueError
    return value(parse_expression(expression.strip()))
