"""Open-ended text, as another model judges it.

A judge likes repetition, so entropy and repetition stand beside its perplexity, and no sample is
left out. All three count the judge's tokens, which lets models with other tokenizers compare.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mercury.data.examples import Columns, prompt_of
from mercury.data.rows import Fields
from mercury.errors import MercuryError
from mercury.evaluation.graders.judge import judge_named
from mercury.evaluation.likelihood import per_token
from mercury.evaluation.tasks.base import Item, Prompt, Reader, WritingTask, rows_of
from mercury.registry import register_class
from mercury.schema import Count

_OPENINGS = [
    *("Once upon a time", "The history of the city", "Scientists have long known that"),
    *("It was late in the evening when", "The first thing to understand is", "Dear friend,"),
    *("In the years after the war,", "Here is how to"),
]
_GRAM = 4


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation(WritingTask):
    name = "generation"
    max_tokens = 1024

    path: str | None = None  # of prompts
    judge: str = "openai-community/gpt2-large"
    judge_device: str = "auto"
    window: Count = 256

    def items(self) -> dict[int, Item]:
        prompts = rows_of(self.path, _prompt, Columns().known()) if self.path else _OPENINGS
        return {
            index: Item(one if isinstance(one, str) else one[-1]["content"], context=one)
            for index, one in enumerate(prompts)
        }

    def check(self) -> None:
        judge_named(self.judge, self.judge_device)

    def prompter(self, items: Mapping[int, Item], reader: Reader) -> Callable[[Item], Prompt]:
        return lambda item: item.context

    def assess(self, item: Item, text: str) -> Fields:
        ids, nats = judge_named(self.judge, self.judge_device).read(item.question, text)
        seen, repeats = set[tuple[int, ...]](), []
        for end in range(1, len(ids) + 1):
            repeats.append((gram := tuple(ids[max(end - _GRAM, 0) : end])) in seen)
            seen.add(gram)
        spans = (slice(start, start + self.window) for start in range(0, len(ids), self.window))
        windows = [
            {
                "tokens": len(ids[span]),
                "judge_nats": sum(nats[span]),
                "entropy": _entropy(ids[span]),
                "repeats": sum(repeats[span]),
            }
            for span in spans
        ]
        return {"correct": None, "windows": windows}

    def figures(self, rows: Sequence[Fields]) -> dict[str, Any]:
        longest = max(len(row["windows"]) for row in rows)
        columns = [[w for row in rows for w in row["windows"][n : n + 1]] for n in range(longest)]
        return {
            "n": len(rows),
            "accuracy": None,
            "empty_rate": sum(not row["windows"] for row in rows) / len(rows),
            **_pooled([window for column in columns for window in column]),
            **_errors(rows),
            "by": {
                "position": {
                    str(index * self.window): {"n": len(column), **_pooled(column)}
                    for index, column in enumerate(columns)
                }
            },
        }


def _prompt(row: Fields) -> Prompt:
    prompt = prompt_of(row, Columns())
    if not isinstance(prompt, str) and not (prompt and isinstance(prompt[-1], Mapping)):
        raise MercuryError("the judge needs prompts as text or messages")
    return prompt


def _entropy(ids: Sequence[int]) -> float:
    return -sum(n / len(ids) * math.log(n / len(ids)) for n in collections.Counter(ids).values())


def _errors(rows: Sequence[Fields]) -> dict[str, float]:
    """Over replies. The perplexity's interval comes from that of its logarithm, `judge`."""
    sums = torch.zeros(3, len(rows), dtype=torch.float64)
    for index, row in enumerate(rows):
        for one in row["windows"]:
            own = one["tokens"], one["judge_nats"], one["entropy"] * one["tokens"]
            sums[:, index] += sums.new_tensor(own)
    (nats, error), (_, entropy_error) = (per_token(values, sums[0]) for values in sums[1:])
    return {"judge": nats, "judge_stderr": error, "entropy_stderr": entropy_error}


def _pooled(windows: Sequence[Fields]) -> dict[str, float]:
    tokens = sum(window["tokens"] for window in windows) or math.nan
    return {
        "judge_perplexity": math.exp(sum(window["judge_nats"] for window in windows) / tokens),
        "entropy": sum(window["entropy"] * window["tokens"] for window in windows) / tokens,
        "repetition": sum(window["repeats"] for window in windows) / tokens,
    }
