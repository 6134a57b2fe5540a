"""The packed rows of one split, tokenised once and cached in a memory-mapped Arrow table.

The table's file name is a hash of the data, the tokenizer and the packing, so a stale table is
never read. A row of the table is a row of training. It has a list for each field of `Document`,
with an entry for each of its documents, and its counts of targets and of tokens.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from mercury.atomic import made_once
from mercury.data.files import cache_path
from mercury.data.packing import Packer
from mercury.data.source import Source, Split
from mercury.data.tokenising import tokenise
from mercury.diffusion.layout import Document

# A run's stored teacher replies are named by this too, so a new column needs a default instead.
_TABLE_VERSION = 2
_LATER_COLUMNS = ("filler", "uncounted", "joined")
_SCHEMA = pa.schema(
    {
        "tokens": pa.list_(pa.list_(pa.int32())),
        "target": pa.list_(pa.list_(pa.bool_())),
        "ends": pa.list_(pa.bool_()),
        "canvas": pa.list_(pa.int32()),
        "order": pa.list_(pa.list_(pa.int32())),
        "filler": pa.list_(pa.int32()),
        "uncounted": pa.list_(pa.int32()),
        "joined": pa.list_(pa.bool_()),
        "targets": pa.int32(),
        "length": pa.int32(),
    }
)
_ROWS_PER_WRITE = 1024


class Corpus:
    """Rows of documents, with random access. Its length is the number of rows.

    Attributes:
        path: The table's file.
        lengths: The number of tokens in each row, [rows].
        targets: The number of target tokens in each row, [rows].
        tokens: The number of tokens in all rows.
        too_long: The number of examples that were left out for being longer than a row.
    """

    def __init__(
        self, folder: Path, identity: object, rows: Callable[[], Iterator[list[Document]]]
    ) -> None:
        """Open the table of this `identity` in `folder`, or first write it from `rows()`."""
        self.path = path = self.path_of(folder, identity)
        made_once(path, lambda scratch: _write_table(scratch, rows()))
        self._table = datasets.Dataset.from_file(str(path))
        num_targets = self._table.data.column("targets").to_numpy()
        # An example that was too long is stored as an empty row.
        self._kept_rows = np.flatnonzero(num_targets)
        self.targets: np.ndarray = num_targets[self._kept_rows]
        lengths = self._table.data.column("length").to_numpy().astype(np.int64)
        self.lengths: np.ndarray = lengths[self._kept_rows]
        self.tokens = int(lengths.sum())
        self.too_long = len(num_targets) - len(self._kept_rows)

    @staticmethod
    def path_of(folder: Path, identity: object) -> Path:
        return cache_path(folder, (_TABLE_VERSION, identity), ".arrow")

    def __len__(self) -> int:
        return len(self._kept_rows)

    @property
    def has_prompts(self) -> bool:
        """Whether any row is a prompt with its reply, and not text."""
        chunks = self._table.data.column("canvas").chunks
        return any(chunk.flatten().to_numpy().any() for chunk in chunks)

    def rows(self) -> Iterator[list[Document]]:
        """Yield every row, and then an empty one for each example that was too long."""
        for first in range(0, len(self), _ROWS_PER_WRITE):
            yield from self.take(np.arange(first, min(first + _ROWS_PER_WRITE, len(self))))
        yield from itertools.repeat([], self.too_long)

    def take(self, rows: np.ndarray) -> list[list[Document]]:
        """Return the documents of each row whose index is in `rows`."""
        columns = self._table[self._kept_rows[rows].tolist()]

        def document(row: int, index: int) -> Document:
            return Document(
                tokens=np.array(columns["tokens"][row][index]),
                target=np.array(columns["target"][row][index]),
                ends=columns["ends"][row][index],
                canvas=columns["canvas"][row][index],
                order=np.array(columns["order"][row][index], int),
                **{name: columns[name][row][index] for name in _LATER_COLUMNS if name in columns},
            )

        return [
            [document(row, index) for index in range(len(columns["tokens"][row]))]
            for row in range(len(rows))
        ]


def load_corpus(source: Source, split: Split, packer: Packer) -> Corpus:
    """Return the corpus of one split, which is tokenised and packed unless it is in the cache."""

    def rows() -> Iterator[list[Document]]:
        return packer.pack(tokenise(source.examples(split), packer))

    identity = source.reader_version, source.identity, split, packer.fingerprint()
    return Corpus(source.cache, identity, rows)


def _write_table(path: Path, rows: Iterator[list[Document]]) -> None:
    with pa.ipc.new_stream(str(path), _SCHEMA) as file:
        while chunk := list(itertools.islice(rows, _ROWS_PER_WRITE)):
            file.write_batch(_record_batch(chunk))


def _record_batch(rows: Sequence[list[Document]]) -> pa.RecordBatch:
    columns = {
        "tokens": [[document.tokens for document in row] for row in rows],
        "target": [[document.target for document in row] for row in rows],
        "ends": [[document.ends for document in row] for row in rows],
        "canvas": [[document.canvas for document in row] for row in rows],
        "order": [[document.order for document in row] for row in rows],
        "filler": [[document.filler for document in row] for row in rows],
        "uncounted": [[document.uncounted for document in row] for row in rows],
        "joined": [[document.joined for document in row] for row in rows],
        "targets": [sum(document.num_targets for document in row) for row in rows],
        "length": [sum(len(document.tokens) for document in row) for row in rows],
    }
    return pa.RecordBatch.from_pydict(columns, schema=_SCHEMA)
