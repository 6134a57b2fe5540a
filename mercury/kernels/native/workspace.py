"""The memory in which recorded passes keep their activations."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 64  # bytes


@dataclasses.dataclass
class Buffer:
    """The memory of one activation, which is needed from one step of a pass to a later one."""

    size: int  # in bytes
    first_step: int
    last_step: int
    # `Workspace.place` sets these.
    memory: Tensor = dataclasses.field(init=False)
    start: int = dataclasses.field(init=False)

    @property
    def address(self) -> int:
        return self.memory.data_ptr() + self.start

    @property
    def stop(self) -> int:
        return self.start + self.size + -self.size % _ALIGNMENT

    def bytes(self) -> Tensor:
        return self.memory[self.start : self.stop]


class Workspace:
    """Memory that recordings share. Only one of them may be replayed at a time."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def place(self, buffers: Sequence[Buffer]) -> None:
        """Give each buffer, in order of first use, the lowest place that is free for its steps."""
        alive: list[Buffer] = []
        for buffer in buffers:
            alive = [other for other in alive if other.last_step >= buffer.first_step]
            buffer.start = 0
            for other in sorted(alive, key=lambda other: other.start):
                if buffer.stop <= other.start:
                    break
                buffer.start = max(buffer.start, other.stop)
            alive.append(buffer)
        needed = max((buffer.stop for buffer in buffers), default=0)
        if needed > len(self._memory):
            # Earlier recordings keep the old memory. Room that is never used is never resident.
            self._memory = self._memory.new_empty(4 * needed)
        for buffer in buffers:
            buffer.memory = self._memory
