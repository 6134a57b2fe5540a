"""The built-in drafters of speculative decoding."""

import dataclasses

from mercury.engine.decoding.base import Result
from mercury.engine.decoding.speculative import Drafter, Proposal
from mercury.engine.sequence import Sequence


@dataclasses.dataclass
class NoisyStreamDrafter(Drafter):
    """Drafts with the model's own noisy stream, in the pass that verifies the previous draft.

    The block of masks after a draft is denoised on the assumption that the whole draft is right.
    If it is not, those predictions are void, and the next pass has no draft to verify. Both
    streams draw with a position's one set of random numbers, so they often agree where their
    distributions are close, even at a high temperature.
    """

    name = "verified"
    uses_noisy_stream = True

    def start(self, sequence: Sequence) -> None:
        self._proposal = Proposal()

    def observe(self, sequence: Sequence, result: Result, all_accepted: bool) -> None:
        self._proposal = Proposal()
        if all_accepted:
            first = sequence.num_committed - result.positions[0]
            tokens, confidence = result.tokens[first:], result.confidence[first:]
            self._proposal = Proposal(tokens.tolist(), confidence.tolist())

    def propose(self, sequence: Sequence) -> Proposal:
        return self._proposal
