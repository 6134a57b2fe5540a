"""`task=spec_bench`: how fast a model answers prompts of several kinds (Xia et al., 2024).

Nothing is graded. Speculative decoding leaves the replies as they are, and what it gains depends
on how predictable they are, so the speed is given for each category of prompt.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mercury.data.rows import Fields, list_field, missing, text_field
from mercury.errors import MercuryError
from mercury.evaluation.costs import cost_metrics
from mercury.evaluation.tasks.base import GenerativeTask, Item, ModelInfo, Prompt, read_source
from mercury.registry import register_class
from mercury.schema import Count

_COLUMNS = ("category", "turns")
_SPEED_METRICS = ("tokens", "seconds", "tokens_per_forward", "tokens_per_second")


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class SpecBench(GenerativeTask):
    """Spec-Bench's `question.jsonl`. Of a conversation, only the first turn is asked."""

    name = "spec_bench"
    max_tokens = 1024

    path: str | None = None
    max_characters: Count | None = None  # Longer prompts are left out.
    every: Count = 1  # Only every n-th prompt is asked, which keeps the mix of categories.

    def items(self) -> dict[int, Item]:
        if not self.path:
            raise MercuryError("task=spec_bench needs Spec-Bench's question.jsonl as task.path")
        items = list(enumerate(read_source(self.path, _item, _COLUMNS, encoding=self.encoding)))
        if items and self.max_characters:
            items = [pair for pair in items if len(pair[1].question) <= self.max_characters]
            if not items:
                raise MercuryError(f"no prompt is within task.max_characters={self.max_characters}")
        return dict(items[:: self.every])

    def prompter(self, items: Mapping[int, Item], model: ModelInfo) -> Callable[[Item], Prompt]:
        return lambda item: item.question

    def assess(self, item: Item, text: str) -> Fields:
        return {"correct": None, "groups": item.groups}

    def metrics(self, rows: Sequence[Fields]) -> dict[str, Any]:
        rows_by_category = collections.defaultdict(list)
        for row in sorted(rows, key=lambda row: row["id"]):
            rows_by_category[row["groups"]["category"]].append(row)
        by_category = {}
        for category, own_rows in rows_by_category.items():
            costs = cost_metrics(own_rows)
            by_category[category] = {"n": len(own_rows), **{x: costs[x] for x in _SPEED_METRICS}}
        return {"n": len(rows), "accuracy": None, "by": {"category": by_category}}


def _item(row: Fields) -> Item:
    turns = list_field(row, "turns")
    if not turns:
        raise missing(row, "turns")
    return Item(turns[0], groups={"category": text_field(row, "category").strip()})
