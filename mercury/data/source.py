"""Where a run's examples come from, and which of them are held out for validation.

Unless validation has files of its own, each example is hashed, and those whose hash is below a
threshold are held out. So every repeat of an example falls in the same split, and the split does
not depend on the order of the files.
"""

import collections
import copy
import dataclasses
import functools
import hashlib
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np

import mercury
from mercury.atomic import made_once
from mercury.data.columns import Columns
from mercury.data.countdown import CountdownProblems
from mercury.data.examples import Example, texts_of
from mercury.data.files import cache_path, file_format, file_hash, find_files
from mercury.data.first_release import first_release_example
from mercury.data.hub import default_cache_dir, local_copy, on_hub
from mercury.data.omissions import Omissions
from mercury.data.problems import ProblemGenerator
from mercury.data.records import example_of, prompt_example, read_examples, read_prompts, record_of
from mercury.data.rows import json_line, read_rows
from mercury.data.sudoku import SudokuProblems
from mercury.data.turns import exchange
from mercury.data.word_problems import WordProblems
from mercury.errors import MercuryError
from mercury.schema import Checked, Count, Fraction, Index, Range
from mercury.text.bpe import MIN_VOCAB_SIZE
from mercury.text.chat import Chat

Split = Literal["train", "validation"]

_READER_VERSION = 3  # Raise this when the same file gives other examples.
_MAX_HELD_OUT = 2000  # This counts distinct examples.


@dataclasses.dataclass(frozen=True)
class DataConfig(Checked):
    """The `data.*` options of training, most of which docs/data.md describes.

    `word_problems`, `countdown` or `sudoku` generates the data if there is no `path`. `batch_size`
    is the number of rows in one optimizer step, over all devices and accumulated micro-batches.
    """

    path: str | None = None
    word_problems: WordProblems | None = None
    countdown: CountdownProblems | None = None
    sudoku: SudokuProblems | None = None
    validation_path: str | None = None
    validation_share: Fraction = 0.02
    separator: str | None = None
    encoding: str | None = None
    columns: Columns = dataclasses.field(default_factory=Columns)
    limit: Count | None = None
    fim_share: Annotated[float, Range(0, 1)] = 0.0
    short_share: Annotated[float, Range(0, 1)] = 0.5
    prompt_dropout: Annotated[float, Range(0, 1)] = 0.0
    tokenizer: str | None = None
    vocab_size: Annotated[int, Range(MIN_VOCAB_SIZE)] | None = None
    max_length: Annotated[int, Range(2)] = 1024
    batch_size: Count = 16
    workers: Index = 0
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(x is not None for x in (self.word_problems, self.countdown, self.sudoku)) > 1:
            raise MercuryError("give one of data.word_problems, data.countdown and data.sudoku")
        if self.tokenizer and self.vocab_size:
            raise MercuryError("data.vocab_size sizes a new tokenizer; leave out data.tokenizer")

    @property
    def generator(self) -> ProblemGenerator | None:
        return None if self.path else self.word_problems or self.countdown or self.sudoku


class _Summary(NamedTuple):
    """What can be known only by reading all of the data."""

    hash_threshold: int  # An example whose hash is below this is held out.
    has_chats: bool
    omissions: Omissions


class Source:
    """The examples of a run, in a training split and a validation split.

    Attributes:
        cache: The folder for the files that are derived from the data.
        files: The training files, and then the validation files.
        hash: A hash of those files' contents. A resumed run must have the same one.
        identity: All that the examples of each split depend on, for the names of cache files.
        first_release: Whether the data is read and packed as the first release did it.
    """

    def __init__(self, config: DataConfig, prompts_only: bool = False) -> None:
        """With `prompts_only`, an example is a row's prompt, and a row needs no reply."""
        self.config = config
        self.prompts_only = prompts_only
        self.first_release = False
        self.cache = Path(config.cache_dir or default_cache_dir(), "mercury")
        self._train_path = self._local_path(config.path, config.limit)
        self._validation_path = self._local_path(config.validation_path, _MAX_HELD_OUT)
        train_files = find_files(self._train_path) if self._train_path else []
        validation_files = find_files(self._validation_path) if self._validation_path else []
        self.files = train_files + validation_files

        contents = [
            [(file_format(file, config.encoding), file_hash(file)) for file in files]
            for files in (train_files, validation_files)
        ]
        self.hash = hashlib.sha256(repr(contents).encode()).hexdigest()
        validation_share = 0 if config.validation_path else config.validation_share
        read_options = (validation_share, config.separator, config.columns, config.limit)
        # The identity of data with no `encoding` names a released run's stored teacher replies.
        self.identity = repr((self.hash, config.generator, read_options)) + (config.encoding or "")
        if prompts_only:
            self.identity += " prompts"

    def as_first_release(self) -> "Source":
        """Return the same data as a run of the first release had it, so that the run can resume."""
        source = copy.copy(self)
        vars(source).pop("_summary", None)
        source.first_release = True
        return source

    @property
    def reader_version(self) -> int:
        """With `identity`, this names the cache files."""
        return 1 if self.first_release else _READER_VERSION

    def examples(self, split: Split) -> Iterator[Example]:
        """Yield the examples of one split, in the order of the files."""
        if split == "train":
            threshold = self._summary.hash_threshold
            return (example for example in self._all_examples() if _hash(example) >= threshold)
        if self._validation_path:
            return self._read(self._validation_path)
        lines = self.held_out().read_bytes().splitlines()
        parse = first_release_example if self.first_release else example_of
        if self.prompts_only:
            parse = prompt_example
        return (parse(json.loads(line), Columns()) for line in lines)

    def held_out(self) -> Path:
        """Return a JSONL file of the examples that `validation_share` keeps out of training."""

        def write(path: Path) -> None:
            threshold = self._summary.hash_threshold
            with path.open("wb") as file:
                for example in self._all_examples():
                    if _hash(example) < threshold:
                        file.write(json_line(record_of(example)))

        return made_once(self._cache_path(".jsonl"), write)

    @property
    def has_chats(self) -> bool:
        """Whether any training example is a chat."""
        return self._summary.has_chats

    @property
    def omissions(self) -> Omissions:
        """What the files hold that is not used."""
        return self._summary.omissions

    def _local_path(self, name: str | None, limit: int | None) -> str | None:
        if name and on_hub(name):
            return str(local_copy(name, limit, self.cache))
        return name

    def _cache_path(self, suffix: str) -> Path:
        return cache_path(
            self.cache, (mercury.__version__, self.reader_version, self.identity), suffix
        )

    def _read(self, name: str, omissions: Omissions | None = None) -> Iterator[Example]:
        config = self.config
        if self.first_release:
            parse = functools.partial(first_release_example, columns=config.columns)
            examples = read_rows(
                name, parse, config.columns.known(), config.separator, note=Omissions().note
            )
            return (example for example in examples if example != "")
        if self.prompts_only:
            return read_prompts(name, config.separator, config.columns, config.encoding, omissions)
        return read_examples(name, config.separator, config.columns, config.encoding, omissions)

    def _all_examples(self, omissions: Omissions | None = None) -> Iterator[Example]:
        """Yield the examples before any is held out."""
        path = self._train_path
        examples = self._read(path, omissions) if path else self._generated_examples
        return itertools.islice(examples, self.config.limit)

    @functools.cached_property
    def _generated_examples(self) -> list[Example]:
        generator = self.config.generator
        problems = () if generator is None else generator.generate("train")
        chats = [exchange(problem.question, problem.answer) for problem in problems]
        return [Chat(chat[:-1]) if self.prompts_only else chat for chat in chats]

    @functools.cached_property
    def _summary(self) -> _Summary:
        def write(path: Path) -> None:
            omissions = Omissions()
            examples = self._all_examples(omissions)
            table = np.fromiter(
                ((_hash(example), isinstance(example, list)) for example in examples),
                dtype=[("hash", np.uint32), ("is_chat", bool)],
            )
            threshold = self._hash_threshold(np.unique(table["hash"]))
            has_chats = table["is_chat"][table["hash"] >= threshold].any()
            if self._validation_path:
                collections.deque(self._read(self._validation_path, omissions), maxlen=0)
            stored = {"cut": threshold, "chats": bool(has_chats), "omitted": omissions.to_dict()}
            path.write_text(json.dumps(stored, default=str))

        stored = json.loads(made_once(self._cache_path(".json"), write).read_text())
        return _Summary(stored["cut"], stored["chats"], Omissions(stored["omitted"]))

    def _hash_threshold(self, hashes: np.ndarray) -> int:
        """Return the hash below which `validation_share` of the sorted, distinct `hashes` lie."""
        if self.config.validation_path or not self.config.validation_share or len(hashes) == 0:
            return 0
        wanted = max(1, round(len(hashes) * self.config.validation_share))
        # At least one example is left to train on.
        num_held_out = min(wanted, _MAX_HELD_OUT, len(hashes) - 1)
        return int(hashes[num_held_out])


def _hash(example: Example) -> int:
    """Return a 32-bit hash of an example's text, or of its repr if it has no text."""
    content = "\0".join(texts_of(example)) or repr(example)
    return zlib.crc32(content.encode())
