from dataclasses import dataclass

from mercury.extend import Drafter, Proposal, Sequence, option, register


@register
@dataclass
class Repeat(Drafter):
    """Guess that the text goes on as it did after the last time that its ending occurred."""

    name = "repeat"
    ngram: int = option(2, "how many of the last tokens must have occurred before")

    def propose(self, sequence: Sequence) -> Proposal:
        tokens = sequence.tokens[: sequence.num_committed].tolist()
        ending = tokens[-self.ngram :]
        for start in reversed(range(len(tokens) - self.ngram)):
            if tokens[start : start + self.ngram] == ending:
                return Proposal(tokens[start + self.ngram :])
        return Proposal()
