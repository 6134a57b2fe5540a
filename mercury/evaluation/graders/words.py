"""Grade a choice among lettered options, or an answer that is plain text."""

import re
from collections import Counter

from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.latex import last_box, tidied

_DECORATION = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")
_ALONE = r"[\s*$(\[]*({0})(?![\w'])"
_NO_WORD = r"(?!\s*[AI] +(?!is\b|because\b|since\b|and\b|as\b)[a-z])"  # the article, the pronoun
# In order of trust. Under each, the last one counts.
_CHOICES = [
    rf"(?i:answer)\**\s*:(?:\s*(?i:option|choice))?{_ALONE}|"
    rf"(?i:answer is)\b:?(?:\s*(?i:option|choice))?{_NO_WORD}{_ALONE}",
    r"\A[\s*(\[]*({0})(?:[).:\]*]|\s*\Z)",
    r"(?<!\w)\(({0})\)",
]
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+"
)  # CJK has no spaces
_STRICT = r"(?i)Answer[ \t]*:[ \t]*\$?({0})"  # as simple-evals


def grade_choice(gold: str, text: str, last: str = "J") -> Grade:
    """The options run from A to `last`."""
    letter, plain = f"[A-{last}]", _DECORATION.sub(r"\1", text)
    boxed = re.match(rf"\(?({letter})(?:[).:]|$)", tidied(last_box(plain) or ""))
    found = (re.findall(pattern.format(letter), plain) for pattern in _CHOICES)
    answer = boxed[1] if boxed else next(("".join(each[-1]) for each in found if each), None)
    strict = re.search(_STRICT.format(letter), text)
    return Grade(answer, answer == gold, strict is not None and strict[1] == gold)


def grade_exact(gold: str, text: str) -> Grade:
    """Letter case, spacing and a final full stop aside."""
    answer = _folded(text)
    return Grade(answer or None, answer == _folded(gold), text.strip() == gold.strip())


def grade_contains(gold: str, text: str) -> Grade:
    """As whole words and numbers, so that 12 is not found in 312, -12 or 12.5."""
    whole = rf"(?<![0-9a-z]){re.escape(_folded(gold))}(?![0-9a-z])"
    if re.search(r"^\d|\d$", _folded(gold)):
        whole = rf"(?<!\d[.,])(?<!^-)(?<!\s-){whole}(?![.,]\d)"
    found = re.search(whole, _folded(text)) is not None
    return Grade(_folded(gold if found else text) or None, found)


def grade_overlap(gold: str, text: str) -> Grade:
    """Right at an F1 of one half over pairs of neighbouring words, so order counts."""
    words = [_WORD.findall(one.casefold()) for one in (gold, text)]
    size = min(len(words[0]), 2)  # an answer of one word has no pairs
    wanted, found = (Counter(zip(*(own[n:] for n in range(size)), strict=False)) for own in words)
    shared, exact = (wanted & found).total(), _folded(text) == _folded(gold)
    close = shared > 0 and 4 * shared >= wanted.total() + found.total()
    return Grade(_folded(text) or None, close or exact, exact)


def _folded(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
