"""The device memory for the pages of one format."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mercury.engine.kv_cache.quantisation import PAGE, Format
from mercury.model.config import LayerSpec
from mercury.model.devices import on_device, prefer_huge_pages

# On a CPU, a tensor of this many bytes gets a memory mapping of its own, with room to grow in
# place. That room is not resident until it is used. On the heap, every resize would leave a hole.
_MIN_MAPPED_BYTES = 2**18
_MAPPING_GROWTH = 4


@dataclass(eq=False)
class Page:
    """The keys and values of `PAGE` tokens in every layer. Sequences may share it."""

    pool: "Pool"
    prefix_hash: bytes | None = None  # of all tokens up to its end, by which others find it
    slot: int = -1  # its index in the pool's tensors, which `Pool.allocate` sets and may change
    ref_count: int = 0


class Pool:
    """The pages of one format, in tensors that grow and shrink with the need.

    Holding or dropping a page only changes the accounts. The tensors change in `allocate`, once
    before each pass.
    """

    def __init__(
        self,
        page_format: Format,
        specs: Sequence[LayerSpec],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._format = page_format
        self.device = device
        self.dtype = dtype
        self.capacity = 0  # in pages
        self.page_bytes = 0
        # Each layer has its own tensors, so a resize holds a second copy of one layer at a time.
        self.layers: list[list[Tensor]] = []
        blank_pages: dict[LayerSpec, list[Tensor]] = {}
        for spec in specs:
            if spec not in blank_pages:
                blank = torch.zeros(1, PAGE, 2 * spec.kv_heads, spec.head_width, dtype=dtype)
                blank_pages[spec] = page_format.quantise(blank)
            parts = blank_pages[spec]
            self.page_bytes += sum(part.nbytes for part in parts)
            self.layers.append(
                [part.new_zeros(0, *part.shape[1:], device=device) for part in parts]
            )
        self.by_hash: dict[bytes, Page] = {}
        # These two dictionaries serve as ordered sets.
        self.held: dict[Page, None] = {}
        # Pages that no sequence holds, kept for their prefix. The oldest is evicted first.
        self._evictable: dict[Page, None] = {}
        self._without_slot: list[Page] = []
        self._free_slots: list[int] = []
        self._mappings: dict[tuple[int, int], mmap.mmap] = {}  # by layer and part
        self._token_rows: list[Any] = []  # views for `move`, which a resize drops

    def hold(self, page: Page) -> None:
        page.ref_count += 1
        if page.ref_count == 1:
            self.held[page] = None
            self._evictable.pop(page, None)
            if page.slot < 0:
                self._without_slot.append(page)

    def share(self, page: Page, prefix_hash: bytes) -> None:
        """Let other sequences find a finished page, unless one with its content is known."""
        if self.by_hash.setdefault(prefix_hash, page) is page:
            page.prefix_hash = prefix_hash

    def drop(self, page: Page) -> None:
        page.ref_count -= 1
        if not page.ref_count:
            del self.held[page]
            if page.prefix_hash is None:
                self._free_slots.append(page.slot)
            else:
                self._evictable[page] = None

    def wanted_capacity(self) -> int:
        """Return the number of held pages, with some slack.

        On a CPU little is needed, since a resize copies no more memory than one pass reads. On a
        GPU every resize is a new allocation for each layer, so a pool doubles and never shrinks.
        """
        needed = len(self.held)
        if self.device.type == "cuda":
            return self.capacity if needed <= self.capacity else max(needed, 2 * self.capacity)
        fits = needed <= self.capacity <= needed + needed // 4
        return self.capacity if fits else needed + needed // 64

    def allocate(self, capacity: int) -> None:
        """Resize the pool to `capacity` pages, and give every held page a slot."""
        while len(self.held) + len(self._evictable) > capacity:
            page = next(iter(self._evictable))
            assert page.prefix_hash is not None
            del self._evictable[page], self.by_hash[page.prefix_hash]
            self._free_slots.append(page.slot)
        if capacity != self.capacity:
            self._token_rows = []
        if capacity > self.capacity:
            self._grow(capacity)
        elif capacity < self.capacity:
            self._shrink(capacity)
        self.capacity = capacity
        for page in self._without_slot:
            page.slot = self._free_slots.pop()
        self._without_slot.clear()

    def free_memory(self) -> None:
        """Let go of every tensor. The pool cannot be used afterwards."""
        self.layers, self._mappings, self._token_rows = [], {}, []

    def _grow(self, capacity: int) -> None:
        self._free_slots += range(self.capacity, capacity)
        for layer, parts in enumerate(self.layers):
            for index, old in enumerate(parts):
                parts[index] = self._storage(old, capacity, (layer, index))
                if parts[index].data_ptr() != old.data_ptr():
                    parts[index][: len(old)] = old

    def _shrink(self, capacity: int) -> None:
        kept = [page for page in (*self.held, *self._evictable) if page.slot >= 0]
        slots = self.slots(kept)
        self._mappings.clear()
        for layer, parts in enumerate(self.layers):
            for index, old in enumerate(parts):
                parts[index] = self._storage(old, capacity, (layer, index))
                torch.index_select(old, 0, slots, out=parts[index][: len(kept)])
        for slot, page in enumerate(kept):
            page.slot = slot
        self._free_slots = list(range(len(kept), capacity))

    def _storage(self, like: Tensor, capacity: int, name: tuple[int, int]) -> Tensor:
        """Return a tensor for `capacity` pages: the mapping of this `name`, or else new zeros."""
        shape = torch.Size([capacity, *like.shape[1:]])
        size = shape.numel() * like.element_size()
        if not like.is_cpu or size < _MIN_MAPPED_BYTES:
            return like.new_zeros(shape)
        if len(self._mappings.get(name, b"")) < size:
            self._mappings[name] = mmap.mmap(-1, _MAPPING_GROWTH * size, mmap.MAP_PRIVATE)
        prefer_huge_pages(self._mappings[name], size)
        flat = torch.frombuffer(self._mappings[name], dtype=like.dtype, count=shape.numel())
        return flat.view(shape)

    def slots(self, pages: Sequence[Page]) -> Tensor:
        """Return the slots of `pages` as indices on the device."""
        return on_device(np.array([page.slot for page in pages], np.int64), self.device)

    def write(self, layer: int, slots: Tensor, pages: Tensor) -> None:
        """Store `pages` [N, PAGE, 2 * kv_heads, head_width] at `slots` [N], in this format."""
        for stored, part in zip(self.layers[layer], self._format.quantise(pages), strict=True):
            stored.index_copy_(0, slots, part)

    def read(self, layer: int, slots: Tensor) -> Tensor:
        """Return the pages at `slots` [N] in full precision."""
        parts = [stored.index_select(0, slots) for stored in self.layers[layer]]
        return self._format.dequantise(parts, self.dtype)

    def move(self, sources: np.ndarray, destinations: np.ndarray) -> None:
        """Copy single tokens' keys and values, in every layer of a full-precision pool.

        A token's index is `slot * PAGE + offset`.
        """
        on_cpu = self.device.type == "cpu"
        if not self._token_rows:
            views = [pages.flatten(0, 1).view(torch.uint8) for (pages,) in self.layers]
            # NumPy starts a small copy several times sooner than PyTorch.
            self._token_rows = [view.numpy() for view in views] if on_cpu else views
        read, write = (x if on_cpu else on_device(x, self.device) for x in (sources, destinations))
        for rows in self._token_rows:
            rows[write] = rows[read]

    def to_host(self, pages: Sequence[Page]) -> list[Tensor]:
        """Return copies of `pages` in host memory.

        Nothing waits for the copies, since `from_host` reads them later on the same stream.
        """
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
