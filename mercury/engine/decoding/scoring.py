"""Read a given reply with the clean stream, for its log-probabilities. Nothing is drawn."""

import numpy as np

from mercury.engine.decoding import rules
from mercury.engine.decoding.base import Decoder, Plan, Result
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.engine.kv_cache.spans import PassInput
from mercury.engine.sequence import Sequence

# This bounds the logits that a pass stores, and how long other sequences wait for it.
_TOKENS_PER_PASS = 128


class ScoringDecoder(Decoder):
    """Feeds `Request.scored` in chunks, each as a draft that is accepted whatever is predicted."""

    def _initialise(self, sequence: Sequence) -> None:
        sequence.tokens[sequence.num_prompt_tokens : sequence.max_length] = sequence.request.scored

    def plan(self, sequence: Sequence) -> Plan:
        start = sequence.num_committed
        end = min(start + _TOKENS_PER_PASS, sequence.max_length)
        if self.setup.quantises_cache:  # A later page must read this one in its quantised form.
            end = min(end, start - start % PAGE + PAGE)
        query = self.query(sequence, np.arange(start, end), from_clean_stream=True)
        query.rule = rules.leave_undrawn
        return Plan(PassInput(sequence.tokens[: end - 1], start, end - 1 - start), [query])

    def update(self, sequence: Sequence, result: Result) -> None:
        positions = result.positions
        everywhere = np.ones(len(positions), bool)
        sequence.write(positions, sequence.tokens[positions], everywhere, result.confidence)
        sequence.commit()
        sequence.block_table.keep_draft_keys(sequence.num_committed - 1)

    def max_unquantised_tokens(self, sequence: Sequence) -> int:
        return 2 * _TOKENS_PER_PASS + 1  # A window still holds the pages of the pass before.
