"""Where a run's examples come from, and which of them are held out."""

import dataclasses
import functools
import hashlib
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

import mercury
from mercury.atomic import made_once
from mercury.data.examples import (
    Columns,
    Example,
    example_of,
    exchange,
    read_examples,
    row_of,
    texts_of,
)
from mercury.data.files import cached, file_hash, find_files, kind_of
from mercury.data.hub import local_copy, on_hub
from mercury.data.word_problems import WordProblems
from mercury.errors import MercuryError
from mercury.schema import Checked, Count, Fraction, Index, Range
from mercury.text.bpe import MIN_VOCAB_SIZE

Split = Literal["train", "validation"]

_MOST_HELD_OUT = 2000


@dataclasses.dataclass(frozen=True)
class DataConfig(Checked):
    path: str | None = None
    word_problems: WordProblems | None = None  # generated data, used if there is no `path`
    validation_path: str | None = None
    validation_share: Fraction = 0.02
    separator: str | None = None
    columns: Columns = dataclasses.field(default_factory=Columns)
    limit: Count | None = None
    fim_share: Annotated[float, Range(0, 1)] = 0.0
    tokenizer: str | None = None
    vocab_size: Annotated[int, Range(MIN_VOCAB_SIZE)] | None = None
    max_length: Annotated[int, Range(2)] = 1024
    batch_size: Count = 16  # rows per optimizer step, over all devices and accumulation
    workers: Index = 0
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is None and self.word_problems is None:
            raise MercuryError("data.path is required (or try experiment=quickstart)")
        if self.tokenizer and self.vocab_size:
            raise MercuryError("data.vocab_size sizes a new tokenizer; leave out data.tokenizer")


class Source:
    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.cache = Path(config.cache_dir or _datasets_cache(), "mercury")
        self._path = self._local(config.path, config.limit)
        self._validation_path = self._local(config.validation_path, _MOST_HELD_OUT)
        found = [find_files(name) if name else [] for name in (self._path, self._validation_path)]
        self.files = [file for files in found for file in files]
        contents = [[(kind_of(file), file_hash(file)) for file in files] for files in found]
        self.hash = hashlib.sha256(repr(contents).encode()).hexdigest()
        generated = None if config.path else config.word_problems
        share = 0 if config.validation_path else config.validation_share
        reading = share, config.separator, config.columns, config.limit
        self.identity = repr((self.hash, generated, reading))

    def examples(self, split: Split) -> Iterator[Example]:
        if split == "train":
            return self._side(held_out=False)
        if self._validation_path:
            return self._read(self._validation_path)
        lines = self.held_out().read_text().splitlines()
        return (example_of(json.loads(line), Columns()) for line in lines)

    def held_out(self) -> Path:
        """A file of the examples that `validation_share` keeps from training."""

        def write(path: Path) -> None:
            path.write_text(
                "".join(json.dumps(row_of(x)) + "\n" for x in self._side(held_out=True))
            )

        return made_once(cached(self.cache, (mercury.__version__, self.identity), ".jsonl"), write)

    def _side(self, held_out: bool) -> Iterator[Example]:
        cut = self._survey["cut"]
        return (example for example in self._all() if (_key(example) < cut) == held_out)

    @property
    def has_chats(self) -> bool:
        return self._survey["chats"]

    def _local(self, name: str | None, limit: int | None) -> str | None:
        return str(local_copy(name, limit, self.cache)) if name and on_hub(name) else name

    def _read(self, name: str) -> Iterator[Example]:
        return read_examples(name, self.config.separator, self.config.columns)

    def _all(self) -> Iterator[Example]:
        examples = self._read(self._path) if self._path else self._generated
        return itertools.islice(examples, self.config.limit)

    @functools.cached_property
    def _generated(self) -> list[Example]:
        assert self.config.word_problems is not None
        return [exchange(*problem) for problem in self.config.word_problems.generate("train")]

    @functools.cached_property
    def _survey(self) -> dict[str, Any]:
        """What takes a pass over all the data to know."""

        def write(path: Path) -> None:
            facts = ((_key(example), isinstance(example, list)) for example in self._all())
            table = np.fromiter(facts, [("key", np.uint32), ("chat", bool)])
            cut = self._cut(np.unique(table["key"]))
            chats = table["chat"][table["key"] >= cut].any()
            path.write_text(json.dumps({"cut": cut, "chats": bool(chats)}))

        identity = mercury.__version__, self.identity
        return json.loads(made_once(cached(self.cache, identity, ".json"), write).read_text())

    def _cut(self, keys: np.ndarray) -> int:
        """Examples whose key is below this are held out, so repeats all fall on one side."""
        if self.config.validation_path or not self.config.validation_share:
            return 0
        wanted = max(1, round(len(keys) * self.config.validation_share))
        return int(keys[min(wanted, _MOST_HELD_OUT, len(keys) - 1)]) if len(keys) else 0


def _datasets_cache() -> Path:
    import datasets

    return Path(datasets.config.HF_DATASETS_CACHE)


def _key(example: Example) -> int:
    return zlib.crc32(("\0".join(texts_of(example)) or repr(example)).encode())
