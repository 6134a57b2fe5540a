"""The option `revision`: the clean stream reviews each block before it is committed.

Tokens that one pass unmasks are drawn independently, and may not fit together. The clean stream
reads them in order, and objects to any that it finds much less likely than its own best token.

The clean stream must read a finished block anyway, to cache it, and does so in the next block's
first pass. So a review that objects to nothing is free. A review that objects counts among the
passes of its block, and what that pass predicted for the next block is discarded.
"""

from typing import NamedTuple

import numpy as np

from mercury.engine import random_streams
from mercury.engine.decoding import rules
from mercury.engine.decoding.base import (
    MIN_DRAFTING_PASSES,
    Decoder,
    DecodingSetup,
    Plan,
    Query,
    Result,
)
from mercury.engine.decoding.block import BlockDecoder
from mercury.engine.kv_cache.spans import PassInput
from mercury.engine.request import Request
from mercury.engine.sequence import Sequence


class _UnderReview(NamedTuple):
    """A block that is fully unmasked and not yet committed."""

    start: int
    passes: int  # that it has had


class RevisionDecoder(Decoder):
    """Lets a block decoder unmask each block, and holds back the commit until it is reviewed."""

    def __init__(self, blocks: BlockDecoder) -> None:
        self._blocks = blocks  # it has moved on to the next block while one is under review
        self._under_review: _UnderReview | None = None
        self._discarded_pass = 0  # the last pass whose review objected

    def new_sequence(self, request: Request, setup: DecodingSetup) -> Sequence:
        steps = request.options.refinement_steps
        sequence = self._blocks.new_sequence(request, setup)
        self._blocks.max_block_passes = min(steps, max(steps // 2, MIN_DRAFTING_PASSES))
        return sequence

    def plan(self, sequence: Sequence) -> Plan:
        blocks, review = self._blocks, self._under_review
        queries = [] if review is None else [self._review_query(sequence, review)]
        input_end = blocks.block_start
        if blocks.block_start < sequence.eos_position:
            queries.append(blocks.block_query(sequence))
            input_end = blocks.block_end(sequence)
        # The token before the block predicts its first token, so it is fed again each time.
        num_final_tokens = (blocks.block_start if review is None else review.start) - 1
        pass_input = PassInput(
            sequence.tokens[:input_end],
            num_final_tokens,
            num_draft_tokens=blocks.block_start - num_final_tokens,
            use_cache=sequence.options.cache == "exact",
        )
        return Plan(pass_input, queries)

    def update(self, sequence: Sequence, result: Result) -> None:
        if result.query.rule is not rules.review:
            if self._discarded_pass != sequence.forward_passes:
                self._blocks.unmask(sequence, result)
                self._end_pass(sequence)
        elif result.unmasked.all():
            self._under_review = None
            sequence.commit(self._blocks.block_start)
            sequence.block_table.keep_draft_keys(self._blocks.block_start - 1)
        else:
            self._revise(sequence, result)
            self._end_pass(sequence)

    def max_unquantised_tokens(self, sequence: Sequence) -> int:
        return 2 * self._blocks.block_size + 1

    def _review_query(self, sequence: Sequence, review: _UnderReview) -> Query:
        positions = np.arange(sequence.num_committed, self._blocks.block_start)
        return Query(
            sequence,
            positions,
            predicted_from=positions - 1,
            seeds=random_streams.review_seeds(sequence.seeds[positions], review.passes),
            temperature=sequence.options.temperature,
            rule=rules.review,
            threshold=sequence.options.revision,
        )

    def _end_pass(self, sequence: Sequence) -> None:
        """Count a pass of the block. Once it has no mask left, review it if a pass remains."""
        blocks = self._blocks
        blocks.block_passes += 1
        if sequence.finish_reason or len(blocks.masked_positions(sequence)):
            return
        block_end = blocks.block_end(sequence)
        has_pass_left = blocks.block_passes < sequence.options.refinement_steps
        if has_pass_left and sequence.num_committed < block_end:
            self._under_review = _UnderReview(blocks.block_start, blocks.block_passes)
        else:
            sequence.commit(block_end)
        if not sequence.finish_reason:
            blocks.begin_block(min(block_end, sequence.eos_position + 1))

    def _revise(self, sequence: Sequence, result: Result) -> None:
        """Return to the reviewed block, and replace or mask the tokens that were rejected.

        The first rejected token follows only accepted ones, so its replacement is final. The later
        ones were judged after a token that has now changed, so they are masked again.
        """
        blocks, review = self._blocks, self._under_review
        assert review is not None and sequence.mask_token_id is not None
        blocks.block_start = review.start
        blocks.block_passes = review.passes
        self._under_review = None
        self._discarded_pass = sequence.forward_passes

        positions, rejected = result.positions, ~result.unmasked
        first_rejected = int(positions[rejected.argmax()])
        if review.passes + 1 < sequence.options.refinement_steps:
            changed, replaced = rejected, positions == first_rejected
        else:
            # No pass is left to fill a mask. So every rejected token is replaced, except an end
            # token, since the positions after it were never predicted.
            changed = replaced = rejected & (positions != sequence.eos_position)
        tokens = np.where(replaced, result.tokens, sequence.mask_token_id)
        sequence.write(
            positions[changed], tokens[changed], replaced[changed], result.confidence[changed]
        )
        sequence.commit(first_rejected + 1)
