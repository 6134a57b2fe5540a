"""GPQA: graduate-level science questions with four choices, under simple-evals' protocol.

Its authors ask that no question be published, so the task is `private`.
"""

import dataclasses
import random
from collections.abc import Iterator
from typing import Literal

from mercury.data.rows import Fields, field
from mercury.errors import MercuryError
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.words import grade_choice
from mercury.evaluation.tasks.base import FileTask, Item, required_text
from mercury.registry import register_class
from mercury.schema import Seed

_LETTERS = "ABCD"
_CHOICE_COLUMNS = (
    "correct answer",
    "incorrect answer 1",
    "incorrect answer 2",
    "incorrect answer 3",
)
# This is the protocol's own wording, from OpenAI's simple-evals (MIT licence).
_INSTRUCTION = (
    "Answer the following multiple choice question. The last line of your response should be of the"
    " following format: 'Answer: $LETTER' (without quotes) where LETTER is one of ABCD. Think step"
    " by step before answering."
)


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class GPQA(FileTask):
    """An item's `context` is its four choices, and `gold` is the letter of the right one."""

    name = "gpqa"
    max_tokens = 1024
    private = True
    columns = ("question", *_CHOICE_COLUMNS)

    subset: Literal["diamond", "main", "extended"] | None = None
    seed: Seed = 0  # It decides the order of the choices.
    reshuffle: bool = True  # Whether each further sample of a question gets another order.

    def sources(self) -> list[str]:
        if self.subset and self.path:
            raise MercuryError("task.subset chooses what to fetch; task.path is read as it is")
        return [self.path or f"hf:Idavidrein/gpqa:gpqa_{self.subset or 'diamond'}"]

    def item(self, row: Fields) -> Item:
        """Return the item with its right choice first. `read` shuffles them, and sets `gold`."""
        choices = [required_text(row, name).strip() for name in _CHOICE_COLUMNS]
        domain = field(row, "high-level domain")
        return Item(
            required_text(row, "question").strip(),
            solution=str(field(row, "explanation") or "").strip(),
            groups={"domain": domain} if domain else {},
            context=choices,
        )

    def read(self, source: str) -> Iterator[Item]:
        rng = random.Random(self.seed)
        for item in super().read(source):
            order = rng.sample(range(len(_LETTERS)), len(_LETTERS))
            gold = _LETTERS[order.index(0)]
            yield dataclasses.replace(
                item,
                gold=gold,
                solution=f"{item.solution}\nAnswer: {gold}".strip(),
                context=[item.context[index] for index in order],
            )

    def for_sample(self, item: Item, sample: int) -> Item:
        if sample == 0 or not self.reshuffle:
            return item
        rng = random.Random(f"{self.seed} {sample} {item.question}")
        order = rng.sample(range(len(_LETTERS)), len(_LETTERS))
        gold = _LETTERS[order.index(_LETTERS.index(item.gold))]
        return dataclasses.replace(item, gold=gold, context=[item.context[n] for n in order])

    def check_prediction(self, item: Item, row: Fields) -> None:
        if field(row, "gold") not in (None, "", item.gold):
            raise MercuryError(
                "its choices were in another order; give the task.seed that it had, and for several"
                " samples from the first release task.reshuffle=false"
            )

    def assess(self, item: Item, text: str) -> Fields:
        columns = super().assess(item, text)
        if self.samples > 1 and columns["answer"]:
            # A choice's place in alphabetical order is the same under every shuffle.
            choice = item.context[_LETTERS.index(columns["answer"])]
            columns["vote"] = str(sorted(item.context).index(choice))
        return columns

    def ask(self, item: Item, chat: bool) -> str:
        lettered = zip(_LETTERS, item.context, strict=True)
        choices = "\n".join(f"{letter}) {choice}" for letter, choice in lettered)
        if chat:
            return f"{_INSTRUCTION}\n\n{item.question}\n\n{choices}"
        return f"Question: {item.question}\n{choices}\nAnswer:"

    def grade(self, item: Item, text: str) -> Grade:
        return grade_choice(item.gold, text, last_letter=_LETTERS[-1])
