"""One forward pass over the running sequences, by whichever path suits the device."""

import weakref

import numpy as np
import torch
from torch import Tensor

from mercury.cache.attention import CachedAttention
from mercury.cache.direct import DirectPass, reads_directly
from mercury.cache.tables import KVCache, Span
from mercury.kernels.dispatch import has_kernels
from mercury.model.attention import Layout
from mercury.model.placement import on_device
from mercury.model.transformer import Transformer
from mercury.sampling.graphs import Graphs, bucket, padded

_MOST_RECORDED_TOKENS = 2048  # a larger pass keeps a GPU busy anyway
_LEAST_PAGES = 1024  # listed, so that growing sequences keep their bucket

_GRAPHS: weakref.WeakKeyDictionary[Transformer, tuple[object, Graphs]] = weakref.WeakKeyDictionary()


def graphs_of(model: Transformer) -> Graphs | None:
    """They hold the weights' addresses, so they are dropped if those have moved."""
    # Experts' products wait for the host on most devices, which a graph cannot.
    if not has_kernels(model.head.device) or model.config.moe:
        return None
    weights = [(x.data_ptr(), x.dtype) for x in model.state_dict().values()]
    if model not in _GRAPHS or _GRAPHS[model][0] != weights:
        _GRAPHS[model] = weights, Graphs(model.head.device)
    return _GRAPHS[model][1]


def run_pass(
    model: Transformer,
    graphs: Graphs | None,
    cache: KVCache,
    spans: list[Span],
    tokens: np.ndarray,
    select: np.ndarray,
    sigma: np.ndarray | None,
) -> Tensor:
    """The hidden states at `select`, of the spans' `tokens` laid end to end."""
    device, timed = cache.full.device, sigma is not None
    if torch.is_autocast_enabled(device.type) or not reads_directly(cache, model.config):
        attend = CachedAttention(cache, spans)
        row, chosen = on_device(tokens[None], device), on_device(select, device)
        levels = None if sigma is None else on_device(sigma[None], device)
        return model(row, attend.layout, levels, chosen, attend)

    def work(*tensors: Tensor) -> Tensor:
        row, levels, *layout = (x[None] for x in tensors[:6])
        attend = direct.attend(*tensors[6:-1])
        return model(row, Layout(*layout), levels if timed else None, tensors[-1], attend)

    direct = DirectPass(cache, spans, model.config)
    target, limit, boundary, tiles, pages, addresses = direct.arrays()
    own = [tokens, np.zeros(len(tokens)) if sigma is None else sigma, *direct.placement.fields]
    if graphs is None or not direct.repeatable or len(tokens) > _MOST_RECORDED_TOKENS:
        arrays = *own, target, limit, boundary, tiles, pages, addresses, select
        return work(*(on_device(array, device) for array in arrays))
    size = bucket(len(tokens))
    fixed = [
        *(padded(array, size) for array in own),
        *(padded(target, size, -1), padded(limit, size), padded(boundary, size)),
        padded(tiles, bucket(len(tiles))),
        padded(pages, 1 << (max(len(pages), _LEAST_PAGES) - 1).bit_length()),
        addresses,
        padded(select, size // 2 if 2 * len(select) <= size else size),
    ]
    return graphs.run(work, cache.precision, fixed)[: len(select)]
