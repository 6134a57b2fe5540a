"""Cut a long pass over full-precision pages into shorter ones that give the same result."""

from collections.abc import Iterator, Sequence

from mercury.engine.kv_cache.block_manager import Span
from mercury.engine.kv_cache.quantisation import PAGE


def in_slices(spans: Sequence[Span], max_tokens: int) -> Iterator[list[Span]]:
    """Passes that feed the same tokens in the same order, and at most `max_tokens` each.

    Tokens that see one another must share a pass, so a block that is longer stays whole.
    """
    current: list[Span] = []
    room = max_tokens
    for span in spans:
        start = span.start
        while start < span.stop:
            stop = _last_cut(span, start + room)
            if stop <= start and current:
                yield current
                current, room = [], max_tokens
                continue
            if stop <= start:
                stop = _end_of_block(span, start)
            current.append(_part(span, start, stop))
            room, start = max(room - (stop - start), 0), stop
    if current:
        yield current


def _last_cut(span: Span, limit: int) -> int:
    """The last position up to `limit` that no earlier token of the span sees, or else its start."""
    if limit >= span.stop:
        return span.stop
    if not span.block:  # full attention
        return span.start
    return span.clean_end if limit >= span.clean_end else limit - limit % span.block


def _end_of_block(span: Span, position: int) -> int:
    if not span.block or position >= span.clean_end:
        return span.stop
    return min(position - position % span.block + span.block, span.clean_end)


def _part(span: Span, start: int, stop: int) -> Span:
    pages = [*span.finished, *filter(None, span.written)]
    first = start // PAGE
    return span._replace(start=start, stop=stop, finished=pages[:first], written=[*pages[first:]])
