"""Read a training checkpoint, to resume its run or to use its model.

A checkpoint is a `.ckpt` file in a run's `checkpoints/`. In version 1, which a single process
writes, the file holds the tensors. In version 2 it names a folder of shards beside it.
`docs/api.md` describes both, and `mercury.training.checkpointing` writes them.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.stored_config import config_from_dict
from mercury.checkpoint.tensors import StoredTensors
from mercury.errors import MercuryError, first_line
from mercury.model.weights import ALL_ROWS, ReadWeights, with_lora_merged

SUFFIX = ".ckpt"
WHOLE_VERSION = 1
SHARDED_VERSION = 2
RECORD_KEY = "mercury"  # This is the file's entry that describes the run.
SHARDS_KEY = "shards"  # In version 2, this entry of the record names the folder of the tensors.
TOTALS_KEY = "totals"  # The first release did not store this entry of the file.
# The weights that training does not change are stored once, in one of these.
FROZEN_FILE = "frozen.pt"
FROZEN_FOLDER = "frozen"
# These begin the names of the tensors.
MODEL_PREFIX = "model."
EMA_PREFIX = "ema."


def moment_name(parameter_name: str, key: str) -> str:
    """Return the stored name of one tensor of a parameter's optimizer state."""
    return f"optimizer.{parameter_name}.{key}"


def is_training_checkpoint(name: str) -> bool:
    """Return whether a user's name for a model is that of a file in a run's `checkpoints/`."""
    return name.endswith(SUFFIX) and not Path(name).expanduser().is_dir()


class _Tensors(Protocol):
    @property
    def shapes(self) -> Mapping[str, torch.Size]: ...

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor: ...


class _MappedTensors:
    """Whole tensors in a file that is mapped into memory."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        return self._tensors[name][rows].clone()


class TrainingCheckpoint:
    """One checkpoint of a run. Opening it reads no tensor.

    Attributes:
        record: What `docs/api.md` lists for the entry `mercury`.
        step: The number of steps that had been taken.
        totals: The steps, and if they were stored the tokens, FLOPs and seconds that they took.
    """

    def __init__(self, path: Path, purpose: str = "read") -> None:
        self.path = path
        self._purpose = purpose  # An error begins with "cannot" and these words.
        self._contents = _load(path, purpose)
        if not isinstance(self._contents, dict) or not self._contents.get(RECORD_KEY):
            raise MercuryError(f"cannot {purpose} {path}: it is not Mercury's")
        self.record: dict[str, Any] = self._contents[RECORD_KEY]
        if (version := self.record["format_version"]) not in (WHOLE_VERSION, SHARDED_VERSION):
            raise MercuryError(f"{path} has format version {version}; upgrade Mercury")
        self.step: int = self._contents["global_step"]
        self.totals: dict[str, Any] = self._contents.get(TOTALS_KEY, {"steps": self.step})

    @property
    def config(self) -> CheckpointConfig:
        return config_from_dict(self.record["card"])

    @property
    def tokenizer_folder(self) -> Path:
        return self.path.absolute().parent.parent / "tokenizer"

    @functools.cached_property
    def tensors(self) -> _Tensors:
        """The trained weights, their EMA, the buffers and the optimizer's moments."""
        if SHARDS_KEY in self.record:
            return _sharded(self.path.with_name(self.record[SHARDS_KEY]))
        (moments,) = self._contents["optimizer_states"]
        tensors = dict(self._contents["state_dict"])
        for name, state in moments.items():
            tensors |= {moment_name(name, key): tensor for key, tensor in state.items()}
        return _MappedTensors(tensors)

    def trained_weights(self) -> ReadWeights:
        """Return the weights with which training goes on, adapters and frozen ones included."""
        return self._reader([MODEL_PREFIX])[1]

    def averaged_weights(self) -> tuple[dict[str, torch.Size], ReadWeights]:
        """Return the shapes and the values of the EMA where there is one, adapters included."""
        return self._reader([MODEL_PREFIX, EMA_PREFIX])

    def exported_weights(self) -> tuple[dict[str, torch.Size], ReadWeights]:
        """Return `averaged_weights`, with LoRA merged in."""
        shapes, read = self.averaged_weights()
        rank, alpha = (self.record["recipe"].get(name) for name in ("lora.rank", "lora.alpha"))
        plain = {name: shape for name, shape in shapes.items() if ".lora." not in name}
        return plain, with_lora_merged(read, shapes, alpha / rank if alpha else 1.0)

    def _reader(self, prefixes: list[str]) -> tuple[dict[str, torch.Size], ReadWeights]:
        """Find each of the model's tensors, under the last of `prefixes` that has it."""
        places: dict[str, tuple[_Tensors, str]] = {}
        if any(self.record["recipe"].get(name) for name in ("lora.rank", "drafter.rank")):
            frozen = self._frozen()
            places = {name: (frozen, name) for name in frozen.shapes}
        for prefix in prefixes:
            for stored_name in self.tensors.shapes:
                if stored_name.startswith(prefix):
                    places[stored_name.removeprefix(prefix)] = self.tensors, stored_name

        def read(name: str, rows: slice) -> Tensor:
            if name not in places:
                raise MercuryError(f"cannot {self._purpose} {self.path}: {name} is missing")
            tensors, stored_name = places[name]
            return tensors.read(stored_name, rows)

        return {name: tensors.shapes[key] for name, (tensors, key) in places.items()}, read

    def _frozen(self) -> _Tensors:
        file, folder = self.path.with_name(FROZEN_FILE), self.path.with_name(FROZEN_FOLDER)
        return _sharded(folder) if folder.is_dir() else _MappedTensors(_load(file, self._purpose))


class ExportedTensors(StoredTensors):
    """The model of a training checkpoint, presented as the tensors of an export."""

    def __init__(self, checkpoint: TrainingCheckpoint) -> None:
        super().__init__([])
        shapes, read = checkpoint.exported_weights()
        self.shapes = {name: list(shape) for name, shape in shapes.items()}
        # A shard can only be read whole, so the tensor that is being loaded stays in memory.
        self._read_whole = functools.lru_cache(1)(lambda name: read(name, ALL_ROWS))

    def read(self, name: str, rows: slice) -> Tensor:
        return self._read_whole(name)[rows]


def _sharded(folder: Path) -> _Tensors:
    from mercury.checkpoint.shards import ShardedTensors  # It takes a second to import.

    return ShardedTensors(folder)


def _load(path: Path, purpose: str) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise MercuryError(f"cannot {purpose} {path}: {first_line(error):.120}") from error
