"""Split a chat's reply into its reasoning, its content and its tool calls, in that order.

A reply is also split while it grows. Each part then only grows too, so that a server can stream
it: text that may yet turn out to begin a tag is held back.
"""

import bisect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mercury.text import reasoning
from mercury.text.tools import CallFormat

WHITESPACE = " \t\r\n"

# A string is matched whole, or to the end of the text, so that a brace inside it is skipped.
_STRING_OR_BRACE = re.compile(r'"(?:[^"\\]|\\.?)*"?|[{}]', re.DOTALL)


class ToolCall(NamedTuple):
    """One call that a model has written."""

    name: str
    arguments: str  # a JSON object, unless the reply was cut off inside it


class ReplyParts(NamedTuple):
    """The parts of a reply, without the tags and the whitespace between them."""

    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class Spans(NamedTuple):
    """Where the parts of a reply are, as indices into its text."""

    reasoning: slice | None  # between the tags
    answer_start: int | None  # None while the reasoning is open
    calls_start: int | None = None


class ReplyLayout(NamedTuple):
    """The parts that the reply to one request may have."""

    reasoning_tags: tuple[str, str] | None = reasoning.TAG_PAIRS[0]  # None if it may not reason
    starts_in_reasoning: bool = False  # The prompt ends with the opening tag.
    calls: CallFormat | None = None  # None if it may call no tool
    has_free_content: bool = True  # false if a schema or a call must follow the reasoning

    def spans(self, text: str) -> Spans:
        start = self._reasoning_start(text)
        if start is None or self.reasoning_tags is None:
            return Spans(None, 0, self._calls_start(text, 0))
        closing = self.reasoning_tags[1]
        end = text.find(closing, start)
        if end < 0:
            return Spans(slice(start, len(text)), None)
        answer_start = end + len(closing)
        return Spans(slice(start, end), answer_start, self._calls_start(text, answer_start))

    def split(self, text: str, is_final: bool = True) -> ReplyParts:
        """Return the parts of `text`. Unless it `is_final`, more text may follow."""
        opening, closing = self.reasoning_tags or ("", "")
        spans = self.spans(text)
        if spans.reasoning is None and not is_final and opening.startswith(text.lstrip(WHITESPACE)):
            return ReplyParts()
        thoughts = "" if spans.reasoning is None else text[spans.reasoning]
        if spans.answer_start is None:
            certain = thoughts if is_final else without_partial(thoughts, [closing])
            return ReplyParts(certain.strip())
        content = text[spans.answer_start : spans.calls_start]
        if spans.reasoning is not None:
            content = content.lstrip()
        if self.calls is None or (spans.calls_start is None and is_final):
            return ReplyParts(thoughts.strip(), content)
        if spans.calls_start is None:
            certain = without_partial(content, [self.calls.marker]).rstrip()
            return ReplyParts(thoughts.strip(), certain)
        calls = _parse_calls(text[spans.calls_start :], self.calls)
        return ReplyParts(thoughts.strip(), content.rstrip(), calls)

    def count_reasoning_tokens(
        self, ids: Sequence[int], decode: Callable[[Sequence[int]], str]
    ) -> int:
        """Return how many of a reply's `ids` lie wholly between the tags of its reasoning."""
        span = self.spans(decode(ids)).reasoning
        if span is None:
            return 0

        def length(count: int) -> int:
            return len(decode(ids[:count]))

        counts = range(len(ids) + 1)
        before = bisect.bisect_left(counts, span.start, key=length)
        return max(bisect.bisect_right(counts, span.stop, key=length) - 1 - before, 0)

    def _reasoning_start(self, text: str) -> int | None:
        if self.starts_in_reasoning:
            return 0
        if self.reasoning_tags is None:
            return None
        return _end_of_leading(self.reasoning_tags[0], text, 0)

    def _calls_start(self, text: str, answer_start: int) -> int | None:
        if self.calls is None:
            return None
        marker = self.calls.marker
        if self.calls.has_tag and self.has_free_content:
            index = text.find(marker, answer_start)
            return None if index < 0 else index
        end = _end_of_leading(marker, text, answer_start)
        return None if end is None else end - len(marker)


def without_partial(text: str, markers: Iterable[str]) -> str:
    """Return `text` without the longest ending that more text could complete to a marker."""
    prefixes = (marker[:size] for marker in markers for size in range(1, len(marker)))
    held_back = max((len(prefix) for prefix in prefixes if text.endswith(prefix)), default=0)
    return text[: len(text) - held_back]


def _end_of_leading(marker: str, text: str, start: int) -> int | None:
    """Return where `marker` ends, if only whitespace comes between `start` and it."""
    match = re.compile(f"[{WHITESPACE}]*{re.escape(marker)}").match(text, start)
    return match.end() if match else None


def _parse_calls(text: str, call_format: CallFormat) -> tuple[ToolCall, ...]:
    """Return the calls of `text` whose names are complete. The grammar has made it well formed."""
    calls = []
    before_name: str | None = call_format.opening
    while before_name is not None and text.startswith(before_name):
        name, has_middle, text = text[len(before_name) :].partition(call_format.middle)
        if not has_middle:
            break
        end = _end_of_object(text)
        calls.append(ToolCall(name, text[:end]))
        text, before_name = text[end:], call_format.separator
    return tuple(calls)


def _end_of_object(text: str) -> int:
    """Return where the JSON object at the start of `text` ends, or `len(text)` if it does not."""
    depth = 0
    for match in _STRING_OR_BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.end()
    return len(text)
