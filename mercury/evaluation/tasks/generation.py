"""`task=generation`: open-ended text, scored by its perplexity under another model, the judge.

A judge finds repetitive text very likely. So entropy and repetition are reported beside its
perplexity, and no reply is left out. All three are counted in the judge's tokens, which lets models
with different tokenizers be compared. Each reply is cut into windows of `task.window` tokens, so
that the metrics can also be given by position.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mercury.data.columns import Columns
from mercury.data.records import prompt_of
from mercury.data.rows import Fields
from mercury.diffusion.likelihood import per_token
from mercury.errors import MercuryError
from mercury.evaluation.graders.judge import load_judge
from mercury.evaluation.tasks.base import GenerativeTask, Item, ModelInfo, Prompt, read_source
from mercury.registry import register_class
from mercury.schema import Count

_DEFAULT_PROMPTS = (
    "Once upon a time",
    "The history of the city",
    "Scientists have long known that",
    "It was late in the evening when",
    "The first thing to understand is",
    "Dear friend,",
    "In the years after the war,",
    "Here is how to",
)
_NGRAM_LENGTH = 4  # Repetition is the share of n-grams that occurred earlier in the reply.


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation(GenerativeTask):
    """Prompts with no right answer. An item's `context` is its whole prompt."""

    name = "generation"
    max_tokens = 1024

    path: str | None = None  # A file of prompts.
    separator: str | None = None
    judge: str = "openai-community/gpt2-large"
    judge_device: str = "auto"
    window: Count = 256

    def items(self) -> dict[int, Item]:
        prompts: Sequence[Prompt] = _DEFAULT_PROMPTS
        if self.path:
            options = {"separator": self.separator, "encoding": self.encoding}
            prompts = list(read_source(self.path, _parse_prompt, Columns().known(), **options))
        items = {}
        for item_id, prompt in enumerate(prompts):
            question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
            items[item_id] = Item(question, context=prompt)
        return items

    def check(self) -> None:
        load_judge(self.judge, self.judge_device)

    def prompter(self, items: Mapping[int, Item], model: ModelInfo) -> Callable[[Item], Prompt]:
        return lambda item: item.context

    def assess(self, item: Item, text: str) -> Fields:
        token_ids, nats = load_judge(self.judge, self.judge_device).score(item.question, text)
        is_repeat = _ends_a_repeated_ngram(token_ids)
        windows = []
        for start in range(0, len(token_ids), self.window):
            span = slice(start, start + self.window)
            windows.append(
                {
                    "tokens": len(token_ids[span]),
                    "judge_nats": sum(nats[span]),
                    "entropy": _unigram_entropy(token_ids[span]),
                    "repeats": sum(is_repeat[span]),
                }
            )
        return {"correct": None, "windows": windows}

    def metrics(self, rows: Sequence[Fields]) -> dict[str, Any]:
        windows_by_position = collections.defaultdict(list)
        for row in rows:
            for index, window in enumerate(row["windows"]):
                windows_by_position[index * self.window].append(window)
        all_windows = [window for windows in windows_by_position.values() for window in windows]
        by_position = {
            str(position): {"n": len(windows), **_window_means(windows)}
            for position, windows in windows_by_position.items()
        }
        return {
            "n": len(rows),
            "accuracy": None,
            "empty_rate": sum(not row["windows"] for row in rows) / len(rows),
            **_window_means(all_windows),
            **_standard_errors(rows),
            "by": {"position": by_position},
        }


def _parse_prompt(row: Fields) -> Prompt:
    prompt = prompt_of(row, Columns())
    is_text_or_chat = isinstance(prompt, str) or (prompt and isinstance(prompt[-1], Mapping))
    if not is_text_or_chat:
        raise MercuryError("the judge needs prompts as text or messages")
    return prompt


def _ends_a_repeated_ngram(token_ids: Sequence[int]) -> list[bool]:
    """Return, for each token, whether the n-gram that ends with it has occurred before."""
    seen = set()
    is_repeat = []
    for end in range(1, len(token_ids) + 1):
        ngram = tuple(token_ids[max(end - _NGRAM_LENGTH, 0) : end])
        is_repeat.append(ngram in seen)
        seen.add(ngram)
    return is_repeat


def _unigram_entropy(token_ids: Sequence[int]) -> float:
    """Return the entropy, in nats, of how often each token occurs."""
    frequencies = [count / len(token_ids) for count in collections.Counter(token_ids).values()]
    return -sum(frequency * math.log(frequency) for frequency in frequencies)


def _window_means(windows: Sequence[Fields]) -> dict[str, float]:
    """Return the three metrics over `windows`, each of which is weighted by its tokens."""
    tokens = sum(window["tokens"] for window in windows) or math.nan
    return {
        "judge_perplexity": math.exp(sum(window["judge_nats"] for window in windows) / tokens),
        "entropy": sum(window["entropy"] * window["tokens"] for window in windows) / tokens,
        "repetition": sum(window["repeats"] for window in windows) / tokens,
    }


def _standard_errors(rows: Sequence[Fields]) -> dict[str, float]:
    """Return standard errors over the replies. `judge` is the logarithm of the perplexity."""

    def sum_per_reply(value_of: Callable[[Fields], float]) -> torch.Tensor:
        sums = [sum(map(value_of, row["windows"])) for row in rows]
        return torch.tensor(sums, dtype=torch.float64)

    tokens = sum_per_reply(lambda window: window["tokens"])
    nats = sum_per_reply(lambda window: window["judge_nats"])
    weighted_entropy = sum_per_reply(lambda window: window["entropy"] * window["tokens"])
    mean_nats, nats_error = per_token(nats, tokens)
    _, entropy_error = per_token(weighted_entropy, tokens)
    return {"judge": mean_nats, "judge_stderr": nats_error, "entropy_stderr": entropy_error}
