"""Grade a choice among lettered options, or an answer that is plain text."""

import re
from collections import Counter

from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.latex import last_box, normalise

_MIN_OVERLAP_F1 = 0.5

# A LaTeX font command, such as \textbf{B}. The group is its content.
_LATEX_FONT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")

# In the patterns below, {letter} is filled in with the class of the valid letters, such as [A-D].
# A letter that is a word by itself, after any spaces, bold marks, dollar signs or brackets.
_LONE_LETTER = r"[\s*$(\[]*({letter})(?![\w'])"
_OPTIONAL_NOUN = r"(?:\s*(?i:option|choice))?"
# In "the answer is A bit odd" or "the answer is I think B", the capital is a word. In "the answer
# is A because", it is a choice.
_NOT_ARTICLE_OR_PRONOUN = r"(?!\s*[AI] +(?!is\b|because\b|since\b|and\b|as\b)[a-z])"
# These are in order of trust. The last match of the first pattern that matches is the answer.
_CHOICE_PATTERNS = [
    # "Answer: B", or "the answer is option B".
    rf"(?i:answer)\**\s*:{_OPTIONAL_NOUN}{_LONE_LETTER}"
    rf"|(?i:answer is)\b:?{_OPTIONAL_NOUN}{_NOT_ARTICLE_OR_PRONOUN}{_LONE_LETTER}",
    # A reply that is only the letter, or that opens with it as in "B) Paris" or "**B.**".
    r"\A[\s*(\[]*({letter})(?:[).:\]*]|\s*\Z)",
    # "(B)" anywhere, except after a word as in "f(B)".
    r"(?<!\w)\(({letter})\)",
]
# The content of a box, if it is "B" or starts as "(B)", "B." or "B:" do.
_BOXED_CHOICE = r"\(?({letter})(?:[).:]|$)"
_STRICT_CHOICE = r"(?i)Answer[ \t]*:[ \t]*\$?({letter})"  # This is simple-evals' rule.

# Japanese and Chinese are written without spaces, so each of their characters counts as a word.
_KANA_AND_HAN = r"\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_KANA_AND_HAN}]|[^\W{_KANA_AND_HAN}]+")
_STARTS_OR_ENDS_WITH_DIGIT = re.compile(r"^\d|\d$")


def grade_choice(gold: str, text: str, last_letter: str = "J") -> Grade:
    """Grade the reply `text` against the letter `gold`. The options are A to `last_letter`."""
    letter = f"[A-{last_letter}]"
    answer = _read_choice(_LATEX_FONT.sub(r"\1", text), letter)
    match = re.search(_STRICT_CHOICE.format(letter=letter), text)
    return Grade(answer, correct=answer == gold, strict=match is not None and match[1] == gold)


def _read_choice(text: str, letter: str) -> str | None:
    boxed = re.match(_BOXED_CHOICE.format(letter=letter), normalise(last_box(text) or ""))
    if boxed:
        return boxed[1]
    for pattern in _CHOICE_PATTERNS:
        matches = list(re.finditer(pattern.format(letter=letter), text))
        if matches:
            # A pattern has a group for each of its alternatives, and only one of them is filled.
            return "".join(matches[-1].groups(default=""))
    return None


def grade_exact(gold: str, text: str) -> Grade:
    """The reply is correct if it equals `gold`, apart from case, spacing and a final full stop."""
    answer = _fold(text)
    return Grade(answer or None, correct=answer == _fold(gold), strict=text.strip() == gold.strip())


def grade_contains(gold: str, text: str) -> Grade:
    """The reply is correct if it holds `gold` as whole words: 12 is not in 312, -12 or 12.5."""
    folded_gold = _fold(gold)
    folded_text = _fold(text)
    pattern = rf"(?<![0-9a-z]){re.escape(folded_gold)}(?![0-9a-z])"
    if _STARTS_OR_ENDS_WITH_DIGIT.search(folded_gold):
        pattern = (
            r"(?<!\d[.,])"  # It is not the end of a longer number, as in 0.12 or 3,120.
            r"(?<!^-)(?<!\s-)"  # It has no minus sign.
            rf"{pattern}"
            r"(?![.,]\d)"  # It is not the start of a longer number.
        )
    found = re.search(pattern, folded_text) is not None
    answer = folded_gold if found else folded_text
    return Grade(answer or None, correct=found)


def grade_overlap(gold: str, text: str) -> Grade:
    """The reply is correct if its bigrams have an F1 of at least 0.5 with those of `gold`.

    Bigrams, which are pairs of neighbouring words, make the order of the words count.
    """
    gold_words = _WORD.findall(gold.casefold())
    reply_words = _WORD.findall(text.casefold())
    ngram_length = min(len(gold_words), 2)  # A reference of one word has no bigrams.
    gold_ngrams = _count_ngrams(gold_words, ngram_length)
    reply_ngrams = _count_ngrams(reply_words, ngram_length)
    shared = (gold_ngrams & reply_ngrams).total()
    f1 = 2 * shared / (gold_ngrams.total() + reply_ngrams.total()) if shared else 0.0
    is_exact = _fold(text) == _fold(gold)
    return Grade(_fold(text) or None, correct=f1 >= _MIN_OVERLAP_F1 or is_exact, strict=is_exact)


def _count_ngrams(words: list[str], length: int) -> Counter[tuple[str, ...]]:
    if length == 0:
        return Counter()
    return Counter(tuple(words[start : start + length]) for start in range(len(words) - length + 1))


def _fold(text: str) -> str:
    """Return `text` in lower case, with single spaces and without a final full stop."""
    return " ".join(text.casefold().split()).removesuffix(".")
