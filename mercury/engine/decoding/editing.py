"""The option `editing_threshold`: a pass may also replace the tokens that its block shows already.

This is LLaDA2.1's decoding. The model's output at a visible token is its opinion of that token,
which only a model that was trained to edit gives reliably. Filling and editing read the same pass.
Once a block has no masks, it gets further passes until one of them edits nothing, and at most
`max_post_steps`. It is committed only then, so a caller never sees a token change.
"""

import numpy as np

from mercury.engine.decoding.base import Decoder, DecodingSetup, Plan, Result
from mercury.engine.decoding.block import BlockDecoder
from mercury.engine.request import Request
from mercury.engine.sequence import Sequence


class EditingDecoder(Decoder):
    """Lets a block decoder fill the masks, and edits the other positions in the same passes."""

    def __init__(self, blocks: BlockDecoder) -> None:
        self._blocks = blocks
        self._post_steps = 0  # the block's passes that began without masks

    def new_sequence(self, request: Request, setup: DecodingSetup) -> Sequence:
        self.setup = setup
        return self._blocks.new_sequence(request, setup)

    def plan(self, sequence: Sequence) -> Plan:
        blocks = self._blocks
        queries = []
        if len(visible := self._visible_positions(sequence)):
            queries.append(self.query(sequence, visible))
            queries[0].temperature = 0  # An edit writes the token whose confidence justifies it.
        if len(blocks.masked_positions(sequence)):
            queries.append(blocks.block_query(sequence))
        return Plan(blocks.block_input(sequence), queries)

    def update(self, sequence: Sequence, result: Result) -> None:
        blocks, max_post_steps = self._blocks, sequence.options.max_post_steps
        if sequence.is_masked[result.positions[0]]:
            blocks.take_result(sequence, result)
            is_finished = max_post_steps == 0
        else:
            began_with_masks = len(blocks.masked_positions(sequence)) > 0
            has_edited = self._edit(sequence, result)
            if began_with_masks:
                return  # The result for the masks comes next.
            blocks.block_passes += 1
            self._post_steps += 1
            is_finished = not has_edited or self._post_steps >= max_post_steps
        # Editing an end token away uncovers the masks after it.
        if is_finished and not len(blocks.masked_positions(sequence)):
            self._post_steps = 0
            blocks.commit_block(sequence)

    def max_unquantised_tokens(self, sequence: Sequence) -> int:
        return self._blocks.max_unquantised_tokens(sequence)

    def _visible_positions(self, sequence: Sequence) -> np.ndarray:
        """Return the block's unmasked positions that the model has written, up to an end token."""
        start = sequence.num_committed
        end = min(self._blocks.block_end(sequence), sequence.eos_position + 1)
        return start + np.flatnonzero(~(sequence.is_masked | sequence.is_given)[start:end])

    def _edit(self, sequence: Sequence, result: Result) -> bool:
        """Replace the tokens that the model confidently rejects, and say if there were any."""
        is_confident = result.confidence > sequence.options.editing_threshold
        edited = is_confident & (result.tokens != sequence.tokens[result.positions])
        changes = result.positions, result.tokens, result.unmasked, result.confidence
        sequence.write(*(array[edited] for array in changes))
        return bool(edited.any())
