"""One split, tokenised once into a memory-mapped `datasets` table.

The table's name is a hash of the data, the tokenizer and the packing, so a stale one is never read.
"""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np
from datasets.exceptions import DatasetGenerationError

from mercury.data.packing import Packer
from mercury.data.source import Source, Split
from mercury.diffusion.streams import Document
from mercury.errors import MercuryError, first_line

_LAYOUT_VERSION = 1  # raise it when the columns or the packing change
_FEATURES = datasets.Features(
    tokens=datasets.List(datasets.List(datasets.Value("int32"))),
    target=datasets.List(datasets.List(datasets.Value("bool"))),
    ends=datasets.List(datasets.Value("bool")),
    canvas=datasets.List(datasets.Value("int32")),
    targets=datasets.Value("int32"),
)


class Corpus:
    def __init__(self, source: Source, split: Split, packer: Packer) -> None:
        identity = repr((_LAYOUT_VERSION, source.identity, split, packer.fingerprint()))

        def records() -> Iterator[dict[str, Any]]:
            # `datasets` refuses an empty table, so each opens with a row that is never read.
            return map(_record, itertools.chain([[]], packer.rows(source.examples(split))))

        try:
            self._table = datasets.Dataset.from_generator(
                records,
                _FEATURES,
                cache_dir=source.config.cache_dir,
                fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:32],
            )
        except DatasetGenerationError as error:
            if isinstance(error.__cause__, MercuryError | OSError):
                raise MercuryError(first_line(error.__cause__)) from error
            raise
        targets = self._table.data.column("targets").to_numpy()
        self._kept = np.flatnonzero(targets)
        self.targets: np.ndarray = targets[self._kept]  # per row
        self.too_long = len(targets) - len(self._kept) - 1

    def __len__(self) -> int:
        return len(self._kept)

    def take(self, rows: np.ndarray) -> list[list[Document]]:
        columns = self._table[self._kept[rows].tolist()]
        return [
            [
                Document(np.array(tokens), np.array(target), ends, canvas)
                for tokens, target, ends, canvas in zip(*row, strict=True)
            ]
            for row in zip(*(columns[name] for name in Document._fields), strict=True)
        ]


def _record(row: list[Document]) -> dict[str, Any]:
    columns = {name: [getattr(document, name) for document in row] for name in Document._fields}
    return {**columns, "targets": sum(int(document.target.sum()) for document in row)}
