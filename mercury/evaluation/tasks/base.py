"""The base classes of the tasks, from the most general to the most specific.

    Task            has items, and a hash of their content
    GenerativeTask  has the model write a reply to each item, and assesses the text
    QuestionTask    has right answers, worked examples (shots) and an accuracy
    FileTask        reads its questions from the rows of a file or of a data set on the hub

A task is a frozen dataclass. Its fields are its options, which are set as `task.NAME=VALUE`.
"""

import dataclasses
import hashlib
import io
import itertools
import random
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from mercury.data.hub import cached_rows, on_hub
from mercury.data.rows import Fields, field, missing, read_rows, text_field
from mercury.data.turns import exchange
from mercury.errors import MercuryError
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.scores import SameValue, accuracy_metrics
from mercury.registry import Registered, Registry
from mercury.schema import Count, Index, Seed
from mercury.text.chat import Chat, Message, as_chat
from mercury.text.reasoning import answer_of

# A reference answer of up to this many characters is always copied into the rows of results.
_SHORT_GOLD_LENGTH = 40
# A row has this column if its reply ended in reasoning that the prompt had opened. Such a text has
# no tag to show that, and no answer.
CUT_IN_REASONING = "cut_in_reasoning"
# A task that can tell how nearly right a reply is gives that in this column, from 0 to 1.
PARTIAL_CREDIT = "partial_credit"

Prompt = str | list[Message]
Parsed = TypeVar("Parsed")


@dataclasses.dataclass(frozen=True)
class Item:
    """One question of a task."""

    question: str
    gold: Any = None  # The reference answer, in whatever form the task's grader takes.
    solution: str = ""  # The reply that is shown when the item serves as a worked example.
    # Scores are also given for each value of these, such as {"subject": "Algebra"}.
    groups: dict[str, Any] = dataclasses.field(default_factory=dict)
    context: Any = None  # Anything else that the task needs to build the prompt or to grade.


class ModelInfo(NamedTuple):
    """All that a task may know of the model when it builds a prompt."""

    chat: bool  # Whether the model is asked in chat turns, as opposed to continuing a text.
    count_tokens: Callable[[Prompt], int]
    context_length: int | None = None
    pretrained: bool = True  # If false, Mercury trained it from random weights.


TASKS = Registry[type["Task"]]("task")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(Registered):
    """Anything that a model can be evaluated on."""

    registry = TASKS

    encoding: str | None = None  # of its files, if they are not UTF-8 or UTF-16

    @abstractmethod
    def items(self) -> Mapping[int, Any]:
        """Return the items by their ids. An id is the item's zero-based row in the data."""

    def describe(self, items: Mapping[int, Any]) -> dict[str, Any]:
        """Return the `data` entry of `results.json`, which says what a score was measured on."""
        return {"rows": len(items), "sha256": content_hash(items)}


def content_hash(items: Mapping[int, Any]) -> str:
    """Return a SHA-256 of the items' ids and content, whichever file they were read from."""
    digest = hashlib.sha256()
    for id_and_item in items.items():
        digest.update(ascii(_canonical(id_and_item)).encode())
    return digest.hexdigest()


def _canonical(value: Any) -> Any:
    """Return `value` as nested lists of plain values, which are alike in every process and release.

    A `repr` would not do: it can hold a class's name, an address, or a set in arbitrary order.
    """
    has_default_repr = type(value).__repr__ is object.__repr__
    if isinstance(value, Item):
        # The fields are listed, so that adding one does not change the hashes of stored results.
        value = [value.question, value.gold, value.solution, value.groups, value.context]
    elif isinstance(value, Chat) and value.variables:
        value = [*value, value.variables]
    elif isinstance(value, Mapping):
        value = list(value.items())
    elif dataclasses.is_dataclass(value) or has_default_repr:
        value = [x for x in getattr(value, "__dict__", {}).values() if not isinstance(x, io.IOBase)]

    if isinstance(value, set | frozenset):
        return sorted(map(_canonical, value), key=ascii)
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    return value if isinstance(value, str | int | float | None) else str(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerativeTask(Task):
    """A task for which the model writes a reply to each item."""

    max_tokens: ClassVar[int] = 512  # The default limit on a reply.
    private: ClassVar[bool] = False  # If true, no question is stored and no reply is shown.

    samples: Count = 1  # How many replies each item gets.

    def check(self) -> None:
        """Raise an error now, before anything is generated, if replies could not be assessed."""

    @abstractmethod
    def prompter(self, items: Mapping[int, Item], model: ModelInfo) -> Callable[[Item], Prompt]:
        """Return a function that builds an item's prompt. Work that all items share goes here."""

    def for_sample(self, item: Item, sample: int) -> Item:
        """Return the item as its `sample`-th reply is asked and assessed."""
        return item

    def check_prediction(self, item: Item, row: Fields) -> None:
        """Raise an error if the `row` of a saved reply shows that it answers another item."""

    def stop(self, chat: bool) -> tuple[str, ...]:
        """Return the default stop strings."""
        return ()

    @abstractmethod
    def assess(self, item: Item, text: str) -> Fields:
        """Return the columns that the reply `text` adds to its row of `samples.jsonl`."""

    @abstractmethod
    def metrics(self, rows: Sequence[Fields]) -> dict[str, Any]:
        """Return the task's entries of `results.json`, from all of the assessed rows."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuestionTask(GenerativeTask):
    """A task whose questions have right answers. A subclass defines `items` and `grade`."""

    # Whether equal answers are spelt alike, so that a majority vote among samples has a meaning.
    votes: ClassVar[bool] = True

    shots: Index = 0  # How many worked examples come before each question.
    shots_path: str | None = None
    # With a seed, each question gets examples drawn at random. Without, all get the first ones.
    shots_seed: Seed | None = None
    shots_as_turns: bool = True  # For a chat model. If false, they all go into one message.
    k: Count | None = None  # The k of pass@k. By default it is `samples`.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k and self.k > self.samples:
            raise MercuryError(f"pass@{self.k} needs task.samples of at least {self.k}")
        for name in ("shots_path", "shots_seed"):
            if getattr(self, name) is not None and not self.shots:
                raise MercuryError(f"task.{name} has no effect without task.shots")

    @property
    def keeps_gold(self) -> bool:
        """Whether rows store even a long reference answer. A program's tests are not stored."""
        return self.votes

    @abstractmethod
    def grade(self, item: Item, text: str) -> Grade:
        """Return the answer that the reply `text` gives, and whether it is right."""

    def ask(self, item: Item, chat: bool) -> str:
        """Return the question as it is put: as a user's turn, or as a text to be continued."""
        return item.question if chat else f"Question: {item.question}\nAnswer:"

    def answer(self, item: Item, chat: bool) -> str:
        """Return what follows `ask` when the item is a worked example."""
        return item.solution if chat else f" {item.solution}"

    def stop(self, chat: bool) -> tuple[str, ...]:
        # Without chat turns, a model goes on to invent the next question.
        return () if chat and self.shots_as_turns else ("Question:",)

    def opening(self, item: Item) -> list[Message]:
        """Return the messages that come first in a chat, such as a system message."""
        return []

    def last_message(self, item: Item) -> Message:
        """Return the message that a chat model replies to."""
        return {"role": "user", "content": self.ask(item, True)}

    def same_value(self) -> SameValue | None:
        """Return what tells whether two answers are equal, if they may be spelt differently."""
        return None

    def examples(self) -> Iterator[Item]:
        """Yield the items from which worked examples are taken."""
        raise MercuryError(f"task={self.name} has no worked examples for task.shots")

    def training_items(self, count: int) -> Iterator[Item] | None:
        """Return `count` questions that are kept apart from `items`, if the task can make such."""
        return None

    def prompter(self, items: Mapping[int, Item], model: ModelInfo) -> Callable[[Item], Prompt]:
        as_turns = model.chat and self.shots_as_turns
        candidates = self._shots(items)

        def worked_examples(item: Item) -> list[tuple[str, str]]:
            shots = candidates
            if self.shots_seed is not None:
                rng = random.Random(f"{self.shots_seed} {item.question}")
                shots = rng.sample(candidates, self.shots)
            return [(self.ask(shot, as_turns), self.answer(shot, as_turns)) for shot in shots]

        def prompt_in_turns(item: Item) -> Prompt:
            opening = as_chat(self.opening(item))
            shown = [message for pair in worked_examples(item) for message in exchange(*pair)]
            return Chat([*opening, *shown, self.last_message(item)], opening.variables)

        def prompt_as_one_text(item: Item) -> Prompt:
            paragraphs = [question + answer for question, answer in worked_examples(item)]
            text = "\n\n".join([*paragraphs, self.ask(item, False)])
            if not model.chat:
                return text
            opening = as_chat(self.opening(item))
            return Chat([*opening, {"role": "user", "content": text}], opening.variables)

        return prompt_in_turns if as_turns else prompt_as_one_text

    def describe(self, items: Mapping[int, Any]) -> dict[str, Any]:
        description = super().describe(items)
        if self.shots:
            description["shots_sha256"] = content_hash(dict(enumerate(self._shots(items))))
        return description

    def assess(self, item: Item, text: str) -> Fields:
        grade = self.grade(item, answer_of(text))
        if not isinstance(grade, Grade):
            raise MercuryError(f"the grader of task={self.name} must return a Grade")
        # A plugin's grader may return values that JSON cannot hold, such as NumPy's booleans.
        columns: dict[str, Any] = {"answer": None if grade.answer is None else str(grade.answer)}
        gold = str(item.gold)
        if self.keeps_gold or len(gold) <= _SHORT_GOLD_LENGTH:
            columns["gold"] = gold
        columns["correct"] = bool(grade.correct)
        if grade.strict is not None:
            columns["strict"] = bool(grade.strict)
        if grade.note is not None:
            columns["note"] = grade.note
        if item.groups:
            columns["groups"] = item.groups
        return columns

    def metrics(self, rows: Sequence[Fields]) -> dict[str, Any]:
        return accuracy_metrics(rows, self.k, self.votes, self.same_value())

    def _shots(self, items: Mapping[int, Item]) -> list[Item]:
        """Return the examples that prompts may show. None is also a question of the task."""
        if not self.shots:
            return []
        questions = {item.question for item in items.values()}
        candidates = (example for example in self.examples() if example.question not in questions)
        shots = list(itertools.islice(candidates, self.shots if self.shots_seed is None else None))
        if len(shots) < self.shots:
            raise MercuryError(
                f"task.shots={self.shots}, and only {len(shots)} examples are not in the task"
            )
        if not all(shot.solution for shot in shots):
            raise MercuryError("task.shots needs examples that have solutions")
        return shots


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileTask(QuestionTask):
    """A task whose questions are the rows of the file `path`, or else of a data set on the hub.

    A subclass defines `columns`, `item` and `grade`.
    """

    # The columns that `item` reads, in lower case. A table's header row is found by them.
    columns: ClassVar[tuple[str, ...]]
    hub: ClassVar[str | None] = None  # The default source of the questions.
    hub_examples: ClassVar[str | None] = None  # The default source of the worked examples.

    path: str | None = None

    @abstractmethod
    def item(self, row: Fields) -> Item:
        """Return the item that one row of the data describes."""

    def with_path(self, path: str) -> "FileTask":
        """Return the same task on another file."""
        return dataclasses.replace(self, path=path)

    def sources(self) -> list[str]:
        """Return the files or data sets that hold the questions, in order."""
        source = self.path or self.hub
        if not source:
            raise MercuryError(f"task={self.name} needs task.path")
        return [source]

    def read(self, source: str) -> Iterator[Item]:
        """Yield the items of one file or data set."""
        return read_source(source, self.item, self.columns, encoding=self.encoding)

    def items(self) -> dict[int, Item]:
        return dict(enumerate(item for source in self.sources() for item in self.read(source)))

    def examples(self) -> Iterator[Item]:
        source = self.shots_path or self.hub_examples
        if not source:
            raise MercuryError("task.shots needs a file of examples as task.shots_path")
        return self.read(source)


def read_source(
    source: str, parse: Callable[[Fields], Parsed], columns: Collection[str], **file_options: Any
) -> Iterator[Parsed]:
    """Yield `parse` of each row of a local file, or of an `hf:` data set on the hub."""
    if not on_hub(source):
        yield from read_rows(source, parse, columns, **file_options)
        return
    try:
        yield from map(parse, cached_rows(source))
    except MercuryError as error:
        raise MercuryError(f"{error}; give a file as task.path or task.shots_path") from error


def required_text(row: Fields, *names: str) -> str:
    """Return the text of the first of these columns that is filled, or raise an error."""
    for name in names:
        if field(row, name) not in (None, ""):
            return text_field(row, name)
    raise missing(row, names[0])
