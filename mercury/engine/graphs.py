"""Record a pass once and replay it, since issuing its operations costs more than running them.

On a CPU the recording is a program of the C kernels, and on a GPU it is a CUDA graph. Either has
fixed shapes, so sizes are rounded up to buckets.
"""

import abc
import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.kernels.checks import passes_check, require_close
from mercury.kernels.native import Kernels, recording
from mercury.kernels.native.recording import RealRows
from mercury.kernels.native.workspace import Workspace
from mercury.model.devices import on_device

Forward = Callable[..., Tensor]  # a pass, as a function of its input tensors

_EAGER_RUNS = 2  # of a bucket before a CUDA graph is recorded, which costs several passes
_MAX_GRAPHS = 256
_RECORDING = threading.Lock()  # a process records one CUDA graph at a time


def bucket(size: int) -> int:
    """Round `size` up: to a power of two up to 64, and above that by at most a quarter."""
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
    """One recorded pass."""

    load: Callable[[Sequence[Input]], None]  # puts new inputs where the recording reads them
    replay: Callable[[RealRows, int], Tensor]  # returns a copy of the first rows of its result


class Graphs(abc.ABC):
    """One model's recorded passes. They hold no cache, so all of its engines share them."""

    max_tokens: int  # the most rows of a pass that is recorded

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recorded: dict[Hashable, _Recorded] = {}
        self._recordings_left = _MAX_GRAPHS  # a recording that fails sets it to zero

    def __len__(self) -> int:
        return len(self._recorded)

    def run(
        self,
        forward: Forward,
        variant: Hashable,
        inputs: Sequence[Input],
        real_rows: RealRows,
        num_results: int,
    ) -> Tensor:
        """Return `forward(*inputs)[:num_results]`, by a replay if there is a recording.

        The operations of `forward` must follow from `variant` and the padded lengths alone.
        `real_rows` says how many rows of each padded length are not padding.
        """
        key = variant, *[item.length for item in inputs]
        with self._lock:
            if recorded := self._recorded.get(key):
                recorded.load(inputs)
                return recorded.replay(real_rows, num_results)
            return self._run_unrecorded(key, forward, inputs, real_rows)[:num_results]

    @abc.abstractmethod
    def _run_unrecorded(
        self, key: Hashable, forward: Forward, inputs: Sequence[Input], real_rows: RealRows
    ) -> Tensor:
        """Run the pass, and record it under `key` once that is worth its cost."""


class CpuGraphs(Graphs):
    """A bucket's first pass is recorded as it runs. Products skip the rows that are padding."""

    # Products are as efficient at this size as at any, and the activations still fit the cache.
    max_tokens = 128

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels, self._workspace = kernels, Workspace()

    def _run_unrecorded(
        self, key: Hashable, forward: Forward, inputs: Sequence[Input], real_rows: RealRows
    ) -> Tensor:
        if not self._recordings_left:
            return forward(*(torch.from_numpy(item.array) for item in inputs))
        arrays = [item.padded() for item in inputs]
        tensors = [torch.from_numpy(array) for array in arrays]
        out, replay = recording.record(
            lambda: forward(*tensors), self._kernels, self._workspace, real_rows
        )

        def load(new: Sequence[Input]) -> None:
            for item, array in zip(new, arrays, strict=True):
                item.write_to(array)

        # Every bucket has the same steps, so one check serves. Running a pass again is harmless:
        # it writes the same keys to the same slots.
        if replay and (self._recorded or _replay_matches(lambda: replay(real_rows), out)):
            result = replay.result.numpy()  # NumPy starts a small copy sooner than PyTorch

            def replay_and_copy(real_rows: RealRows, num_results: int) -> Tensor:
                replay(real_rows)
                return torch.from_numpy(result[:num_results].copy())

            self._recorded[key] = _Recorded(load, replay_and_copy)
            self._recordings_left -= 1
        else:
            self._recordings_left = 0
        return out


def _replay_matches(replay: Callable[[], Tensor], expected: Tensor) -> bool:
    def check() -> None:
        require_close(replay().nan_to_num(), expected.nan_to_num(), expected.dtype)

    return passes_check("a recorded pass", expected.device, check)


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
        self, key: Hashable, forward: Forward, inputs: Sequence[Input], real_rows: RealRows
    ) -> Tensor:
        tensors = [on_device(item.padded(), self._device) for item in inputs]
        out = forward(*tensors)
        self._runs[key] += 1
        if self._runs[key] == _EAGER_RUNS and self._recordings_left:
            self._keep(key, forward, tensors, out)
        return out

    def _keep(
        self, key: Hashable, forward: Forward, tensors: list[Tensor], expected: Tensor
    ) -> None:
        """Record a CUDA graph, and keep it if its replay gives `expected`.

        Running the pass again is harmless, since it writes the same keys to the same slots.
        """

        def load(new: Sequence[Input]) -> None:
            for item, tensor in zip(new, tensors, strict=True):
                tensor.copy_(torch.from_numpy(item.padded()), non_blocking=True)

        def check() -> None:
            if replay := self.record(lambda: forward(*tensors)):
                require_close(replay(), expected, expected.dtype)
                self._recorded[key] = _Recorded(load, lambda _, rows: replay()[:rows].clone())

        if passes_check("a CUDA graph", self._device, check):
            self._recordings_left -= 1
        else:
            self._recordings_left = 0

    def record(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        """Capture `forward` as a CUDA graph, and return a function that replays it."""
        if self._device.type != "cuda":
            return None
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        # A recording that fails does not leave its stream, so the stream is entered separately.
        with (
            _RECORDING,
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
            capture,
        ):
            out = forward()

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
