"""Attention for one pass, whose sequences lie end to end in a single unpadded row.

A token reads the pages before its block's own from their packed form, even in the pass that packs
them. So what it sees does not depend on how its sequence was cut into passes.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.engine.kv_cache.block_manager import KVCache, Span
from mercury.engine.kv_cache.pages import PassPages
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.model.attention import PADDING, Layout, as_bias, attention, visible
from mercury.model.devices import on_device


class _Group(NamedTuple):
    """Sequences that attend in one call, padded to the longest."""

    queries: Tensor  # [R, Tq], indices into the pass's tokens
    pages: Tensor  # [R * pages]
    bias: Tensor  # [R, 1, Tq, Tk]


class Placement:
    """Where the tokens of a pass belong. `row` and `position` have an entry for each."""

    def __init__(self, spans: list[Span]) -> None:
        self.start, stop, clean_end, self.end, self._block = np.array([s[:5] for s in spans]).T
        self._clean_end = clean_end * (self._block > 0)
        self.fed = stop - self.start
        self.first = self.fed.cumsum() - self.fed  # where each sequence begins among the tokens
        self.row = np.repeat(np.arange(len(spans)), self.fed)
        self.position = np.arange(len(self.row)) + (self.start - self.first)[self.row]

    def fields_at(self, row: np.ndarray, position: np.ndarray) -> list[np.ndarray]:
        """Those of a `Layout`."""
        size, clean_end = np.maximum(self._block[row], 1), self._clean_end[row]
        block = np.where(position < clean_end, position - position % size, clean_end)
        document = np.where(position < self.end[row], row, PADDING)
        return [document, position, block, position < clean_end]

    def own_page(self) -> np.ndarray:
        _, _, block, _ = self.fields_at(self.row, self.position)
        return np.maximum(block, self.start[self.row]) // PAGE


class CachedAttention:
    def __init__(self, cache: KVCache, spans: list[Span]) -> None:
        self._cache, self._pages = cache, PassPages(cache, spans)
        self._place = place = Placement(spans)
        self._finished = np.array([len(span.finished) for span in spans])
        fed, first, row = place.fed, place.first, place.row
        self.layout = self._layout(row[None], place.position[None])

        self._own_page = place.own_page() if cache.packs else None
        self._groups: list[_Group] = []
        padded_first, padded_size = np.empty_like(first), 0
        for rows in _similar_lengths(fed, place.end):
            width = fed[rows].max()
            queries = first[rows, None] + np.minimum(np.arange(width), fed[rows, None] - 1)
            self._groups.append(self._group(rows, queries))
            padded_first[rows] = padded_size + np.arange(len(rows)) * width
            padded_size += queries.size
        is_grid = len(self._groups) == 1 and padded_size == len(row)
        padded = np.arange(len(row)) + (padded_first - first)[row]
        self._unpad = None if is_grid else self._tensor(padded)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        pages = self._pages.update(layer, torch.cat([key, value], 2)[0])
        if self._unpad is None:
            (group,) = self._groups
            rows = query[0].unflatten(0, group.queries.shape)
            return _attend(pages, group, rows).reshape(query.shape)
        parts = [_attend(pages, g, query[0, g.queries]).flatten(0, 1) for g in self._groups]
        return torch.cat(parts).index_select(0, self._unpad)[None]

    def _group(self, rows: np.ndarray, queries: np.ndarray) -> _Group:
        """A row's keys are its finished pages and then its written ones, which may overlap."""
        row, place = rows[:, None], self._place
        finished = self._finished[row] * PAGE
        overlap = finished - place.start[row] // PAGE * PAGE
        column = np.arange((place.end[row] + overlap).max())
        is_finished = column < finished
        key_position = column - overlap * ~is_finished
        asking = self._layout(row, place.position[queries])
        seen = visible(asking, self._layout(row, key_position))
        if self._own_page is not None:
            own_page = self._tensor(self._own_page[queries])
            earlier = self._tensor(key_position // PAGE)[:, None] < own_page[..., None]
            seen &= earlier == self._tensor(is_finished)[:, None]
        pages = self._pages.table[rows, : column[-1] // PAGE + 1].ravel()
        bias = as_bias(seen, self._cache.full.dtype)
        return _Group(self._tensor(queries), self._tensor(pages), bias)

    def _layout(self, row: np.ndarray, position: np.ndarray) -> Layout:
        return Layout(*map(self._tensor, self._place.fields_at(row, position)))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return on_device(array, self._cache.full.device)


def _attend(pages: Tensor, group: _Group, query: Tensor) -> Tensor:
    stored = pages.index_select(0, group.pages).view(len(query), -1, *pages.shape[2:])
    key, value = stored[:, : group.bias.shape[-1]].chunk(2, 2)
    return attention(query.to(key.dtype), key, value, group.bias).to(query.dtype)


def _similar_lengths(fed: np.ndarray, seen: np.ndarray) -> list[np.ndarray]:
    """Group rows by power of two, so that one long sequence does not pad every other."""
    size = [
        (int(a).bit_length(), int(b // 1024).bit_length()) for a, b in zip(fed, seen, strict=True)
    ]
    order = sorted(range(len(size)), key=size.__getitem__)
    return [np.array(list(rows)) for _, rows in itertools.groupby(order, size.__getitem__)]
