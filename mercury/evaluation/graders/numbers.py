"""Grade an answer that is a number, as those of GSM8K are. Numbers are compared by exact value."""

import re
from fractions import Fraction

from mercury.evaluation.graders.grade import Grade

# Python refuses to parse an integer with thousands of digits, so a longer number is skipped.
_MAX_NUMBER_LENGTH = 200

# An optional hyphen or Unicode minus. After a word, a digit, ")" or "%" it is a subtraction.
_SIGN = r"(?:(?<![\w)%])[-\u2212])?"
_DIGITS = (
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"  # A whole number, with or without thousands separators,
    r"(?:\.\d+)?"  # and any decimals;
    r"|\.\d+"  # or decimals alone.
)
_NUMBER = re.compile(
    rf"({_SIGN})\\?[$€£]?({_SIGN})"  # A currency sign may have a minus on either side.
    rf"({_DIGITS})"
    r"(?:/(\d+))?",  # A denominator.
    re.ASCII,
)

# These four mark an answer. The group of each is the text in which the number is looked for.
_AFTER_HASHES = re.compile(
    r"####\s*+"
    # "#### 1. Add the eggs", with more text below it, is a numbered Markdown heading.
    r"(?!\**\d+[.)][ \t]+\S.*\n\s*\S)"
    # So is a line that has words before its first digit, such as "#### Step 2".
    r"([^\w\n]*\d.*)"
)
# \boxed{...}, with up to one level of braces inside.
_IN_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
# A line that starts with "A:" and holds just one number.
_ON_ANSWER_LINE = re.compile(r"^A:([^\d\n]*\d[\d,./]*[^\d\n]*)$", re.MULTILINE)
_AFTER_ANSWER_IS = re.compile(r"answer is\b(.*)", re.IGNORECASE)

_LATEX_OPERATOR = re.compile(r"\\(?:times|cdot|div)")
_CALCULATION = re.compile(r"^[^a-zA-Z=]*=")  # The "3 + 4 =" of "3 + 4 = 7". It has no letters.
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_NEXT_QUESTION = re.compile(r"\n\s*(?:Question|Q):")
_STRICT_ANSWER = re.compile(r"#### (-?[0-9.,]+)")  # This is lm-eval's strict match.


def grade_number(gold: Fraction, text: str) -> Grade:
    """Grade the reply `text` against `gold`. The strict score needs the form `#### 42`."""
    match = _STRICT_ANSWER.search(text)
    strict_answer = match[1].replace(",", "").removesuffix(".") if match else None
    answer = read_answer(text)
    return Grade(
        None if answer is None else _format_number(answer),
        correct=answer == gold,
        strict=strict_answer == _format_number(gold),
    )


def read_answer(text: str) -> Fraction | None:
    """Return the number that a reply marks as its answer, or else its last number, or None."""
    # A model that is not stopped goes on to invent the next question.
    text = _NEXT_QUESTION.split(text.strip(), maxsplit=1)[0]
    # The marks are in order of trust. Of each kind the first counts, since a reply may run on after
    # its answer. Boxes are the exception, because they also hold the results of earlier steps.
    marked_parts = [
        *_AFTER_HASHES.findall(text),
        *reversed(_IN_BOX.findall(text)),
        *_ON_ANSWER_LINE.findall(text),
        *_AFTER_ANSWER_IS.findall(text),
    ]
    for part in marked_parts:
        # Replace the LaTeX operators first, or their letters would hide a calculation.
        result = _CALCULATION.sub("", _LATEX_OPERATOR.sub("*", part))
        numbers = _numbers_in(result)
        if numbers:
            return numbers[0]
    numbers = _numbers_in(text)
    return numbers[-1] if numbers else None


def read_gold(text: str) -> Fraction | None:
    """Return a reference answer, which is one plain number, alone or after the last `####`.

    Anything else gives None: a reference is never guessed at.
    """
    _, _, answer = text.rpartition("####")
    answer = answer.strip()
    numbers = _numbers_in(answer) if _NUMBER.fullmatch(answer) else []
    return numbers[0] if numbers else None


def _numbers_in(text: str) -> list[Fraction]:
    without_latex = _LATEX_FRACTION.sub(r"\1/\2", text.replace("{,}", ","))
    numbers = []
    for sign_before, sign_after, digits, denominator in _NUMBER.findall(without_latex):
        if len(digits) + len(denominator) > _MAX_NUMBER_LENGTH:
            continue
        number = Fraction(digits.replace(",", ""))
        if denominator and int(denominator) != 0:
            number /= int(denominator)
        numbers.append(-number if sign_before or sign_after else number)
    return numbers


def _format_number(number: Fraction) -> str:
    """Return the one spelling of a number: "7", "0.25" where a decimal is exact, or else "1/3"."""
    if number.denominator > 1:
        decimal = repr(float(number))
        if Fraction(decimal) == number:
            return decimal
    return str(number)
