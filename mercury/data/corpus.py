"""One split, tokenised once into a memory-mapped `datasets` table.

The table's name is a hash of the data, the tokenizer and the packing, so a stale one is never read.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from mercury.atomic import made_once
from mercury.data.files import cached
from mercury.data.packing import Packer
from mercury.data.source import Source, Split
from mercury.data.tokenising import tokenised
from mercury.diffusion.layout import Document

_LAYOUT_VERSION = 2  # raise it when the columns or the packing change
_ROWS_PER_WRITE = 1024


class Corpus:
    def __init__(
        self, folder: Path, identity: object, rows: Callable[[], Iterator[list[Document]]]
    ) -> None:
        """`rows` is called only if `folder` has no table of this `identity`."""
        path = cached(folder, (_LAYOUT_VERSION, identity), ".arrow")
        made_once(path, lambda scratch: _write(scratch, rows()))
        self._table = datasets.Dataset.from_file(str(path))
        targets = self._table.data.column("targets").to_numpy()
        self._kept = np.flatnonzero(targets)
        self.targets: np.ndarray = targets[self._kept]  # per row
        self.tokens = int(self._table.data.column("length").to_numpy().sum(dtype=np.int64))
        self.too_long = len(targets) - len(self._kept)

    def __len__(self) -> int:
        return len(self._kept)

    def take(self, rows: np.ndarray) -> list[list[Document]]:
        columns = self._table[self._kept[rows].tolist()]
        return [
            [
                Document(np.array(tokens), np.array(target), ends, canvas, np.array(order, int))
                for tokens, target, ends, canvas, order in zip(*row, strict=True)
            ]
            for row in zip(*(columns[name] for name in Document._fields), strict=True)
        ]


def packed(source: Source, split: Split, packer: Packer) -> Corpus:
    identity = source.identity, split, packer.fingerprint()
    return Corpus(
        source.cache, identity, lambda: packer.pack(tokenised(source.examples(split), packer))
    )


def _write(path: Path, rows: Iterator[list[Document]]) -> None:
    with pa.ipc.new_stream(str(path), _batch([]).schema) as file:
        while some := list(itertools.islice(rows, _ROWS_PER_WRITE)):
            file.write_batch(_batch(some))


def _batch(rows: Sequence[list[Document]]) -> pa.RecordBatch:
    kinds = pa.list_(pa.int32()), pa.list_(pa.bool_()), pa.bool_(), pa.int32(), pa.list_(pa.int32())
    columns = {
        name: pa.array([[getattr(one, name) for one in row] for row in rows], pa.list_(kind))
        for name, kind in zip(Document._fields, kinds, strict=True)
    }
    targets = [sum(int(document.target.sum()) for document in row) for row in rows]
    length = [sum(len(document.tokens) for document in row) for row in rows]
    counts = {"targets": pa.array(targets, pa.int32()), "length": pa.array(length, pa.int32())}
    return pa.record_batch(columns | counts)
