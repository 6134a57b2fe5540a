"""Which requests take part in the next pass. They join and leave between any two passes.

When the cache is full, the newest running request moves to host memory and waits at the head of the
queue. The oldest never does, so each is finished in the end.
"""

from collections import deque

from mercury.engine.kv_cache.block_manager import KVCache, Span
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.schema import ByteSize

# New prompts join a pass until it holds this many of their tokens, which bounds its memory.
_PREFILL_TOKENS = 4096


class Scheduler:
    def __init__(self, cache: KVCache, batch_size: int) -> None:
        self._cache, self._batch_size = cache, batch_size
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def check(self, reply: Sequence) -> None:
        needed = self._cache.peak_bytes(len(reply.tokens), reply.most_open())
        if needed > self._cache.budget:
            raise MercuryError(
                f"one request of {len(reply.tokens)} tokens needs {ByteSize(needed).readable()} of"
                f" cache, and kv_budget is {ByteSize(self._cache.budget).readable()};"
                " raise it or lower max_tokens"
            )

    def add(self, reply: Sequence) -> None:
        self._waiting.append(reply)

    def remove(self, reply: Sequence) -> None:
        (self._running if reply in self._running else self._waiting).remove(reply)
        self._cache.release(reply.block_table)

    def next_batch(self) -> dict[Sequence, Span]:
        spans: dict[Sequence, Span] = {}
        while len(spans) < len(self._running):
            if not self._reserve(self._running[len(spans)], spans):
                self._waiting.appendleft(self._running.pop())
                self._cache.swap_out(self._waiting[0].block_table)
        admitted = 0
        while self._waiting and len(spans) < self._batch_size and admitted < _PREFILL_TOKENS:
            if not self._reserve(self._waiting[0], spans):
                break
            self._running.append(self._waiting.popleft())
            admitted += spans[self._running[-1]].stop - spans[self._running[-1]].start
        self._cache.place()
        return spans

    def _reserve(self, reply: Sequence, spans: dict[Sequence, Span]) -> bool:
        span = self._cache.reserve(reply.block_table, reply.feed())
        if span is not None:
            spans[reply] = span
        return span is not None
