"""The device memory for the pages of one format."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mercury.engine.kv_cache.quantisation import PAGE, Format
from mercury.model.config import ModelConfig
from mercury.model.devices import on_device, prefer_huge_pages

# On a CPU, a tensor of this many bytes gets a mapping of its own, with room to grow in place. That
# room is not resident until it is used. On the heap, every resize would leave a hole.
_WORTH_MAPPING, _ROOM = 2**18, 4


@dataclass(eq=False)
class Page:
    pool: "Pool"
    key: bytes | None = None  # a hash of all tokens up to its end, by which others find it
    slot: int = -1  # none until `Pool.place`, which may also move it
    users: int = 0


class Pool:
    """Holding a page is bookkeeping. Tensors change only in `place`, once before each pass."""

    def __init__(
        self, format: Format, config: ModelConfig, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._format, self.device, self.dtype = format, device, dtype
        blank = torch.zeros(1, PAGE, 2 * config.kv_heads, config.head_width, dtype=dtype)
        parts = format.pack(blank)
        self.capacity = 0  # in pages
        self.page_bytes = config.layers * sum(part.nbytes for part in parts)
        # A tensor per layer, so that resizing holds a second copy of one layer and not of all.
        self.layers = [
            [part.new_zeros(0, *part.shape[1:], device=device) for part in parts]
            for _ in range(config.layers)
        ]
        self.by_key: dict[bytes, Page] = {}
        self.held: dict[Page, None] = {}
        self._idle: dict[Page, None] = {}  # oldest first; kept while nothing needs their slots
        self._unplaced: list[Page] = []
        self._free: list[int] = []
        self._mappings: dict[tuple[int, int], mmap.mmap] = {}  # by layer and part

    def hold(self, page: Page) -> None:
        page.users += 1
        if page.users == 1:
            self.held[page] = None
            self._idle.pop(page, None)
            if page.slot < 0:
                self._unplaced.append(page)

    def name(self, page: Page, key: bytes) -> None:
        if self.by_key.setdefault(key, page) is page:
            page.key = key

    def drop(self, page: Page) -> None:
        page.users -= 1
        if not page.users:
            del self.held[page]
            if page.key is None:
                self._free.append(page.slot)
            else:
                self._idle[page] = None

    def wanted_capacity(self) -> int:
        """The pages in use, with little slack: a resize copies no more than a pass reads."""
        needed = len(self.held)
        fits = needed <= self.capacity <= needed + needed // 4
        return self.capacity if fits else needed + needed // 64

    def place(self, capacity: int) -> None:
        """Give every held page a slot among `capacity`."""
        while len(self.held) + len(self._idle) > capacity:
            page = next(iter(self._idle))
            assert page.key is not None
            del self._idle[page], self.by_key[page.key]
            self._free.append(page.slot)
        if capacity > self.capacity:
            self._grow(capacity)
        elif capacity < self.capacity:
            self._shrink(capacity)
        self.capacity = capacity
        for page in self._unplaced:
            page.slot = self._free.pop()
        self._unplaced.clear()

    def _grow(self, capacity: int) -> None:
        self._free += range(self.capacity, capacity)
        for layer, parts in enumerate(self.layers):
            for index, old in enumerate(parts):
                parts[index] = self._storage(old, capacity, (layer, index))
                if parts[index].data_ptr() != old.data_ptr():
                    parts[index][: len(old)] = old

    def _shrink(self, capacity: int) -> None:
        kept = [page for page in (*self.held, *self._idle) if page.slot >= 0]
        slots = self.slots(kept)
        self._mappings.clear()
        for layer, parts in enumerate(self.layers):
            for index, old in enumerate(parts):
                parts[index] = self._storage(old, capacity, (layer, index))
                torch.index_select(old, 0, slots, out=parts[index][: len(kept)])
        for slot, page in enumerate(kept):
            page.slot = slot
        self._free = list(range(len(kept), capacity))

    def _storage(self, like: Tensor, capacity: int, name: tuple[int, int]) -> Tensor:
        """Zeros, or the mapping of this `name` with what it holds."""
        shape = torch.Size([capacity, *like.shape[1:]])
        size = shape.numel() * like.element_size()
        if not like.is_cpu or size < _WORTH_MAPPING:
            return like.new_zeros(shape)
        if len(self._mappings.get(name, b"")) < size:
            self._mappings[name] = mmap.mmap(-1, _ROOM * size, mmap.MAP_PRIVATE)
        prefer_huge_pages(self._mappings[name], size)
        flat = torch.frombuffer(self._mappings[name], dtype=like.dtype, count=shape.numel())
        return flat.view(shape)

    def slots(self, pages: Sequence[Page]) -> Tensor:
        return on_device(np.array([page.slot for page in pages], np.int64), self.device)

    def write(self, layer: int, slots: Tensor, pages: Tensor) -> None:
        for stored, part in zip(self.layers[layer], self._format.pack(pages), strict=True):
            stored.index_copy_(0, slots, part)

    def read(self, layer: int, slots: Tensor) -> Tensor:
        parts = [stored.index_select(0, slots) for stored in self.layers[layer]]
        return self._format.unpack(parts, self.dtype)

    def to_host(self, pages: Sequence[Page]) -> list[Tensor]:
        """Copies that are queued and not waited for. `from_host` reads them later in the queue."""
        slots, copies = self.slots(pages), []
        for parts in self.layers:
            for stored in parts:
                shape = len(pages), *stored.shape[1:]
                host = torch.empty(shape, dtype=stored.dtype, pin_memory=stored.is_cuda)
                copies.append(host.copy_(stored.index_select(0, slots), non_blocking=True))
        return copies

    def from_host(self, pages: Sequence[Page], copies: Sequence[Tensor]) -> None:
        slots = self.slots(pages)
        tensors = (stored for parts in self.layers for stored in parts)
        for stored, host in zip(tensors, copies, strict=True):
            stored.index_copy_(0, slots, host.to(self.device, non_blocking=True))
