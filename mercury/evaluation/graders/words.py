"""Grade a choice among lettered options, or an answer that is plain text."""

import re
import unicodedata
from collections import Counter

from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.latex import boxes_in
from mercury.evaluation.graders.statements import (
    ANSWER_COLON,
    ANSWER_IS,
    last_statements,
    plain_spelling,
    without_invented_question,
)

_MIN_OVERLAP_F1 = 0.5

# A LaTeX font command, such as \textbf{B}. The group is its content.
_LATEX_FONT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")

# These scripts are written without spaces: Thai, Japanese kana and Chinese characters. So each of
# their characters counts as a word.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_STARTS_OR_ENDS_WITH_DIGIT = re.compile(r"^\d|\d$")
_FULL_STOPS = ".。।"

# In the patterns below, {letter} is filled in with the class of the valid letters, such as [A-D].
# A letter that is a word by itself, after any spaces, bold marks, dollar signs or brackets.
_LONE_LETTER = rf"[\s*$(\[【「]*+({{letter}})(?![^\W{_UNSPACED}]|'|\?)"
_OPTIONAL_NOUN = r"(?:[\s*]*+(?:(?i:option|choice)|选项))?"
# In "the answer is A bit odd" or "the answer is I think B", the capital is a word. In "the answer
# is A because", it is a choice.
_NOT_ARTICLE_OR_PRONOUN = r"(?!\s*[AI] +(?!is\b|because\b|since\b|and\b|as\b)[a-z])"
# "The correct option is", "正确选项是", and "故选" (so choose).
_CHOOSES = (
    r"(?i:(?:correct|best|right) (?:option|choice) is)\b"
    r"|正确的?选项[是为]|(?:故|所以|因此|本题|答案|(?<!不)应该?)选择?"
)
# "Answer: B", "the answer is option B" or "故选B".
_STATED_CHOICE = (
    rf"(?:{ANSWER_COLON}|(?:{ANSWER_IS}|{_CHOOSES}):?{_NOT_ARTICLE_OR_PRONOUN})"
    rf"{_OPTIONAL_NOUN}{_LONE_LETTER}"
)
# The content of a box that starts with one letter, as "B", "(B) Paris" or "Option B - Paris" do.
_BOXED_CHOICE = (
    rf"{_OPTIONAL_NOUN}{_NOT_ARTICLE_OR_PRONOUN}{_LONE_LETTER}"
    r"(?![)\s]*(?:,|/|and|or)[\s(]*{letter}\b)"  # "A or B" chooses nothing,
    r"(?!\s*(?:[=^_<>]|\\approx)|-[a-z])"  # and nor does "C = 5" or "D-glucose".
)
# These count only if no choice is stated or boxed. The last match of the first that matches wins.
_UNSTATED_CHOICES = [
    # A bare "选B" (choose B), unless it is negated or called a mistake.
    rf"(?<![不能应要误错])选择?{_LONE_LETTER}",
    # A reply that is only the letter, or that opens with it as in "B) Paris" or "**B.**".
    r"\A[\s*(\[]*({letter})(?:[).:\]*。、]|\s*\Z)",
    # "(B)" anywhere, except after a word as in "f(B)".
    rf"(?<![^\W{_UNSPACED}])\(({{letter}})\)",
]
_LATEX_SPACE = re.compile(r"\\[,;:! ]|~")
_STRICT_CHOICE = r"(?i)Answer[ \t]*:[ \t]*\$?({letter})"  # This is simple-evals' rule.


def grade_choice(gold: str, text: str, last_letter: str = "J") -> Grade:
    """Grade the reply `text` against the letter `gold`. The options are A to `last_letter`."""
    letter = f"[A-{last_letter}]"
    answer = _read_choice(_LATEX_FONT.sub(r"\1", plain_spelling(text)), letter)
    match = re.search(_STRICT_CHOICE.format(letter=letter), text)
    return Grade(answer, correct=answer == gold, strict=match is not None and match[1] == gold)


def _read_choice(text: str, letter: str) -> str | None:
    """Return the last letter that is stated or boxed, or else one that stands out, or None."""
    stated = re.compile(_STATED_CHOICE.format(letter=letter))
    text = without_invented_question(text, re.compile(rf"{stated.pattern}|\\boxed"))
    by_position = {statement.start(): statement[1] for statement in last_statements(stated, text)}
    for box in boxes_in(text):
        content = _LATEX_SPACE.sub(" ", box.content or "")
        if boxed := re.match(_BOXED_CHOICE.format(letter=letter), content):
            by_position[box.start] = boxed[1]
    if by_position:
        return by_position[max(by_position)]
    for pattern in _UNSTATED_CHOICES:
        if letters := re.findall(pattern.format(letter=letter), text):
            return letters[-1]
    return None


def grade_exact(gold: str, text: str) -> Grade:
    """The reply is correct if it equals `gold`, apart from case, spacing and a final full stop."""
    answer = _fold(text)
    return Grade(answer or None, correct=answer == _fold(gold), strict=text.strip() == gold.strip())


def grade_contains(gold: str, text: str) -> Grade:
    """The reply is correct if it holds `gold` as whole words: 12 is not in 312, -12 or 12.5."""
    folded_gold = _fold(gold)
    folded_text = _fold(text)
    pattern = re.escape(folded_gold)
    if _STARTS_OR_ENDS_WITH_DIGIT.search(folded_gold):
        pattern = (
            r"(?<!\d[.,])"  # It is not the end of a longer number, as in 0.12 or 3,120.
            r"(?<!^-)(?<!\s-)"  # It has no minus sign.
            rf"{pattern}"
            r"(?![.,]\d)"  # It is not the start of a longer number.
        )
    # The lookahead finds matches that overlap, too.
    starts = (match.start() for match in re.finditer(f"(?={pattern})", folded_text))
    found = any(
        _is_word_boundary(folded_text, start)
        and _is_word_boundary(folded_text, start + len(folded_gold))
        for start in starts
    )
    answer = folded_gold if found else folded_text
    return Grade(answer or None, correct=found)


def grade_overlap(gold: str, text: str) -> Grade:
    """The reply is correct if its bigrams have an F1 of at least 0.5 with those of `gold`.

    Bigrams, which are pairs of neighbouring words, make the order of the words count.
    """
    gold_words = _WORD.findall(_fold(gold))
    reply_words = _WORD.findall(_fold(text))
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


def _is_word_boundary(text: str, index: int) -> bool:
    """Return whether a word may end before `text[index]`, in any script."""
    if index in (0, len(text)):
        return True
    pair = text[index - 1 : index + 1]
    # Letters, numbers and combining marks make words. Korean attaches its particles to a word.
    are_in_words = all(unicodedata.category(character)[0] in "LNM" for character in pair)
    return not are_in_words or re.search(rf"[{_UNSPACED}]|.[\uac00-\ud7af]\Z", pair) is not None


def _fold(text: str) -> str:
    """Return `text` in lower case and composed, with single spaces and no final full stop."""
    folded = " ".join(unicodedata.normalize("NFC", plain_spelling(text).casefold()).split())
    return folded[:-1] if folded.endswith(tuple(_FULL_STOPS)) else folded
