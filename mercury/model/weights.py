"""A model's weights apart from the model, so that no process has to hold them all.

A run starts with a model on the meta device and a `ReadWeights` function. Each device then asks
for the rows that it keeps. A row is an index of a tensor's first dimension, so in a stack of
experts it is one expert's matrix.
"""

import math
import zlib
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mercury.model.config import ModelConfig
from mercury.model.norm import Norm
from mercury.model.time_conditioning import Modulation, TimeEmbedding
from mercury.model.transformer import Transformer, meta_model

# read(name, rows) returns those rows of the model's tensor of that name.
ReadWeights = Callable[[str, slice], Tensor]

ALL_ROWS = slice(None)

# A model of up to this many parameters is drawn whole, from one stream of random numbers. A larger
# one has a stream for each chunk of rows, so that a device draws only its own.
MAX_DRAWN_WHOLE = 2**28
_CHUNK_VALUES = 2**18


class RowShard(NamedTuple):
    """Consecutive rows of a tensor."""

    shape: torch.Size  # of the whole tensor
    first_row: int
    values: Tensor


def share_of_rows(num_rows: int, index: int, count: int) -> slice:
    """Return the `index`-th of `count` shares, cut as by `torch.chunk`. The last may be empty."""
    size = math.ceil(num_rows / count)
    return slice(min(index * size, num_rows), min((index + 1) * size, num_rows))


def random_weights(config: ModelConfig, seed: int) -> ReadWeights:
    """Return the weights of a new model. They do not depend on which rows are read together."""
    model = meta_model(config, torch.float32)
    if sum(parameter.numel() for parameter in model.parameters()) > MAX_DRAWN_WHOLE:
        return _ChunkedDraws(model, seed).read
    unread: dict[str, Tensor] = {}

    def read(name: str, rows: slice) -> Tensor:
        if name not in unread:
            torch.manual_seed(seed)
            unread.update(Transformer(config).state_dict())
        return unread.pop(name)[rows]

    return read


class _ChunkedDraws:
    """The distributions with which a `Transformer` starts, drawn for a chunk of rows at a time."""

    def __init__(self, model: Transformer, seed: int) -> None:
        self._model, self._seed = model, seed
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._deviations = model.initial_deviations()

    def read(self, name: str, rows: slice) -> Tensor:
        if name not in self._deviations:
            return self._small_tensor(name)[rows]
        num_rows, *row_shape = self._shapes[name]
        start, stop, _ = rows.indices(num_rows)
        size = max(_CHUNK_VALUES // math.prod(row_shape), 1)
        out = torch.empty(stop - start, *row_shape)
        for first in range(start - start % size, stop, size):
            rng = np.random.default_rng([self._seed, zlib.crc32(name.encode()), first])
            chunk = torch.from_numpy(rng.standard_normal((size, *row_shape), np.float32))
            low, high = max(first, start), min(first + size, stop)
            out[low - start : high - start] = chunk[low - first : high - first]
        return out.mul_(self._deviations[name])

    def _small_tensor(self, name: str) -> Tensor:
        """Return a tensor that keeps the value which its module gives it."""
        config = self._model.config
        owner, _, own_name = name.rpartition(".")
        module = self._model.get_submodule(owner)
        if isinstance(module, Norm) or own_name.endswith("_gains"):
            return torch.ones(self._shapes[name])
        if isinstance(module, Modulation):
            return Modulation(config, module.gated).state_dict()[own_name]
        if name.startswith("time."):
            torch.manual_seed(self._seed)
            return TimeEmbedding(config.time_width).state_dict()[name.removeprefix("time.")]
        return torch.zeros(self._shapes[name])


def deferred(model: nn.Module, read_others: ReadWeights | None) -> ReadWeights:
    """Move `model` to the meta device, and return its weights.

    They are the values that it had, and for a tensor that had none, those of `read_others`.
    """
    values = {name: tensor for name, tensor in model.state_dict().items() if not tensor.is_meta}
    model.to("meta")

    def read(name: str, rows: slice) -> Tensor:
        if name in values:
            return values[name][rows].clone()
        assert read_others is not None
        return read_others(name, rows)

    return read


def with_lora_merged(read: ReadWeights, names: Container[str], scale: float) -> ReadWeights:
    """Return the weights of a plain model that computes the same: each W is W + scale B A.

    `names` are those that `read` knows, the adapters' included.
    """

    def read_merged(name: str, rows: slice) -> Tensor:
        stem = name.removesuffix("weight")
        if f"{stem}lora.a.weight" not in names:
            return read(name, rows)
        b = read(f"{stem}lora.b.weight", rows)
        a = read(f"{stem}lora.a.weight", rows if b.ndim == 3 else ALL_ROWS)
        return (b @ a).mul_(scale).add_(read(name, rows))

    return read_merged
