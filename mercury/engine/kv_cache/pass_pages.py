"""Moves the keys of one pass in PyTorch: into their pages, and into and out of quantised ones."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from mercury.engine.kv_cache.attention_metadata import AttentionMetadata
from mercury.engine.kv_cache.block_manager import KVCache
from mercury.engine.kv_cache.pool import Page, Pool
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.model.devices import on_device


class PassPages:
    """The pages that one pass touches, which each layer sees as a single tensor.

    That tensor is [pages, PAGE, 2 * kv_heads, head_width]. It holds the full-precision pool, then
    the temporary pages, which have no slot in that pool, and then dequantised copies of the
    quantised pages. `table[i]` lists where the i-th sequence's finished pages are in it, and then
    its written ones.
    """

    def __init__(self, cache: KVCache, metadata: AttentionMetadata) -> None:
        self._full = cache.full
        spans = metadata.spans

        slot_mapping = np.array(metadata.slot_mapping)
        in_pool = slot_mapping < cache.full.capacity * PAGE
        self._pool_slots = self._tensor(slot_mapping[in_pool])
        self._pool_rows = self._temporary_rows = None
        if not in_pool.all():
            self._pool_rows = self._tensor(in_pool.nonzero()[0])
            self._temporary_rows = self._tensor((~in_pool).nonzero()[0])

        # For each pool, the pages that this pass fills, and where their full-precision sources are.
        sources: dict[Pool, dict[Page, int]] = defaultdict(dict)
        for span, slots in zip(spans, metadata.written_slots, strict=True):
            for page, slot in zip(span.finished[span.start // PAGE :], slots, strict=False):
                sources[page.pool][page] = slot
        self._to_quantise = [
            (pool, pool.slots(list(slots)), self._tensor(list(slots.values())))
            for pool, slots in sources.items()
        ]

        num_pages = cache.full.capacity + int((~in_pool).sum()) // PAGE
        index_of: dict[Page, int] = {}
        self._to_dequantise = []
        for pool in cache.pools.values():
            # A page that several sequences share is dequantised once.
            pages = list({p: None for span in spans for p in span.finished if p.pool is pool})
            if pages and pool is not cache.full:
                index_of.update(zip(pages, range(num_pages, num_pages + len(pages)), strict=True))
                num_pages += len(pages)
                self._to_dequantise.append((pool, pool.slots(pages)))
        width = max(len(span.finished) + len(span.written) for span in spans)
        self.table = np.zeros((len(spans), width), np.int64)
        for row, span, slots in zip(self.table, spans, metadata.written_slots, strict=True):
            entries = [index_of.get(page, page.slot) for page in span.finished] + slots
            row[: len(entries)] = entries

    def write(self, layer: int, keys_and_values: Tensor) -> Tensor:
        """Store [rows, 2 * kv_heads, head_width], and quantise the pages that are now finished.

        Return the full-precision pool followed by the temporary pages.
        """
        (pages,) = self._full.layers[layer]
        new = keys_and_values.to(pages.dtype)
        for_pool = new if self._pool_rows is None else new[self._pool_rows]
        pages.flatten(0, 1).index_copy_(0, self._pool_slots, for_pool)
        if self._temporary_rows is not None:
            pages = torch.cat([pages, new[self._temporary_rows].unflatten(0, (-1, PAGE))])
        for pool, slots, sources in self._to_quantise:
            pool.write(layer, slots, pages[sources])
        return pages

    def write_and_read(self, layer: int, keys_and_values: Tensor) -> Tensor:
        """Call `write`, and return the whole tensor that `table` indexes."""
        pages = self.write(layer, keys_and_values)
        if not self._to_dequantise:
            return pages
        return torch.cat([pages, *(pool.read(layer, slots) for pool, slots in self._to_dequantise)])

    def _tensor(self, indices: np.ndarray | list[int]) -> Tensor:
        return on_device(np.asarray(indices), self._full.device)
