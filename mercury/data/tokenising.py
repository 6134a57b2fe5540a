"""Tokenise examples in order, in worker processes once there are enough to repay starting them."""

import itertools
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor

from mercury.data.examples import Example, Ids, texts_of
from mercury.data.packing import Packer
from mercury.diffusion.layout import Document
from mercury.model.devices import cores

CHUNK_CHARACTERS = 2**18
# A worker takes seconds to import its libraries, so the main process does this many chunks first.
CHUNKS_BEFORE_WORKERS = 64
_MAX_WORKERS = 16

_worker_packer: Packer  # `_start_worker` sets this in each worker process.


def tokenise(examples: Iterable[Example], packer: Packer) -> Iterator[list[Document]]:
    """Yield `packer.documents(example)` for each example, in order."""
    chunks = _chunks(examples)
    num_workers = min(cores(), _MAX_WORKERS)
    first_chunks = itertools.islice(chunks, CHUNKS_BEFORE_WORKERS) if num_workers > 1 else chunks
    for chunk in first_chunks:
        for example in chunk:
            yield packer.documents(example)
    next_chunk = next(chunks, None)
    if next_chunk is not None:
        yield from _tokenise_in_workers(itertools.chain([next_chunk], chunks), packer, num_workers)


def _tokenise_in_workers(
    chunks: Iterable[list[Example]], packer: Packer, num_workers: int
) -> Iterator[list[Document]]:
    # The workers are spawned, since the tokenizer's threads do not survive a fork.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(
        num_workers, context, initializer=_start_worker, initargs=(packer,)
    ) as pool:
        pending: deque[Future[list[list[Document]]]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(_tokenise_chunk, chunk))
            # Few chunks are in flight, so that memory does not grow with the corpus.
            if len(pending) > 2 * num_workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Group examples into lists of about `CHUNK_CHARACTERS`. A token id counts as a character."""
    chunk = []
    size = 0
    for example in examples:
        chunk.append(example)
        if isinstance(example, Ids):
            size += len(example.tokens)
        else:
            size += sum(len(text) for text in texts_of(example))
        if size >= CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def _start_worker(packer: Packer) -> None:
    global _worker_packer
    _worker_packer = packer
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker would otherwise wait for its next chunk for ever, once its parent is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _tokenise_chunk(chunk: list[Example]) -> list[list[Document]]:
    return [_worker_packer.documents(example) for example in chunk]
