"""Attention for the layers that have a sliding window, in plain PyTorch. No kernel does this."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.engine.kv_cache.attention_metadata import AttentionMetadata
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.engine.kv_cache.windows import WindowPages, Windows
from mercury.kernels.paging import TREE_BITS
from mercury.model.attention import as_bias, attention
from mercury.model.devices import on_device

_QUERIES_AT_ONCE = 1024  # A long prompt is cut into tiles, so its masks grow only linearly.


class _Tile(NamedTuple):
    """Consecutive rows of one sequence. Their keys are cached ones, followed by the pass's."""

    rows: slice
    cached_slots: Tensor
    key_rows: slice
    biases: dict[int, Tensor]  # [1, 1, rows, keys] for each size of window


class WindowAttention:
    """Attends within the windows, for one pass."""

    def __init__(self, windows: Windows, metadata: AttentionMetadata) -> None:
        self._windows = windows
        self._metadata = metadata
        self._pool_layer = {layer: index for index, layer in enumerate(windows.sizes)}
        self._tiles: list[_Tile] = []
        stored_rows, slots = [], []
        for index, span in enumerate(metadata.spans):
            first_row, end_row = metadata.query_start[index : index + 2]
            for start in range(first_row, end_row, _QUERIES_AT_ONCE):
                rows = slice(start, min(start + _QUERIES_AT_ONCE, end_row))
                self._tiles.append(self._tile(index, rows))
            kept = [x for x in range(span.start, span.stop) if x // PAGE in span.window_pages]
            stored_rows += [first_row + position - span.start for position in kept]
            slots += _slots(span.window_pages, kept)
        self._stored_rows, self._slots = self._indices(stored_rows), self._indices(slots)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Cache `key` and `value`, and attend. Each tensor is [1, rows, heads, head_width]."""
        cached, new = self._write(layer, key, value)
        parts = []
        for tile in self._tiles:
            keys = torch.cat([cached.index_select(0, tile.cached_slots), new[tile.key_rows]])
            bias = tile.biases[self._windows.sizes[layer]]
            tile_key, tile_value = keys[None].chunk(2, 2)
            parts.append(attention(query[:, tile.rows].to(new.dtype), tile_key, tile_value, bias))
        return torch.cat(parts, 1).to(query.dtype)

    def _write(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Cache what later passes need. Return the keys and values of the pool and of the pass."""
        (pages,) = self._windows.pool.layers[self._pool_layer[layer]]
        cached, new = pages.flatten(0, 1), torch.cat([key, value], 2)[0].to(pages.dtype)
        cached.index_copy_(0, self._slots, new.index_select(0, self._stored_rows))
        return cached, new

    def _tile(self, index: int, rows: slice) -> _Tile:
        metadata, pool = self._metadata, self._windows.pool
        span, first_row = metadata.spans[index], metadata.query_start[index]
        block_start, visible_end, tree_mask = (
            np.array(column[rows])[:, None]
            for column in (metadata.block_start, metadata.visible_end, metadata.tree_mask)
        )
        # A key is stored at its position, unless it belongs to a branch of a draft tree.
        first = max(int(block_start.min()) - self._windows.reach, 0)
        end = max(int(visible_end.max()), span.start + rows.stop - first_row)
        stored_at = np.arange(first, end)
        cached = range(first, span.start)
        shift = first_row - span.start
        key_rows = slice(max(first, span.start) + shift, end + shift)
        position = np.array([*cached, *metadata.positions[key_rows]])

        bit = stored_at - visible_end
        is_visible = (bit < 0) | (tree_mask >> bit.clip(0, TREE_BITS) & 1).astype(bool)
        biases = {}
        for size in set(self._windows.sizes.values()):
            mask = is_visible & (position > block_start - size)
            biases[size] = as_bias(on_device(mask[None], pool.device), pool.dtype)
        return _Tile(rows, self._indices(_slots(span.window_pages, cached)), key_rows, biases)

    def _indices(self, indices: list[int]) -> Tensor:
        return on_device(np.array(indices, np.int64), self._windows.pool.device)


def _slots(pages: WindowPages, positions: range | list[int]) -> list[int]:
    return [pages[position // PAGE].slot * PAGE + position % PAGE for position in positions]
