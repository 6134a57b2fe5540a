"""Grade an answer that is a LaTeX formula, as those of MATH and AIME are.

The reply's answer and the reference are first compared as normalised strings, which gives the
strict score. If they differ, `symbolic.py` compares them by value.
"""

import re
from collections.abc import Callable

from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.symbolic import equal_in_value

_MAX_ANSWER_LENGTH = 1000  # In characters.

# The command \boxed or \fbox, but not a longer command that starts in the same way.
_BOX_COMMAND = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
# A brace, or an escaped character. The latter is matched so that \{ is not counted as a brace.
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)
_STATED_ANSWER = re.compile(
    r"(?:answer is|answer\**\s*:)"  # "answer is" or "Answer:", which may be in bold.
    r"[\s:*]*"
    r"(?!the final answer)"  # In "Final Answer: The final answer is 5", the second phrase counts.
    r"(.+)",  # The rest of the line.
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
_NEXT_SENTENCE = re.compile(r"\.\s+[A-Z]")
_NEXT_PROBLEM = re.compile(r"\n\s*(?:Problem|Question):")
_END_OF_BARE_ARGUMENT = re.compile(r"[\s$]")

# Each is a pattern and its replacement. They are applied in this order.
_NORMALISATIONS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (
        r"\\(?:left|right)(?![a-zA-Z])"  # Drop the sizing of brackets,
        r"|(?<!\\)\\[!,;: ]"  # spacing commands (but not the \\ between a matrix's rows),
        r"|\\?\$"  # dollar signs,
        r"|\^\{?\\circ\}?"  # degree signs,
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
    (r"^(-?\d{1,3}(?:,\d{3})+)$", lambda match: match[1].replace(",", "")),
    # 007 becomes 7.
    (r"^0+(?=\d+$)", ""),
    # \frac12 becomes \frac{1}2,
    (r"\\frac(\w)", r"\\frac{\1}"),
    # and then \frac{1}{2}. Likewise \sqrt2 becomes \sqrt{2}.
    (r"(\\frac\{[^{}]*\}|\\sqrt)(\w)", r"\1{\2}"),
]


def grade_latex(gold: str, text: str) -> Grade:
    """Grade the reply `text` against the formula `gold`."""
    answer = read_latex(text)
    if answer is None:
        return Grade(None, correct=False, strict=False)
    normalised = normalise(answer)
    if normalised == normalise(gold):
        return Grade(normalised, correct=True, strict=True)
    is_equal = equal_in_value(gold, answer)
    if is_equal is None:
        return Grade(normalised, correct=False, strict=False, note="timeout")
    return Grade(normalised, correct=is_equal, strict=False)


def read_latex(text: str) -> str | None:
    """Return the formula that a reply gives as its answer, or None.

    That is the content of the last box. With no box it is what the reply last states to be the
    answer, and failing that the whole reply, if it is one line that is not prose.
    """
    text = _without_invented_problem(text.strip())
    statements = _STATED_ANSWER.findall(text)
    if _BOX_COMMAND.search(text):
        answer = last_box(text)
    elif statements:
        first_sentence = _NEXT_SENTENCE.split(statements[-1])[0]
        answer = _formula_in(first_sentence)
    elif "\n" in text or _PROSE.search(text[:_MAX_ANSWER_LENGTH]):
        answer = None
    else:
        answer = _formula_in(text)
    if not answer or len(answer) > _MAX_ANSWER_LENGTH or not normalise(answer):
        return None
    return answer


def last_box(text: str) -> str | None:
    r"""Return the content of the last `\boxed`, or None if there is none or it is never closed."""
    boxes = list(_BOX_COMMAND.finditer(text))
    if not boxes:
        return None
    start = boxes[-1].end()
    if not text.startswith("{", start):  # As in "\boxed 5".
        return _END_OF_BARE_ARGUMENT.split(text[start:], maxsplit=1)[0] or None
    depth = 0
    for match in _BRACE_OR_ESCAPE.finditer(text, start):
        if match[0] == "{":
            depth += 1
        elif match[0] == "}":
            depth -= 1
        if depth == 0:
            return text[start + 1 : match.start()].strip()
    return None


def normalise(formula: str) -> str:
    """Return `formula` without the differences of spelling that do not change its meaning."""
    for pattern, replacement in _NORMALISATIONS:
        formula = re.sub(pattern, replacement, formula)
    return formula


def _without_invented_problem(text: str) -> str:
    """Cut the text where, having given an answer, it goes on to pose another problem."""
    first_answer = _BOX_OR_STATED_ANSWER.search(text)
    next_problem = first_answer and _NEXT_PROBLEM.search(text, first_answer.start())
    return text[: next_problem.start()] if next_problem else text


def _formula_in(phrase: str) -> str:
    """Return the first delimited formula in `phrase`, or else the phrase less its punctuation."""
    # The search is limited, since it is slow on a long text with many delimiters.
    joined = _EQUALS_BETWEEN_FORMULAS.sub(" = ", phrase[: 2 * _MAX_ANSWER_LENGTH])
    match = _DELIMITED_FORMULA.search(joined)
    if match is None:
        return phrase.strip(" *.")
    return (match[1] or match[2] or match[3]).strip()
