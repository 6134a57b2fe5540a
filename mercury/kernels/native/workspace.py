"""The memory in which recorded passes keep their activations."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT_BYTES = 64
# A workspace grows to this many times what it needs, so that it seldom grows again. Memory that is
# never touched is never resident, so the spare room costs nothing.
_GROWTH_FACTOR = 4


@dataclasses.dataclass
class Buffer:
    """The `size` bytes of one activation, which live from one step of a pass to a later one.

    `Workspace.place` sets `memory` and `start`, which is the offset of the buffer in that memory.
    """

    size: int
    first_step: int
    last_step: int
    memory: Tensor = dataclasses.field(init=False)
    start: int = dataclasses.field(init=False)

    @property
    def address(self) -> int:
        return self.memory.data_ptr() + self.start

    @property
    def stop(self) -> int:
        """The offset of its end, rounded up so that the next buffer is aligned."""
        padding = -self.size % _ALIGNMENT_BYTES
        return self.start + self.size + padding

    def bytes(self) -> Tensor:
        """Return its memory as a tensor of uint8."""
        return self.memory[self.start : self.stop]


class Workspace:
    """Memory that several recordings share, so only one of them may be replayed at a time."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def place(self, buffers: Sequence[Buffer]) -> None:
        """Give each buffer the lowest offset that is free while it lives (first fit).

        `buffers` are those of one recording, in order of `first_step`.
        """
        live: list[Buffer] = []
        for buffer in buffers:
            live = [other for other in live if other.last_step >= buffer.first_step]
            buffer.start = 0
            for other in sorted(live, key=lambda other: other.start):
                if buffer.stop <= other.start:
                    break
                buffer.start = max(buffer.start, other.stop)
            live.append(buffer)
        needed = max((buffer.stop for buffer in buffers), default=0)
        if needed > len(self._memory):
            # Earlier recordings keep the old memory, since they hold addresses into it.
            self._memory = self._memory.new_empty(_GROWTH_FACTOR * needed)
        for buffer in buffers:
            buffer.memory = self._memory
