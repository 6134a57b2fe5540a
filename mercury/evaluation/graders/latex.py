"""Grade a formula: first as a tidied string, which is the strict score, then by value."""

import re

from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.symbolic import equal

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped one does not count
_STATED = re.compile(r"(?:answer is|answer\**\s*:)[\s:*]*(?!the final answer)(.+)", re.IGNORECASE)
_ANSWERED = re.compile(f"{_BOX.pattern}|{_STATED.pattern}", re.IGNORECASE)
_MATHS = re.compile(r"\$+((?:\\.|[^$\\])+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_PROSE = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{2,} +[a-zA-Z]{2,}|^[a-zA-Z]{4,}\W*$")
_NEXT_PROBLEM = re.compile(r"\n\s*(?:Problem|Question):")
_LONGEST = 1000  # characters in an answer

_TIDYING = [
    (r"\\(?:left|right)(?![a-zA-Z])|(?<!\\)\\[!,;: ]|\\?\$|\^\{?\\circ\}?|\\?%", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\(?:text|textbf|mathrm|mbox)\s*\{([^{}]*)\}", r"\1"),
    (r"(?<=\d) +(?=\d)", "~"),  # so that 1 2 is not 12
    (r"\s+|\.\s*$", ""),
    (r"\{,\}", ""),
    (r"^(-?\d{1,3}(?:,\d{3})+)$", lambda match: match[1].replace(",", "")),
    (r"^0+(?=\d+$)", ""),
    (r"\\frac(\w)", r"\\frac{\1}"),
    (r"(\\frac\{[^{}]*\}|\\sqrt)(\w)", r"\1{\2}"),
]


def grade_latex(gold: str, text: str) -> Grade:
    if (answer := read_latex(text)) is None:
        return Grade(None, False, False)
    if (tidy := tidied(answer)) == tidied(gold):
        return Grade(tidy, True, True)
    same = equal(gold, answer)
    return Grade(tidy, bool(same), False, "timeout" if same is None else None)


def read_latex(text: str) -> str | None:
    """The last box; with no box, what is stated as the answer, or a text that is only a formula."""
    text = text.strip()
    if given := _ANSWERED.search(text):  # an invented problem may follow
        text = text[: given.start()] + _NEXT_PROBLEM.split(text[given.start() :], maxsplit=1)[0]
    if _BOX.search(text):
        answer = last_box(text)
    elif stated := _STATED.findall(text):
        answer = _formula(re.split(r"\.\s+[A-Z]", stated[-1])[0])
    else:
        answer = None if "\n" in text or _PROSE.search(text[:_LONGEST]) else _formula(text)
    return answer if answer and len(answer) <= _LONGEST and tidied(answer) else None


def last_box(text: str) -> str | None:
    """None if there is none, or if it is never closed."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    start, depth = boxes[-1].end(), 0
    if not text.startswith("{", start):  # \boxed 5
        return re.split(r"[\s$]", text[start:], maxsplit=1)[0] or None
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip()
    return None


def tidied(answer: str) -> str:
    for pattern, replacement in _TIDYING:
        answer = re.sub(pattern, replacement, answer)  # type: ignore[call-overload]
    return answer


def _formula(words: str) -> str:
    match = _MATHS.search(re.sub(r"\$ *= *\$", " = ", words[: 2 * _LONGEST]))
    return next(filter(None, match.groups())).strip() if match else words.strip(" *.")
