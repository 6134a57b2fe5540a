"""Tokenise examples in order, on every core once there is enough of them to repay the start."""

import itertools
import multiprocessing
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor

from mercury.data.examples import Example, Ids, texts_of
from mercury.data.packing import Packer
from mercury.diffusion.layout import Document
from mercury.model.devices import cores

CHUNK_CHARACTERS = 2**18
CHUNKS_ALONE = 64  # a worker takes seconds to import its libraries
_MOST_WORKERS = 16

_packer: Packer  # in a worker


def tokenised(examples: Iterable[Example], packer: Packer) -> Iterator[list[Document]]:
    chunks, workers = _chunks(examples), min(cores(), _MOST_WORKERS)
    for chunk in itertools.islice(chunks, CHUNKS_ALONE if workers > 1 else None):
        yield from map(packer.documents, chunk)
    if (chunk := next(chunks, [])) == []:
        return
    context = multiprocessing.get_context("spawn")  # the tokenizer's threads do not survive a fork
    with ProcessPoolExecutor(workers, context, _begin, (packer,)) as pool:
        running: deque[Future[list[list[Document]]]] = deque()
        for one in itertools.chain([chunk], chunks):
            running.append(pool.submit(_work, one))
            if len(running) > 2 * workers:  # so that memory does not follow the corpus
                yield from running.popleft().result()
        for future in running:
            yield from future.result()


def _chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    chunk, size = [], 0
    for example in examples:
        chunk.append(example)
        size += (
            len(example.tokens) if isinstance(example, Ids) else sum(map(len, texts_of(example)))
        )
        if size >= CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _begin(packer: Packer) -> None:
    global _packer
    _packer = packer
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _work(chunk: list[Example]) -> list[list[Document]]:
    return list(map(_packer.documents, chunk))
