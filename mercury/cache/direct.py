"""Attention for one pass through a kernel, which gathers nothing and builds no mask."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from mercury.cache.attention import CachedAttention, Placement
from mercury.cache.formats import FP8_PAGES, PAGE
from mercury.cache.pages import PassPages
from mercury.cache.tables import CacheConfig, Feed, KVCache, Span, Table
from mercury.kernels import native
from mercury.kernels.dispatch import has_kernels, require_close, trusted
from mercury.kernels.paging import ROWS, Paging
from mercury.model.attention import Attend
from mercury.model.config import ModelConfig
from mercury.model.placement import on_device

_PARTS = {"full": 1, "fp8": 3, "int4": 5}  # tensors of each format, in the kernel's order


class DirectPass:
    def __init__(self, cache: KVCache, spans: list[Span], model: ModelConfig) -> None:
        self._cache, self._spans, self._model = cache, spans, model
        self._pages, self.placement = PassPages(cache, spans), Placement(spans)
        # Then all that the pass does follows from `arrays`, whatever cache and spans they are from.
        self.repeatable = not self._pages.packs_now

    def arrays(self) -> list[np.ndarray]:
        """The fields of `Paging`."""
        place, group = self.placement, self._model.heads // self._model.kv_heads
        tiles, pages = [], list[int]()
        for span, first, table in zip(self._spans, place.first, self._pages.table, strict=True):
            packed, done = len(pages), len(span.finished)
            pages += [page.slot for page in span.finished]
            listed = len(pages) - span.start // PAGE
            pages += table[done : done + len(span.written)].tolist()
            end = (first + span.stop - span.start) * group
            tiles += [(row, end, packed, listed) for row in range(first * group, end, ROWS)]
        boundary = place.own_page() * self._cache.packs
        fields = self._pages.targets, place.limit(), boundary, tiles, pages, self._addresses()
        return [np.array(field, np.int64) for field in fields]

    def _addresses(self) -> list[list[int]]:
        pools = self._cache.pools
        return [
            [
                pools[name].layers[layer][part].data_ptr() if name in pools else 0
                for name, parts in _PARTS.items()
                for part in range(parts)
            ]
            for layer in range(self._model.layers)
        ]

    def attend(self, *tensors: Tensor) -> Attend:
        """From `arrays` on the device, which may be padded if the pass is `repeatable`."""
        paging = Paging(*tensors)
        if not has_kernels(self._cache.full.device):
            return native.paged_attention(paging)

        from mercury.kernels.paged_attention import paged_attention, write_keys

        shape = self._model.kv_heads, PAGE, FP8_PAGES.get(self._cache.precision)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            fed, own = torch.cat([key, value], 2)[0], paging.addresses[layer]
            if self.repeatable:
                write_keys(fed, own, paging)
            else:  # some pages have no slot, and lie in a tensor of this pass's own
                pages = self._pages.write(layer, fed)
                own[:1].fill_(pages.data_ptr())
            return paged_attention(query[0], own, paging, *shape)[None]

        return attend


def reads_directly(cache: KVCache, model: ModelConfig) -> bool:
    device, dtype = cache.full.device, cache.full.dtype
    variant = model.heads, model.kv_heads, model.head_width, dtype, cache.precision
    in_c = not cache.packs and model.head_width % 4 == 0 and native.serves(cache.full.layers[0][0])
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
        direct = DirectPass(ours, spans[ours], model)
        attend = direct.attend(*(on_device(array, device) for array in direct.arrays()))
        reference = CachedAttention(theirs, spans[theirs])
        require_close(attend(0, *x.split(heads, 2)), reference(0, *x.split(heads, 2)), dtype)
