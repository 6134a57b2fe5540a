from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mercury.extend import Item, Reward, option, register


@register
@dataclass(frozen=True)
class Brevity(Reward):
    name = "brevity"
    per_token: float = option(0.001, "what each token of a right reply costs")

    def score(self, item: Item, row: Mapping[str, Any]) -> float:
        return 1 - self.per_token * row["tokens"] if row["correct"] else 0.0
