"""What the graders share: the phrases with which a reply states its answer, and plain spelling."""

import collections
import re

# Each introduces an answer, in English or in Chinese: "the answer is", "**Answer:**", "答案是".
ANSWER_IS = (
    r"(?i:answer(?:\s+(?:is|would be|should be|must be|will be))\b)|答案(?:应该|应|就)?[是为為]"
)
ANSWER_COLON = r"(?:(?i:answer)|答案|(?<![解回作问])答)[*_ ]*:"
# "If the answer is 20" and "to check the answer: 26 - 6" do not state one.
_SUPPOSITION = re.compile(
    r"(?:\b(?:if|whether|suppose|supposing|assume|assuming|check(?:ing)?|verify(?:ing)?)"
    r"(?: that)?(?: the| this| our| my)?|\b(?:wrong|incorrect|previous|earlier)"
    r"|错误的?|如果|假设|验证|检验|检查)\s*\Z",
    re.IGNORECASE,
)
# Nor does "if she ate 4, the answer would be 16".
_CONDITION = re.compile(r"\b(?:if|had|were|without)\b[^.\n]*\Z", re.IGNORECASE)
_SUPPOSITION_LENGTH = 120
# With these words a reply takes back what it has said.
CORRECTION = re.compile(
    r"\b(?:wait|actually|correction|mistake|wrong|incorrect|oops|rather|no)\b|不对|错|更正|等等",
    re.IGNORECASE,
)
_NEXT_QUESTION = re.compile(r"\n[ \t]*(?:Problem|Question|Q|问题):")
_MAX_STATEMENTS = 64  # A reply that loops may have thousands.

# The full-width forms of ASCII. The comma stays, since between digits it would group thousands.
_FROM_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F) if chr(code) != ","}
_FULL_WIDTH_GROUPING = re.compile(r"(?<=[\uff10-\uff19])\uff0c(?=[\uff10-\uff19]{3})")
_OTHER_DIGIT = re.compile(r"(?![0-9])\d")


def plain_spelling(text: str) -> str:
    """Return `text` with ASCII in place of full-width characters and of other scripts' digits.

    Unicode's NFKC would do more than this. It would also turn 6² into 62.
    """
    text = _FULL_WIDTH_GROUPING.sub(",", text).translate(_FROM_FULL_WIDTH)
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)


def without_invented_question(text: str, answer: re.Pattern[str]) -> str:
    """Cut the text where, after the first match of `answer`, it goes on to pose a question."""
    first_answer = answer.search(text)
    question = first_answer and _NEXT_QUESTION.search(text, first_answer.start())
    return text[: question.start()] if question else text


def last_statements(pattern: re.Pattern[str], text: str, start: int = 0) -> list[re.Match[str]]:
    """Return the last matches of `pattern` from `start` on that are not mere suppositions."""
    statements = []
    for match in collections.deque(pattern.finditer(text, start), _MAX_STATEMENTS):
        before = text[max(match.start() - _SUPPOSITION_LENGTH, 0) : match.start()]
        is_conditional = "would" in match[0] and _CONDITION.search(before)
        if not is_conditional and not _SUPPOSITION.search(before):
            statements.append(match)
    return statements
