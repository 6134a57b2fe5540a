"""GPQA, under simple-evals' protocol. Its authors ask that no question be published."""

import dataclasses
import random
from collections.abc import Iterator
from typing import Literal

from mercury.data.rows import Fields, field
from mercury.errors import MercuryError
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.graders.words import grade_choice
from mercury.evaluation.tasks.base import FileTask, Item, first_of
from mercury.registry import register_class
from mercury.schema import Seed

_OPTIONS = "correct answer", "incorrect answer 1", "incorrect answer 2", "incorrect answer 3"
_HOW = (
    "Answer this multiple-choice question. Think step by step, and end with a line of the form"
    " 'Answer: X', where X is one of A, B, C and D."
)


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class GPQA(FileTask):
    name = "gpqa"
    max_tokens = 1024
    private = True
    columns = "question", *_OPTIONS

    subset: Literal["diamond", "main", "extended"] | None = None
    seed: Seed = 0  # of the options' order

    def sources(self) -> list[str]:
        if self.subset and self.path:
            raise MercuryError("task.subset chooses what to fetch; task.path is read as it is")
        return [self.path or f"hf:Idavidrein/gpqa:gpqa_{self.subset or 'diamond'}"]

    def item(self, row: Fields) -> Item:
        """With the right option first."""
        options = [first_of(row, name).strip() for name in _OPTIONS]
        groups = {"domain": domain} if (domain := field(row, "high-level domain")) else {}
        reason = str(field(row, "explanation") or "").strip()
        return Item(first_of(row, "question").strip(), None, reason, groups, options)

    def read(self, source: str) -> Iterator[Item]:
        rng = random.Random(self.seed)
        for item in super().read(source):
            order = rng.sample(range(4), 4)
            gold, options = "ABCD"[order.index(0)], [item.context[index] for index in order]
            solution = f"{item.solution}\nAnswer: {gold}".strip()
            yield dataclasses.replace(item, gold=gold, solution=solution, context=options)

    def ask(self, item: Item, chat: bool) -> str:
        options = "\n".join(map("{}) {}".format, "ABCD", item.context))
        if chat:
            return f"{_HOW}\n\n{item.question}\n\n{options}"
        return f"Question: {item.question}\n{options}\nAnswer:"

    def grade(self, item: Item, text: str) -> Grade:
        return grade_choice(item.gold, text, "D")
