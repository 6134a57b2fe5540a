"""The two ways to write a checkpoint. In both, a crash leaves the previous checkpoint whole.

A single process writes one file. Several ranks each write their share into a new folder, while
training goes on, and rank 0 then replaces `last.ckpt` by a small file that names that folder.
"""

import secrets
import shutil
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor

from mercury.checkpoint.training_checkpoint import (
    RECORD_KEY,
    SHARDED_VERSION,
    SHARDS_KEY,
    WHOLE_VERSION,
)
from mercury.errors import first_line
from mercury.model.weights import RowShard
from mercury.training.checkpointing.folder import RunFolder, write_tensors
from mercury.training.checkpointing.state import Entry, frozen_entries, state_entries
from mercury.training.module import DiffusionModule
from mercury.training.optimizer import EMA
from mercury.training.strategies.base import DDP


class Writer(ABC):
    """Every rank has one. It records a failure and does not raise, since the other ranks go on."""

    def __init__(self, module: DiffusionModule, folder: RunFolder) -> None:
        self.failure: str | None = None
        self.saved_step = module.global_step
        self._module = module
        self._folder = folder

    @abstractmethod
    def write_frozen(self) -> None:
        """Store the weights that training does not change."""

    @abstractmethod
    def write(self, contents: dict[str, Any]) -> None:
        """Begin to store the run's tensors, with Lightning's `contents`. `wait` must come first."""

    @abstractmethod
    def wait(self) -> None:
        """Return once the latest checkpoint is complete, or has failed."""

    def _commit(self, contents: dict[str, Any]) -> None:
        self._folder.commit(contents, self._module.config.trainer.keep_checkpoints)
        self.saved_step = contents["global_step"]

    @contextmanager
    def _failure_recorded(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            self.failure = getattr(error, "strerror", None) or first_line(error)


class WholeWriter(Writer):
    """Writes version 1."""

    def write_frozen(self) -> None:
        gather = self._module.strategy.gather
        frozen = {name: gather(tensor) for name, tensor, _ in frozen_entries(self._module)}
        with self._failure_recorded():
            write_tensors(frozen, self._folder.frozen_file)

    def write(self, contents: dict[str, Any]) -> None:
        state: dict[str, Tensor] = {}
        moments: dict[str, dict[str, Tensor]] = defaultdict(dict)
        names = {parameter: name for name, parameter in self._module.model.named_parameters()}
        for name, tensor, key in state_entries(self._module):
            whole = self._module.strategy.gather(tensor, key)
            if key is None or key == EMA:
                state[name] = whole
            else:
                moments[names[cast(Any, tensor)]][key] = whole
        contents |= {"state_dict": state, "optimizer_states": [dict(moments)]}
        contents[RECORD_KEY]["format_version"] = WHOLE_VERSION
        with self._failure_recorded():
            self._commit(contents)

    def wait(self) -> None:
        """Return at once, since `write` has finished."""


class ShardWriter(Writer):
    """Writes version 2. A step waits only while each rank copies its share to host memory."""

    def __init__(self, module: DiffusionModule, folder: RunFolder) -> None:
        super().__init__(module, folder)
        self._strategy = cast(DDP, module.strategy)
        # The writing thread has a group of its own, so its messages never mix with training's.
        self._group = dist.new_group(timeout=self._strategy.timeout, backend="gloo")
        # With this in its name, no folder is one that a killed command may still be writing.
        self._token = self._strategy.broadcast(secrets.token_hex(4))
        self._thread: threading.Thread | None = None

    def write_frozen(self) -> None:
        shards = self._copied_shares(frozen_entries(self._module))
        with self._failure_recorded():
            self._write_shards(shards, self._folder.frozen_folder)

    def write(self, contents: dict[str, Any]) -> None:
        shards = self._copied_shares(state_entries(self._module))
        folder = self._folder.shards_folder(contents["global_step"], self._token)
        contents[RECORD_KEY] |= {"format_version": SHARDED_VERSION, SHARDS_KEY: folder.name}

        def write_and_commit() -> None:
            with self._failure_recorded():
                self._write_shards(shards, folder)
                if self._strategy.is_global_zero:
                    self._commit(contents)

        self._thread = threading.Thread(target=write_and_commit, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _copied_shares(self, entries: Iterable[Entry]) -> dict[str, RowShard]:
        shards = {}
        for name, tensor, key in entries:
            share = self._strategy.share_to_write(tensor, key)
            shards[name] = share._replace(values=share.values.to("cpu", copy=True))
        return shards

    def _write_shards(self, shards: dict[str, RowShard], folder: Path) -> None:
        from mercury.checkpoint.shards import write_shards  # It takes a second to import.

        try:
            write_shards(shards, folder, self._group)
        except OSError:
            if self._strategy.is_global_zero:  # The disk may be full.
                shutil.rmtree(folder, ignore_errors=True)
            raise
