"""Which pages each sequence holds: sharing them, keeping within a budget, and swapping.

A pass writes the keys of all that it feeds, clean or noisy, at their positions. Those of a noisy
block are scratch: the next pass overwrites them, with the clean tokens' once the block is finished.
A page is finished when all its tokens are clean, and only then can it be packed or shared.
"""

import hashlib
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.engine.kv_cache.pool import Page, Pool
from mercury.engine.kv_cache.quantisation import FORMATS, PAGE, Precision, format_of, pages_for
from mercury.model.config import ModelConfig
from mercury.schema import ByteSize, Checked

_SHARE_OF_FREE_GPU_MEMORY = 0.7  # the rest is for activations
_TENSORS_OF_FORMAT = {"full": 1, "fp8": 3, "int4": 5}  # in the attention kernel's order


@dataclass(frozen=True)
class CacheConfig(Checked):
    kv_cache: Precision = "full"
    kv_budget: ByteSize | None = None  # None: most of a GPU's free memory; no limit on a CPU


@dataclass
class Table:
    """One sequence's cache."""

    length: int = 0  # clean tokens stored
    pages: list[Page] = field(default_factory=list)  # empty while it is swapped out
    keys: list[bytes] = field(default_factory=list)  # of its finished pages
    host: dict[Pool, list[Tensor]] = field(default_factory=dict)
    host_pages: int = 0


class Feed(NamedTuple):
    """What a sequence needs a pass to see."""

    tokens: np.ndarray
    clean_end: int  # keys before this serve later passes; tokens from here on are one noisy block
    keep: bool = True  # false stores nothing
    block: int = 1  # of the clean tokens: 1 is causal, and 0 is full attention over all `tokens`
    trial: int = 0  # tokens after `clean_end` that are read as clean, and may yet be replaced
    # For the approximate caches of full attention.
    fresh: bool = False  # what is stored is dropped first
    stop: int | None = None  # tokens from here on are not fed: their stored keys serve


class Span(NamedTuple):
    """A sequence's part in a pass. It feeds positions `start` to `stop`, and sees up to `end`."""

    start: int
    stop: int
    clean_end: int
    end: int
    block: int
    finished: list[Page]  # from the first page on, with those that this pass packs
    written: list[Page | None]  # from `start` on; None is one that is fed whole and packed at once


class KVCache:
    def __init__(
        self, model: ModelConfig, config: CacheConfig, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.precision, self.packs = config.kv_cache, config.kv_cache != "full"
        self.budget: float = (
            _default_budget(device) if config.kv_budget is None else config.kv_budget
        )
        pages = range(pages_for(model.context_length))
        names = dict.fromkeys(["full", *(format_of(self.precision, page) for page in pages)])
        self.pools = {name: Pool(FORMATS[name], model, device, dtype) for name in names}
        self.full = self.pools["full"]
        self._addresses: np.ndarray | None = None
        self._spent: list[Page] = []  # needed by the coming pass and no later one
        self._arriving: list[tuple[Pool, list[Page], list[Tensor]]] = []

    @property
    def bytes_in_use(self) -> int:
        return sum(len(pool.held) * pool.page_bytes for pool in self.pools.values())

    def bytes_for(self, length: int) -> int:
        """What a sequence holds when its last page is open."""
        finished = range(pages_for(length) - 1)
        return sum(self._pool(page).page_bytes for page in finished) + self.full.page_bytes

    def peak_bytes(self, length: int, open_tokens: int) -> int:
        """A bound on any pass of such a sequence: a page that is being packed is held twice."""
        return self.bytes_for(length) + self.packs * pages_for(open_tokens) * self.full.page_bytes

    def reserve(self, table: Table, feed: Feed) -> Span | None:
        """Hold the pages for a sequence's next pass, or change nothing if they do not fit."""
        start, stored = self._stored(table, feed)
        first, done, end = start // PAGE, feed.clean_end // PAGE, len(feed.tokens)
        unborn = range(len(stored), pages_for(end))
        written = stored[first:] + [
            None if self.packs and index < done else Page(self.full) for index in unborn
        ]
        finished, kept = stored[:first], list(filter(None, written))
        spent: list[Page] = []
        if self.packs:
            finished += [Page(self._pool(index)) for index in range(first, done)]
            spent = list(filter(None, written[: done - first]))
        pages = finished + kept[len(spent) :]

        owned = set(table.pages)
        new = [page for page in pages + spent if page not in owned]
        extra = sum(page.pool.page_bytes for page in new if not page.users)
        if extra and self.bytes_in_use + extra > self.budget:
            return None
        for page in new:
            page.pool.hold(page)
        for index in range(first if owned else 0, len(table.keys)):
            pages[index].pool.name(pages[index], table.keys[index])
        while table.host:
            pool, copies = table.host.popitem()
            self._arriving.append((pool, [page for page in stored if page.pool is pool], copies))
        if feed.keep:
            table.length, table.pages = feed.clean_end, pages
        self._spent += spent if feed.keep else spent + pages
        clean_end = feed.clean_end + feed.trial
        return Span(start, feed.stop or end, clean_end, end, feed.block, finished, written)

    def place(self) -> None:
        """Give what is reserved its memory. Slots then stay put until the next call."""
        sizes = {pool: pool.wanted_capacity() for pool in self.pools.values()}
        if sum(size * pool.page_bytes for pool, size in sizes.items()) > self.budget:
            used = max(self.bytes_in_use, 1)
            sizes = {pool: len(pool.held) * int(self.budget) // used for pool in sizes}
        for pool in sorted(sizes, key=lambda pool: sizes[pool] - pool.capacity):
            if sizes[pool] != pool.capacity:
                self._addresses = None
            pool.place(sizes[pool])
        while self._arriving:
            pool, pages, copies = self._arriving.pop()
            pool.from_host(pages, copies)
        while self._spent:
            page = self._spent.pop()
            page.pool.drop(page)

    def addresses(self) -> np.ndarray:
        """[layers, 9]: where each pool's tensors lie until the next `place`; zero for no pool."""
        if self._addresses is None:
            rows = [
                [
                    self.pools[name].layers[layer][part].data_ptr() if name in self.pools else 0
                    for name, parts in _TENSORS_OF_FORMAT.items()
                    for part in range(parts)
                ]
                for layer in range(len(self.full.layers))
            ]
            self._addresses = np.array(rows, np.int64)
        return self._addresses

    def swap_out(self, table: Table) -> None:
        """Move a sequence to host memory, whole. Its next `reserve` brings it back."""
        stored = table.pages
        host = {
            pool: pool.to_host([page for page in stored if page.pool is pool])
            for pool in dict.fromkeys(page.pool for page in stored)
        }
        self.release(table)
        table.host, table.host_pages = host, len(stored)

    def release(self, table: Table) -> None:
        for page in reversed(table.pages):  # so that the start of a prefix is the last to go
            page.pool.drop(page)
        table.pages, table.host = [], {}

    def _pool(self, index: int) -> Pool:
        return self.pools[format_of(self.precision, index)]

    def _stored(self, table: Table, feed: Feed) -> tuple[int, list[Page]]:
        """How many of a sequence's tokens need no pass, and the pages that have or await them."""
        if feed.fresh:
            self.release(table)
        # A page can be shared only if its keys depend on no token beyond it.
        if feed.keep and feed.block and PAGE % feed.block == 0:
            _extend_keys(table.keys, feed)
        if table.pages:
            return table.length, table.pages
        found = [self._pool(index).by_key.get(key) for index, key in enumerate(table.keys)]
        if table.host:
            done = table.length // PAGE
            own = itertools.zip_longest(range(done), found[:done])
            pages = [page or Page(self._pool(index)) for index, page in own]
            return table.length, pages + [Page(self.full) for _ in range(done, table.host_pages)]
        # The last clean token is always fed, since its hidden state may be wanted.
        pages = list(filter(None, itertools.takewhile(bool, found[: (feed.clean_end - 1) // PAGE])))
        return len(pages) * PAGE, pages


def _extend_keys(keys: list[bytes], feed: Feed) -> None:
    for index in range(len(keys), feed.clean_end // PAGE):
        content = (keys[-1] if keys else bytes([feed.block])) + feed.tokens[
            index * PAGE : (index + 1) * PAGE
        ].tobytes()
        keys.append(hashlib.blake2b(content, digest_size=16).digest())


def _default_budget(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _SHARE_OF_FREE_GPU_MEMORY * (torch.cuda.mem_get_info(device)[0] + reusable)
