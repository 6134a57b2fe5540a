"""What tasks have in common: their items, their prompts and their rows of results."""

import dataclasses
import hashlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from mercury.data.hub import on_hub, stream_rows
from mercury.data.rows import Fields, field, missing, read_rows, text_field
from mercury.errors import MercuryError
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.scores import score
from mercury.registry import Registered, Registry
from mercury.schema import Count, Index, without_none
from mercury.text.tokenizer import Message

_SHORT = 40  # a reference that is a program's tests is not copied into the rows

Prompt = str | list[Message]
Parsed = TypeVar("Parsed")


@dataclasses.dataclass(frozen=True)
class Item:
    question: str
    gold: Any = None
    solution: str = ""  # what it is answered with as a worked example
    groups: dict[str, Any] = dataclasses.field(default_factory=dict)  # scores are broken down by
    context: Any = None  # whatever else its prompt needs


class Reader(NamedTuple):
    """All that a prompt may depend on of the model that will read it."""

    chat: bool
    tokens_in: Callable[[Prompt], int]


TASKS = Registry[type["Task"]]("task")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(Registered):
    registry = TASKS

    @abstractmethod
    def items(self) -> Mapping[int, Any]:
        """By their zero-based rows."""

    def describe(self, items: Mapping[int, Any]) -> dict[str, Any]:
        """What a score was measured on. The hash is of the content, wherever that was read."""
        digest = hashlib.sha256()
        for pair in items.items():
            digest.update(ascii(_content(pair)).encode())
        return {"rows": len(items), "sha256": digest.hexdigest()}


def _content(value: Any) -> Any:
    """The same in every process and release: no class's name, address or order of a set."""
    if isinstance(value, Item):  # so that a field can be added
        value = value.question, value.gold, value.solution, value.groups, value.context
    elif isinstance(value, Mapping):
        value = list(value.items())
    elif dataclasses.is_dataclass(value) or type(value).__repr__ is object.__repr__:
        value = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, set | frozenset):
        return sorted(map(_content, value), key=ascii)
    if isinstance(value, list | tuple):
        return list(map(_content, value))
    return value if isinstance(value, str | int | float | None) else str(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WritingTask(Task):
    """A task for which the model writes text."""

    max_tokens: ClassVar[int] = 512
    private: ClassVar[bool] = False  # its questions must not be published

    samples: Count = 1  # replies to each item

    def check(self) -> None:
        """Refuse now what would keep a reply from being assessed."""

    @abstractmethod
    def prompter(self, items: Mapping[int, Item], reader: Reader) -> Callable[[Item], Prompt]: ...

    def stop(self, chat: bool) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def assess(self, item: Item, text: str) -> Fields:
        """The columns that it adds to a row of `samples.jsonl`."""

    @abstractmethod
    def figures(self, rows: Sequence[Fields]) -> dict[str, Any]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuestionTask(WritingTask):
    """Questions with right answers."""

    votes: ClassVar[bool] = True  # whether equal answers are spelt alike

    shots: Index = 0
    shots_path: str | None = None
    shots_as_turns: bool = True  # for a chat model; false puts them all in one message
    k: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k and self.k > self.samples:
            raise MercuryError(f"pass@{self.k} needs task.samples of at least {self.k}")
        if self.shots_path and not self.shots:
            raise MercuryError("task.shots_path has no effect without task.shots")

    @property
    def keeps_gold(self) -> bool:
        """Whether a row gets its reference, however long that is."""
        return self.votes

    @abstractmethod
    def grade(self, item: Item, text: str) -> Grade: ...

    def ask(self, item: Item, chat: bool) -> str:
        return item.question if chat else f"Question: {item.question}\nAnswer:"

    def answer(self, item: Item, chat: bool) -> str:
        """What follows `ask` in a worked example."""
        return item.solution if chat else f" {item.solution}"

    def stop(self, chat: bool) -> tuple[str, ...]:
        return () if chat and self.shots_as_turns else ("Question:",)

    def opening(self, item: Item) -> list[Message]:
        """The turns that precede everything else in a chat."""
        return []

    def examples(self) -> Iterator[Item]:
        raise MercuryError(f"task={self.name} has no worked examples for task.shots")

    def prompter(self, items: Mapping[int, Item], reader: Reader) -> Callable[[Item], Prompt]:
        shots, turns = self._shots(items), reader.chat and self.shots_as_turns
        worked = [(self.ask(shot, turns), self.answer(shot, turns)) for shot in shots]

        def prompt(item: Item) -> Prompt:
            if turns:
                texts = [*itertools.chain(*worked), self.ask(item, True)]
            else:
                texts = ["\n\n".join([*map("".join, worked), self.ask(item, False)])]
            if not reader.chat:
                return texts[0]
            roles = itertools.cycle(("user", "assistant"))
            return [*self.opening(item), *({"role": next(roles), "content": x} for x in texts)]

        return prompt

    def describe(self, items: Mapping[int, Any]) -> dict[str, Any]:
        facts = super().describe(items)
        if self.shots:
            facts["shots_sha256"] = super().describe(dict(enumerate(self._shots(items))))["sha256"]
        return facts

    def _shots(self, items: Mapping[int, Item]) -> list[Item]:
        """The first examples that are not questions of the task too."""
        if not self.shots:
            return []
        asked = {item.question for item in items.values()}
        unseen = (one for one in self.examples() if one.question not in asked)
        if len(shots := list(itertools.islice(unseen, self.shots))) < self.shots:
            raise MercuryError(
                f"task.shots={self.shots}, and only {len(shots)} examples are not in the task"
            )
        if not all(shot.solution for shot in shots):
            raise MercuryError("task.shots needs examples that have solutions")
        return shots

    def assess(self, item: Item, text: str) -> Fields:
        if not isinstance(grade := self.grade(item, text), Grade):
            raise MercuryError(f"the grader of task={self.name} must return a Grade")
        strict = None if grade.strict is None else bool(grade.strict)
        extra = {"strict": strict, "note": grade.note, "groups": item.groups or None}
        gold = {"gold": str(item.gold)} if self.keeps_gold or len(str(item.gold)) <= _SHORT else {}
        answer = None if grade.answer is None else str(grade.answer)
        return {"answer": answer, **gold, "correct": bool(grade.correct), **without_none(extra)}

    def figures(self, rows: Sequence[Fields]) -> dict[str, Any]:
        return score(rows, self.k, self.votes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileTask(QuestionTask):
    """Questions that are rows of `path`, or else of a data set on the hub."""

    columns: ClassVar[tuple[str, ...]]  # in lower case
    hub: ClassVar[str | None] = None
    hub_examples: ClassVar[str | None] = None

    path: str | None = None

    @abstractmethod
    def item(self, row: Fields) -> Item: ...

    def sources(self) -> list[str]:
        if not (source := self.path or self.hub):
            raise MercuryError(f"task={self.name} needs task.path")
        return [source]

    def read(self, source: str) -> Iterator[Item]:
        return rows_of(source, self.item, self.columns)

    def items(self) -> dict[int, Item]:
        return dict(enumerate(itertools.chain.from_iterable(map(self.read, self.sources()))))

    def examples(self) -> Iterator[Item]:
        if not (source := self.shots_path or self.hub_examples):
            raise MercuryError("task.shots needs a file of examples as task.shots_path")
        return self.read(source)


def rows_of(
    source: str, parse: Callable[[Fields], Parsed], columns: Collection[str], **options: Any
) -> Iterator[Parsed]:
    if not on_hub(source):
        yield from read_rows(source, parse, columns, **options)
        return
    try:
        yield from map(parse, stream_rows(source))
    except MercuryError as error:
        raise MercuryError(f"{error}; give a file as task.path or task.shots_path") from error


def first_of(row: Fields, *names: str) -> str:
    """The text of the first of these columns that the row has."""
    for name in names:
        if field(row, name) not in (None, ""):
            return text_field(row, name)
    raise missing(row, names[0])
