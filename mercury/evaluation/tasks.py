"""Tasks: each yields its items and grades text. None of them sees a model."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, ClassVar, NamedTuple

from mercury.data.examples import Example, read_examples
from mercury.data.hub import stream_rows
from mercury.data.rows import Fields, read_rows, text_field
from mercury.data.word_problems import WordProblems
from mercury.errors import MercuryError
from mercury.evaluation.numbers import read_answer, read_gold
from mercury.schema import Checked, Range, build_named


class Item(NamedTuple):
    question: str
    gold: Fraction


class Grade(NamedTuple):
    answer: str | None  # None: the text gives none
    correct: bool


class QuestionTask(ABC):
    """Questions whose worked answers end in `#### number`."""

    name: ClassVar[str]
    max_tokens: ClassVar[int] = 512

    @abstractmethod
    def items(self) -> list[Item]: ...

    def prompt(self, item: Item, chat: bool) -> str:
        """A chat model is asked the question. Any other gets lm-eval's zero-shot prompt."""
        return item.question if chat else f"Question: {item.question}\nAnswer:"

    def stop(self, chat: bool) -> tuple[str, ...]:
        return () if chat else ("Question:",)

    def grade(self, item: Item, text: str) -> Grade:
        answer = read_answer(text)
        return Grade(None if answer is None else str(answer), answer == item.gold)


@dataclass(frozen=True)
class WordProblemsTask(WordProblems, QuestionTask):
    name = "word_problems"

    def items(self) -> list[Item]:
        return [_item(problem._asdict()) for problem in self.generate("test")]


@dataclass(frozen=True)
class GSM8K(Checked, QuestionTask):
    name = "gsm8k"
    path: str | None = None

    def items(self) -> list[Item]:
        if self.path is None:
            return [_item(row) for row in _from_hub("openai/gsm8k", "main")]
        return list(read_rows(self.path, _item, ("question", "answer")))


@dataclass(frozen=True)
class Perplexity(Checked):
    name: ClassVar[str] = "perplexity"
    path: str | None = None
    separator: str | None = None
    window: Annotated[int, Range(2)] = 1024

    def items(self) -> list[Example]:
        if self.path is None:
            lines = _from_hub("Salesforce/wikitext", "wikitext-2-raw-v1")
            return [row["text"].strip() for row in lines if row["text"].strip()]
        return list(read_examples(self.path, self.separator))


Task = QuestionTask | Perplexity
TASKS: dict[str, Any] = {task.name: task for task in (WordProblemsTask, GSM8K, Perplexity)}


def task_from_dict(values: Mapping[str, Any]) -> Task:
    return build_named("task", TASKS, values)


def describe_data(items: Sequence[Any]) -> dict[str, Any]:
    """What a score was measured on. The hash is of the content, wherever that was read from."""
    return {"rows": len(items), "sha256": hashlib.sha256(ascii(items).encode()).hexdigest()}


def _item(row: Fields) -> Item:
    question, answer = text_field(row, "question"), text_field(row, "answer")
    if (gold := read_gold(answer)) is None:
        raise MercuryError(f"an answer is a number, or ends in '#### number'; got {answer[-40:]!r}")
    return Item(question, gold)


def _from_hub(repository: str, subset: str) -> list[Fields]:
    try:
        return list(stream_rows(f"hf:{repository}:{subset}:test"))
    except MercuryError as error:
        raise MercuryError(f"{error}; give a file as task.path") from error
