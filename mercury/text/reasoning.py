"""The reasoning that a thinking model writes before its answer, as in `<think>...</think>`.

Some chat templates end the prompt with the opening tag. The reply then has only the closing one.
"""

import re
from typing import NamedTuple

OPENING_TAG = "<think>"
CLOSING_TAG = "</think>"
TAG_PAIRS = ((OPENING_TAG, CLOSING_TAG), ("<thinking>", "</thinking>"), ("[THINK]", "[/THINK]"))
TAGS = tuple(tag for pair in TAG_PAIRS for tag in pair)

# A tag between quotes is only mentioned, as in a program that splits a reply at it.
_NOT_QUOTED = r"""(?!(?<=['"`])[<\[][/a-zA-Z]+[>\]]['"`])"""
_OPENING = re.compile(rf"{_NOT_QUOTED}(?:<think(?:ing)?>|\[THINK\])")
_CLOSING = re.compile(rf"{_NOT_QUOTED}(?:</think(?:ing)?>|\[/THINK\])")
_ENDS_WITH_OPENING = re.compile(rf"(?:{_OPENING.pattern})\s*\Z")
_ENDS_WITH_CLOSING = re.compile(rf"(?:{_CLOSING.pattern})\s*\Z")
_STARTS_WITH_OPENING = re.compile(rf"\A\s*(?:{_OPENING.pattern})\s*")
_BLANK_LINES = re.compile(r"\A(?:[ \t]*\r?\n)+")


class Parts(NamedTuple):
    """A reply, cut after its last closing tag. The two parts joined are the reply."""

    reasoning: str  # with its tags; empty if the reply has no closing tag
    rest: str

    @property
    def thoughts(self) -> str:
        """The reasoning without its tags."""
        return _ENDS_WITH_CLOSING.sub("", without_opening_tag(self.reasoning)).strip()


def split_reasoning(reply: str) -> Parts:
    """Return the reasoning of `reply`, and what follows it."""
    end = max((match.end() for match in _CLOSING.finditer(reply)), default=0)
    return Parts(reply[:end], reply[end:])


def answer_of(reply: str) -> str:
    """Return what follows the reasoning. That is nothing if the reply was cut off in it."""
    reasoning, rest = split_reasoning(reply)
    rest = _OPENING.split(rest, maxsplit=1)[0]
    return _BLANK_LINES.sub("", rest) if reasoning else rest


def opens_reasoning(prompt: str) -> bool:
    """Return whether `prompt` ends with an opening tag, so that the reply starts as reasoning."""
    return _ENDS_WITH_OPENING.search(prompt) is not None


def closes_reasoning(prompt: str) -> bool:
    """Return whether `prompt` ends with a closing tag, as it does when thinking is turned off."""
    return _ENDS_WITH_CLOSING.search(prompt) is not None


def without_opening_tag(reply: str) -> str:
    """Return `reply` without an opening tag at its start."""
    return _STARTS_WITH_OPENING.sub("", reply)


def before_final_opening_tag(prompt: str) -> str:
    """Return `prompt` without an opening tag at its end."""
    return _ENDS_WITH_OPENING.sub("", prompt)
