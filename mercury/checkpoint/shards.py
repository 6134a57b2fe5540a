"""Tensors that several ranks write at once, as a folder of `torch.distributed.checkpoint`.

A rank's share of a tensor is a range of its rows, whatever the strategy. Any range can be read
back, so the reader may have another layout than the writer had, or be a single process.
"""

import math
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from mercury.errors import MercuryError, first_line
from mercury.model.weights import ALL_ROWS, RowShard

# The folder's index is a pickle. It may name these, and the classes of `_METADATA_MODULE`.
_METADATA_MODULE = "torch.distributed.checkpoint.metadata"
_OTHER_METADATA_NAMES = {
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
    "torch.Size",
    "torch.float32",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
}


def write_shards(shards: Mapping[str, RowShard], folder: Path, group: Any) -> None:
    """Write this rank's `shards`. Every rank of `group` calls this, and all raise if one fails."""
    try:
        writer = dcp.FileSystemWriter(folder)
        dcp.save({}, storage_writer=writer, planner=_RowSavePlanner(shards), process_group=group)
    except dcp.CheckpointException as error:
        failure, _ = next(iter(error.failures.values()))
        # PyTorch raises a RuntimeError on closing a file, which hides a full disk.
        cause = failure.__context__ if isinstance(failure.__context__, OSError) else failure
        raise cause if isinstance(cause, OSError) else OSError(first_line(cause)) from error


class _RowSavePlanner(dcp.DefaultSavePlanner):
    """Tells the writer where in its whole tensor each shard lies."""

    def __init__(self, shards: Mapping[str, RowShard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = shards

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, shard in self._shards.items():
            if len(shard.values):
                chunk = _chunk(shard.first_row, shard.values.shape)
                properties = TensorProperties(shard.values.dtype)
                data = TensorWriteData(chunk, properties, shard.shape)
                index = MetadataIndex(name, chunk.offsets)
                items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._shards[index.fqn].values


class ShardedTensors:
    """The tensors in a folder of shards. Reading needs no process group."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            with (folder / ".metadata").open("rb") as file:
                metadata = _MetadataUnpickler(file).load()
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise MercuryError(f"cannot read {folder}: {first_line(error):.160}") from error
        self._stored = metadata.state_dict_metadata
        self.shapes = {name: stored.size for name, stored in self._stored.items()}
        self._reader = dcp.FileSystemReader(folder)
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """Return some rows of a tensor. Only the shards that hold any of them are read."""
        stored = self._stored[name]
        start, stop, _ = rows.indices(stored.size[0])
        out = torch.empty(stop - start, *stored.size[1:], dtype=stored.properties.dtype)
        if not len(out):
            return out
        items = create_read_items_for_chunk_list(name, stored, [_chunk(start, out.shape)])
        try:
            if sum(math.prod(item.lengths) for item in items) != out.numel():
                raise ValueError(f"its shards do not cover {name}")
            self._reader.read_data(dcp.LoadPlan(items), _RowLoadPlanner(out)).wait()
        except Exception as error:  # A damaged file can raise nearly anything.
            raise MercuryError(f"cannot read {self._folder}: {first_line(error):.160}") from error
        return out


class _RowLoadPlanner(dcp.DefaultLoadPlanner):
    """Has the reader fill one tensor."""

    def __init__(self, out: Tensor) -> None:
        super().__init__()
        self._out = out

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._out


class _MetadataUnpickler(pickle.Unpickler):
    """Reads the index of a folder without running any code that it might name."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _OTHER_METADATA_NAMES:
            return super().find_class(module, name)
        if module == _METADATA_MODULE and "." not in name:
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"its index names {module}.{name}, and no code is run")


def _chunk(first_row: int, shape: torch.Size) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size([first_row] + [0] * (len(shape) - 1)), shape)
