"""Record a function's tensor operations once, and replay them in C with no Python between them.

This is to a CPU what a CUDA graph is to a GPU. The function runs as usual, while its C kernel calls
and its PyTorch operations are recorded as steps. Views and allocations leave no step. Instead, each
tensor that the function makes gets a fixed place in one workspace, which a later tensor reuses. An
operation that has no C kernel is a fallback: the replay returns to Python to run it in PyTorch, and
then goes on in C.

Tensors from outside the function, such as weights and inputs, are read in place. So a replay sees
their new contents, and the function must take the same steps whatever those contents are.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mercury.kernels.native.library import (
    FIRST_ARGUMENT_FIELD,
    INSTRUCTION_FIELDS,
    Call,
    Library,
    RealRowCount,
)
from mercury.kernels.native.operations import Kernels, intercepted
from mercury.kernels.native.packed import Packed
from mercury.kernels.native.workspace import Buffer, Workspace

# A recording has fixed shapes, so its inputs are padded. This maps each padded number of rows to
# the number of those rows that are real, so that the matmuls can skip the others.
RealRows = Mapping[int, int]

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.new_empty, _aten.empty_like)
_DATA_DEPENDENT_TAGS = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


@dataclasses.dataclass(frozen=True)
class Replay:
    """A recorded function. Calling it runs `stages`: C programs, and the fallbacks between them.

    `result` lies in the workspace, so the next replay of any recording there overwrites it.
    """

    stages: Sequence[Callable[[RealRows], None]]
    result: Tensor

    def __call__(self, real_rows: RealRows) -> Tensor:
        for stage in self.stages:
            stage(real_rows)
        return self.result


def record(
    function: Callable[[], Tensor], kernels: Kernels, workspace: Workspace, real_rows: RealRows
) -> tuple[Tensor, Replay | None]:
    """Run `function`, and return its result and its replay.

    The replay is None if the function's steps may depend on the values in its tensors.
    """
    with _Recorder(kernels, real_rows) as recorder, intercepted(recorder.record_calls):
        out = function()
    if not recorder.can_replay:
        return out, None
    return out, recorder.build_replay(out, workspace)


@dataclasses.dataclass
class _Placeholder:
    """Stands for a tensor that the function made. It has memory once its buffer is placed."""

    buffer: Buffer
    dtype: torch.dtype
    shape: Sequence[int]
    stride: Sequence[int]
    offset: int  # This counts values, and not bytes.

    def data_ptr(self) -> int:
        """Return its address, as a tensor does for `Library.encode`."""
        return self.buffer.address + self.offset * self.dtype.itemsize

    def tensor(self) -> Tensor:
        """Return it as a view of the workspace."""
        flat = self.buffer.bytes().view(self.dtype)
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.offset)


class _Fallback(NamedTuple):
    """A PyTorch operation, and the places in the workspace to which its results are copied.

    A destination is None if that result shares an operand's memory, and so needs no copy.
    """

    operation: Any
    args: Any
    kwargs: Any
    destinations: Sequence[Any]

    def __call__(self, real_rows: RealRows) -> None:
        out = self.operation(*self.args, **self.kwargs)
        results = [out] if isinstance(out, Tensor) else out
        for destination, result in zip(self.destinations, results, strict=True):
            if destination is not None:
                destination.copy_(result)


class _Program:
    """Consecutive kernel calls, which are replayed by one call into C."""

    def __init__(self, library: Library, calls: Sequence[Call]) -> None:
        self._library = library
        self._program = library.encode(calls)
        self._fields = np.frombuffer(self._program, np.int64)
        self._real_rows: RealRows = {}
        # The program holds only addresses, so this keeps the memory at those addresses alive.
        self._storages: set[torch.UntypedStorage] = set()
        row_count_fields: dict[int, list[int]] = {}
        for index, call in enumerate(calls):
            first_field = index * INSTRUCTION_FIELDS + FIRST_ARGUMENT_FIELD
            arguments: Sequence[Any] = call.arguments
            for field, argument in enumerate(arguments, first_field):
                if isinstance(argument, _Placeholder):
                    self._storages.add(argument.buffer.memory.untyped_storage())
                elif isinstance(argument, Tensor):
                    self._storages.add(argument.untyped_storage())
                elif isinstance(argument, RealRowCount):
                    row_count_fields.setdefault(int(argument), []).append(field)
        # For each padded number of rows, these are the fields that get the real number.
        self._row_count_fields = {
            rows: np.array(fields) for rows, fields in row_count_fields.items()
        }

    def __call__(self, real_rows: RealRows) -> None:
        if real_rows != self._real_rows:
            self._real_rows = real_rows
            for rows, fields in self._row_count_fields.items():
                self._fields[fields] = real_rows.get(rows, rows)
        self._library.run(self._program)


class _Recorder(TorchDispatchMode):
    """Records the steps of one run.

    PyTorch's operations reach it through `__torch_dispatch__`, and C calls through `record_calls`.
    """

    def __init__(self, kernels: Kernels, real_rows: RealRows) -> None:
        super().__init__()
        self._kernels = kernels
        self._real_rows = real_rows
        self._steps: list[Call | _Fallback] = []
        self._buffers: list[Buffer] = []
        # The keys are weak, so that the run frees its tensors as it would if it were not recorded.
        self._buffer_of = weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer]()
        self.can_replay = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and the default would spend seconds on importing Dynamo."""
        return False

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation.overloadpacket in _ALLOCATIONS:
            return self._track(operation(*args, **kwargs))
        if not kwargs and (kernel_call := self._equivalent_kernel(operation, args)):
            # A mode is off inside its handler, and it must see the kernel allocate its result.
            with self:
                return kernel_call()

        out = operation(*args, **kwargs)
        results = tree_leaves(out)
        # A Python value, such as that of `item`, or a shape that depends on data, could change the
        # steps that follow.
        returns_tensors = bool(results) and all(isinstance(result, Tensor) for result in results)
        if not returns_tensors or any(tag in operation.tags for tag in _DATA_DEPENDENT_TAGS):
            self.can_replay = False
            return out
        operand_storages = {
            x.untyped_storage()
            for x in tree_leaves((args, kwargs))
            if isinstance(x, Tensor) and not isinstance(x, Packed)
        }
        destinations = [
            None if result.untyped_storage() in operand_storages else self._track(result)
            for result in results
        ]
        is_only_a_view = not operation._schema.is_mutable and all(x is None for x in destinations)
        if not is_only_a_view:
            step = _Fallback(operation, args, kwargs, destinations)
            self._steps.append(tree_map_only(Tensor, self._use, step))
        return out

    def _equivalent_kernel(
        self, operation: Any, args: tuple[Any, ...]
    ) -> Callable[[], Tensor] | None:
        """Return a C kernel call with exactly the result of this PyTorch operation, or None."""
        if operation is _aten.add.Tensor and all(_is_activation(x) for x in args):
            x, y = args
            if x.shape == y.shape:
                return functools.partial(self._kernels.add, x, y)
        if operation is _aten.index_select.default:
            x, dim, index = args
            if _is_activation(x) and x.ndim == 2 and dim == 0 and index.dtype == torch.int64:
                return functools.partial(self._kernels.lookup, x, None, index)
        return None

    def record_calls(self, calls: Sequence[Call]) -> list[Call]:
        """Record the calls as steps, and return them as they must run now, skipping the padding."""
        to_run = []
        for call in calls:
            recorded = [self._use(x) if isinstance(x, Tensor) else x for x in call.arguments]
            self._steps.append(call._replace(arguments=recorded))
            unpadded = [
                self._real_rows.get(x, x) if isinstance(x, RealRowCount) else x
                for x in call.arguments
            ]
            to_run.append(call._replace(arguments=unpadded))
        return to_run

    def _track(self, tensor: Tensor) -> Tensor:
        """Give a buffer to a tensor that the function has just made, and return the tensor."""
        storage = tensor.untyped_storage()
        if storage not in self._buffer_of:
            step = len(self._steps)
            buffer = Buffer(storage.nbytes(), first_step=step, last_step=step)
            self._buffers.append(buffer)
            self._buffer_of[storage] = buffer
        return tensor

    def _use(self, tensor: Tensor) -> Any:
        """Return what stands for `tensor` in the next step, and keep its buffer alive until then.

        A tensor from outside the function stands for itself.
        """
        if isinstance(tensor, Packed) or tensor.untyped_storage() not in self._buffer_of:
            return tensor
        buffer = self._buffer_of[tensor.untyped_storage()]
        buffer.last_step = len(self._steps)
        offset = int(tensor.storage_offset())
        return _Placeholder(buffer, tensor.dtype, tensor.shape, tensor.stride(), offset)

    def build_replay(self, out: Tensor, workspace: Workspace) -> Replay:
        """Place the recorded tensors in `workspace`, and return a replay whose result is `out`."""
        result = self._use(out)
        workspace.place(self._buffers)
        stages: list[Callable[[RealRows], None]] = []
        for are_c_calls, run in itertools.groupby(self._steps, lambda step: isinstance(step, Call)):
            steps: list[Any] = list(run)
            if are_c_calls:
                stages.append(_Program(self._kernels.library, steps))
            else:
                stages += tree_map_only(_Placeholder, _Placeholder.tensor, steps)
        return Replay(stages, tree_map_only(_Placeholder, _Placeholder.tensor, result))


def _is_activation(x: Any) -> bool:
    """Return whether `x` is a tensor that the C kernels could take as activations, with no copy."""
    return type(x) is Tensor and x.dtype == torch.float32 and x.ndim > 0 and x.is_contiguous()
