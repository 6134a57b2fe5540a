"""Record a function's tensor operations once, and replay them in C with no Python between them.

This is to a CPU what a CUDA graph is to a GPU. The function runs as usual, while its kernel calls
and PyTorch's operations are noted. Views and allocations leave no step: each tensor that it makes
gets a fixed place in one workspace, which later tensors take over. An operation that has no C
kernel falls back to PyTorch, and splits the replay into two native calls.

Tensors from outside, such as weights and inputs, are read where they lie. So a replay sees their
new contents, and the function must do the same work whatever those are.
"""

import dataclasses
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

# For each count of rows that includes padding, how many of the rows are real.
RealRows = Mapping[int, int]

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.new_empty, _aten.empty_like)
_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


@dataclasses.dataclass(frozen=True)
class Replay:
    """A recorded function. Its result lies in the workspace, and the next replay overwrites it."""

    parts: Sequence[Callable[[RealRows], None]]  # native calls, and the fallbacks between them
    result: Tensor

    def __call__(self, real_rows: RealRows) -> Tensor:
        for part in self.parts:
            part(real_rows)
        return self.result


def record(
    work: Callable[[], Tensor], kernels: Kernels, workspace: Workspace, real_rows: RealRows
) -> tuple[Tensor, Replay | None]:
    """Run `work`. Return its result, and a replay unless its steps depend on tensors' values."""
    with _Recorder(kernels, real_rows) as recorder, intercepted(recorder.note_calls):
        out = work()
    return out, recorder.replay(out, workspace) if recorder.repeatable else None


@dataclasses.dataclass
class _View:
    """A tensor that the function made, without its memory."""

    buffer: Buffer
    dtype: torch.dtype
    shape: Sequence[int]
    stride: Sequence[int]
    offset: int  # in values

    def data_ptr(self) -> int:
        return self.buffer.address + self.offset * self.dtype.itemsize

    def tensor(self) -> Tensor:
        flat = self.buffer.bytes().view(self.dtype)
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.offset)


class _Fallback(NamedTuple):
    """An operation of PyTorch's, and where its results go. None is for one that needs no copy."""

    operation: Any
    args: Any
    kwargs: Any
    results: Sequence[Any]

    def __call__(self, real_rows: RealRows) -> None:
        found = self.operation(*self.args, **self.kwargs)
        found = [found] if isinstance(found, Tensor) else found
        for place, result in zip(self.results, found, strict=True):
            if place is not None:
                place.copy_(result)


class _NativeCall:
    """Consecutive kernel calls, as one program."""

    def __init__(self, library: Library, calls: Sequence[Call]) -> None:
        self._library, self._program = library, library.encode(calls)
        # The program holds addresses alone, so this keeps the memory behind them alive.
        arguments = [x for call in calls for x in call.arguments]
        held = (x.buffer.memory if isinstance(x, _View) else x for x in arguments)
        self._memory = {x.untyped_storage() for x in held if isinstance(x, Tensor)}
        self._fields = np.frombuffer(self._program, np.int64)
        self._real_rows: RealRows = {}
        places: dict[int, list[int]] = {}
        for first, call in zip(itertools.count(FIRST_ARGUMENT_FIELD, INSTRUCTION_FIELDS), calls):
            for field, argument in enumerate(call.arguments, first):
                if isinstance(argument, RealRowCount):
                    places.setdefault(int(argument), []).append(field)
        self._row_count_fields = {rows: np.array(fields) for rows, fields in places.items()}

    def __call__(self, real_rows: RealRows) -> None:
        if real_rows != self._real_rows:
            self._real_rows = real_rows
            for rows, fields in self._row_count_fields.items():
                self._fields[fields] = real_rows.get(rows, rows)
        self._library.run(self._program)


class _Recorder(TorchDispatchMode):
    """Notes the steps of one run."""

    def __init__(self, kernels: Kernels, real_rows: RealRows) -> None:
        super().__init__()
        self._kernels, self._real_rows = kernels, real_rows
        self._steps: list[Call | _Fallback] = []
        self._buffers: list[Buffer] = []
        # Weak, so that the run frees its tensors as it would unrecorded.
        self._buffer_of = weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer]()
        self.repeatable = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and the default would spend seconds on importing Dynamo."""
        return False

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation.overloadpacket in _ALLOCATIONS:
            return self._note_new(operation(*args, **kwargs))
        if not kwargs and (kernel := self._kernel_for(operation, *args)):
            with self:  # a mode is off inside its own handler
                return kernel()
        out = operation(*args, **kwargs)
        results = tree_leaves(out)
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        has_values = not results or not all(isinstance(result, Tensor) for result in results)
        if has_values or any(tag in operation.tags for tag in _DATA_DEPENDENT):
            self.repeatable = False
            return out
        old = {x.untyped_storage() for x in operands if not isinstance(x, Packed)}
        new = [None if x.untyped_storage() in old else self._note_new(x) for x in results]
        if operation._schema.is_mutable or any(x is not None for x in new):
            noted = tree_map_only(Tensor, self._note_use, (args, kwargs, new))
            self._steps.append(_Fallback(operation, *noted))
        return out

    def _kernel_for(self, operation: Any, *args: Any) -> Callable[[], Tensor] | None:
        """A kernel call with the very result of this operation of PyTorch's, if there is one."""
        if operation is _aten.add.Tensor and all(map(_is_activation, args)):
            x, y = args
            if x.shape == y.shape:
                return lambda: self._kernels.add(x, y)
        if operation is _aten.index_select.default:
            x, dim, index = args
            if _is_activation(x) and x.ndim == 2 and dim == 0 and index.dtype == torch.int64:
                return lambda: self._kernels.lookup(x, None, index)
        return None

    def note_calls(self, calls: Sequence[Call]) -> list[Call]:
        """Note the calls as steps, and return them as they are to run now, without padding."""
        for call in calls:
            noted = [self._note_use(x) if isinstance(x, Tensor) else x for x in call.arguments]
            self._steps.append(call._replace(arguments=noted))
        real = self._real_rows
        return [
            call._replace(
                arguments=[
                    real.get(x, x) if isinstance(x, RealRowCount) else x for x in call.arguments
                ]
            )
            for call in calls
        ]

    def _note_new(self, tensor: Tensor) -> Tensor:
        storage, step = tensor.untyped_storage(), len(self._steps)
        if storage not in self._buffer_of:
            self._buffers.append(Buffer(storage.nbytes(), step, step))
            self._buffer_of[storage] = self._buffers[-1]
        return tensor

    def _note_use(self, tensor: Tensor) -> Any:
        """What stands for `tensor` in the step that is being noted."""
        if isinstance(tensor, Packed) or tensor.untyped_storage() not in self._buffer_of:
            return tensor
        buffer = self._buffer_of[tensor.untyped_storage()]
        buffer.last_step = len(self._steps)
        offset = int(tensor.storage_offset())
        return _View(buffer, tensor.dtype, tensor.shape, tensor.stride(), offset)

    def replay(self, out: Tensor, workspace: Workspace) -> Replay:
        noted_out = self._note_use(out)
        workspace.place(self._buffers)
        parts: list[Callable[[RealRows], None]] = []
        for is_native, group in itertools.groupby(self._steps, lambda x: isinstance(x, Call)):
            steps: list[Any] = list(group)
            if is_native:
                parts.append(_NativeCall(self._kernels.library, steps))
            else:
                parts += tree_map_only(_View, _View.tensor, steps)
        return Replay(parts, tree_map_only(_View, _View.tensor, noted_out))


def _is_activation(x: Any) -> bool:
    return type(x) is Tensor and x.dtype == torch.float32 and x.ndim > 0 and x.is_contiguous()
