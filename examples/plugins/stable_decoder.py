from dataclasses import dataclass

import numpy as np

from mercury.extend import BlockDecoder, Result, Sequence, option, register


@register
@dataclass
class Stable(BlockDecoder):
    """Unmask a position once several passes in a row have drawn the same token for it."""

    name = "stable"
    patience: int = option(2, "how many passes in a row must agree on a token")

    def start(self, sequence: Sequence) -> None:
        self.drafts = np.full(len(sequence.tokens), -1)  # the last token drawn at each position
        self.streaks = np.zeros(len(sequence.tokens), int)

    def choose(self, sequence: Sequence, result: Result) -> np.ndarray:
        positions = result.positions
        is_repeated = self.drafts[positions] == result.tokens
        self.streaks[positions] = np.where(is_repeated, self.streaks[positions] + 1, 1)
        self.drafts[positions] = result.tokens
        chosen = self.streaks[positions] >= self.patience
        chosen[result.confidence.argmax()] = True  # so that every pass makes progress
        return chosen
