"""Where a run's examples come from, and which of them are held out."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from mercury.data.examples import Example, exchange, read_examples, texts_of
from mercury.data.files import file_hash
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
        paths = filter(None, (config.path, config.validation_path))
        self.file_hashes = [file_hash(Path(path)) for path in paths]
        generated = None if config.path else config.word_problems
        self.identity = repr(
            (self.file_hashes, generated, config.validation_share, config.separator)
        )

    def examples(self, split: Split) -> Iterator[Example]:
        if split == "validation" and self.config.validation_path:
            return read_examples(Path(self.config.validation_path), self.config.separator)
        held_out = split == "validation"
        return (example for example in self._all() if (_key(example) < self._cut) == held_out)

    def _all(self) -> Iterator[Example]:
        if self.config.path:
            return read_examples(Path(self.config.path), self.config.separator)
        return iter(self._generated)

    @functools.cached_property
    def _generated(self) -> list[Example]:
        assert self.config.word_problems is not None
        return [exchange(*problem) for problem in self.config.word_problems.generate("train")]

    @functools.cached_property
    def _cut(self) -> int:
        """Examples whose key is below this are held out, so repeats all fall on one side."""
        if self.config.validation_path or not self.config.validation_share:
            return 0
        keys = sorted({_key(example) for example in self._all()})
        wanted = max(1, round(len(keys) * self.config.validation_share))
        return keys[min(wanted, _MOST_HELD_OUT, len(keys) - 1)] if keys else 0


def _key(example: Example) -> int:
    return zlib.crc32(("\0".join(texts_of(example)) or repr(example)).encode())
