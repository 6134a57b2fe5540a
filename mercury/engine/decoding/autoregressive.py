"""Autoregressive decoding: the clean stream predicts one token in each pass."""

import dataclasses

import numpy as np

from mercury.engine.decoding.base import Decoder, Plan, Result
from mercury.engine.decoding.constrained import GrammarConstraint
from mercury.engine.kv_cache.spans import PassInput
from mercury.engine.sequence import Sequence


@dataclasses.dataclass
class Autoregressive(Decoder):
    """Feeds the last committed token, and commits the token that it predicts."""

    name = "autoregressive"
    matches_autoregressive = True
    uses_noisy_stream = False
    follows_grammar = True
    takes_template = True

    @classmethod
    def ignored_options(cls) -> set[str]:
        return super().ignored_options() | {"block_size"}

    def _initialise(self, sequence: Sequence) -> None:
        self._constraint = GrammarConstraint.of(sequence)
        sequence.commit()  # A template may begin with given tokens.

    def plan(self, sequence: Sequence) -> Plan:
        length = sequence.num_committed
        use_cache = sequence.options.cache == "exact"
        query = self.query(sequence, np.array([length]), from_clean_stream=True)
        return Plan(PassInput(sequence.tokens[:length], length, use_cache=use_cache), [query])

    def update(self, sequence: Sequence, result: Result) -> None:
        if self._constraint is not None:
            result = self._constraint.apply(sequence, result)
        sequence.write(result.positions, result.tokens, result.unmasked, result.confidence)
        sequence.commit()

    def max_unquantised_tokens(self, sequence: Sequence) -> int:
        return 2
