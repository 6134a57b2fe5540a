"""A packed weight: one that is stored only in the layout that the C matmul reads.

To PyTorch it is still the plain matrix, so a state dict keeps its names and shapes, and every
operation gives the right result. That is slow, though. Each operation unpacks a copy, and one that
writes to the weight packs the copy again.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


class _LazyTensor(Tensor):
    """A tensor with no storage, whose values are unpacked from a `Packed` weight on each use."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def base_weight(self) -> "Packed":
        """The packed weight that holds this tensor's values."""
        raise NotImplementedError

    def view_in(self, plain: Tensor) -> Tensor:
        """Return this tensor as a view of `plain`, which is an unpacked copy of `base_weight`."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Run `operation` on unpacked copies of its packed operands."""
        kwargs = kwargs or {}
        first = args[0]
        if isinstance(first, Packed) and operation is torch.ops.aten.detach.default:
            return first.detach()

        # Operands that are views of one weight must be views of one copy.
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, _LazyTensor)]
        weights = {id(x.base_weight): x.base_weight for x in operands}
        copies = {key: weight.unpack() for key, weight in weights.items()}
        plain_args, plain_kwargs = tree_map_only(
            _LazyTensor, lambda x: x.view_in(copies[id(x.base_weight)]), (args, kwargs)
        )
        out = operation(*plain_args, **plain_kwargs)

        if operation._schema.is_mutable:
            for key, weight in weights.items():
                weight.repack(copies[key])
            # An operation in place returns the tensor that it wrote to, and not that one's copy.
            return None if out is None else kwargs.get("out", first)
        if not (operation.is_view and isinstance(first, _LazyTensor)):
            return out

        # A view must stay lazy, or a later write to it would change only the copy.
        def select(index: int, plain: Tensor) -> Tensor:
            return tree_leaves(operation(first.view_in(plain), *args[1:], **kwargs))[index]

        results = []
        for index, result in enumerate(tree_leaves(out)):
            # An operation such as `reshape` may return a copy instead of a view.
            if result.untyped_storage() is plain_args[0].untyped_storage():
                with torch.inference_mode(first.is_inference()):
                    result = _PackedView(
                        result, first.base_weight, functools.partial(select, index)
                    )
            results.append(result)
        return results[0] if isinstance(out, Tensor) else results

    def __repr__(self) -> str:  # type: ignore[override]
        return f"packed {self.view_in(self.base_weight.unpack())!r}"


class Packed(_LazyTensor):
    """A weight [..., outputs, inputs], stored as the panels that `panels.h` describes.

    Attributes:
        panels: A tensor with the weight's shape and dtype, whose bytes are in the packed order.
        panel_rows: The number of the weight's rows in one panel.
    """

    panels: Tensor
    panel_rows: int

    def __new__(cls, panels: Tensor, panel_rows: int) -> "Packed":
        self = Tensor._make_wrapper_subclass(
            cls, panels.shape, dtype=panels.dtype, device=panels.device
        )
        self.panels = panels
        self.panel_rows = panel_rows
        return self

    @property
    def base_weight(self) -> "Packed":
        return self

    def view_in(self, plain: Tensor) -> Tensor:
        return plain

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Become the plain tensor `value`. This is how `Module.to` casts or moves a parameter."""
        if storage_of(value) is self.panels:
            return
        if isinstance(self, nn.Parameter):
            torch.utils.swap_tensors(self, nn.Parameter(value, self.requires_grad))
        else:
            torch.utils.swap_tensors(self, value.detach())

    def detach(self) -> "Packed":
        """Detach without PyTorch's dispatcher, whose first use on a subclass imports 30 MB."""
        with torch.inference_mode(self.is_inference()):
            return Packed(self.panels, self.panel_rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = Packed(self.panels.clone(), self.panel_rows)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as an ordinary tensor, so that what `torch.save` writes opens on any machine."""
        plain = self.unpack()
        if isinstance(self, nn.Parameter):
            plain = nn.Parameter(plain, self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def unpack(self) -> Tensor:
        """Return a copy of the weight as an ordinary tensor, with its rows in order."""
        plain = torch.empty_like(self.panels)
        for packed_view, plain_view in self._matching_views(plain):
            plain_view.copy_(packed_view)
        return plain

    def repack(self, plain: Tensor) -> None:
        """Overwrite the panels, in place, with the values of the ordinary tensor `plain`."""
        for packed_view, plain_view in self._matching_views(plain):
            packed_view.copy_(plain_view)

    def _matching_views(self, plain: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pairs of views, of `panels` and of `plain`, that index the same 32-bit words."""
        packed_words = self.panels.view(torch.int32)
        plain_words = plain.view(torch.int32)
        *expert_dims, outputs, words = packed_words.shape
        num_panels = outputs // self.panel_rows
        end = num_panels * self.panel_rows
        # Each whole panel is transposed.
        yield (
            packed_words[..., :end, :].view(*expert_dims, num_panels, words, self.panel_rows).mT,
            plain_words[..., :end, :].view(*expert_dims, num_panels, self.panel_rows, words),
        )
        # The rows after the last whole panel are stored as they are.
        yield packed_words[..., end:, :], plain_words[..., end:, :]


class _PackedView(_LazyTensor):
    """A view of a packed weight, such as one of its rows. A write to it reaches the weight.

    `select` takes the same view of an unpacked copy, and `like` is an example of its result.
    """

    _weight: Packed
    _select: Callable[[Tensor], Tensor]

    def __new__(
        cls, like: Tensor, weight: Packed, select: Callable[[Tensor], Tensor]
    ) -> "_PackedView":
        self = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=like.device,
        )
        self._weight = weight
        self._select = select
        return self

    @property
    def base_weight(self) -> Packed:
        return self._weight

    def view_in(self, plain: Tensor) -> Tensor:
        return self._select(plain)


def unpacked(weight: Tensor) -> Tensor:
    """Return `weight` itself, or if it is packed, a plain copy through which gradients flow."""
    if not isinstance(weight, Packed):
        return weight
    if weight.requires_grad and torch.is_grad_enabled():
        return weight.clone()  # This unpacks too, and autograd records it.
    return weight.unpack()


def storage_of(weight: Tensor) -> Tensor:
    """Return the tensor that holds the bytes of `weight`, whether it is packed or not."""
    return weight.panels if isinstance(weight, Packed) else weight
