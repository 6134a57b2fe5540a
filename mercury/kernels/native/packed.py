"""A weight that is stored in the layout that the C products read, and in no other.

To PyTorch it is still the plain matrix, so a state dict keeps its names and shapes, and every
operation gives the right result. Each of them unpacks a copy, though, and a write packs it again.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class _Deferred(Tensor):
    """A tensor with no memory of its own, whose values come from a `Packed` weight on each use."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def owner(self) -> "Packed":
        raise NotImplementedError

    def within(self, plain: Tensor) -> Tensor:
        """This tensor as a view of `plain`, which is a copy of its owner."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, Packed) and operation is torch.ops.aten.detach.default:
            return first.detach()
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, _Deferred)]
        owners = {id(x.owner): x.owner for x in operands}
        copies = {key: owner.unpack() for key, owner in owners.items()}
        plain_args, plain_kwargs = tree_map_only(
            _Deferred, lambda x: x.within(copies[id(x.owner)]), (args, kwargs)
        )
        out = operation(*plain_args, **plain_kwargs)
        if operation._schema.is_mutable:
            for key, owner in owners.items():
                owner.repack(copies[key])
            return None if out is None else kwargs.get("out", first)
        if not (operation.is_view and isinstance(first, _Deferred)):
            return out

        def deferred(index: int, view: Tensor) -> Tensor:
            if view.untyped_storage() is not plain_args[0].untyped_storage():
                return view  # an operation such as `reshape` has made a copy
            with torch.inference_mode(first.is_inference()):
                return _PackedView(
                    view,
                    first.owner,
                    lambda x: tree_leaves(operation(first.within(x), *args[1:], **kwargs))[index],
                )

        views = [deferred(index, view) for index, view in enumerate(tree_leaves(out))]
        return views[0] if isinstance(out, Tensor) else views

    def __repr__(self) -> str:  # type: ignore[override]
        return f"packed {self.within(self.owner.unpack())!r}"


class Packed(_Deferred):
    """A weight [..., outputs, inputs], stored as the panels that `panels.h` describes."""

    panels: Tensor  # with the weight's own shape and dtype, and its bytes in another order
    panel_rows: int

    def __new__(cls, panels: Tensor, panel_rows: int) -> "Packed":
        self = Tensor._make_wrapper_subclass(
            cls, panels.shape, dtype=panels.dtype, device=panels.device
        )
        self.panels, self.panel_rows = panels, panel_rows
        return self

    @property
    def owner(self) -> "Packed":
        return self

    def within(self, plain: Tensor) -> Tensor:
        return plain

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """`Module.to` casts and moves parameters so. This object then becomes a plain tensor."""
        if storage_of(new) is not self.panels:
            is_parameter = isinstance(self, torch.nn.Parameter)
            plain = torch.nn.Parameter(new, self.requires_grad) if is_parameter else new.detach()
            torch.utils.swap_tensors(self, plain)

    def detach(self) -> "Packed":
        """This bypasses PyTorch's dispatch, whose first use on a subclass imports 30 MB."""
        with torch.inference_mode(self.is_inference()):
            return Packed(self.panels, self.panel_rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = Packed(self.panels.clone(), self.panel_rows)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def unpack(self) -> Tensor:
        """Return a copy of the weight as an ordinary tensor, with its rows in order."""
        plain = torch.empty_like(self.panels)
        for stored_part, plain_part in self._parts(plain):
            plain_part.copy_(stored_part)
        return plain

    def repack(self, plain: Tensor) -> None:
        """Overwrite the panels, in place, with the values of the ordinary tensor `plain`."""
        for stored_part, plain_part in self._parts(plain):
            stored_part.copy_(plain_part)

    def _parts(self, plain: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of the two layouts: the whole panels, and the rows after them."""
        stored, plain = self.panels.view(torch.int32), plain.view(torch.int32)
        *stack, outputs, words = stored.shape
        count, rows = outputs // self.panel_rows, self.panel_rows
        yield (
            stored[..., : count * rows, :].view(*stack, count, words, rows).mT,
            plain[..., : count * rows, :].view(*stack, count, rows, words),
        )
        yield stored[..., count * rows :, :], plain[..., count * rows :, :]


class _PackedView(_Deferred):
    """A view of a packed weight, such as a row. A write to it reaches the weight."""

    _owner: Packed
    _select: Callable[[Tensor], Tensor]

    def __new__(
        cls, like: Tensor, owner: Packed, select: Callable[[Tensor], Tensor]
    ) -> "_PackedView":
        layout = like.shape, like.stride(), like.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=like.device)
        self._owner, self._select = owner, select
        return self

    @property
    def owner(self) -> Packed:
        return self._owner

    def within(self, plain: Tensor) -> Tensor:
        return self._select(plain)


def unpacked(weight: Tensor) -> Tensor:
    """`weight` itself, or a plain copy through which gradients flow if it is packed."""
    if not isinstance(weight, Packed):
        return weight
    return weight.clone() if weight.requires_grad and torch.is_grad_enabled() else weight.unpack()


def storage_of(weight: Tensor) -> Tensor:
    """The tensor that holds `weight`'s bytes."""
    return weight.panels if isinstance(weight, Packed) else weight
