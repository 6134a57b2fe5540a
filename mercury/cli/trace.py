"""Write the HTML page of `mercury sample trace=FILE`, which replays how a reply was unmasked.

The page needs no other file and no network.
"""

import html
import secrets
import string
from collections.abc import Iterator
from pathlib import Path

from mercury.engine.sequence import Sequence

# A character has at most four bytes in UTF-8, so it spans at most four tokens.
_MAX_TOKENS_PER_CHARACTER = 4
_INCOMPLETE_CHARACTER = "\ufffd"


def trace_page(prompt: str, sequence: Sequence) -> str:
    """Return the page for a finished `sequence`."""
    spans = []
    for text, positions in _text_pieces(sequence):
        pass_number = sequence.unmasked_in_pass[positions].max()
        confidence = sequence.confidence[positions].min()
        spans.append(
            f'<span data-pass="{pass_number}" data-confidence="{confidence:.3f}"'
            f' title="pass {pass_number}, {confidence:.1%} sure">{html.escape(text)}</span>'
        )
    options = sequence.options
    summary = (
        f"{len(sequence.token_ids)} tokens, sampler={options.sampler},"
        f" temperature={options.temperature:g}"
    )
    template = string.Template(Path(__file__).with_suffix(".html").read_text("utf-8"))
    return template.substitute(
        prompt=html.escape(prompt),
        tokens="".join(spans),
        passes=sequence.forward_passes,
        summary=summary,
        nonce=secrets.token_hex(8),
    )


def _text_pieces(sequence: Sequence) -> Iterator[tuple[str, slice]]:
    """Yield the reply's text a token at a time, with the positions that each piece came from.

    Tokens that share a character form one piece. Each piece is decoded after the tokens before it,
    because those decide whether it begins with a space.
    """
    decode = sequence.request.decode
    assert decode is not None
    reply_start = sequence.num_prompt_tokens
    characters_left = len(sequence.text())  # A stop string may begin inside the last token.
    start = reply_start
    for end in range(reply_start + 1, sequence.num_committed + 1):
        context_start = max(start - _MAX_TOKENS_PER_CHARACTER, reply_start)
        context = decode(sequence.tokens[context_start:start].tolist())
        text = decode(sequence.tokens[context_start:end].tolist())[len(context) :]
        if not text.endswith(_INCOMPLETE_CHARACTER) or end == sequence.num_committed:
            yield text[:characters_left], slice(start, end)
            start = end
            characters_left = max(characters_left - len(text), 0)
