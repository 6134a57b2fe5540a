"""What a pass costs on this machine, by its number of rows.

A pass over a few rows waits for the weights to arrive from memory, so further rows are almost free
until the arithmetic catches up. Where that happens depends on the model, its precision and the
processor. So it is measured, on scratch sequences, when a model first decodes speculatively.
"""

import bisect
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mercury.engine.kv_cache.attention_metadata import AttentionMetadata, attention_metadata
from mercury.engine.kv_cache.block_manager import BlockTable, KVCache
from mercury.engine.kv_cache.spans import PassInput

# It runs a pass over these tokens, with its head, and returns once the device has finished.
RunPass = Callable[[KVCache, AttentionMetadata, np.ndarray], None]

_SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024)
_MAX_CPU_ROWS = 128
_LINEAR_FROM = 3  # Once a pass costs this many times one row's, its cost grows in a straight line.
_ROUNDS = 3
_ROWS_PER_SEQUENCE = 32
_LONG_CONTEXT = 512
_LONG_CONTEXT_ROWS = 8


class CostCurve(NamedTuple):
    """The seconds of a pass: convex and piecewise linear in its rows, plus a term for attention."""

    rows: list[int]  # at least two, rising
    seconds: list[float]  # of a pass over each number of `rows`, with no context
    seconds_per_pair: float = 0.0  # of a row and a cached key that it sees

    def __call__(self, rows: float, pairs: float = 0) -> float:
        right = min(max(bisect.bisect_left(self.rows, rows), 1), len(self.rows) - 1)
        left = right - 1
        slope = (self.seconds[right] - self.seconds[left]) / (self.rows[right] - self.rows[left])
        return self.seconds[left] + slope * (rows - self.rows[left]) + pairs * self.seconds_per_pair

    @classmethod
    def fit(cls, timings: dict[int, float], seconds_per_pair: float) -> "CostCurve":
        """Return the lower convex hull of `timings`, since noise only ever adds to a time."""
        sizes = sorted(timings)
        # A pass over fewer rows can be no slower than one over more.
        rising = list(itertools.accumulate((timings[x] for x in reversed(sizes)), min))[::-1]
        rows: list[int] = []
        seconds: list[float] = []
        for size, taken in zip(sizes, rising, strict=True):
            while len(rows) > 1 and cls(rows, seconds)(size) >= taken:
                del rows[-1], seconds[-1]
            rows.append(size)
            seconds.append(taken)
        return cls(rows, seconds, seconds_per_pair)


def measure_costs(cache: KVCache, run_pass: RunPass, vocab_size: int) -> CostCurve:
    """Time passes of several sizes, in an empty `cache` that serves for nothing else."""
    rng = np.random.default_rng(0)

    def seconds_of(rows: int, context: int = 0) -> float:
        tables, spans, tokens = [], [], []
        for first in range(0, rows, _ROWS_PER_SEQUENCE):
            count = min(rows - first, _ROWS_PER_SEQUENCE)
            tables.append(BlockTable())
            ids = rng.integers(vocab_size, size=context + count)
            if context:  # This marks the context as cached. Its keys' values do not matter.
                cache.reserve(tables[-1], PassInput(ids[:context], context))
                cache.allocate()
            spans.append(cache.reserve(tables[-1], PassInput(ids, context + 1, count - 1)))
            tokens.append(ids[context:])
        cache.allocate()
        reserved = [span for span in spans if span is not None]
        predicting = [(i, np.arange(x.start, x.stop)) for i, x in enumerate(reserved)]
        start = time.perf_counter()
        run_pass(cache, attention_metadata(cache, reserved, predicting), np.concatenate(tokens))
        elapsed = time.perf_counter() - start
        for table in tables:
            cache.release(table)
        return elapsed

    timings: dict[int, float] = {}
    for rows in _SIZES:
        timings[rows] = min(seconds_of(rows), seconds_of(rows))  # The first may be recorded.
        is_largest = cache.device.type == "cpu" and rows >= _MAX_CPU_ROWS
        is_linear = rows >= _LONG_CONTEXT_ROWS and timings[rows] > _LINEAR_FROM * timings[1]
        if is_largest or is_linear:
            break
    with_context = float("inf")
    # The sizes take turns, so that a slow moment of the machine does not bend the curve.
    for _ in range(_ROUNDS):
        timings = {rows: min(best, seconds_of(rows)) for rows, best in timings.items()}
        with_context = min(with_context, seconds_of(_LONG_CONTEXT_ROWS, _LONG_CONTEXT))
    attention = max(with_context - timings[_LONG_CONTEXT_ROWS], 0)
    return CostCurve.fit(timings, attention / (_LONG_CONTEXT_ROWS * _LONG_CONTEXT))
