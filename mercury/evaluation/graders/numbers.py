"""Grade a numeric answer, as GSM8K's are. Numbers are compared by value."""

import re
from fractions import Fraction

from mercury.evaluation.graders.grade import Grade

# A minus is a sign only where it cannot be a subtraction.
_SIGN = r"(?:(?<![\w)%])[-\u2212])?"
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"({_SIGN})\\?[$€£]?({_SIGN})({_DIGITS})(?:/(\d+))?", re.ASCII)
_LONGEST = 200  # characters; Python refuses to parse a number with thousands of digits

# With words first, or as the number of a section, it is a Markdown heading.
_HASHES = re.compile(r"####\s*+(?!\**\d+[.)][ \t]+\S.*\n\s*\S)([^\w\n]*\d.*)")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_LABELLED = re.compile(r"^A:([^\d\n]*\d[\d,./]*[^\d\n]*)$", re.MULTILINE)
_STATED = re.compile(r"answer is\b(.*)", re.IGNORECASE)
_SUM = re.compile(r"^[^a-zA-Z=]*=")  # what leads up to a result
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_NEXT_QUESTION = re.compile(r"\n\s*(?:Question|Q):")
_STRICT = re.compile(r"#### (-?[0-9.,]+)")  # as lm-eval's strict match


def grade_number(gold: Fraction, text: str) -> Grade:
    answer, marked = read_answer(text), _STRICT.search(text)
    strict = marked is not None and marked[1].replace(",", "").removesuffix(".") == _spelt(gold)
    return Grade(None if answer is None else _spelt(answer), answer == gold, strict)


def _spelt(number: Fraction) -> str:
    decimal = repr(float(number)) if number.denominator > 1 else ""
    return decimal if decimal and Fraction(decimal) == number else str(number)


def read_answer(text: str) -> Fraction | None:
    """The number that `text` gives as its answer: a marked one, or else the last."""
    text = _NEXT_QUESTION.split(text.strip(), maxsplit=1)[0]
    # In order of trust. What runs on after a marked answer does not count, but boxes also hold
    # the results of steps.
    marked = _HASHES.findall(text) + _BOXED.findall(text)[::-1]
    for part in marked + _LABELLED.findall(text) + _STATED.findall(text):
        if numbers := _numbers(_SUM.sub("", re.sub(r"\\(?:times|cdot|div)", "*", part))):
            return numbers[0]
    numbers = _numbers(text)
    return numbers[-1] if numbers else None


def read_gold(text: str) -> Fraction | None:
    """A reference answer is one plain number, alone or after `####`. Nothing is guessed."""
    answer = text.rpartition("####")[2].strip()
    return next(iter(_numbers(answer)), None) if _NUMBER.fullmatch(answer) else None


def _numbers(text: str) -> list[Fraction]:
    plain = _FRACTION.sub(r"\1/\2", text.replace("{,}", ","))
    return [
        Fraction(digits.replace(",", "")) / (int(below or 1) or 1) * (-1 if outer or inner else 1)
        for outer, inner, digits, below in _NUMBER.findall(plain)
        if len(digits + below) <= _LONGEST
    ]
