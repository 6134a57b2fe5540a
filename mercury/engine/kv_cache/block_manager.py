"""The block manager, which knows what pages each sequence holds.

It keeps the cache within a budget, shares the pages of a common prefix (prefix caching), and swaps
a preempted sequence to host memory and back.

A pass writes the keys and values of every token that it computes, clean or noisy, at that token's
position. Those of a noisy block are scratch. The next pass overwrites them, in the end with those
of the block's clean tokens. A page is finished once all of its tokens are final, and only a
finished page can be quantised or shared.
"""

import hashlib
import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.engine.kv_cache.pool import Page, Pool
from mercury.engine.kv_cache.quantisation import FORMATS, PAGE, Precision, format_of, pages_for
from mercury.engine.kv_cache.spans import PassInput, Span
from mercury.engine.kv_cache.windows import WindowPages, Windows, WindowTable
from mercury.model.config import LayerSpec, ModelConfig
from mercury.schema import ByteSize, Checked

_SHARE_OF_FREE_GPU_MEMORY = 0.7  # the rest is for activations


@dataclass(frozen=True)
class CacheConfig(Checked):
    """The options of `mercury.load` that concern the KV cache."""

    kv_cache: Precision = "full"
    kv_budget: ByteSize | None = None  # None is most of a GPU's free memory, or no limit on a CPU


@dataclass
class BlockTable:
    """The pages of one sequence. Only `KVCache` and `keep_draft_keys` change its fields."""

    num_cached_tokens: int = 0  # whose keys later passes may read
    pages: list[Page] = field(default_factory=list)  # empty while it is swapped out
    prefix_hashes: list[bytes] = field(default_factory=list)  # one for each page of final tokens
    num_clean_tokens: int = 0  # that the last pass read, with any draft
    host_copies: dict[Pool, list[Tensor]] = field(default_factory=dict)  # while it is swapped out
    num_host_pages: int = 0
    # Pairs of the position at which an accepted branch's key is, and the one where it belongs.
    key_moves: list[tuple[int, int]] = field(default_factory=list)
    window: WindowTable = field(default_factory=WindowTable)

    def keep_draft_keys(self, num_tokens: int, branches: Sequence[int] = ()) -> None:
        """Keep the keys that the last pass wrote for a draft, up to position `num_tokens`.

        A decoder calls this for the drafted tokens that turned out to be final. If the last of them
        were branches, `branches` has their indices in the pass's input.
        """
        if self.pages:  # there are none if the sequence uses no cache
            in_place = num_tokens - len(branches)
            assert self.num_cached_tokens <= in_place <= self.num_clean_tokens
            self.num_cached_tokens = num_tokens
            self.key_moves = list(zip(branches, range(in_place, num_tokens), strict=True))


class _Reservation(NamedTuple):
    """The pages that one sequence's pass needs. Finding them holds none."""

    start: int
    cached_pages: list[Page]
    finished: list[Page]
    written: list[Page | None]
    superseded: list[Page]
    pages: list[Page]  # after the pass, when quantised copies have replaced their originals
    window_pages: WindowPages
    to_hold: list[Page]


class KVCache:
    """A pool of pages for each format in use, and the accounts of which sequence holds which.

    Before each pass, `reserve` is called for every sequence in it, and then `allocate` once. A page
    holds the model's layers and then any `draft_layers`, so a draft model's keys are shared,
    swapped out and counted together with the model's. Layers with a sliding window are left out
    of those pages, and are in `windows`.
    """

    def __init__(
        self,
        model: ModelConfig,
        config: CacheConfig,
        device: torch.device,
        dtype: torch.dtype,
        draft_layers: Sequence[LayerSpec] = (),
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.precision = config.kv_cache
        self.quantises = config.kv_cache != "full"
        self.budget: float = (
            _default_budget(device) if config.kv_budget is None else config.kv_budget
        )
        pages = range(pages_for(model.context_length))
        names = dict.fromkeys(["full", *(format_of(self.precision, page) for page in pages)])
        layers = [*model.layer_specs, *draft_layers]
        # For each layer that has no window, this is its index among the pools' layers.
        unlimited = [index for index, spec in enumerate(layers) if spec.window is None]
        self.pool_layer = {layer: index for index, layer in enumerate(unlimited)}
        specs = [layers[index] for index in unlimited]
        self.pools = {name: Pool(FORMATS[name], specs, device, dtype) for name in names}
        self.full = self.pools["full"]
        self.windows: Windows | None = None
        if sizes := {index: spec.window for index, spec in enumerate(layers) if spec.window}:
            specs = [layers[index] for index in sizes]
            self.pools["window"] = Pool(FORMATS["full"], specs, device, dtype)
            self.windows = Windows(self.pools["window"], sizes)
        # A pool and its pages refer to each other, so its memory would wait for a full collection.
        for pool in self.pools.values():
            weakref.finalize(self, pool.free_memory)
        self._addresses: np.ndarray | None = None
        self._to_free: list[Page] = []  # needed by the coming pass and by no later one
        self._to_swap_in: list[tuple[Pool, list[Page], list[Tensor]]] = []

    @property
    def bytes_in_use(self) -> int:
        return sum(len(pool.held) * pool.page_bytes for pool in self.pools.values())

    def bytes_for(self, length: int, recent_tokens: int = 1) -> int:
        """Return what a sequence of `length` tokens holds while its last page is unfinished."""
        finished = sum(self._pool_of(index).page_bytes for index in range(pages_for(length) - 1))
        in_windows = self.windows.bytes_for(length, recent_tokens) if self.windows else 0
        return finished + self.full.page_bytes + in_windows

    def peak_bytes(self, length: int, unquantised_tokens: int) -> int:
        """Return a bound for any pass of such a sequence. A page being quantised is held twice."""
        held_twice = pages_for(unquantised_tokens) if self.quantises else 0
        return self.bytes_for(length, unquantised_tokens) + held_twice * self.full.page_bytes

    def num_reusable_tokens(self, table: BlockTable, pass_input: PassInput) -> int:
        """Return the position from which a pass over `pass_input` would compute."""
        return self._cached_prefix(table, pass_input)[0]

    def bytes_to_reserve(self, table: BlockTable, pass_input: PassInput) -> int:
        """Return how much more of the budget `reserve` would take."""
        return _unheld_bytes(self._pages_of_pass(table, pass_input).to_hold)

    def reserve(self, table: BlockTable, pass_input: PassInput, spare: int = 0) -> Span | None:
        """Hold the pages for a sequence's next pass.

        Return None if they do not fit the budget with `spare` bytes left over.
        """
        needed = self._pages_of_pass(table, pass_input)
        start, cached_pages, finished, written, superseded, pages, window_pages, to_hold = needed
        length, first_page, held = len(pass_input.tokens), start // PAGE, bool(table.pages)
        extra_bytes = _unheld_bytes(to_hold) + spare
        if extra_bytes and self.bytes_in_use + extra_bytes > self.budget:
            return None
        for page in to_hold:
            page.pool.hold(page)
        # Offer the finished pages to the prefix cache: all of them, if the sequence held none.
        num_finished = min(len(table.prefix_hashes), pass_input.num_final_tokens // PAGE)
        for index in range(first_page if held else 0, num_finished):
            pages[index].pool.share(pages[index], table.prefix_hashes[index])
        # A sequence that was preempted gets its keys back from host memory in `allocate`.
        while table.host_copies:
            pool, copies = table.host_copies.popitem()
            in_pool = [page for page in cached_pages if page.pool is pool]
            self._to_swap_in.append((pool, in_pool, copies))
        self._to_free += superseded
        if window_pages:
            self._move_window(table, window_pages, pass_input.num_final_tokens)
        if pass_input.use_cache:
            table.pages = pages
            table.num_cached_tokens = pass_input.num_final_tokens
            table.num_clean_tokens = pass_input.clean_end
        else:
            self._to_free += pages
        return Span(
            start=start,
            stop=pass_input.compute_end or length,
            clean_end=pass_input.clean_end,
            num_visible_tokens=length,
            clean_block_size=pass_input.clean_block_size,
            finished=finished,
            written=written,
            branch_parents=pass_input.branch_parents,
            clean_block_offset=pass_input.clean_block_offset,
            window_pages=window_pages,
        )

    def _pages_of_pass(self, table: BlockTable, pass_input: PassInput) -> _Reservation:
        start, cached_pages = self._cached_prefix(table, pass_input)
        finished, written, superseded = self._pages_for(pass_input, start // PAGE, cached_pages)
        pages = finished + [page for page in written if page][len(superseded) :]
        held = set(table.pages)
        to_hold = [page for page in pages + superseded if page not in held]
        window_pages: WindowPages = {}
        if self.windows and pass_input.use_cache:
            num_final_tokens, length = pass_input.num_final_tokens, len(pass_input.tokens)
            window_pages = self.windows.pages_of_pass(table.window, num_final_tokens, length)
            to_hold += [page for page in window_pages.values() if not page.ref_count]
        return _Reservation(
            start, cached_pages, finished, written, superseded, pages, window_pages, to_hold
        )

    def _move_window(self, table: BlockTable, pages: WindowPages, num_final_tokens: int) -> None:
        """Swap in what a pass needs of its window's `pages`, and free those that it reads last."""
        assert self.windows is not None
        if indices := table.window.swapped_indices:
            swapped = [pages[index] for index in indices]
            self._to_swap_in.append((self.windows.pool, swapped, table.window.host_copies))
        first_kept = self.windows.first_kept(num_final_tokens)
        self._to_free += [page for index, page in pages.items() if index < first_kept]
        table.window = WindowTable({i: page for i, page in pages.items() if i >= first_kept})

    def _pages_for(
        self, pass_input: PassInput, first_page: int, cached_pages: list[Page]
    ) -> tuple[list[Page], list[Page | None], list[Page]]:
        """Return `Span.finished` and `Span.written` for a pass that writes from `first_page` on.

        The third list has the full-precision pages that this pass replaces by a quantised copy.
        A new page has no memory yet.
        """
        num_finished = pass_input.num_final_tokens // PAGE
        finished = cached_pages[:first_page]
        written = cached_pages[first_page:] + [
            None if self.quantises and index < num_finished else Page(self.full)
            for index in range(len(cached_pages), pages_for(len(pass_input.tokens)))
        ]
        if not self.quantises:
            return finished, written, []
        finished += [Page(self._pool_of(index)) for index in range(first_page, num_finished)]
        return finished, written, [page for page in written[: num_finished - first_page] if page]

    def allocate(self) -> None:
        """Give the reserved pages their memory. No page changes its slot until the next call."""
        capacities = {pool: pool.wanted_capacity() for pool in self.pools.values()}
        if sum(size * pool.page_bytes for pool, size in capacities.items()) > self.budget:
            used = max(self.bytes_in_use, 1)
            capacities = {pool: len(pool.held) * int(self.budget) // used for pool in capacities}
        # The pools that shrink go first, so that the sum never exceeds the budget.
        for pool in sorted(capacities, key=lambda pool: capacities[pool] - pool.capacity):
            if capacities[pool] != pool.capacity:
                self._addresses = None
            pool.allocate(capacities[pool])
        while self._to_swap_in:
            pool, pages, copies = self._to_swap_in.pop()
            pool.from_host(pages, copies)
        # A freed page keeps its contents through the coming pass, since no slot is handed out.
        while self._to_free:
            page = self._to_free.pop()
            page.pool.drop(page)

    def move_keys(self, tables: Iterable[BlockTable]) -> None:
        """Move the keys of accepted branches into place. This must precede the next `reserve`."""
        moving = [table for table in tables if table.key_moves]
        if not moving:
            return
        self.full.move(*_move_slots((table.pages, table.key_moves) for table in moving))
        if self.windows:
            self.windows.pool.move(*_move_slots((x.window.pages, x.key_moves) for x in moving))
        for table in moving:
            table.key_moves = []

    def addresses(self) -> np.ndarray:
        """Return [layers, 9]: the address of each tensor of each format, or 0 if it has no pool.

        They are valid until the next `allocate`.
        """
        if self._addresses is None:
            rows = [
                [
                    self.pools[name].layers[layer][part].data_ptr() if name in self.pools else 0
                    for name, page_format in FORMATS.items()
                    for part in range(page_format.num_tensors)
                ]
                for layer in range(len(self.full.layers))
            ]
            self._addresses = np.array(rows, np.int64)
        return self._addresses

    def swap_out(self, table: BlockTable) -> None:
        """Move all of a sequence's pages to host memory. Its next `reserve` brings them back."""
        pages = table.pages
        copies = {
            pool: pool.to_host([page for page in pages if page.pool is pool])
            for pool in dict.fromkeys(page.pool for page in pages)
        }
        window = WindowTable(swapped_indices=list(table.window.pages))
        if self.windows:
            window.host_copies = self.windows.pool.to_host(list(table.window.pages.values()))
        self.release(table)
        table.window = window
        table.host_copies = copies
        table.num_host_pages = len(pages)

    def release(self, table: BlockTable) -> None:
        """Give up a sequence's pages. Finished ones can still be shared until they are evicted."""
        for page in reversed(table.pages):  # so that the start of a prefix is evicted last
            page.pool.drop(page)
        for page in table.window.pages.values():
            page.pool.drop(page)
        table.pages = []
        table.window = WindowTable()
        table.key_moves = []
        table.host_copies = {}

    def _pool_of(self, page_index: int) -> Pool:
        """Return the pool that holds a sequence's `page_index`-th page once that is finished."""
        return self.pools[format_of(self.precision, page_index)]

    def _cached_prefix(self, table: BlockTable, pass_input: PassInput) -> tuple[int, list[Page]]:
        """Return how many of a sequence's tokens need no computing, and the pages that it has.

        These are the pages that it holds, or that will be swapped in, or that it can share.
        """
        if pass_input.refresh_cache:
            self.release(table)
        # A page can be shared only if its keys depend on no token beyond it.
        blocks_fit = PAGE % pass_input.clean_block_size == 0 and not pass_input.clean_block_offset
        can_share = blocks_fit and not pass_input.full_attention and not self.windows
        if pass_input.use_cache and can_share:
            _extend_hashes(table.prefix_hashes, pass_input)
        if table.pages:
            return table.num_cached_tokens, table.pages
        shared = [
            self._pool_of(index).by_hash.get(prefix_hash)
            for index, prefix_hash in enumerate(table.prefix_hashes)
        ]
        if table.host_copies:
            num_finished = table.num_cached_tokens // PAGE
            found = itertools.zip_longest(range(num_finished), shared[:num_finished])
            pages = [page or Page(self._pool_of(index)) for index, page in found]
            pages += [Page(self.full) for _ in range(num_finished, table.num_host_pages)]
            return table.num_cached_tokens, pages
        # The last final token is always computed, since its hidden state may be wanted.
        usable = shared[: (pass_input.num_final_tokens - 1) // PAGE]
        pages = [page for page in itertools.takewhile(bool, usable) if page]
        return len(pages) * PAGE, pages


def _unheld_bytes(pages: list[Page]) -> int:
    return sum(page.pool.page_bytes for page in pages if not page.ref_count)


def _move_slots(
    moves_by_sequence: Iterable[tuple[list[Page] | WindowPages, list[tuple[int, int]]]],
) -> np.ndarray:
    """Return [2, N]: the slots of the sources and of the destinations, given as positions."""
    slots = [
        [pages[position // PAGE].slot * PAGE + position % PAGE for position in move]
        for pages, moves in moves_by_sequence
        for move in moves
    ]
    return np.array(slots).T


def _extend_hashes(hashes: list[bytes], pass_input: PassInput) -> None:
    """Append a hash for each newly finished page. It covers all tokens up to the page's end."""
    for index in range(len(hashes), pass_input.num_final_tokens // PAGE):
        root = bytes([pass_input.clean_block_size, pass_input.has_draft_model])
        parent = hashes[-1] if hashes else root
        tokens = pass_input.tokens[index * PAGE : (index + 1) * PAGE]
        hashes.append(hashlib.blake2b(parent + tokens.tobytes(), digest_size=16).digest())


def _default_budget(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    free, _ = torch.cuda.mem_get_info(device)
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _SHARE_OF_FREE_GPU_MEMORY * (free + reusable)
