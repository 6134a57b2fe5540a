"""Runs the model for one pass, by the fastest path that is open to it.

There are three, and they give the same result:

- the reference, in which PyTorch gathers the cached keys and builds a mask;
- a paged attention kernel, in C or Triton, which reads the cache where it lies;
- a replay of a recorded pass that used the kernel, which skips the model's Python.
"""

import functools
import itertools
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mercury.engine.graphs import CpuGraphs, CudaGraphs, Graphs, Input, bucket
from mercury.engine.kv_cache.attention_metadata import AttentionMetadata
from mercury.engine.kv_cache.block_manager import KVCache
from mercury.engine.kv_cache.kernel_attention import (
    PAGE_MOVES,
    KernelAttention,
    has_attention_kernel,
)
from mercury.engine.kv_cache.reference_attention import ReferenceAttention
from mercury.kernels import dispatch, native
from mercury.kernels.dispatch import uses_triton
from mercury.model.attention import Attend, Layout
from mercury.model.block_drafter import BlockDrafter, LayerOutputs
from mercury.model.devices import on_device
from mercury.model.moe import Experts
from mercury.model.rope import precompute_frequencies, rotation
from mercury.model.transformer import Transformer

# The list of pages is padded to at least this, so that a growing sequence keeps its recording.
_MIN_PAGE_LIST_LENGTH = 1024
_MIN_PAGE_MOVES = 4  # The list of pages to quantise is padded likewise, unless it is empty.
_NO_SLOT = -1  # This pads the arrays below, so that nothing is written for the padding.
_SLOT_ARRAYS = ("slot_mapping", *PAGE_MOVES)

# For each model, its recordings and the kernels and weights with which they were made.
_GRAPHS: weakref.WeakKeyDictionary[Transformer, tuple[object, Graphs]] = weakref.WeakKeyDictionary()


class ModelRunner:
    """Turns the tokens and the `AttentionMetadata` of a pass into hidden states.

    The model's layers are those of the KV cache from `first_layer` on. A `draft_model` has the
    layers after them, and a runner of its own, `draft_runner`.
    """

    def __init__(
        self, model: Transformer, draft_model: Transformer | None = None, first_layer: int = 0
    ) -> None:
        self.model = model
        self._first_layer = first_layer
        self._graphs = graphs_of(model)
        self.draft_runner = None
        if draft_model is not None:
            self.draft_runner = ModelRunner(draft_model, first_layer=model.config.layers)

    def run(
        self,
        cache: KVCache,
        metadata: AttentionMetadata,
        inputs: dict[str, np.ndarray],
        has_draft_model: bool = False,
    ) -> Tensor:
        """Return the hidden states [N, width] of `metadata.predicting_rows`.

        Each of `inputs` has an entry for each row of the pass. They are "tokens", "sigma" for a
        time-conditioned model, "estimate" for a self-conditioned one, and "place" and "last_hidden"
        for a block drafter. The pass writes the keys and values of all its rows to `cache`, in the
        draft model's layers too if asked.
        """
        drafter = None
        if has_draft_model and self.draft_runner is not None:
            draft_model = self.draft_runner.model
            if isinstance(draft_model, BlockDrafter):
                drafter = draft_model
            else:
                self.draft_runner.run_on_any_tokens(cache, metadata, inputs["tokens"])
        device, graphs, num_rows = cache.device, self._graphs, len(metadata.positions)
        select = np.array(metadata.predicting_rows, np.int64)
        uses_autocast = torch.is_autocast_enabled(device.type)
        if uses_autocast or not has_attention_kernel(cache, self.model.config):
            attend = ReferenceAttention(cache, metadata)
            named = {
                name: on_device(x, device) for name, x in (inputs | {"select": select}).items()
            }
            return self._forward(named, attend.layout, attend, attend.write, drafter)

        attention = KernelAttention(cache, metadata, self.model.config)
        if not isinstance(graphs, CpuGraphs) or num_rows <= graphs.max_tokens:
            return self._run_rows(attention, slice(0, num_rows), inputs, select, drafter)
        # On a CPU a long pass is no slower in chunks, and its activations then take little memory.
        parts, indices = [], []
        for rows in metadata.chunks(graphs.max_tokens):
            indices.append(np.flatnonzero((rows.start <= select) & (select < rows.stop)))
            of_chunk = {name: array[rows] for name, array in inputs.items()}
            selected = select[indices[-1]] - rows.start
            parts.append(self._run_rows(attention, rows, of_chunk, selected, drafter))
        return torch.cat(parts)[torch.from_numpy(np.concatenate(indices).argsort())]

    def run_on_any_tokens(
        self, cache: KVCache, metadata: AttentionMetadata, tokens: np.ndarray
    ) -> Tensor:
        """Run a causal draft model, which may lack the last few rows of the target's embedding."""
        known = np.minimum(tokens, self.model.config.vocab_size - 1)
        return self.run(cache, metadata, {"tokens": known})

    def _forward(
        self,
        named: dict[str, Tensor],
        layout: Layout,
        attend: Attend,
        write: Callable[[int, Tensor, Tensor], object],
        drafter: BlockDrafter | None,
    ) -> Tensor:
        """Call the model. With a `drafter`, also `write` its keys and values for these rows."""
        model, first_layer = self.model, self._first_layer

        def attend_in_own_layers(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return attend(first_layer + layer, query, key, value)

        sigma = named["sigma"][None] if "sigma" in named else None
        arguments = named["tokens"][None], layout, sigma, named["select"], attend_in_own_layers
        if isinstance(model, BlockDrafter):
            offset = model.input_offset(named["place"][None], named["last_hidden"][None])
            return model(*arguments, offset=offset)
        conditioning = {"estimate": named["estimate"][None]} if "estimate" in named else {}
        if drafter is None:
            return model(*arguments, **conditioning)

        features = LayerOutputs(drafter.block.target_layers)
        hidden = model(*arguments, tap=features, **conditioning)
        context = drafter.context(features.kept())
        rotate = rotation(layout.position, drafter.config.layer_specs[0].rope, context.dtype)
        for layer in range(drafter.config.layers):
            write(model.config.layers + layer, *drafter.key_and_value(layer, context, rotate))
        return hidden

    def _run_rows(
        self,
        attention: KernelAttention,
        rows: slice,
        inputs: dict[str, np.ndarray],
        select: np.ndarray,
        drafter: BlockDrafter | None,
    ) -> Tensor:
        """Run some rows of the pass through the attention kernel, as a replay where possible."""
        arrays = {**inputs, **attention.arrays(rows), "select": select}

        def forward(*tensors: Tensor) -> Tensor:
            named = dict(zip(arrays, tensors, strict=True))
            layout = Layout(*(named[field][None] for field in Layout._fields))
            write = functools.partial(attention.write, named)
            return self._forward(named, layout, attention.attend(named), write, drafter)

        graphs, num_rows = self._graphs, rows.stop - rows.start
        if graphs is None or not attention.can_be_replayed or num_rows > graphs.max_tokens:
            return forward(*(on_device(array, attention.device) for array in arrays.values()))

        # A recording has fixed shapes, so each array is padded. `select` is padded to half of the
        # rows if it fits there, and else to all of them.
        padded_rows = bucket(num_rows)
        fits_in_half = 2 * max(len(select), 1) <= padded_rows
        padded_select = padded_rows // 2 if fits_in_half else padded_rows
        lengths = {
            # An empty tile costs the C kernel nothing, but a GPU launches a program for it.
            "tiles": padded_rows if isinstance(graphs, CpuGraphs) else bucket(len(arrays["tiles"])),
            "pages": 1 << (max(len(arrays["pages"]), _MIN_PAGE_LIST_LENGTH) - 1).bit_length(),
            "addresses": len(arrays["addresses"]),
            "select": padded_select,
        }
        for name in arrays.keys() & PAGE_MOVES:
            count = len(arrays[name])
            lengths[name] = count and max(bucket(count), _MIN_PAGE_MOVES)
        padded = [
            Input(array, lengths.get(name, padded_rows), _NO_SLOT if name in _SLOT_ARRAYS else 0)
            for name, array in arrays.items()
        ]
        # This maps a padded length to the count before padding, so that the kernels skip the rest.
        # If both have one padded length, it gets `num_rows`, which is the greater count.
        real_rows = {padded_select: len(select), padded_rows: num_rows}
        variant = attention.precision, attention.tiling, self._first_layer, drafter, len(inputs)
        return graphs.run(forward, variant, padded, real_rows, len(select))


def graphs_of(model: Transformer) -> Graphs | None:
    """Return the model's recorded passes, or None if its passes cannot be replayed.

    Recordings hold the addresses of the weights, so they are made anew once a weight has moved.
    """
    if not isinstance(model, Transformer) or any(map(_has_hooks, model.modules())):
        return None  # a replay would skip the Python of a hook, or of another class of model
    kernels = None
    if uses_triton(model.device):
        experts = (module for module in model.modules() if isinstance(module, Experts))
        stacks = (projection.weight for x in experts for projection in (x.up, x.out))
        if not all(map(dispatch.groups_without_waiting, stacks)):
            return None
    elif model.device.type != "cpu" or (kernels := dispatch.c_kernels()) is None:
        return None
    precompute_frequencies(model.config, model.device)  # so that no recording includes that work
    tensors = map(native.storage_of, itertools.chain(model.parameters(), model.buffers()))
    recorded_for = kernels, [(tensor.data_ptr(), tensor.dtype) for tensor in tensors]
    if model not in _GRAPHS or _GRAPHS[model][0] != recorded_for:
        _GRAPHS[model] = recorded_for, CpuGraphs(kernels) if kernels else CudaGraphs(model.device)
    return _GRAPHS[model][1]


def _has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
