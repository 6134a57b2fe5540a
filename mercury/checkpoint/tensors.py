"""Copy stored tensors into a model, strictly, and a few rows at a time.

A file is mapped afresh for each piece. Pages of a mapping that stayed open would count towards the
process's memory, and a model would take twice its size to load.
"""

import functools
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from mercury.errors import MercuryError, first_line
from mercury.kernels.quantised import CODES, dequantised, quantised
from mercury.model.transformer import Transformer

# Given a model's tensors: for each stored name, the views that its rows fill, in order.
Views = dict[str, Sequence[Tensor]]
Table = Callable[[Mapping[str, Tensor]], Views]

# A piece is what is read at a time. Converting one takes several copies of it, and each opens its
# file again, so its size is this share of the checkpoint's values, within these bounds.
_PIECE_SHARE, _LEAST_PIECE, _GREATEST_PIECE = 1 / 1024, 2**17, 2**21
_DERIVED = "rotary_emb.inv_freq"


def same_names(tensors: Mapping[str, Tensor]) -> Views:
    return {name: [tensor] for name, tensor in tensors.items()}


class Stored:
    def __init__(self, files: Sequence[Path]) -> None:
        self.shapes: dict[str, list[int]] = {}
        self._files: dict[str, Path] = {}
        self._unmappable = functools.lru_cache(1)(_unpickle)
        for path in files:
            try:
                shapes = self._shapes(path)
            except Exception as error:  # a damaged file can raise nearly anything
                raise MercuryError(f"cannot read {path}: {first_line(error):.160}") from error
            self.shapes |= {name: shape for name, shape in shapes if not name.endswith(_DERIVED)}
            self._files |= {name: path for name, _ in shapes}
        share = int(_PIECE_SHARE * sum(map(math.prod, self.shapes.values())))
        self._piece = min(max(share, _LEAST_PIECE), _GREATEST_PIECE)

    def read(self, name: str, rows: slice) -> Tensor:
        path = self._files[name]
        if path.suffix != ".safetensors":
            return self._pickled(path)[name][rows]
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)[rows]

    def pieces(self, shape: Sequence[int]) -> Iterator[slice]:
        """The rows in which to read a tensor of this shape."""
        step = max(self._piece // math.prod(shape[1:]), 1)
        return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))

    def discard_copy(self, copy: str, original: str) -> None:
        """Forget a tied tensor that was stored a second time."""
        if copy in self.shapes and self.shapes[copy] == self.shapes.get(original):
            pieces = self.pieces(self.shapes[copy])
            if all(self.read(copy, rows).equal(self.read(original, rows)) for rows in pieces):
                del self.shapes[copy]

    def _shapes(self, path: Path) -> list[tuple[str, list[int]]]:
        if path.suffix != ".safetensors":
            return [(name, list(tensor.shape)) for name, tensor in self._pickled(path).items()]
        with safe_open(path, "pt") as file:
            return [(name, file.get_slice(name).get_shape()) for name in file.keys()]  # noqa: SIM118

    def _pickled(self, path: Path) -> dict[str, Tensor]:
        return _unpickle(path, mmap=True) if zipfile.is_zipfile(path) else self._unmappable(path)


def check_tensors(stored: Stored, wanted: Views) -> None:
    found = stored.shapes
    shapes = {name: [sum(map(len, views)), *views[0].shape[1:]] for name, views in wanted.items()}
    faults = [
        [f"{name} is missing" for name in wanted if name not in found],
        [f"{name} is unexpected" for name in found if name not in wanted],
        [
            f"{name} has shape {found[name]}, not {shape}"
            for name, shape in shapes.items()
            if found.get(name, shape) != shape
        ],
    ]
    if shown := [fault for kind in faults for fault in kind[:3]]:
        more = sum(map(len, faults)) - len(shown)
        rest = f"; and {more} more" if more else ""
        raise MercuryError(f"the weights do not match the config: {'; '.join(shown)}{rest}")


def fill(model: Transformer, stored: Stored, table: Table) -> None:
    """Either side may be quantised, whatever the other is."""
    tensors = model.state_dict()
    scales = table(
        {
            name: tensors[scale_of(name)][..., None] if tensor.element_size() == 1 else tensor
            for name, tensor in tensors.items()
        }
    )
    for name, views in table(tensors).items():
        if is_scale(name):  # it is filled with its weight
            continue
        first = 0
        for view, scale in zip(views, scales[name], strict=True):
            for rows in stored.pieces(view.shape):
                piece = stored.read(name, slice(first + rows.start, first + rows.stop))
                piece = piece.to(view.device)
                if piece.element_size() == 1:
                    if piece.dtype not in CODES.values() or scale_of(name) not in stored.shapes:
                        raise MercuryError(
                            f"{name} is {piece.dtype}, which its config does not say"
                        )
                    own = stored.read(scale_of(name), rows).to(view.device)
                    if view.dtype == piece.dtype:
                        scale[rows, ..., 0] = own
                    else:
                        piece = dequantised(piece, own, torch.float32)
                if view.element_size() == 1 and piece.dtype != view.dtype:
                    piece, scale[rows, ..., 0] = quantised(piece, view.dtype)
                view[rows] = piece
            first += len(view)


def scale_of(name: str) -> str:
    """The name of a quantised tensor's scales."""
    return name.removesuffix("weight") + "scale" if name.endswith(".weight") else f"{name}_scale"


def is_scale(name: str) -> bool:
    return name.endswith((".scale", "_scale"))


def _unpickle(path: Path, mmap: bool = False) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise MercuryError("it is not a pickle of tensors alone, and no code is run") from error
