"""Store a model's matrices in the layout that the C products read fastest, for decoding on a CPU.

Each is reordered in the memory that it already has, so there is never a second copy. PyTorch's own
operations on a packed matrix are slow, so a model that is to be trained is not packed.
"""

import mmap
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mercury.kernels import native
from mercury.model.devices import prefer_huge_pages
from mercury.model.projection import Projection
from mercury.model.transformer import Transformer

_CACHE_LINE = 64  # bytes


def allocate_for_packing(model: Transformer) -> None:
    """Give the matrices of an unfilled model one stretch of memory, in huge pages if possible."""
    matrices = list(_matrices(model))
    sizes = [weight.nbytes + -weight.nbytes % _CACHE_LINE for _, _, weight in matrices]
    if not sizes:
        return
    memory, start = mmap.mmap(-1, sum(sizes), mmap.MAP_PRIVATE), 0
    prefer_huge_pages(memory, len(memory))
    for (module, name, weight), size in zip(matrices, sizes, strict=True):
        flat = torch.frombuffer(memory, dtype=weight.dtype, count=weight.numel(), offset=start)
        _replace(module, name, flat.view(weight.shape))
        start += size


def pack_weights(model: Transformer) -> None:
    """Pack every matrix that the C kernels multiply. Without them this does nothing."""
    for module, name, weight in _matrices(model):
        kernels = native.kernels()
        assert kernels is not None
        _replace(module, name, kernels.pack(weight.detach()))


def _matrices(model: Transformer) -> Iterator[tuple[nn.Module, str, Tensor]]:
    is_native = model.device.type == "cpu" and model.dtype in native.FLOAT_DTYPES
    if not is_native or (kernels := native.kernels()) is None:
        return
    places: list[tuple[nn.Module, str]] = [
        (module, "weight") for module in model.modules() if isinstance(module, Projection)
    ]
    # An embedding that is not the head is only looked up, which the plain layout suits.
    places.append((model, "embedding" if model.untied_head is None else "untied_head"))
    for module, name in places:
        weight = getattr(module, name)
        if kernels.multiplies(weight) and not isinstance(weight, native.Packed):
            yield module, name, weight


def _replace(module: nn.Module, name: str, weight: Tensor) -> None:
    old = getattr(module, name)
    is_parameter = isinstance(old, nn.Parameter)
    setattr(module, name, nn.Parameter(weight, old.requires_grad) if is_parameter else weight)
