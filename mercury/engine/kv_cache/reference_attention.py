"""Attention over the paged cache in plain PyTorch. It is the reference for the kernels.

Each layer gathers every sequence's pages into a padded batch, and calls PyTorch's attention with a
mask. This runs on any device, and is used wherever no kernel is.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.engine.kv_cache.attention_metadata import AttentionMetadata
from mercury.engine.kv_cache.block_manager import KVCache
from mercury.engine.kv_cache.pass_pages import PassPages
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.engine.kv_cache.window_attention import WindowAttention
from mercury.kernels.paging import TREE_BITS
from mercury.model.attention import Layout, as_bias, attention
from mercury.model.devices import on_device


class _Group(NamedTuple):
    """S sequences that attend in one call, padded to the longest."""

    query_rows: Tensor  # [S, queries]: rows of the pass
    pages: Tensor  # [S * pages]: indices into the tensor of `PassPages`
    bias: Tensor  # [S, 1, queries, keys]


class ReferenceAttention:
    """The `Attend` of one pass. The model takes it together with its `layout`."""

    def __init__(self, cache: KVCache, metadata: AttentionMetadata) -> None:
        self._cache = cache
        self._metadata = metadata
        self._pages = PassPages(cache, metadata)
        self._windows = WindowAttention(cache.windows, metadata) if cache.windows else None
        self.layout = Layout(
            document=self._tensor(np.array([metadata.sequence_index])),
            position=self._tensor(np.array([metadata.positions])),
            block_start=self._tensor(np.array([metadata.block_start])),
            is_clean=self._tensor(np.array([metadata.is_clean])),
        )

        first_row, num_rows = np.array(metadata.query_start[:-1]), np.diff(metadata.query_start)
        self._groups: list[_Group] = []
        padded_first_row, num_padded_rows = np.empty_like(first_row), 0
        for sequences in _of_similar_length(metadata):
            width = num_rows[sequences].max()
            # A shorter sequence is padded with copies of its last row.
            offsets = np.minimum(np.arange(width), num_rows[sequences, None] - 1)
            self._groups.append(self._group(sequences, first_row[sequences, None] + offsets))
            padded_first_row[sequences] = num_padded_rows + np.arange(len(sequences)) * width
            num_padded_rows += offsets.size
        # Where each row of the pass is among the groups' padded rows, unless those are the same.
        self._padded_rows = None
        if len(self._groups) > 1 or num_padded_rows > len(metadata.positions):
            shift = (padded_first_row - first_row).repeat(num_rows)
            self._padded_rows = self._tensor(np.arange(len(shift)) + shift)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Cache `key` and `value`, and attend. Each tensor is [1, rows, heads, head_width]."""
        pool_layer = self._cache.pool_layer.get(layer)
        if pool_layer is None:
            assert self._windows is not None
            return self._windows(layer, query, key, value)
        pages = self._pages.write_and_read(pool_layer, torch.cat([key, value], 2)[0])
        if self._padded_rows is None:
            (group,) = self._groups
            queries = query[0].unflatten(0, group.query_rows.shape)
            return _attend(pages, group, queries).reshape(query.shape)
        parts = [_attend(pages, g, query[0, g.query_rows]).flatten(0, 1) for g in self._groups]
        return torch.cat(parts).index_select(0, self._padded_rows)[None]

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Cache `key` and `value`, and attend to nothing."""
        self._pages.write(self._cache.pool_layer[layer], torch.cat([key, value], 2)[0])

    def _group(self, sequences: np.ndarray, query_rows: np.ndarray) -> _Group:
        """Return the pages and the mask of some sequences.

        A sequence's keys are its finished pages followed by its written ones. A page that this
        pass quantises is in both lists, and each query sees exactly one of the two copies.
        """
        metadata = self._metadata
        spans = [metadata.spans[index] for index in sequences]
        finished_keys = np.array([[len(span.finished) * PAGE] for span in spans])
        repeated_keys = finished_keys - np.array([[span.start // PAGE * PAGE] for span in spans])
        context_lengths = np.array([[span.num_visible_tokens] for span in spans])
        column = np.arange((context_lengths + repeated_keys).max())
        is_finished = column < finished_keys
        key_position = self._tensor(np.where(is_finished, column, column - repeated_keys))[:, None]

        visible_end = self._tensor(np.array(metadata.visible_end)[query_rows])[..., None]
        is_visible = key_position < visible_end
        if any(span.branch_parents for span in spans):
            tree_mask = self._tensor(np.array(metadata.tree_mask)[query_rows])[..., None]
            bit = (key_position - visible_end).clamp(0, TREE_BITS)
            is_visible |= (tree_mask >> bit & 1).bool()
        if self._cache.quantises:
            first_unquantised = self._tensor(np.array(metadata.first_unquantised_page)[query_rows])
            reads_quantised = key_position // PAGE < first_unquantised[..., None]
            is_visible &= reads_quantised == self._tensor(is_finished)[:, None]
        pages = self._pages.table[sequences, : column[-1] // PAGE + 1].ravel()
        bias = as_bias(is_visible, self._cache.dtype)
        return _Group(self._tensor(query_rows), self._tensor(pages), bias)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return on_device(array, self._cache.device)


def _attend(pages: Tensor, group: _Group, query: Tensor) -> Tensor:
    """Return the attention output [S, queries, heads, head_width] for `query` of that shape."""
    gathered = pages.index_select(0, group.pages).view(len(query), -1, *pages.shape[2:])
    key, value = gathered[:, : group.bias.shape[-1]].chunk(2, 2)
    return attention(query.to(key.dtype), key, value, group.bias).to(query.dtype)


def _of_similar_length(metadata: AttentionMetadata) -> list[np.ndarray]:
    """Group the sequences by powers of two, so that a long one does not pad all the others."""
    sizes = [
        ((span.stop - span.start).bit_length(), (span.num_visible_tokens // 1024).bit_length())
        for span in metadata.spans
    ]
    order = sorted(range(len(sizes)), key=sizes.__getitem__)
    return [np.array(list(group)) for _, group in itertools.groupby(order, sizes.__getitem__)]
