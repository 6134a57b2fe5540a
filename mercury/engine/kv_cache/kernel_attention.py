"""Attention for one pass through a kernel, which gathers nothing and builds no mask."""

import dataclasses
import functools

import numpy as np
import torch
from torch import Tensor

from mercury.engine.kv_cache.block_manager import CacheConfig, Feed, KVCache, Span, Table
from mercury.engine.kv_cache.pages import PassPages
from mercury.engine.kv_cache.quantisation import FP8_PAGES, PAGE
from mercury.engine.kv_cache.reference_attention import CachedAttention
from mercury.kernels import native
from mercury.kernels.dispatch import has_kernels, require_close, trusted
from mercury.kernels.paging import ROWS, Paging
from mercury.model.attention import Attend
from mercury.model.config import ModelConfig
from mercury.model.devices import on_device


class DirectPass:
    """The tables that tell an attention kernel, and the model, where a pass's tokens belong."""

    def __init__(self, cache: KVCache, spans: list[Span], model: ModelConfig) -> None:
        self._cache, self._spans, self._model = cache, spans, model
        self._in_triton = has_kernels(cache.full.device)
        # Only a pass that packs a page needs more than its tables.
        packs_now = cache.packs and any(len(s.finished) > s.start // PAGE for s in spans)
        self._pages = PassPages(cache, spans) if packs_now else None
        # Then all that the pass does follows from `arrays`, whatever cache and spans they are from.
        self.repeatable = not packs_now

    def arrays(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The fields of a `Layout`, and those of `Paging`.

        They are built as lists. Between two passes the processor's caches are cold, and each
        NumPy function that runs then costs more than a whole list for a few tokens.
        """
        group, packs = self._model.heads // self._model.kv_heads, self._cache.packs
        per_token: list[list[int]] = [[] for _ in range(7)]
        document, position, block, clean, target, limit, boundary = per_token
        tiles, pages = [], list[int]()
        for index, span in enumerate(self._spans):
            first_row, fed = len(position) * group, range(span.start, span.stop)
            first_packed = len(pages)
            pages += [page.slot for page in span.finished]
            listed = len(pages) - span.start // PAGE
            pages += self._written_slots(index)
            end_row = first_row + len(fed) * group
            starts = range(first_row, end_row, ROWS) if self._in_triton else [first_row]
            tiles += [(row, end_row, first_packed, listed) for row in starts]

            size, clean_end = span.block, span.clean_end if span.block else 0
            clean_blocks = [at - at % size for at in range(span.start, min(span.stop, clean_end))]
            noisy = len(fed) - len(clean_blocks)
            blocks = clean_blocks + [clean_end] * noisy
            document += [index] * len(fed)
            position += fed
            block += blocks
            clean += [True] * len(clean_blocks) + [False] * noisy
            target += [pages[listed + at // PAGE] * PAGE + at % PAGE for at in fed]
            limit += [min(start + size, clean_end) for start in clean_blocks] + [span.end] * noisy
            boundary += [max(x, span.start) // PAGE for x in blocks] if packs else [0] * len(fed)
        columns = np.array(per_token, np.int64)
        layout = [columns[0], columns[1], columns[2], np.array(clean, bool)]
        tables = np.array(tiles, np.int64), np.array(pages, np.int64), self._cache.addresses()
        return layout, [columns[4], columns[5], columns[6], *tables]

    def _written_slots(self, index: int) -> list[int]:
        span = self._spans[index]
        if self._pages is None:
            return [page.slot for page in span.written if page is not None]
        first = len(span.finished)
        return self._pages.table[index, first : first + len(span.written)].tolist()

    def attend(self, *tensors: Tensor) -> Attend:
        """From `arrays` on the device, which may be padded if the pass is `repeatable`."""
        paging, dtype = Paging(*tensors), self._cache.full.dtype
        if not self._in_triton:
            kernels = native.kernels()
            assert kernels is not None
            return functools.partial(kernels.paged_attention, paging, dtype)

        from mercury.kernels.paged_attention import paged_attention, write_keys

        shape = self._model.kv_heads, PAGE, FP8_PAGES.get(self._cache.precision)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            fed, own = torch.cat([key, value], 2)[0].to(dtype), paging.addresses[layer]
            if self._pages is None:
                write_keys(fed, own, paging)
            else:  # some pages have no slot, and lie in a tensor of this pass's own
                pages = self._pages.write(layer, fed)
                own = own.clone()
                own[:1].fill_(pages.data_ptr())
            return paged_attention(query[0].to(dtype), own, paging, *shape)[None].to(query.dtype)

        return attend


def reads_directly(cache: KVCache, model: ModelConfig) -> bool:
    device, dtype = cache.full.device, cache.full.dtype
    variant = model.heads, model.kv_heads, model.head_width, dtype, cache.precision
    in_c = (
        not cache.packs
        and dtype in native.FLOAT_DTYPES
        and model.head_width <= native.MAX_HEAD_WIDTH
        and native.kernels_for(weight=cache.full.layers[0][0]) is not None
    )
    return trusted("paged attention", device, variant, lambda: _check(cache, model), in_c)


def _check(like: KVCache, model: ModelConfig) -> None:
    """A prompt that fills pages of every format, and then a block alone."""
    device, dtype, generator = like.full.device, like.full.dtype, torch.Generator().manual_seed(0)
    clean = PAGE * (5 if like.precision == "adaptive" else 1) + 9
    model = dataclasses.replace(model, layers=1, moe=None, context_length=clean + 7)
    ours, theirs = (KVCache(model, CacheConfig(like.precision), device, dtype) for _ in range(2))
    tables = {ours: Table(), theirs: Table()}
    for fed in (clean + 7, 7):
        feed = Feed(np.arange(clean + 7), clean)
        spans = {cache: list(filter(None, [cache.reserve(x, feed)])) for cache, x in tables.items()}
        for cache in tables:
            cache.place()
        heads = [model.heads, model.kv_heads, model.kv_heads]
        x = torch.randn(1, fed, sum(heads), model.head_width, generator=generator).to(device, dtype)
        if not has_kernels(device):
            x = x.float()  # as the C kernels' activations are
        direct = DirectPass(ours, spans[ours], model)
        attend = direct.attend(*(on_device(array, device) for array in direct.arrays()[1]))
        reference = CachedAttention(theirs, spans[theirs])
        require_close(attend(0, *x.split(heads, 2)), reference(0, *x.split(heads, 2)), dtype)
