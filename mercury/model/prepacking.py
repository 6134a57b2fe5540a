"""Prepack a model's matrices: reorder them into the layout that the C kernels multiply fastest.

This is for decoding on a CPU. Each matrix is reordered within the memory that it already has, so
there is never a second copy of the model. PyTorch's own operations on a prepacked matrix are slow,
so the trainer does not prepack, and `lm.loss` first unpacks.
"""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mercury.kernels import dispatch, native
from mercury.model.devices import prefer_huge_pages
from mercury.model.projection import Projection
from mercury.model.transformer import Transformer

_CACHE_LINE_BYTES = 64


class _Matrix(NamedTuple):
    """A matrix of the model, as the attribute `name` of `module`."""

    module: nn.Module
    name: str

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.name)

    def replace(self, weight: Tensor) -> None:
        if isinstance(self.weight, nn.Parameter):
            weight = nn.Parameter(weight, self.weight.requires_grad)
        setattr(self.module, self.name, weight)


def allocate_for_prepacking(model: Transformer) -> None:
    """Move the matrices of an empty model into one allocation, in huge pages if there are any.

    Their values are not kept, so this comes before the weights are loaded.
    """
    matrices = list(_matrices_to_prepack(model))
    if not matrices:
        return
    sizes = [_whole_cache_lines(matrix.weight.nbytes) for matrix in matrices]
    memory = mmap.mmap(-1, sum(sizes), mmap.MAP_PRIVATE)
    prefer_huge_pages(memory, len(memory))
    offset = 0
    for matrix, size in zip(matrices, sizes, strict=True):
        weight = matrix.weight
        flat = torch.frombuffer(memory, dtype=weight.dtype, count=weight.numel(), offset=offset)
        matrix.replace(flat.view(weight.shape))
        offset += size


def prepack_weights(model: Transformer) -> None:
    """Prepack every matrix that the C kernels multiply. Without the kernels this does nothing."""
    for matrix in _matrices_to_prepack(model):
        kernels = dispatch.c_kernels()
        assert kernels is not None
        matrix.replace(kernels.pack(matrix.weight.detach()))


def unpack_weights(model: Transformer) -> None:
    """Undo `prepack_weights`. Each parameter stays the same object, so an optimizer keeps it."""
    for parameter in model.parameters():
        if isinstance(parameter, native.Packed):
            gradient, parameter.grad = parameter.grad, None
            parameter.data = parameter.unpack()
            parameter.grad = gradient


def _matrices_to_prepack(model: Transformer) -> Iterator[_Matrix]:
    if model.device.type != "cpu" or model.dtype not in native.FLOAT_DTYPES:
        return
    kernels = dispatch.c_kernels()
    if kernels is None:
        return
    matrices = [
        _Matrix(module, "weight") for module in model.modules() if isinstance(module, Projection)
    ]
    # An embedding that is not also the head is only looked up, which the plain layout suits.
    head = "embedding" if model.config.tie_embeddings else "untied_head"
    if head in model.state_dict():  # A block drafter borrows its head.
        matrices.append(_Matrix(model, head))
    for matrix in matrices:
        if kernels.multiplies(matrix.weight) and not isinstance(matrix.weight, native.Packed):
            yield matrix


def _whole_cache_lines(size: int) -> int:
    """Return `size` in bytes, rounded up to a multiple of the cache line."""
    return size + -size % _CACHE_LINE_BYTES
