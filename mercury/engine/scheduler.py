"""The scheduler, which decides what sequences take part in each forward pass.

Sequences join and leave between any two passes (continuous batching), first come, first served.
When the KV cache is full, the newest running sequence is preempted: its pages move to host memory
and it waits at the head of the queue. The oldest is never preempted, so all finish in the end.

A server also sets `prefill_tokens`, so that a long prompt cannot stall the other sequences. Such a
prompt is then read in chunks of that size, one in each pass (chunked prefill). Long prompts take
their turns one after another, and short ones may overtake those that wait.
"""

import itertools
from collections import deque
from typing import NamedTuple

import numpy as np

from mercury.engine.decoding.base import Decoder, Plan
from mercury.engine.guidance import is_guided, unconditional_plan
from mercury.engine.kv_cache.block_manager import KVCache
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.engine.kv_cache.spans import PassInput, Span
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.schema import ByteSize

# New prompts join a pass until it holds this many of their tokens, which bounds its memory.
_MAX_PREFILL_TOKENS = 4096


class CacheTooSmallError(MercuryError):
    """A request at its full length would not fit in the KV cache even alone."""


class Scheduled(NamedTuple):
    """One sequence's part in the next pass."""

    sequence: Sequence
    decoder: Decoder
    plan: Plan  # what the decoder asked for
    span: Span  # the positions that the model must compute, and the pages that are reserved
    is_chunk: bool  # The plan is for a chunk of the prompt, and its decoder gets no result.
    unconditional: "Scheduled | None" = None  # Under guidance, this is the sequence's second row.


class Scheduler:
    """Holds the waiting and the running sequences, each with its decoder."""

    def __init__(self, cache: KVCache, batch_size: int, prefill_tokens: int | None = None) -> None:
        self._cache = cache
        self._prefill_tokens = prefill_tokens
        self._batch_size = batch_size
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._decoders: dict[Sequence, Decoder] = {}

    def __len__(self) -> int:
        return len(self._decoders)

    def check(self, sequence: Sequence, decoder: Decoder) -> None:
        """Refuse a sequence that would not fit in the cache even alone."""
        length = len(sequence.tokens)
        written_at_once = decoder.max_unquantised_tokens(sequence)
        if self._prefill_tokens and sequence.num_prompt_tokens > self._prefill_tokens:
            # A pass after a chunk also holds that chunk's unfinished page, and its window's pages.
            windows = self._cache.windows
            written_at_once += windows.reach + 2 * PAGE if windows else PAGE
        needed = self._cache.peak_bytes(length, written_at_once) * (2 if is_guided(sequence) else 1)
        if needed > self._cache.budget:
            raise CacheTooSmallError(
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
        self._cache.release(sequence.unconditional_table)

    def upcoming(self) -> dict[Sequence, Decoder]:
        """Return the sequences of the next pass, unless the cache or a long prompt delays some."""
        queued = itertools.islice(itertools.chain(self._running, self._waiting), self._batch_size)
        return {sequence: self._decoders[sequence] for sequence in queued}

    def schedule(self) -> list[Scheduled]:
        """Return the batch of the next pass, with its pages ready to be written."""
        batch: list[Scheduled] = []
        while len(batch) < len(self._running):
            sequence = self._running[len(batch)]
            if scheduled := self._reserve(sequence, *self._plan(sequence)):
                batch.append(scheduled)
            else:
                self._preempt_newest()
        if self._waiting:
            self._admit(batch)
        self._cache.allocate()
        return batch

    def stranded(self) -> Sequence | None:
        """After an empty batch, return the sequence that got no pages although it was alone."""
        return self._waiting[0] if self._waiting else None

    def _admit(self, batch: list[Scheduled]) -> None:
        """Add waiting sequences to `batch`, for as long as the pass and the cache have room."""
        tokens_left = self._prefill_tokens or _MAX_PREFILL_TOKENS
        has_chunk = any(x.is_chunk or self._scores_long_text(x.sequence) for x in batch)
        for sequence in list(itertools.islice(self._waiting, self._batch_size - len(batch))):
            plan, is_chunk = self._plan(sequence)
            is_long = is_chunk or self._scores_long_text(sequence)
            if is_long and has_chunk:
                continue
            scheduled = self._reserve(sequence, plan, is_chunk)
            if scheduled is None:
                return
            self._waiting.remove(sequence)
            self._running.append(sequence)
            batch.append(scheduled)
            has_chunk |= is_long
            tokens_left -= scheduled.span.stop - scheduled.span.start
            if tokens_left <= 0:
                return

    def _scores_long_text(self, sequence: Sequence) -> bool:
        """Such a sequence also takes a chunk of every pass, so it waits its turn likewise."""
        limit = self._prefill_tokens
        return limit is not None and len(sequence.request.scored) > limit

    def _plan(self, sequence: Sequence) -> tuple[Plan, bool]:
        """Return the plan of a sequence's next pass, and whether that is a chunk of its prompt."""
        decoder = self._decoders[sequence]
        plan = decoder.plan(sequence)
        chunk = self._next_chunk(sequence, plan.input)
        if chunk is None:
            return plan, False
        # A pass predicts something for each sequence. Here that is the prompt's next token.
        query = decoder.query(sequence, np.array([len(chunk.tokens)]), from_clean_stream=True)
        return Plan(chunk, [query]), True

    def _next_chunk(self, sequence: Sequence, whole: PassInput) -> PassInput | None:
        """Return the start of `whole` that the next pass reads, or None if it reads all."""
        is_divisible = whole.use_cache and not whole.full_attention
        if self._prefill_tokens is None or sequence.forward_passes or not is_divisible:
            return None
        cached = self._cache.num_reusable_tokens(sequence.block_table, whole)
        if is_guided(sequence):  # Its second row may have less of its prompt in the cache.
            table = sequence.unconditional_table
            other = unconditional_plan(sequence, Plan(whole, [])).input
            cached = min(cached, self._cache.num_reusable_tokens(table, other))
        end = cached + self._prefill_tokens
        end += -(end - whole.clean_block_offset) % whole.clean_block_size  # A block stays whole.
        if end >= whole.num_final_tokens:
            return None
        return whole._replace(
            tokens=whole.tokens[:end], num_final_tokens=end, num_draft_tokens=0, branch_parents=()
        )

    def _reserve(self, sequence: Sequence, plan: Plan, is_chunk: bool) -> Scheduled | None:
        """Hold the pages for a plan. Return None if the cache has no room for them."""
        cache, decoder = self._cache, self._decoders[sequence]
        if not is_guided(sequence):
            span = cache.reserve(sequence.block_table, plan.input)
            return None if span is None else Scheduled(sequence, decoder, plan, span, is_chunk)
        # Reserving counts a pass's keys as cached, so either both rows get their pages or neither.
        table, other_plan = sequence.unconditional_table, unconditional_plan(sequence, plan)
        spare = cache.bytes_to_reserve(table, other_plan.input)
        span = cache.reserve(sequence.block_table, plan.input, spare)
        if span is None:
            return None
        other_span = cache.reserve(table, other_plan.input)
        assert other_span is not None
        other = Scheduled(sequence, decoder, other_plan, other_span, is_chunk)
        return Scheduled(sequence, decoder, plan, span, is_chunk, other)

    def _preempt_newest(self) -> None:
        sequence = self._running.pop()
        self._waiting.appendleft(sequence)
        self._cache.swap_out(sequence.block_table)
        if is_guided(sequence):
            self._cache.swap_out(sequence.unconditional_table)
