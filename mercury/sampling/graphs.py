"""Replay a pass as one CUDA graph, since launching its kernels costs more than running them.

A graph has fixed shapes, so sizes are rounded up to buckets. Recording has never run on a GPU.
"""

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.kernels.dispatch import passes, require_close
from mercury.model.placement import on_device

Work = Callable[..., Tensor]
Replay = Callable[[], Tensor]

_EAGER_RUNS = 2  # of a bucket before it is recorded, which costs as much as several passes
_MOST_GRAPHS = 256
_RECORDING = threading.Lock()  # a process records one graph at a time


def bucket(size: int) -> int:
    """The next power of two up to 64, and above that at most a quarter more."""
    power = 1 << (size - 1).bit_length()
    return power if power <= 64 else size + -size % (power // 8)


def padded(array: np.ndarray, size: int, value: int = 0) -> np.ndarray:
    rest = np.full((size - len(array), *array.shape[1:]), value, array.dtype)
    return np.concatenate([array, rest])


class _Recorded(NamedTuple):
    inputs: list[Tensor]
    replay: Replay


class Graphs:
    """One model's graphs. They hold no cache, so all of its engines share them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._turn = device, threading.Lock()
        self._runs: collections.Counter[Hashable] = collections.Counter()
        self._recorded: dict[Hashable, _Recorded] = {}
        self._room = _MOST_GRAPHS
        if device.type == "cuda":  # graphs share memory only if they are recorded on one stream
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __len__(self) -> int:
        return len(self._recorded)

    def run(self, work: Work, variant: Hashable, arrays: Sequence[np.ndarray]) -> Tensor:
        """`work(*arrays)`, which must be the same work whenever `variant` and the shapes are."""
        key = variant, *(array.shape for array in arrays)
        with self._turn:
            if recorded := self._recorded.get(key):
                for fixed, array in zip(recorded.inputs, arrays, strict=True):
                    fixed.copy_(torch.from_numpy(array), non_blocking=True)
                return recorded.replay().clone()  # graphs share their memory
            inputs = [on_device(array, self._device) for array in arrays]
            out = work(*inputs)
            self._runs[key] += 1
            if self._runs[key] == _EAGER_RUNS and self._room:
                self._keep(key, work, inputs, out)
            return out

    def _keep(self, key: Hashable, work: Work, inputs: list[Tensor], wanted: Tensor) -> None:
        """Running a pass again is harmless: it writes the same keys to the same slots."""

        def check() -> None:
            if replay := self.record(lambda: work(*inputs)):
                require_close(replay(), wanted, wanted.dtype)
                self._recorded[key] = _Recorded(inputs, replay)

        self._room = self._room - 1 if passes("a CUDA graph", self._device, check) else 0

    def record(self, work: Replay) -> Replay | None:
        if self._device.type != "cuda":
            return None
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        recording = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        # A recording that fails does not leave its stream, so that is entered apart.
        with (
            _RECORDING,
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
            recording,
        ):
            out = work()

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
