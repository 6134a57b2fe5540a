"""The grammar of a reply that has several parts: reasoning, content or JSON, and tool calls.

It is written in llguidance's dialect of Lark. Free text ends at a tag, and a tag is legal both as
its own token, if it has one, and spelt out by other tokens. A lazy rule ends at its first match,
so once the model has written a tag, it cannot take that for ordinary text.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from mercury.text.reply_parts import ReplyLayout
from mercury.text.tools import CallFormat

_TERMINALS = [r"TEXT: /(.|\n)*/", r"BLANK: /[ \t\r\n]*/", r"GAP: /[ \t\r\n]{1,4}/"]


class ReplyGrammar:
    """Writes the grammar of one request.

    Args:
        special_ids: The ids of the tokens that llguidance matches by id, and never as text.
        text_ids: Those of them that a reply's text shows, such as Gemma's `<table>`.
    """

    def __init__(
        self, layout: ReplyLayout, special_ids: Mapping[str, int], text_ids: Collection[int]
    ) -> None:
        self._layout = layout
        self._special_ids = special_ids
        self._text_ids = text_ids
        self._rules: list[str] = []

    def lark(
        self,
        schema: Mapping[str, Any] | None,
        arguments: Mapping[str, Mapping[str, Any]],
        allows_several_calls: bool,
    ) -> str:
        """Return the grammar. `schema` is the content's, and `arguments` has each tool's."""
        layout, answers = self._layout, []
        marker = layout.calls.marker if layout.calls else None
        if layout.has_free_content:
            answers.append(f"{self._tokens_in_text(marker)} TEXT")
        elif schema is not None:
            answers.append(self._rule(f"%json {json.dumps(schema)}"))
        if layout.calls is not None:
            answers.append(self._calls(layout.calls, arguments, allows_several_calls))
        answer = self._rule(" | ".join(answers))
        return "\n".join([f"start: {self._reasoning()} {answer}", *self._rules, *_TERMINALS])

    def _reasoning(self) -> str:
        layout = self._layout
        if layout.reasoning_tags is None:
            return ""
        opening, closing = layout.reasoning_tags
        rest = self._up_to(closing, "TEXT") + ("" if layout.has_free_content else " GAP?")
        if layout.starts_in_reasoning:
            return rest
        start = self._up_to(opening, "BLANK") if layout.has_free_content else self._text(opening)
        return f"({start} {rest})?"

    def _calls(
        self, call_format: CallFormat, arguments: Mapping[str, Any], allows_several: bool
    ) -> str:
        marker = call_format.marker
        if self._layout.has_free_content:
            start = self._up_to(marker, "TEXT" if call_format.has_tag else "BLANK")
        else:
            start = self._text(marker)
        one_of_each = [
            f"{self._text(name + call_format.middle)} {self._rule(f'%json {json.dumps(schema)}')}"
            for name, schema in arguments.items()
        ]
        call = self._rule(" | ".join(one_of_each))
        # The separator usually starts with the closing text, and then they must share a terminal.
        separator, closing = call_format.separator, call_format.closing
        opening = f"{start} {self._text(call_format.opening.removeprefix(marker))}"
        if separator is None or not allows_several:
            return f"{opening} {call} {self._text(closing)}"
        if separator.startswith(closing):
            call, separator, closing = (
                f"{call} {self._text(closing)}",
                separator[len(closing) :],
                "",
            )
        return f"{opening} {call} ({self._text(separator)} {call})* {self._text(closing)}"

    def _up_to(self, marker: str, before: str) -> str:
        """Return an expression for the terminal `before`, as far as the end of `marker`."""
        spelt_out = self._rule(f"{before} {_quoted(marker)}", "[lazy]")
        earlier = self._tokens_in_text(marker) if before == "TEXT" else ""
        if marker not in self._special_ids:
            return f"{earlier} {spelt_out}"
        return f"{earlier} ({spelt_out} | {before} <[{self._special_ids[marker]}]>)"

    def _tokens_in_text(self, marker: str | None) -> str:
        """Return an expression for free text up to its last token that `TEXT` cannot match."""
        tags = (marker, (self._layout.reasoning_tags or [None])[0])
        ids = sorted(set(self._text_ids) - {self._special_ids.get(tag or "") for tag in tags})
        return f"(TEXT <[{','.join(map(str, ids))}]>)*" if ids else ""

    def _text(self, text: str) -> str:
        """Return an expression for exactly `text`."""
        specials = sorted((x for x in self._special_ids if x in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, specials))})", text) if specials else [text]
        return " ".join(
            f"({_quoted(piece)} | <[{self._special_ids[piece]}]>)"
            if piece in specials
            else _quoted(piece)
            for piece in pieces
            if piece
        )

    def _rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
