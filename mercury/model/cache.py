"""The KV cache: a pool of fixed-size pages that sequences borrow as they grow.

A pass writes the keys of all that it feeds, clean or noisy, at their positions. Those of a noisy
block are scratch: the next pass overwrites them, with the clean tokens' once the block is finished.
So what lies before a sequence's current block is always exact.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.model.attention import PADDING, Layout, attention, attention_bias
from mercury.model.config import ModelConfig

PAGE = 16  # tokens


class Span(NamedTuple):
    """One sequence's part in a pass. It feeds positions `start` to `end`; the rest is cached."""

    pages: list[int]
    start: int
    clean_end: int  # positions from here on are one noisy block
    end: int


class KVCache:
    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        shape = (config.layers, 0, PAGE, 2 * config.kv_heads, config.head_width)
        self.pool = torch.zeros(shape, device=device, dtype=dtype)
        self._free: list[int] = []

    @property
    def pages_in_use(self) -> int:
        return self.pool.shape[1] - len(self._free)

    def reserve(self, pages: list[int], length: int) -> None:
        """Extend the page table `pages` until it holds `length` tokens."""
        missing = -(-length // PAGE) - len(pages)
        if missing > len(self._free):
            size = self.pool.shape[1]
            extra = max(missing - len(self._free), size // 2)
            added = self.pool.new_zeros(self.pool.shape[0], extra, *self.pool.shape[2:])
            self.pool = torch.cat([self.pool, added], 1)
            self._free.extend(range(size, size + extra))
        pages.extend(self._free.pop() for _ in range(missing))

    def release(self, pages: list[int]) -> None:
        self._free.extend(pages)
        pages.clear()


class _Group(NamedTuple):
    """Sequences that attend in one call, padded to the longest."""

    queries: Tensor  # [R, Tq], indices into the pass's tokens
    pages: Tensor  # [R * pages]
    bias: Tensor  # [R, 1, Tq, pages * PAGE]


class CachedAttention:
    """Attention for one pass, whose sequences lie end to end in a single unpadded row."""

    def __init__(self, cache: KVCache, spans: list[Span]) -> None:
        for span in spans:
            cache.reserve(span.pages, span.end)
        self._pool = cache.pool
        start, self._clean_end, self._end = np.array([span[1:] for span in spans]).T
        self._table = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int64)
        for index, span in enumerate(spans):
            self._table[index, : len(span.pages)] = span.pages

        fed = self._end - start
        first = fed.cumsum() - fed  # where each sequence begins in the row
        row = np.repeat(np.arange(len(spans)), fed)
        offset = np.arange(len(row)) - first[row]
        position = start[row] + offset
        self.layout = self._layout(row[None], position[None])
        self._slots = self._tensor(self._table[row, position // PAGE] * PAGE + position % PAGE)

        self._groups: list[_Group] = []
        padded_first, padded_size = np.empty_like(first), 0
        for rows in _similar_lengths(fed):
            width = fed[rows].max()
            queries = first[rows, None] + np.minimum(np.arange(width), fed[rows, None] - 1)
            self._groups.append(self._group(rows, queries, position[queries]))
            padded_first[rows] = padded_size + np.arange(len(rows)) * width
            padded_size += queries.size
        self._unpad = None if (fed == fed[0]).all() else self._tensor(padded_first[row] + offset)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        pool = self._pool[layer]
        pool.flatten(0, 1).index_copy_(0, self._slots, torch.cat([key, value], 2)[0].to(pool.dtype))
        if self._unpad is None:
            (group,) = self._groups
            rows = query[0].unflatten(0, group.queries.shape)
            return _attend(pool, group, rows).reshape(query.shape)
        parts = [_attend(pool, g, query[0, g.queries]).flatten(0, 1) for g in self._groups]
        return torch.cat(parts).index_select(0, self._unpad)[None]

    def _group(self, rows: np.ndarray, queries: np.ndarray, position: np.ndarray) -> _Group:
        pages = -(-self._end[rows].max() // PAGE)
        keys = self._layout(rows[:, None], np.tile(np.arange(pages * PAGE), (len(rows), 1)))
        bias = attention_bias(self._layout(rows[:, None], position), keys, self._pool.dtype)
        return _Group(self._tensor(queries), self._tensor(self._table[rows, :pages].ravel()), bias)

    def _layout(self, row: np.ndarray, position: np.ndarray) -> Layout:
        clean_end = self._clean_end[row]
        document = np.where(position < self._end[row], row, PADDING)
        fields = document, position, np.minimum(position, clean_end), position < clean_end
        return Layout(*map(self._tensor, fields))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._pool.device)


def _attend(pool: Tensor, group: _Group, query: Tensor) -> Tensor:
    stored = pool.index_select(0, group.pages).view(len(query), -1, *pool.shape[2:])
    key, value = stored.chunk(2, 2)
    return attention(query, key, value, group.bias)


def _similar_lengths(lengths: np.ndarray) -> list[np.ndarray]:
    """Group rows by power of two, so that one long prompt does not pad every decoding row."""
    size = [int(length).bit_length() for length in lengths]
    order = sorted(range(len(size)), key=size.__getitem__)
    return [np.array(list(rows)) for _, rows in itertools.groupby(order, size.__getitem__)]
