"""The pages of one pass: each layer writes its keys, packs what is finished, and reads all back."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from mercury.engine.kv_cache.block_manager import KVCache, Span
from mercury.engine.kv_cache.pool import Page, Pool
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.model.devices import on_device


class PassPages:
    """`table[row]` indexes what `update` returns: the row's finished pages, then its written ones.

    That is the full-precision pool, then the pages that have no slot there, then the packed ones.
    """

    def __init__(self, cache: KVCache, spans: list[Span]) -> None:
        self._full = cache.full
        size = cache.full.capacity
        written, targets = [], []
        packing: dict[Pool, list[tuple[Page, int]]] = defaultdict(list)
        for span in spans:
            first, own = span.start // PAGE, []
            for page in span.written:
                own.append(size if page is None else page.slot)
                size += page is None
            position = np.arange(span.start, span.stop)
            targets.append(np.array(own)[position // PAGE - first] * PAGE + position % PAGE)
            written.append(own)
            for page, source in zip(span.finished[first:], own, strict=False):
                packing[page.pool].append((page, source))

        target = np.concatenate(targets)
        has_slot = target < cache.full.capacity * PAGE
        self._targets = self._tensor(target[has_slot])
        self._sources = None
        if not has_slot.all():
            self._sources = (
                self._tensor(has_slot.nonzero()[0]),
                self._tensor((~has_slot).nonzero()[0]),
            )
        self._packing = [
            (pool, pool.slots([page for page, _ in pairs]), self._tensor([at for _, at in pairs]))
            for pool, pairs in packing.items()
        ]

        place: dict[Page, int] = {}
        self._unpacking = []
        for pool in cache.pools.values():
            if pool is not cache.full:  # a shared page is unpacked once
                pages = list({p: None for span in spans for p in span.finished if p.pool is pool})
                place.update(zip(pages, range(size, size + len(pages)), strict=True))
                size += len(pages)
                self._unpacking += [(pool, pool.slots(pages))] if pages else []
        width = max(len(span.finished) + len(span.written) for span in spans)
        self.table = np.zeros((len(spans), width), np.int64)
        for row, span, own in zip(self.table, spans, written, strict=True):
            entries = [place.get(page, page.slot) for page in span.finished] + own
            row[: len(entries)] = entries

    def update(self, layer: int, fed: Tensor) -> Tensor:
        """Store `fed` [T, 2 * kv_heads, D]. Returns [pages, PAGE, 2 * kv_heads, D]."""
        pages = self.write(layer, fed)
        if not self._unpacking:
            return pages
        return torch.cat([pages, *(pool.read(layer, slots) for pool, slots in self._unpacking)])

    def write(self, layer: int, fed: Tensor) -> Tensor:
        """As `update`, without the packed pages."""
        (pages,) = self._full.layers[layer]
        fed = fed.to(pages.dtype)
        kept = fed if self._sources is None else fed[self._sources[0]]
        pages.flatten(0, 1).index_copy_(0, self._targets, kept)
        if self._sources is not None:
            pages = torch.cat([pages, fed[self._sources[1]].unflatten(0, (-1, PAGE))])
        for pool, slots, sources in self._packing:
            pool.write(layer, slots, pages[sources])
        return pages

    def _tensor(self, indices: np.ndarray | list[int]) -> Tensor:
        return on_device(np.asarray(indices), self._full.device)
