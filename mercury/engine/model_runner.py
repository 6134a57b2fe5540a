"""One forward pass over the running sequences, by whichever path suits the device."""

import itertools
import weakref

import numpy as np
import torch
from torch import Tensor

from mercury.engine.graphs import CpuGraphs, CudaGraphs, Graphs, Input, bucket
from mercury.engine.kv_cache.block_manager import KVCache, Span
from mercury.engine.kv_cache.chunking import in_slices
from mercury.engine.kv_cache.kernel_attention import DirectPass, reads_directly
from mercury.engine.kv_cache.reference_attention import CachedAttention
from mercury.kernels import native
from mercury.kernels.dispatch import has_kernels
from mercury.model.attention import Layout
from mercury.model.devices import on_device
from mercury.model.rope import frequencies
from mercury.model.transformer import Transformer

# The list of pages is padded to at least this, so that a growing sequence keeps its bucket.
_LEAST_PAGES = 1024

_GRAPHS: weakref.WeakKeyDictionary[Transformer, tuple[object, Graphs]] = weakref.WeakKeyDictionary()


def graphs_of(model: Transformer) -> Graphs | None:
    """The model's recordings. They hold the weights' addresses, so new ones follow any move."""
    if not isinstance(model, Transformer) or any(map(_has_hooks, model.modules())):
        return None  # a replay would skip the Python of a stand-in or a hook
    kernels = None
    if has_kernels(model.device):
        if model.config.moe:  # experts' products wait for the host on most GPUs
            return None
    elif model.device.type != "cpu" or (kernels := native.kernels()) is None:
        return None
    frequencies(model.config, model.device)  # now, or the first recording would compute them
    tensors = map(native.storage_of, itertools.chain(model.parameters(), model.buffers()))
    recorded_for = kernels, [(tensor.data_ptr(), tensor.dtype) for tensor in tensors]
    if model not in _GRAPHS or _GRAPHS[model][0] != recorded_for:
        _GRAPHS[model] = recorded_for, CpuGraphs(kernels) if kernels else CudaGraphs(model.device)
    return _GRAPHS[model][1]


def _has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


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
    device = cache.full.device
    if torch.is_autocast_enabled(device.type) or not reads_directly(cache, model.config):
        attend = CachedAttention(cache, spans)
        row, chosen = on_device(tokens[None], device), on_device(select, device)
        levels = None if sigma is None else on_device(sigma[None], device)
        return model(row, attend.layout, levels, chosen, attend)
    if not isinstance(graphs, CpuGraphs) or len(tokens) <= graphs.max_tokens:
        return _run_directly(model, graphs, cache, spans, tokens, select, sigma)

    # On a CPU a long pass is no slower in slices, and its activations then take little memory.
    parts, places, start = [], [], 0
    for part in in_slices(spans, graphs.max_tokens):
        stop = start + sum(span.stop - span.start for span in part)
        places.append(np.flatnonzero((start <= select) & (select < stop)))
        levels_of_part = None if sigma is None else sigma[start:stop]
        inputs = tokens[start:stop], select[places[-1]] - start, levels_of_part
        parts.append(_run_directly(model, graphs, cache, part, *inputs))
        start = stop
    return torch.cat(parts)[torch.from_numpy(np.concatenate(places).argsort())]


def _run_directly(
    model: Transformer,
    graphs: Graphs | None,
    cache: KVCache,
    spans: list[Span],
    tokens: np.ndarray,
    select: np.ndarray,
    sigma: np.ndarray | None,
) -> Tensor:
    """As `run_pass`, through an attention kernel, and as a replay where that is possible."""

    def work(*tensors: Tensor) -> Tensor:
        row, *others = (x[None] for x in tensors[: len(per_token)])
        levels = None if sigma is None else others.pop()
        attend = direct.attend(*tensors[len(per_token) : -1])
        return model(row, Layout(*others), levels, tensors[-1], attend)

    direct = DirectPass(cache, spans, model.config)
    layout, (target, limit, boundary, tiles, pages, addresses) = direct.arrays()
    per_token = [tokens, *layout] if sigma is None else [tokens, *layout, sigma]
    if graphs is None or not direct.repeatable or len(tokens) > graphs.max_tokens:
        arrays = *per_token, target, limit, boundary, tiles, pages, addresses, select
        return work(*(on_device(array, cache.full.device) for array in arrays))
    size = bucket(len(tokens))
    selected = size // 2 if 2 * max(len(select), 1) <= size else size
    inputs = [
        *[Input(array, size) for array in per_token],
        Input(target, size, -1),
        Input(limit, size),
        Input(boundary, size),
        # An empty tile costs the C kernel nothing, and a GPU a program.
        Input(tiles, size if isinstance(graphs, CpuGraphs) else bucket(len(tiles))),
        Input(pages, 1 << (max(len(pages), _LEAST_PAGES) - 1).bit_length()),
        Input(addresses, len(addresses)),
        Input(select, selected),
    ]
    # If both are padded to one length, the count of tokens stands, since it is the greater.
    real_rows = {selected: len(select), size: len(tokens)}
    return graphs.run(work, cache.precision, inputs, real_rows, len(select))
