"""Grade an answer that is a number, as those of GSM8K are. Numbers are compared by exact value."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.statements import (
    ANSWER_COLON,
    ANSWER_IS,
    CORRECTION,
    last_statements,
    plain_spelling,
    without_invented_question,
)

# Python refuses to parse an integer with thousands of digits, so a longer number is skipped.
_MAX_NUMBER_LENGTH = 200
_MAX_STATEMENT_LENGTH = 400  # A number further than this from its marker is not what it marks.

# What may stand between groups of three digits, besides a plain comma.
_GROUP_SEPARATOR = re.compile(
    r"(?<=\d)(?:"
    r"(?:,|\{,\}|\\text\{,\})?(?:\\[!,:; ]|\\thinspace|~) ?"  # LaTeX's spaces, as in 6\,400
    r"|\{,\}|\\text\{,\}"
    r"|[\u00a0\u2009\u202f'\u2019_]"  # 6'400, 6_400 and the narrow spaces
    r"| (?!\d{3}-?[a-zA-Z])"  # 6 400, but not "2 100-metre races" or "3 250ml bottles"
    r")(?=\d{3}(?!\d))"
)
# An optional hyphen or Unicode minus. After a word, a digit, ")" or "%" it is a subtraction.
_SIGN = r"(?:(?<![\w)%])[-\u2212])?"
_DIGITS = (
    r"\d{1,3}(?:\.\d{3}){2,}(?!\d)"  # With two or more, full stops can only group thousands.
    r"|(?:\d{1,3}(?:(?:,\d{2}(?=,)){0,3},\d{3})+(?!\d)|\d+)"  # 1,200, the Indian 1,20,000, or 1200,
    r"(?:\.\d+)?(?:[eE][-+]?\d{1,2}(?!\d))?"  # and any decimals or exponent;
    r"|\.\d+"  # or decimals alone.
)
_NUMBER = re.compile(
    rf"({_SIGN})\\?[$€£]?({_SIGN})"  # A currency sign may have a minus on either side.
    rf"({_DIGITS})"
    r"(?:/(\d+))?",  # A denominator.
    re.ASCII,
)

# "1. Add the eggs", with more text below it, is an item of a list or a numbered heading.
_NOT_A_LIST = r"(?!\**\d+[.)][ \t]+\S.*\n\s*\S)"
# These three mark an answer. The group of each is the text in which the number is looked for.
_MARKS = [
    # After ####, a line that has words before its first digit is a heading, as "#### Step 2" is.
    re.compile(rf"####\s*+{_NOT_A_LIST}([^\w\n]*\d.*)"),
    # \boxed{...}, with up to one level of braces inside.
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"),
    # A line that starts with "A:" and holds just one number.
    re.compile(r"^A:([^\d\n]*\d[\d,./]*[^\d\n]*)$", re.MULTILINE),
]
_STATEMENT = re.compile(
    rf"(?:{ANSWER_IS}|(?P<colon>{ANSWER_COLON}))[\s:*]*+(?:\\\[\s*|\$\$\s*)?+{_NOT_A_LIST}"
    rf"(?=(?P<line>.{{0,{_MAX_STATEMENT_LENGTH}}}))"
)
# The line of a statement that gives its number at once, after no more than markup and a few words.
_GIVES_NUMBER_AT_ONCE = re.compile(
    r"(?:[^\w\n]|\\[a-z]+|[a-z] *=|约|大约"
    r"|(?:about|approximately|exactly|equal to|actually|indeed|just|simply|therefore|thus)\b)*+"
    r"(?:\d|that\b)",
    re.IGNORECASE,
)
_GOES_ON_CALCULATING = re.compile(r"[a-z]\. [A-Z].*\d")  # A second sentence has a number too.
_AMENDMENT = re.compile(r"(?:\b[Ii]t(?: should be| is actually)|应该是) ?(\W?\d.*)")
_ASKS = re.compile(r"\D*\d[\d,./]*[^\w\n.]*\?")  # The "31?" of "Maybe the answer is 31?".
# A number with a unit of up to two words, and then the end of a clause.
_NUMBER_ALONE = re.compile(r"\D*\d[\d,./]*+[^\w\s]*(?: ?[^\W\d]+){0,2}+[*$ ]*(?:$|[.,;(。\uff0c])")

_CHINESE_MINUS = re.compile(r"(?<=[是为為:])负(?=\d)")
_LATEX_OPERATOR = re.compile(r"\\(?:times|cdot|div)")
# The "3 + 4 =" of "3 + 4 = 7". It has no letters, and does not run on into another clause.
_CALCULATION = re.compile(r"^(?:(?![,.;] |[^\W\d]|[=\uff0c。]).)*=")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
# These two are lm-eval's filters for GSM8K, "strict-match" and "flexible-extract".
_STRICT_ANSWER = re.compile(r"#### (-?[0-9.,]+)")
_FLEXIBLE_ANSWER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")


class _Candidate(NamedTuple):
    """A number that a reply may mean as its answer. Of several, the greatest tuple is taken."""

    # In "this answer is correct because 20 + 6 = 26", no number is clearly the answer.
    is_clear: bool
    position: int
    value: Fraction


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


def is_flexible_match(gold: Fraction, text: str) -> bool:
    """Return whether lm-eval's "flexible-extract", which reads the last number, accepts `text`."""
    last = "".join(_FLEXIBLE_ANSWER.findall(text)[-1:])
    return last.replace(",", "").replace("$", "").removesuffix(".") == _format_number(gold)


def read_answer(text: str) -> Fraction | None:
    """Return the last number that a reply marks as its answer, or else its last number, or None."""
    text = without_invented_question(plain_spelling(text).strip(), _NUMBER)
    text = _CHINESE_MINUS.sub("-", _GROUP_SEPARATOR.sub(",", text))
    if candidates := list(_candidates(text)):
        last = max(candidates)
        # "The answer is 12. Wait, it should be 18" has no second statement.
        doubt = CORRECTION.search(text, last.position)
        amended = _AMENDMENT.findall(text, doubt.end())[-1:] if doubt else []
        return next((x for x in map(_result_in, amended) if x is not None), last.value)
    numbers = _numbers_in(text)
    return numbers[-1] if numbers else None


def read_gold(text: str) -> Fraction | None:
    """Return a reference answer, which is one plain number, alone or after the last `####`.

    Anything else gives None: a reference is never guessed at.
    """
    _, _, answer = plain_spelling(text).rpartition("####")
    answer = _GROUP_SEPARATOR.sub(",", answer.strip())
    numbers = _numbers_in(answer) if _NUMBER.fullmatch(answer) else []
    return numbers[0] if numbers else None


def _candidates(text: str) -> Iterator[_Candidate]:
    for pattern in _MARKS:
        for mark in pattern.finditer(text):
            if (value := _result_in(mark[1])) is not None:
                yield _Candidate(True, mark.start(), value)
    for statement in last_statements(_STATEMENT, text):
        line = statement["line"]
        value = _result_in(line)
        if value is None or line.startswith("not "):
            continue
        is_clear = bool(_GIVES_NUMBER_AT_ONCE.match(line)) and not _ASKS.match(line)
        opens_reply = not text[: statement.start()].strip("*# ")
        if statement["colon"] and (opens_reply or _GOES_ON_CALCULATING.search(line)):
            # Such an "Answer:" may introduce the whole working, and not its result.
            if is_clear and _NUMBER_ALONE.match(line):
                yield _Candidate(True, statement.start(), value)
        elif is_clear or not statement["colon"] or len(_numbers_in(line)) == 1:
            yield _Candidate(is_clear, statement.start(), value)


def _result_in(part: str) -> Fraction | None:
    """Return the first number in `part`, or if that starts a calculation, its result."""
    # Replace the LaTeX operators first, or their letters would hide a calculation.
    numbers = _numbers_in(_CALCULATION.sub("", _LATEX_OPERATOR.sub("*", part)))
    return numbers[0] if numbers else None


def _numbers_in(text: str) -> list[Fraction]:
    without_latex = _LATEX_FRACTION.sub(r"\1/\2", text)
    numbers = []
    for sign_before, sign_after, digits, denominator in _NUMBER.findall(without_latex):
        if len(digits) + len(denominator) > _MAX_NUMBER_LENGTH:
            continue
        separator = "." if digits.count(".") > 1 else ","
        number = Fraction(digits.replace(separator, ""))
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
