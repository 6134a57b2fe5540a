"""Which requests take part in the next pass. They join and leave between any two passes.

When the cache is full, the newest running request moves to host memory and waits at the head of the
queue. The oldest never does, so each is finished in the end.
"""

from collections import deque

from mercury.cache.tables import KVCache, Span
from mercury.errors import MercuryError
from mercury.sampling.reply import Reply
from mercury.schema import ByteSize

# New prompts join a pass until it holds this many of their tokens, which bounds its memory.
_PREFILL_TOKENS = 4096


class Scheduler:
    def __init__(self, cache: KVCache, batch_size: int) -> None:
        self._cache, self._batch_size = cache, batch_size
        self._waiting: deque[Reply] = deque()
        self._running: list[Reply] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def check(self, reply: Reply) -> None:
        needed = self._cache.peak_bytes(len(reply.tokens), reply.most_open())
        if needed > self._cache.budget:
            raise MercuryError(
                f"one request of {len(reply.tokens)} tokens needs {ByteSize(needed).readable()} of"
                f" cache, and kv_budget is {ByteSize(self._cache.budget).readable()};"
                " raise it or lower max_tokens"
            )

    def add(self, reply: Reply) -> None:
        self._waiting.append(reply)

    def remove(self, reply: Reply) -> None:
        (self._running if reply in self._running else self._waiting).remove(reply)
        self._cache.release(reply.table)

    def next_batch(self) -> dict[Reply, Span]:
        spans: dict[Reply, Span] = {}
        while len(spans) < len(self._running):
            if not self._reserve(self._running[len(spans)], spans):
                self._waiting.appendleft(self._running.pop())
                self._cache.swap_out(self._waiting[0].table)
        admitted = 0
        while self._waiting and len(spans) < self._batch_size and admitted < _PREFILL_TOKENS:
            if not self._reserve(self._waiting[0], spans):
                break
            self._running.append(self._waiting.popleft())
            admitted += spans[self._running[-1]].stop - spans[self._running[-1]].start
        self._cache.place()
        return spans

    def _reserve(self, reply: Reply, spans: dict[Reply, Span]) -> bool:
        span = self._cache.reserve(reply.table, reply.feed())
        if span is not None:
            spans[reply] = span
        return span is not None
