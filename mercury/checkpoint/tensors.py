"""Copy a checkpoint's tensors into a model, a chunk of rows at a time.

Loading is strict: every stored tensor must have a place in the model and the shape of that
place, and every value of the model must come from a stored tensor.

A file is mapped into memory afresh for each chunk. What has been read through a mapping that stays
open counts towards the process's memory, so a model would take twice its size to load.
"""

import collections
import functools
import math
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from mercury.errors import MercuryError, first_line
from mercury.kernels.quantised import CODES, dequantised, quantised
from mercury.model.config import ModelConfig
from mercury.model.transformer import Transformer, meta_model
from mercury.model.weights import ReadWeights

# By the name of each stored tensor, the views of a model's tensors that its rows fill, in order.
Views = dict[str, Sequence[Tensor]]
# It returns the views for a model's tensors, which it is given by name.
ViewsOf = Callable[[Mapping[str, Tensor]], Views]

# Converting a chunk takes several copies of it, which favours small chunks. Each chunk opens its
# file again, which favours large ones. So a chunk is a fraction of the checkpoint, within bounds.
_CHUNK_FRACTION = 1 / 1024
_MIN_CHUNK_VALUES = 2**17
_MAX_CHUNK_VALUES = 2**21

_ROPE_FREQUENCIES = "rotary_emb.inv_freq"  # Some checkpoints store these, and Mercury derives them.
_FAULTS_SHOWN = 3  # An error names this many tensors for each kind of fault.


class StoredTensors:
    """The tensors in a checkpoint's files. `shapes` has the shape of each by its name."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.shapes: dict[str, list[int]] = {}
        self._files: dict[str, Path] = {}
        self._column_ranges: dict[str, tuple[str, slice]] = {}  # made by `split_columns`
        # A pickle in PyTorch's old format cannot be mapped, so the last one read stays in memory.
        self._unpickle_whole = functools.lru_cache(1)(_unpickle)
        for path in files:
            try:
                shapes = self._read_shapes(path)
            except Exception as error:  # A damaged file can raise nearly anything.
                raise MercuryError(f"cannot read {path}: {first_line(error):.160}") from error
            for name, shape in shapes.items():
                self._files[name] = path
                if not name.endswith(_ROPE_FREQUENCIES):
                    self.shapes[name] = shape
        total_values = sum(math.prod(shape) for shape in self.shapes.values())
        chunk_values = max(int(_CHUNK_FRACTION * total_values), _MIN_CHUNK_VALUES)
        self._chunk_values = min(chunk_values, _MAX_CHUNK_VALUES)

    def read(self, name: str, rows: slice) -> Tensor:
        """Return some rows of a tensor, on the CPU and in its stored precision."""
        if name in self._column_ranges:
            whole, columns = self._column_ranges[name]
            return self.read(whole, rows)[:, columns]
        return self._mapped(name)[rows]

    def beginning_with(self, prefixes: tuple[str, ...]) -> dict[str, Tensor]:
        """Return the tensors whose names begin with one of `prefixes`, even if discarded."""
        return {name: self._mapped(name) for name in self._files if name.startswith(prefixes)}

    def chunks(self, shape: Sequence[int]) -> Iterator[slice]:
        """Yield the ranges of rows in which to read a tensor of this shape."""
        num_rows = shape[0]
        rows_per_chunk = max(self._chunk_values // math.prod(shape[1:]), 1)
        for start in range(0, num_rows, rows_per_chunk):
            yield slice(start, min(start + rows_per_chunk, num_rows))

    def split_columns(self, name: str, width: int) -> None:
        """Present a matrix as several of `width` columns, named `name.0`, `name.1` and so on."""
        if len(self.shapes.get(name, ())) != 2:
            return
        num_rows, num_columns = self.shapes.pop(name)
        for index, start in enumerate(range(0, num_columns, width)):
            self.shapes[f"{name}.{index}"] = [num_rows, min(width, num_columns - start)]
            self._column_ranges[f"{name}.{index}"] = name, slice(start, start + width)

    def discard(self, prefixes: tuple[str, ...]) -> None:
        """Forget the tensors whose names begin with one of `prefixes`."""
        self.shapes = {k: shape for k, shape in self.shapes.items() if not k.startswith(prefixes)}

    def discard_copy(self, copy: str, original: str) -> None:
        """Forget the tensor `copy` if it equals `original`, as a tied head stored twice does."""
        if copy not in self.shapes or self.shapes[copy] != self.shapes.get(original):
            return
        chunks = self.chunks(self.shapes[copy])
        if all(self.read(copy, rows).equal(self.read(original, rows)) for rows in chunks):
            del self.shapes[copy]

    def _mapped(self, name: str) -> Tensor:
        path = self._files[name]
        if path.suffix != ".safetensors":
            return self._pickled_tensors(path)[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def _read_shapes(self, path: Path) -> dict[str, list[int]]:
        if path.suffix != ".safetensors":
            tensors = self._pickled_tensors(path)
            return {name: list(tensor.shape) for name, tensor in tensors.items()}
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_slice(name).get_shape() for name in names}

    def _pickled_tensors(self, path: Path) -> dict[str, Tensor]:
        if zipfile.is_zipfile(path):
            return _unpickle(path, mmap=True)
        return self._unpickle_whole(path)


def same_names(tensors: Mapping[str, Tensor]) -> Views:
    """Return the views for an export, which stores each tensor whole under the model's name."""
    return {name: [tensor] for name, tensor in tensors.items()}


def check_stored_tensors(stored: StoredTensors, views: Views) -> None:
    """Raise unless the checkpoint has exactly the tensors that `views` names, in their shapes."""
    missing = [f"{name} is missing" for name in views if name not in stored.shapes]
    unexpected = [f"{name} is unexpected" for name in stored.shapes if name not in views]
    misshapen = []
    for name, parts in views.items():
        expected = [sum(len(part) for part in parts), *parts[0].shape[1:]]
        if name in stored.shapes and stored.shapes[name] != expected:
            misshapen.append(f"{name} has shape {stored.shapes[name]}, not {expected}")
    kinds = missing, unexpected, misshapen
    shown = [fault for faults in kinds for fault in faults[:_FAULTS_SHOWN]]
    if not shown:
        return
    if num_hidden := sum(len(faults) for faults in kinds) - len(shown):
        shown.append(f"and {num_hidden} more")
    raise MercuryError(f"the weights do not match the config: {'; '.join(shown)}")


def check_views_cover(config: ModelConfig, tensors: Mapping[str, Tensor], views: Views) -> None:
    """Raise unless a family's `views` are views of `tensors`, and hold as many values as each.

    A model is loaded into uninitialised memory, so a tensor that a family leaves out would
    otherwise give wrong results and no error.
    """
    name_of_storage = {tensor.untyped_storage(): name for name, tensor in tensors.items()}
    mapped_values: collections.Counter[str] = collections.Counter()
    for stored_name, parts in views.items():
        for part in parts:
            if part.untyped_storage() not in name_of_storage:
                raise MercuryError(
                    f"its family maps {stored_name} to a copy, and not to a view of the model"
                )
            mapped_values[name_of_storage[part.untyped_storage()]] += part.numel()
    for name, tensor in tensors.items():
        expected = tensor.numel()
        if name == "untied_head" and config.head_bias:
            expected = config.vocab_size * (config.width + 1)  # Its other columns are padding.
        if mapped_values[name] != expected:
            raise MercuryError(
                f"its family maps {mapped_values[name]} values to {name}, which has {expected}"
            )


def load_weights(model: Transformer, stored: StoredTensors, views_of: ViewsOf) -> None:
    """Fill `model` from `stored`. Either may be quantised, whatever the other is."""
    tensors = model.state_dict()
    weights = {name: tensor for name, tensor in tensors.items() if not is_scale(name)}
    # With its scales [..., rows, 1] in the place of each quantised weight, the same function gives
    # the scales of each view. The other tensors are there only for it to find.
    scales = {
        name: tensors[scale_name(name)][..., None] if is_quantised(weight) else weight
        for name, weight in weights.items()
    }
    scale_views = views_of(scales)
    for name, views in views_of(weights).items():
        first_row = 0
        for view, scale_view in zip(views, scale_views[name], strict=True):
            if is_quantised(view) and scale_view.shape != (*view.shape[:-1], 1):
                raise MercuryError(
                    f"{name} does not fill whole rows, so it cannot be quantised as it is read;"
                    " export the model first, and quantise the export"
                )
            _load_view(view, scale_view, stored, name, first_row, stored.chunks(view.shape))
            first_row += len(view)


def weights_reader(config: ModelConfig, stored: StoredTensors, views_of: ViewsOf) -> ReadWeights:
    """Return the float32 weights of an unquantised model. Only what is asked for is read."""
    tensors = meta_model(config, torch.float32).state_dict()
    name_of_storage = {tensor.untyped_storage(): name for name, tensor in tensors.items()}
    # For each of the model's tensors: its views, with the stored tensor and row that fill each.
    sources = collections.defaultdict(list)
    for stored_name, views in views_of(tensors).items():
        first_row = 0
        for view in views:
            sources[name_of_storage[view.untyped_storage()]].append((view, stored_name, first_row))
            first_row += len(view)

    def read(name: str, rows: slice) -> Tensor:
        whole = torch.empty(tensors[name].shape)  # Only the pages that are written take memory.
        wanted = whole[rows].zero_()  # A family stores nothing for a head's padding columns.
        for meta, stored_name, first_row in sources[name]:
            view = whole.as_strided(meta.shape, meta.stride(), meta.storage_offset())
            chunks = [x for x in stored.chunks(view.shape) if _may_overlap(view[x], wanted)]
            _load_view(view, view, stored, stored_name, first_row, chunks)
        return whole if len(wanted) == len(whole) else wanted.clone()

    return read


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    """Return whether two views of one storage span any of the same addresses."""

    def end(view: Tensor) -> int:
        steps = zip(view.shape, view.stride(), strict=True)
        return int(view.storage_offset()) + sum((size - 1) * stride for size, stride in steps) + 1

    return first.storage_offset() < end(second) and second.storage_offset() < end(first)


def _load_view(
    view: Tensor,
    scale_view: Tensor,
    stored: StoredTensors,
    name: str,
    first_row: int,
    chunks: Iterable[slice],
) -> None:
    """Fill `chunks` of `view`, which starts at `first_row` of a stored tensor.

    `scale_view` is written only if the view is quantised.
    """
    for rows in chunks:
        stored_rows = slice(first_row + rows.start, first_row + rows.stop)
        chunk = stored.read(name, stored_rows).to(view.device)
        if is_quantised(chunk):
            if chunk.dtype not in CODES.values() or scale_name(name) not in stored.shapes:
                raise MercuryError(f"{name} is {chunk.dtype}, which its config does not say")
            scales = stored.read(scale_name(name), stored_rows).to(view.device)
            if chunk.dtype == view.dtype:
                scale_view[rows, ..., 0] = scales
            else:
                chunk = dequantised(chunk, scales, torch.float32)
        if is_quantised(view) and chunk.dtype != view.dtype:
            chunk, scales = quantised(chunk, view.dtype)
            scale_view[rows, ..., 0] = scales
        view[rows] = chunk


def is_quantised(tensor: Tensor) -> bool:
    return tensor.element_size() == 1


def scale_name(name: str) -> str:
    """Return the name of the scales of the quantised tensor `name`."""
    if name.endswith(".weight"):
        return name.removesuffix("weight") + "scale"
    return f"{name}_scale"


def is_scale(name: str) -> bool:
    """Return whether the model's tensor `name` holds the scales of a quantised one."""
    return name.endswith((".scale", "_scale"))


def _unpickle(path: Path, mmap: bool = False) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise MercuryError("it is not a pickle of tensors alone, and no code is run") from error
