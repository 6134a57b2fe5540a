"""The scheduler, which decides what sequences take part in each forward pass.

Sequences join and leave between any two passes (continuous batching), first come, first served.
When the KV cache is full, the newest running sequence is preempted: its pages move to host memory
and it waits at the head of the queue. The oldest is never preempted, so all finish in the end.
"""

import itertools
from collections import deque
from typing import NamedTuple

from mercury.engine.decoding.base import Decoder, Plan
from mercury.engine.kv_cache.block_manager import KVCache, Span
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.schema import ByteSize

# New prompts join a pass until it holds this many of their tokens, which bounds its memory.
_MAX_PREFILL_TOKENS = 4096


class Scheduled(NamedTuple):
    """One sequence's part in the next pass."""

    sequence: Sequence
    decoder: Decoder
    plan: Plan  # what the decoder asked for
    span: Span  # the positions that the model must compute, and the pages that are reserved


class Scheduler:
    """Holds the waiting and the running sequences, each with its decoder."""

    def __init__(self, cache: KVCache, batch_size: int) -> None:
        self._cache = cache
        self._batch_size = batch_size
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._decoders: dict[Sequence, Decoder] = {}

    def __len__(self) -> int:
        return len(self._decoders)

    def check(self, sequence: Sequence, decoder: Decoder) -> None:
        """Refuse a sequence that would not fit in the cache even alone."""
        length = len(sequence.tokens)
        needed = self._cache.peak_bytes(length, decoder.max_unquantised_tokens(sequence))
        if needed > self._cache.budget:
            raise MercuryError(
                f"one request of {length} tokens needs {ByteSize(needed).readable()} of"
                f" cache, and kv_budget is {ByteSize(self._cache.budget).readable()};"
                " raise it or lower max_tokens"
            )

    def add(self, sequence: Sequence, decoder: Decoder) -> None:
        self._waiting.append(sequence)
        self._decoders[sequence] = decoder

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has finished or is cancelled, and free its pages."""
        queue = self._running if sequence in self._running else self._waiting
        queue.remove(sequence)
        del self._decoders[sequence]
        self._cache.release(sequence.block_table)

    def upcoming(self) -> dict[Sequence, Decoder]:
        """Return the sequences of the next pass, unless the cache or a long prompt delays some."""
        queued = itertools.islice(itertools.chain(self._running, self._waiting), self._batch_size)
        return {sequence: self._decoders[sequence] for sequence in queued}

    def schedule(self) -> list[Scheduled]:
        """Return the batch of the next pass, with its pages ready to be written."""
        batch: list[Scheduled] = []
        while len(batch) < len(self._running):
            if scheduled := self._reserve(self._running[len(batch)]):
                batch.append(scheduled)
            else:
                self._preempt_newest()
        prefill_tokens = 0
        while self._waiting and len(batch) < self._batch_size:
            if prefill_tokens >= _MAX_PREFILL_TOKENS:
                break
            scheduled = self._reserve(self._waiting[0])
            if scheduled is None:
                break
            self._running.append(self._waiting.popleft())
            batch.append(scheduled)
            prefill_tokens += scheduled.span.stop - scheduled.span.start
        self._cache.allocate()
        return batch

    def _reserve(self, sequence: Sequence) -> Scheduled | None:
        """Plan a sequence's next pass. Return None if the cache has no room for it."""
        decoder = self._decoders[sequence]
        plan = decoder.plan(sequence)
        span = self._cache.reserve(sequence.block_table, plan.input)
        return None if span is None else Scheduled(sequence, decoder, plan, span)

    def _preempt_newest(self) -> None:
        sequence = self._running.pop()
        self._waiting.appendleft(sequence)
        self._cache.swap_out(sequence.block_table)
