"""A page that replays how a reply was settled. It needs no other file and no network."""

import html
import secrets
import string
from collections.abc import Iterator
from pathlib import Path

from mercury.engine.sequence import Sequence

_MOST_BYTES = 4  # of one character, and so the most tokens that it can take


def trace_page(prompt: str, reply: Sequence) -> str:
    spans = []
    for text, slots in _pieces(reply):
        number, confidence = reply.unmasked_in_pass[slots].max(), reply.confidence[slots].min()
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


def _pieces(reply: Sequence) -> Iterator[tuple[str, slice]]:
    """Tokens that share a character stay together. The one before decides a leading space."""
    decode, start, room = reply.request.decode, reply.num_prompt_tokens, len(reply.text())
    assert decode is not None
    for end in range(reply.num_prompt_tokens + 1, reply.num_committed + 1):
        context = reply.tokens[max(start - _MOST_BYTES, reply.num_prompt_tokens) : start].tolist()
        text = decode(context + reply.tokens[start:end].tolist())[len(decode(context)) :]
        if not text.endswith("\ufffd") or end == reply.num_committed:
            yield text[:room], slice(start, end)  # a stop string may begin inside the last token
            start, room = end, max(room - len(text), 0)
