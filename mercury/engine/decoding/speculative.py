"""Speculative decoding: a drafter guesses the next tokens, and the clean stream verifies them.

One pass feeds the last committed token and the draft, causally, and draws a token after each. A
drafted token is accepted if it equals the token that was drawn at its position. The first one that
differs is replaced by that draw, and if none differs the draw after the draft is kept as well. So
a pass commits at least one token. With a drafter that uses the noisy stream, the pass goes on with
a block of masks:

    fed        x   d1  d2 | ░   ░   ░     x is the last committed token, and d1 d2 are the draft
    predicts   d1  d2  n  | -   e1  e2    n is from the clean stream, and e1 e2 are the next draft

A position has the same random numbers here as in autoregressive decoding. The reply is therefore
the autoregressive one, token for token, at any temperature and whatever the drafter proposes.
"""

import abc
import math
import numbers
from collections.abc import Sequence as Values
from typing import NamedTuple

import numpy as np

from mercury.engine.decoding.base import Decoder, Plan, Result, Sampler
from mercury.engine.decoding.constrained import GrammarConstraint
from mercury.engine.kv_cache.block_manager import PassInput
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError

# A drafted token is worth its row in the pass only if all before it are accepted at least this
# often, which is about half of the time.
_MIN_SURVIVAL = math.exp(-0.7)


class Proposal(NamedTuple):
    """A drafter's guess at the tokens that follow the committed ones."""

    tokens: Values[int] = ()
    # For each token, the probability that it is accepted if all before it are. None is 1 for all.
    probabilities: Values[float] | None = None


class Drafter(Sampler):
    """Proposes tokens for speculative decoding. A wrong proposal costs time and never quality.

    With `uses_noisy_stream`, each pass also denoises a block of masks after the draft, and
    `observe` is shown its predictions.
    """

    matches_autoregressive = True
    uses_noisy_stream = False
    follows_grammar = True

    def decoder(self) -> Decoder:
        return SpeculativeDecoder(self)

    @abc.abstractmethod
    def propose(self, sequence: Sequence) -> Proposal:
        """Return a guess at what follows `sequence.tokens[:sequence.num_committed]`.

        At most `block_size - 1` of its tokens are verified.
        """

    def observe(self, sequence: Sequence, result: Result, all_accepted: bool) -> None:
        """Learn from a pass, after its tokens have been committed and before the next `propose`."""


class SpeculativeDecoder(Decoder):
    """The one verifier, which serves every drafter."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._draft: list[int] = []

    def _initialise(self, sequence: Sequence) -> None:
        assert sequence.options.block_size is not None
        self._block_size = sequence.options.block_size
        self._constraint = GrammarConstraint.of(sequence)
        self._drafter.start(sequence)
        self._set_draft(sequence, self._drafter.propose(sequence))

    def plan(self, sequence: Sequence) -> Plan:
        start = sequence.num_committed
        draft_end = start + len(self._draft)
        input_end = self._input_end(sequence)
        pass_input = PassInput(
            sequence.tokens[:input_end],
            num_final_tokens=start,
            num_draft_tokens=len(self._draft),
            use_cache=sequence.options.cache == "exact",
        )
        # The clean stream predicts the draft and one token more, and the noisy stream the rest.
        query = self.query(sequence, np.arange(start, max(input_end, draft_end + 1)))
        query.predicted_from = query.positions - (query.positions <= draft_end)
        return Plan(pass_input, [query])

    def update(self, sequence: Sequence, result: Result) -> None:
        drawn, draft = result.tokens.tolist(), self._draft
        accepted = 0
        while accepted < len(draft) and draft[accepted] == drawn[accepted]:
            accepted += 1
        new_tokens = drawn[: accepted + 1]
        if self._constraint is not None:
            verified = result._replace(unmasked=np.arange(len(drawn)) <= accepted)
            new_tokens = self._constraint.legal_prefix(sequence, verified)
        count = len(new_tokens)
        sequence.write(
            result.positions[:count],
            np.array(new_tokens),
            result.unmasked[:count],
            result.confidence[:count],
        )
        sequence.commit()
        if sequence.finish_reason:
            return
        # The pass has written the keys of the accepted tokens. The last token has not been fed.
        sequence.block_table.keep_draft_keys(sequence.num_committed - 1)
        self._drafter.observe(sequence, result, all_accepted=count > len(draft))
        if count <= accepted:  # the grammar replaced a token, and the rest may still be right
            self._set_draft(sequence, Proposal(draft[count : accepted + 1]))
        else:
            self._set_draft(sequence, self._drafter.propose(sequence))

    def max_unquantised_tokens(self, sequence: Sequence) -> int:
        return 2 * self._block_size + 1

    def _input_end(self, sequence: Sequence) -> int:
        """Return the end of what the next pass feeds: the draft, and then any block of masks."""
        draft_end = sequence.num_committed + len(self._draft)
        if not self._drafter.uses_noisy_stream:
            return draft_end
        return min(draft_end + self._block_size, sequence.canvas_end)

    def _set_draft(self, sequence: Sequence, proposal: Proposal) -> None:
        """Put on the canvas as much of `proposal` as is worth verifying. It stays masked."""
        start = sequence.num_committed
        # The pass draws one token after the draft, and the reply must have room for it.
        room = min(sequence.eos_position, sequence.max_length, start + self._block_size) - start - 1
        if self.setup.quantises_cache:
            # Later pages read this one in its quantised form, which a draft's keys do not have.
            room = min(room, PAGE - 1 - start % PAGE)
        self._draft = self._likely_prefix(proposal, room)
        draft_end = start + len(self._draft)
        sequence.tokens[start:draft_end] = self._draft
        if self._drafter.uses_noisy_stream:
            sequence.tokens[draft_end : self._input_end(sequence)] = sequence.mask_token_id

    def _likely_prefix(self, proposal: Proposal, max_tokens: int) -> list[int]:
        name, vocab_size = self._drafter.name, self.setup.model.vocab_size
        probabilities = proposal.probabilities
        if probabilities is not None and len(probabilities) != len(proposal.tokens):
            raise MercuryError(f"sampler={name} must propose one probability for each token")
        draft: list[int] = []
        survival = 1.0  # the probability that all of `draft` is accepted
        for index, token in enumerate(proposal.tokens[:max_tokens]):
            if survival <= _MIN_SURVIVAL:
                break
            if not (isinstance(token, numbers.Integral) and 0 <= token < vocab_size):
                raise MercuryError(
                    f"sampler={name} proposed {token!r}, which is no token id in [0, {vocab_size})"
                )
            draft.append(int(token))
            if probabilities is not None:
                survival *= probabilities[index]
        return draft
