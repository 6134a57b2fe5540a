"""Record a pass once and replay it, since issuing its operations costs more than running them.

On a CPU the recording is a program of the C kernels, and on a GPU it is a CUDA graph. Either has
fixed shapes, so sizes are rounded up to buckets. The CUDA graphs have never run on a GPU.
"""

import abc
import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.kernels.dispatch import passes_check, require_close
from mercury.kernels.native import Kernels, recording
from mercury.kernels.native.recording import RealRows
from mercury.kernels.native.workspace import Workspace
from mercury.model.devices import on_device

Work = Callable[..., Tensor]

_EAGER_RUNS = 2  # of a bucket before a CUDA graph is recorded, which costs several passes
_MOST_GRAPHS = 256
_RECORDING = threading.Lock()  # a process records one CUDA graph at a time


def bucket(size: int) -> int:
    """The next power of two up to 64, and above that at most a quarter more."""
    power = 1 << (size - 1).bit_length()
    return power if power <= 64 else size + -size % (power // 8)


class Input(NamedTuple):
    """An array that a pass reads, and the length to which a recording pads it."""

    array: np.ndarray
    length: int
    padding: int = 0

    def padded(self) -> np.ndarray:
        out = np.empty((self.length, *self.array.shape[1:]), self.array.dtype)
        self.write_to(out)
        return out

    def write_to(self, out: np.ndarray) -> None:
        used = len(self.array)
        out[:used] = self.array
        if used < self.length:
            out[used:] = self.padding


class _Recorded(NamedTuple):
    load: Callable[[Sequence[Input]], None]  # puts new inputs where the recording reads them
    replay: Callable[[RealRows, int], Tensor]  # returns a copy of the first rows of its result


class Graphs(abc.ABC):
    """One model's recorded passes. They hold no cache, so all of its engines share them."""

    max_tokens: int  # in a pass that is recorded

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._recorded: dict[Hashable, _Recorded] = {}
        self._recordings_left = _MOST_GRAPHS  # a recording that fails sets it to zero

    def __len__(self) -> int:
        return len(self._recorded)

    def run(
        self,
        work: Work,
        variant: Hashable,
        inputs: Sequence[Input],
        real_rows: RealRows,
        wanted: int,
    ) -> Tensor:
        """`work(*inputs)[:wanted]`. The work must follow from `variant` and the lengths alone."""
        key = variant, *[one.length for one in inputs]
        with self._turn:
            if recorded := self._recorded.get(key):
                recorded.load(inputs)
                return recorded.replay(real_rows, wanted)
            return self._run_unrecorded(key, work, inputs, real_rows)[:wanted]

    @abc.abstractmethod
    def _run_unrecorded(
        self, key: Hashable, work: Work, inputs: Sequence[Input], real_rows: RealRows
    ) -> Tensor:
        """Run the pass, and record it under `key` if the time has come."""


class CpuGraphs(Graphs):
    """A bucket's first pass is recorded as it runs. Products skip the rows that are padding."""

    # Products are as efficient at this size as at any, and the activations still fit the cache.
    max_tokens = 128

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels, self._workspace = kernels, Workspace()

    def _run_unrecorded(
        self, key: Hashable, work: Work, inputs: Sequence[Input], real_rows: RealRows
    ) -> Tensor:
        if not self._recordings_left:
            return work(*(torch.from_numpy(one.array) for one in inputs))
        arrays = [one.padded() for one in inputs]
        tensors = [torch.from_numpy(array) for array in arrays]
        out, replay = recording.record(
            lambda: work(*tensors), self._kernels, self._workspace, real_rows
        )

        def load(new: Sequence[Input]) -> None:
            for one, array in zip(new, arrays, strict=True):
                one.write_to(array)

        # Every bucket has the same steps, so one check serves. Running a pass again is harmless:
        # it writes the same keys to the same slots.
        if replay and (self._recorded or _replays(lambda: replay(real_rows), out)):
            result = replay.result.numpy()  # NumPy copies sooner than PyTorch from cold caches

            def replay_and_copy(real_rows: RealRows, wanted: int) -> Tensor:
                replay(real_rows)
                return torch.from_numpy(result[:wanted].copy())

            self._recorded[key] = _Recorded(load, replay_and_copy)
            self._recordings_left -= 1
        else:
            self._recordings_left = 0
        return out


def _replays(replay: Callable[[], Tensor], wanted: Tensor) -> bool:
    def check() -> None:
        require_close(replay().nan_to_num(), wanted.nan_to_num(), wanted.dtype)

    return passes_check("a recorded pass", wanted.device, check)


class CudaGraphs(Graphs):
    """A bucket is recorded after its first passes, which compile its kernels."""

    max_tokens = 2048  # a larger pass keeps a GPU busy anyway

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._runs: collections.Counter[Hashable] = collections.Counter()
        if device.type == "cuda":  # graphs share memory only if they are recorded on one stream
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def _run_unrecorded(
        self, key: Hashable, work: Work, inputs: Sequence[Input], real_rows: RealRows
    ) -> Tensor:
        tensors = [on_device(one.padded(), self._device) for one in inputs]
        out = work(*tensors)
        self._runs[key] += 1
        if self._runs[key] == _EAGER_RUNS and self._recordings_left:
            self._keep(key, work, tensors, out)
        return out

    def _keep(self, key: Hashable, work: Work, tensors: list[Tensor], wanted: Tensor) -> None:
        """Running a pass again is harmless: it writes the same keys to the same slots."""

        def load(new: Sequence[Input]) -> None:
            for one, tensor in zip(new, tensors, strict=True):
                tensor.copy_(torch.from_numpy(one.padded()), non_blocking=True)

        def check() -> None:
            if replay := self.record(lambda: work(*tensors)):
                require_close(replay(), wanted, wanted.dtype)
                self._recorded[key] = _Recorded(load, lambda _, rows: replay()[:rows].clone())

        self._recordings_left = (
            self._recordings_left - 1 if passes_check("a CUDA graph", self._device, check) else 0
        )

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        if self._device.type != "cuda":
            return None
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        # A recording that fails does not leave its stream, so that is entered apart.
        with (
            _RECORDING,
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
            capture,
        ):
            out = work()

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
