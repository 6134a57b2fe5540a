"""Attention over the paged cache through a kernel, in C or in Triton.

A kernel reads each page where it lies, so nothing is gathered and no mask is built.
"""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from mercury.engine.kv_cache.attention_metadata import AttentionMetadata, attention_metadata
from mercury.engine.kv_cache.block_manager import BlockTable, CacheConfig, KVCache
from mercury.engine.kv_cache.gpu_plan import flash_spans, tiling_for, tilings_of
from mercury.engine.kv_cache.pass_pages import PassPages
from mercury.engine.kv_cache.quantisation import FIRST_ADDRESS, FORMATS, FP8_PAGES, PAGE, format_of
from mercury.engine.kv_cache.reference_attention import ReferenceAttention
from mercury.engine.kv_cache.spans import PassInput
from mercury.kernels import dispatch, native
from mercury.kernels.checks import require_close
from mercury.kernels.dispatch import trusted, uses_triton
from mercury.kernels.paging import Paging, Tiling
from mercury.model.attention import Attend, unmasked_attention
from mercury.model.config import ModelConfig
from mercury.model.devices import on_device

# For each of these formats, an array [pages, 2] has the full-precision slot of each page that the
# pass finishes, and the slot of its quantised copy.
PAGE_MOVES = ("fp8", "int4")


class KernelAttention:
    """Turns the metadata of one pass into the arrays that the model and the kernel read."""

    def __init__(self, cache: KVCache, metadata: AttentionMetadata, model: ModelConfig) -> None:
        self.device = cache.device
        self.precision = cache.precision
        self._cache = cache
        self._metadata = metadata
        self._model = model
        self._uses_triton = uses_triton(cache.device)
        self.tiling = tiling_for(cache, metadata, model) if self._uses_triton else Tiling()
        self._flash_spans = flash_spans(cache, metadata) if self._uses_triton else {}
        # A page that is computed whole and quantised at once has no slot, so such a pass writes
        # its keys in PyTorch.
        is_direct = not cache.quantises or all(all(span.written) for span in metadata.spans)
        self._pages = None if is_direct else PassPages(cache, metadata)
        # Any other pass is described in full by `arrays`, and so a recording of it serves again.
        self.can_be_replayed = is_direct and not self._flash_spans

    def arrays(self, rows: slice) -> dict[str, np.ndarray]:
        """Return the fields of `Layout` and of `Paging` by name, for these rows of the pass.

        If the pass finishes pages that are to be quantised, the result also has `PAGE_MOVES`.
        """
        metadata = self._metadata
        heads_per_kv_head = self._model.heads // self._model.kv_heads
        tiles, pages = [], list[int]()
        for index in metadata.sequences_in(rows):
            span = metadata.spans[index]
            # The two offsets locate the sequence's page 0 in its finished and its written pages.
            finished_offset = len(pages)
            pages += [page.slot for page in span.finished]
            written_offset = len(pages) - span.start // PAGE
            pages += metadata.written_slots[index]
            # A kernel counts one query for each row and each head that shares a head of keys.
            first = (max(metadata.query_start[index], rows.start) - rows.start) * heads_per_kv_head
            end = (min(metadata.query_start[index + 1], rows.stop) - rows.start) * heads_per_kv_head
            if index in self._flash_spans:
                first = self._flash_spans[index].rows.stop * heads_per_kv_head
            starts = range(first, end, self.tiling.rows) if self._uses_triton else [first]
            tiles += [(start, end, finished_offset, written_offset) for start in starts]
        columns = {
            "document": metadata.sequence_index[rows],
            "position": metadata.positions[rows],
            "block_start": metadata.block_start[rows],
            "slot_mapping": metadata.slot_mapping[rows],
            "visible_end": metadata.visible_end[rows],
            "tree_mask": metadata.tree_mask[rows],
            "first_unquantised_page": metadata.first_unquantised_page[rows],
        }
        table = np.array(list(columns.values()), np.int64)  # one call of NumPy for them all
        return {
            **dict(zip(columns, table, strict=True)),
            "is_clean": np.array(metadata.is_clean[rows], bool),
            "tiles": np.array(tiles, np.int64).reshape(-1, 4),
            "pages": np.array(pages, np.int64),
            "addresses": self._cache.addresses(),
            **(self._page_moves() if self._cache.quantises and self._pages is None else {}),
        }

    def _page_moves(self) -> dict[str, np.ndarray]:
        moves: dict[str, list[tuple[int, int]]] = {name: [] for name in PAGE_MOVES}
        for span, slots in zip(self._metadata.spans, self._metadata.written_slots, strict=True):
            for index in range(span.start // PAGE, len(span.finished)):
                source = slots[index - span.start // PAGE]
                moves[format_of(self.precision, index)].append((source, span.finished[index].slot))
        return {name: np.array(pairs, np.int64).reshape(-1, 2) for name, pairs in moves.items()}

    def attend(self, tensors: Mapping[str, Tensor]) -> Attend:
        """Return the model's `Attend`, given `arrays` on the device, padded or not."""
        dtype, paging = self._cache.dtype, _paging_of(tensors)
        if not self._uses_triton:
            kernels = dispatch.c_kernels()
            assert kernels is not None
            return functools.partial(kernels.paged_attention, paging, dtype)

        from mercury.kernels.paged_attention import paged_attention

        kv_heads, fp8_pages = self._model.kv_heads, FP8_PAGES.get(self.precision)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            addresses = paging.addresses[layer]
            full_precision_pages = self.write(tensors, layer, key, value)
            if full_precision_pages is not None:
                addresses = addresses.clone()
                addresses[:1].fill_(full_precision_pages.data_ptr())
            queries = query[0].to(dtype)
            out = paged_attention(
                queries, addresses, paging, kv_heads, PAGE, fp8_pages, self.tiling
            )
            for rows, is_causal in self._flash_spans.values():
                q, k, v = (x[:, rows].to(dtype) for x in (query, key, value))
                out[rows] = unmasked_attention(q, k, v, is_causal)[0]
            return out[None].to(query.dtype)

        return attend

    def write(
        self, tensors: Mapping[str, Tensor], layer: int, key: Tensor, value: Tensor
    ) -> Tensor | None:
        """Cache `key` and `value` [1, rows, kv_heads, head_width].

        If some page of the pass has no slot, the full-precision pages are a tensor of this pass
        alone, which is returned.
        """
        dtype, paging = self._cache.dtype, _paging_of(tensors)
        if not self._uses_triton:
            kernels = dispatch.c_kernels()
            assert kernels is not None
            kernels.write_cache(paging, dtype, layer, key, value)
            return None
        keys_and_values = torch.cat([key, value], 2)[0].to(dtype)
        if self._pages is not None:
            return self._pages.write(layer, keys_and_values)

        from mercury.kernels.paged_attention import write_keys

        write_keys(keys_and_values, paging.addresses[layer], paging)
        for name in PAGE_MOVES:
            if len(tensors.get(name, ())):
                _quantise_pages(name, tensors[name], paging.addresses[layer], keys_and_values)
        return None

    def attend_all(self) -> Attend:
        """Return the `Attend` of the whole pass, with no padding."""
        arrays = self.arrays(slice(0, len(self._metadata.positions)))
        return self.attend({name: on_device(x, self.device) for name, x in arrays.items()})


def _paging_of(tensors: Mapping[str, Tensor]) -> Paging:
    return Paging(*(tensors[field] for field in Paging._fields))


def _quantise_pages(name: str, moves: Tensor, addresses: Tensor, like: Tensor) -> None:
    """Quantise one layer's finished pages into the format `name`, in a way that can be recorded.

    `like` is [rows, 2 * kv_heads, head_width], in the dtype of the full-precision pool.
    """
    from mercury.kernels.paged_attention import copy_pages

    sources, destinations = moves.T.contiguous()
    pages = like.new_empty(len(moves), PAGE, *like.shape[1:])
    copy_pages(pages, addresses[:1], sources, to_pool=False)
    for index, part in enumerate(FORMATS[name].quantise(pages), FIRST_ADDRESS[name]):
        copy_pages(part, addresses[index : index + 1], destinations, to_pool=True)


def has_attention_kernel(cache: KVCache, model: ModelConfig) -> bool:
    """Return whether a kernel serves this cache. On first use it is checked against PyTorch."""
    if cache.windows or model.global_attention:  # The kernels know one kind of layer.
        return False
    variant = model.heads, model.kv_heads, model.head_width, cache.dtype, cache.precision
    in_c = (
        not cache.quantises
        and cache.dtype in native.FLOAT_DTYPES
        and model.head_width <= native.MAX_HEAD_WIDTH
        and dispatch.c_kernels_for(weight=cache.full.layers[0][0]) is not None
    )
    return trusted("paged attention", cache.device, variant, lambda: _check(cache, model), in_c)


def _check(like: KVCache, model: ModelConfig) -> None:
    """Check each form of the kernel, which on a GPU also compiles it before any pass is timed."""
    for tiling in tilings_of(like) if like.device.type == "cuda" else [Tiling()]:
        check_tiling(like, model, tiling)


def check_tiling(like: KVCache, model: ModelConfig, tiling: Tiling) -> None:
    """Compare a prompt that fills pages of every format, and then a pass over a draft alone."""
    device, dtype, generator = like.device, like.dtype, torch.Generator().manual_seed(0)
    prompt_length = PAGE * (5 if like.precision == "adaptive" else 1) + 9
    # After the prompt come two drafted tokens, a noisy block of two, and three branches.
    length = prompt_length + 7
    parents = prompt_length, prompt_length, prompt_length + 4
    pass_input = PassInput(np.arange(length), prompt_length, 2, branch_parents=parents)
    model = dataclasses.replace(
        model, layers=1, moe=None, context_length=length, sliding_window=None, global_layers=()
    )
    ours, theirs = (KVCache(model, CacheConfig(like.precision), device, dtype) for _ in range(2))
    tables = {ours: BlockTable(), theirs: BlockTable()}

    def next_pass(cache: KVCache) -> AttentionMetadata:
        span = cache.reserve(tables[cache], pass_input)
        assert span is not None
        cache.allocate()
        return attention_metadata(cache, [span])

    heads = [model.heads, model.kv_heads, model.kv_heads]
    for num_rows in (length, length - prompt_length):
        x = torch.randn(1, num_rows, sum(heads), model.head_width, generator=generator)
        x = x.to(device, dtype)
        if not uses_triton(device):
            x = x.float()  # as the activations of the C kernels are
        attention = KernelAttention(ours, next_pass(ours), model)
        attention.tiling = tiling
        kernel = attention.attend_all()
        reference = ReferenceAttention(theirs, next_pass(theirs))
        require_close(kernel(0, *x.split(heads, 2)), reference(0, *x.split(heads, 2)), dtype)
