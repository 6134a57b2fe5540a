"""A page that replays how a reply was settled. It needs no other file and no network."""

import html
import secrets
import string
from collections.abc import Iterator
from pathlib import Path

from mercury.sampling.reply import Reply

_MOST_BYTES = 4  # of one character, and so the most tokens that it can take


def trace_page(prompt: str, reply: Reply) -> str:
    spans = []
    for text, slots in _pieces(reply):
        number, confidence = reply.settled_in[slots].max(), reply.confidence[slots].min()
        spans.append(
            f'<span data-pass="{number}" data-confidence="{confidence:.3f}"'
            f' title="pass {number}, {confidence:.1%} sure">{html.escape(text)}</span>'
        )
    count, options = len(reply.token_ids), reply.options
    return string.Template(Path(__file__).with_suffix(".html").read_text("utf-8")).substitute(
        prompt=html.escape(prompt),
        tokens="".join(spans),
        passes=reply.forward_passes,
        summary=f"{count} tokens, sampler={options.sampler}, temperature={options.temperature:g}",
        nonce=secrets.token_hex(8),
    )


def _pieces(reply: Reply) -> Iterator[tuple[str, slice]]:
    """Tokens that share a character stay together. The one before decides a leading space."""
    decode, start, room = reply.request.decode, reply.first, len(reply.text())
    assert decode is not None
    for end in range(reply.first + 1, reply.settled + 1):
        context = reply.tokens[max(start - _MOST_BYTES, reply.first) : start].tolist()
        text = decode(context + reply.tokens[start:end].tolist())[len(decode(context)) :]
        if not text.endswith("\ufffd") or end == reply.settled:
            yield text[:room], slice(start, end)  # a stop string may begin inside the last token
            start, room = end, max(room - len(text), 0)
