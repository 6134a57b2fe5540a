"""Grade a choice among lettered options, or an answer that is plain text."""

import re

from mercury.evaluation.grading.grade import Grade
from mercury.evaluation.grading.latex import last_box, tidied

# A capital that stands alone. "A" before a word is the article.
_LETTER = r"[\s*$(\[]*(?!A +(?!is\b|because\b|and\b)[a-z])([A-J])(?![\w'])"
# In order of trust. Under each, the last one counts.
_CHOICES = [
    re.compile(rf"(?i:answer)\**(?:\s*:|\s+(?i:is)\b:?)(?:\s*(?i:option|choice))?{_LETTER}"),
    re.compile(r"\A[\s*(\[]*([A-J])(?:[).:\]*]|\s*\Z)"),
    re.compile(r"(?<!\w)\(([A-J])\)"),
]
_STRICT = re.compile(r"Answer[ \t]*:[ \t]*\$?([A-J])", re.IGNORECASE)  # as simple-evals


def grade_choice(gold: str, text: str) -> Grade:
    boxed = re.match(r"\(?([A-J])(?:\)|$)", tidied(last_box(text) or ""))
    found = (letters[-1] for pattern in _CHOICES if (letters := pattern.findall(text)))
    answer, strict = boxed[1] if boxed else next(found, None), _STRICT.search(text)
    return Grade(answer, answer == gold, strict is not None and strict[1] == gold)


def grade_exact(gold: str, text: str) -> Grade:
    """Letter case, spacing and a final full stop aside."""
    answer = _folded(text)
    return Grade(answer or None, answer == _folded(gold), text.strip() == gold.strip())


def grade_contains(gold: str, text: str) -> Grade:
    """As whole words, so that 12 is not found in 312."""
    whole = rf"(?<![0-9a-z]){re.escape(_folded(gold))}(?![0-9a-z])"
    found = re.search(whole, _folded(text)) is not None
    return Grade(_folded(gold if found else text) or None, found)


def _folded(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
