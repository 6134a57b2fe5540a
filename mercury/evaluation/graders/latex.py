"""Grade an answer that is a LaTeX formula, as those of MATH and AIME are.

The reply's answer and the reference are first compared as normalised strings, which gives the
strict score. If they differ, `symbolic.py` compares them by value.
"""

import re
from collections.abc import Callable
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
from mercury.evaluation.graders.symbolic import equal_in_value

_MAX_ANSWER_LENGTH = 1000  # In characters.

# The command \boxed or \fbox, but not a longer command that starts in the same way.
_BOX_COMMAND = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
# A brace, or an escaped character. The latter is matched so that \{ is not counted as a brace.
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)
_STATED_ANSWER = re.compile(
    rf"(?:{ANSWER_IS}|{ANSWER_COLON})"
    r"[\s:*]*"
    r"(?!the final answer)"  # In "Final Answer: The final answer is 5", the second phrase counts.
    rf"(?=(.{{1,{2 * _MAX_ANSWER_LENGTH}}}))",  # The rest of the line.
    re.IGNORECASE,
)
_BOX_OR_STATED_ANSWER = re.compile(
    f"{_BOX_COMMAND.pattern}|{_STATED_ANSWER.pattern}", re.IGNORECASE
)
_DELIMITED_FORMULA = re.compile(
    r"\$+((?:\\.|[^$\\])+)\$"  # $...$ or $$...$$, in which \$ is a plain dollar sign.
    r"|\\\((.+?)\\\)"  # \(...\)
    r"|\\\[(.+?)\\\]"  # \[...\]
)
_EQUALS_BETWEEN_FORMULAS = re.compile(r"\$ *= *\$")  # The middle of "$x$ = $5$".
_PROSE = re.compile(
    r"(?<![\\a-zA-Z{])[a-zA-Z]{2,} +[a-zA-Z]{2,}"  # Two words, unless the first is LaTeX's.
    r"|^[a-zA-Z]{4,}\W*$"  # One word of four letters or more, and nothing else.
)
_NEXT_SENTENCE = re.compile(r"[.?]\s+[A-Z]|[。\uff0c]")
# After a box, only a statement that goes straight to a formula or a number is a correction.
_STARTS_AS_FORMULA = re.compile(r"\$|\\|[-+]?\d")
# What stands between the boxes of a list of answers, once its markup is gone: a comma, "and", "or"
# or a bullet, and perhaps the "x =" of the next answer.
_MARKUP = re.compile(r"\\(?:q?quad|text|[,;:! ()\[\]])|[\s${}]|\*\*")
_LIST_JOINT = re.compile(r"(?:[,;\uff0c、*-]|and|or|和|与|或者?)+(?:[a-z](?:_?\d)?=)?")
_MAX_LISTED_BOXES = 16
_ASSIGNED_BOX = re.compile(r"\b([a-zA-Z])(?:_\{?\d\}?)? ?= ?\$?\\boxed")
_DECIMAL = re.compile(r"-?\d*\.\d")
_END_OF_BARE_ARGUMENT = re.compile(r"[\s$]")

# Each is a pattern and its replacement. They are applied in this order.
_NORMALISATIONS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (
        r"\\(?:left|right)(?![a-zA-Z])"  # Drop the sizing of brackets,
        r"|(?<!\\)\\[!,;: ]"  # spacing commands (but not the \\ between a matrix's rows),
        r"|\\?\$"  # dollar signs,
        r"|\^\{?\\circ\}?|°"  # degree signs,
        r"|\\?%",  # and per cent signs.
        "",
    ),
    # \dfrac and \tfrac become \frac.
    (r"\\[dt]frac", r"\\frac"),
    # \text{cm} becomes cm.
    (r"\\(?:text|textbf|mathrm|mbox)\s*\{([^{}]*)\}", r"\1"),
    # Mark a space between digits, so that "1 2" does not become "12" in the next step.
    (r"(?<=\d) +(?=\d)", "~"),
    # Drop white space, and a final full stop.
    (r"\s+|\.\s*$", ""),
    # 1{,}000 becomes 1000.
    (r"\{,\}", ""),
    # 1,000 becomes 1000, if that is the whole answer. Elsewhere a comma may separate a list.
    (r"^-?\d{1,3}(?:[,~]\d{3})+$", lambda match: re.sub("[,~]", "", match[0])),
    # 007 becomes 7.
    (r"^0+(?=\d+$)", ""),
    # \frac12 becomes \frac{1}2,
    (r"\\frac(\w)", r"\\frac{\1}"),
    # and then \frac{1}{2}. Likewise \sqrt2 becomes \sqrt{2}.
    (r"(\\frac\{[^{}]*\}|\\sqrt)(\w)", r"\1{\2}"),
]


class Box(NamedTuple):
    r"""One `\boxed` of a text, from `start` to `end`."""

    start: int
    end: int
    content: str | None  # None if the box is never closed


def grade_latex(gold: str, text: str) -> Grade:
    """Grade the reply `text` against the formula `gold`."""
    formulas = read_formulas(text)
    if not formulas:
        return Grade(None, correct=False, strict=False)
    grade = _grade_formula(gold, ", ".join(formulas))
    if grade.correct:
        return grade
    if "," in gold:
        parts = _last_boxes(text, gold.count(",") + 1)
        as_list = _grade_formula(gold, ", ".join(parts)) if parts not in ([], formulas) else grade
        return as_list if as_list.correct else grade
    if len(formulas) > 1:
        # The boxes may be spellings of one answer, as in "1/2, or 0.5". Or they may be the values
        # of different variables, of which the last is the result.
        separately = [_grade_formula(gold, formula) for formula in formulas]
        variables = set(_ASSIGNED_BOX.findall(text)[-len(formulas) :])
        if len(variables) > 1 or all(one.correct for one in separately):
            return separately[-1]
    return grade


def _last_boxes(text: str, count: int) -> list[str]:
    """Return the contents of the last `count` boxes, unless the reply takes any of them back."""
    boxes = boxes_in(text)[-count:]
    if len(boxes) < count or CORRECTION.search(text, boxes[0].end):
        return []
    contents = [box.content or "" for box in boxes]
    return contents if all(0 < len(x) <= _MAX_ANSWER_LENGTH for x in contents) else []


def same_formula(first: str, second: str) -> bool:
    """Return whether two answers are equal in value, so that they count as one in a vote."""
    return first == second or bool(equal_in_value(first, second))


def _grade_formula(gold: str, answer: str) -> Grade:
    normalised = normalise(answer)
    if normalised == normalise(gold):
        return Grade(normalised, correct=True, strict=True)
    is_equal = equal_in_value(gold, answer)
    if is_equal is None:
        return Grade(normalised, correct=False, strict=False, note="timeout")
    return Grade(normalised, correct=is_equal, strict=False)


def read_formulas(text: str) -> list[str]:
    """Return the formula that a reply gives as its answer, or each of a list of them, or none.

    That is its last word on the matter: the last box with any that are listed before it, or what it
    later states to be the answer. With neither it is the whole reply, if that is one line and not
    prose.
    """
    text = without_invented_question(plain_spelling(text).strip(), _BOX_OR_STATED_ANSWER)
    boxes = boxes_in(text)
    stated = [
        _NEXT_SENTENCE.split(statement[1])[0]
        for statement in last_statements(_STATED_ANSWER, text, boxes[-1].end if boxes else 0)
    ]
    clearly_stated = [sentence for sentence in stated if _is_formula(sentence)]
    formulas: list[str | None]
    if clearly_stated:
        formulas = [_formula_in(clearly_stated[-1])]
        if boxes and _repeats_a_box(clearly_stated[-1], _final_list(text, boxes)):
            formulas = _final_list(text, boxes)
    elif boxes:
        formulas = _final_list(text, boxes)
    elif stated:
        formulas = [_formula_in(stated[-1])]
    elif "\n" in text or _PROSE.search(text[:_MAX_ANSWER_LENGTH]):
        formulas = []
    else:
        formulas = [_formula_in(text)]
    usable = [x for x in formulas if x and len(x) <= _MAX_ANSWER_LENGTH and normalise(x)]
    return usable if len(usable) == len(formulas) else []


def _is_formula(sentence: str) -> bool:
    """Return whether `sentence` starts with a formula, and has no words that belong to it."""
    formula = _formula_in(sentence)
    return bool(_STARTS_AS_FORMULA.match(sentence)) and not _PROSE.search(formula)


def _repeats_a_box(sentence: str, contents: list[str | None]) -> bool:
    """Return whether `sentence` gives the boxed answer again: with a unit, rounded, or in parts."""
    stated, boxed = normalise(_formula_in(sentence)), [normalise(x or "") for x in contents]
    if len(_DELIMITED_FORMULA.findall(sentence)) > 1 and "," in ",".join(boxed):
        return True
    if _DECIMAL.match(stated) and not re.fullmatch(r"-?[\d.]+", boxed[-1]):
        return True
    with_unit = (re.compile(rf"{re.escape(x)}(?![\d.,/^+*\\-]|[a-z]$)") for x in boxed if x)
    return any(pattern.match(stated) for pattern in with_unit)


def _final_list(text: str, boxes: list[Box]) -> list[str | None]:
    """Return the contents of the last box and of those that are listed with it, each once."""
    listed = boxes[-1:]
    for box in reversed(boxes[-_MAX_LISTED_BOXES:-1]):
        between = _MARKUP.sub("", text[box.end : listed[0].start])
        if not _LIST_JOINT.fullmatch(between):
            break
        listed.insert(0, box)
    return list(dict.fromkeys(box.content for box in listed))


def boxes_in(text: str) -> list[Box]:
    r"""Return each `\boxed` of `text` that is not around another one."""
    commands = list(_BOX_COMMAND.finditer(text))
    limits = [command.start() for command in commands[1:]] + [len(text)]
    boxes = [_box_at(command, limit) for command, limit in zip(commands, limits, strict=False)]
    return [box for box in boxes[:-1] if box.content is not None] + boxes[-1:]


def _box_at(command: re.Match[str], limit: int) -> Box:
    """Return the box that `command` opens, which must close before the index `limit`."""
    text, start = command.string, command.end()
    if not text.startswith("{", start):  # As in "\boxed 5".
        content = _END_OF_BARE_ARGUMENT.split(text[start:limit], maxsplit=1)[0]
        return Box(command.start(), start + len(content), content or None)
    depth = 0
    for match in _BRACE_OR_ESCAPE.finditer(text, start, limit):
        if match[0] == "{":
            depth += 1
        elif match[0] == "}":
            depth -= 1
        if depth == 0:
            return Box(command.start(), match.end(), text[start + 1 : match.start()].strip())
    return Box(command.start(), limit, None)


def last_box(text: str) -> str | None:
    r"""Return the content of the last `\boxed`, or None if there is none or it is never closed."""
    boxes = boxes_in(text)
    return boxes[-1].content if boxes else None


def normalise(formula: str) -> str:
    """Return `formula` without the differences of spelling that do not change its meaning."""
    for pattern, replacement in _NORMALISATIONS:
        formula = re.sub(pattern, replacement, formula)
    return formula


def _formula_in(phrase: str) -> str:
    """Return the first delimited formula in `phrase`, or else the phrase less its punctuation."""
    # The search is limited, since it is slow on a long text with many delimiters.
    joined = _EQUALS_BETWEEN_FORMULAS.sub(" = ", phrase[: 2 * _MAX_ANSWER_LENGTH])
    match = _DELIMITED_FORMULA.search(joined)
    if match is None:
        return phrase.strip(" *.。")
    return (match[1] or match[2] or match[3]).strip()
