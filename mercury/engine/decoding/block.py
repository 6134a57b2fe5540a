"""Block diffusion: denoise the reply one block at a time, from left to right.

A block starts as pure noise. Each pass predicts all of its masked positions, and some of them are
unmasked. After at most `refinement_steps` passes none is left, and the next block begins. That
block's first pass also feeds the finished block to the clean stream, which writes its keys and
values to the KV cache, so caching costs no pass of its own.
"""

import abc
import math
from typing import ClassVar

import numpy as np

from mercury.engine.decoding.base import Decoder, Plan, Query, Result
from mercury.engine.decoding.constrained import GrammarConstraint
from mercury.engine.decoding.full_sequence import full_attention_input
from mercury.engine.decoding.rules import Rule
from mercury.engine.decoding.temperature import Features, temperature_factor
from mercury.engine.kv_cache.block_manager import PassInput
from mercury.engine.request import Request
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError


class BlockDecoder(Decoder):
    """Denoises block after block. A subclass says which positions each pass unmasks."""

    follows_grammar = True

    block_size: int
    block_start: int  # the first position of the block that is being denoised
    block_passes: int  # how many passes that block has had
    max_block_passes: int

    @classmethod
    def decodes_whole_sequences(cls) -> bool:
        return True

    @classmethod
    def can_be_revised(cls) -> bool:
        # Revision takes over `plan` and `update`, and would skip a subclass's versions of them.
        is_plain = cls.plan is BlockDecoder.plan and cls.update is BlockDecoder.update
        return is_plain and not cls.ancestral

    @abc.abstractmethod
    def choose(self, sequence: Sequence, result: Result) -> np.ndarray:
        """Return booleans [N]: which of `result.positions` to unmask in this pass.

        These are the block's masked positions, and `result.tokens` is a draw for each. In the
        block's last pass, all are unmasked whatever this returns.
        """

    @property
    def passes_left(self) -> int:
        """The passes that the block may still take, counting the next or the current one."""
        return max(self.max_block_passes - self.block_passes, 1)

    def block_end(self, sequence: Sequence) -> int:
        return min(self.block_start + self.block_size, sequence.canvas_end)

    def masked_positions(self, sequence: Sequence) -> np.ndarray:
        """Return the block's masked positions. Those after an end token need no prediction."""
        end = min(self.block_end(sequence), sequence.eos_position)
        return self.block_start + sequence.is_masked[self.block_start : end].nonzero()[0]

    def plan(self, sequence: Sequence) -> Plan:
        diffusion, block_end = self.setup.diffusion, self.block_end(sequence)
        if diffusion.objective.whole_sequence:
            first_needed = self.block_start - 1 if diffusion.logit_shift else self.block_start
            pass_input = full_attention_input(sequence, first_needed, block_end, self.block_passes)
        else:
            pass_input = PassInput(
                sequence.tokens[:block_end],
                num_final_tokens=self.block_start,
                use_cache=sequence.options.cache == "exact",
                clean_block_size=self.block_size if diffusion.block_causal else 1,
            )
        return Plan(pass_input, [self.block_query(sequence)])

    def update(self, sequence: Sequence, result: Result) -> None:
        self.unmask(sequence, result)
        self.block_passes += 1
        block_end = self.block_end(sequence)
        sequence.commit(block_end)
        if sequence.num_committed == block_end:
            self.begin_block(block_end)

    def begin_block(self, start: int) -> None:
        self.block_start = start
        self.block_passes = 0

    def block_query(self, sequence: Sequence) -> Query:
        """Return the query for the block's masked positions, at this pass's temperature."""
        options, positions = sequence.options, self.masked_positions(sequence)
        query = self.query(sequence, positions, pass_index=self.block_passes)
        query.passes_left = self.passes_left
        if options.temperature and options.temperature_schedule != "constant":
            features = Features(
                constant=1,
                progress=self.block_passes / options.refinement_steps,
                uncertainty=1 - sequence.confidence[positions].mean(),
                log_tokens_per_pass=math.log(max(len(positions) / self.passes_left, 1)),
            )
            weights = self.setup.diffusion.temperature_weights
            query.temperature *= temperature_factor(options.temperature_schedule, features, weights)
            query.temperature_features = features
        return query

    def unmask(self, sequence: Sequence, result: Result) -> None:
        """Write a pass's tokens to the block, as far as the choice and any grammar allow."""
        result = self._apply_choice(sequence, result)
        if self._constraint is not None:
            # Under uniform noise every position is free to change until the last pass.
            can_unmask = sequence.mask_token_id is not None or self.passes_left == 1
            at_least = max(len(result.positions) // self.passes_left, 1) if can_unmask else None
            result = self._constraint.apply(sequence, result, at_least)
        sequence.write(result.positions, result.tokens, result.unmasked, result.confidence)

    def max_unquantised_tokens(self, sequence: Sequence) -> int:
        if self.setup.diffusion.objective.whole_sequence:
            return len(sequence.tokens)
        return 2 * self.block_size  # the finished block and the next

    def _apply_choice(self, sequence: Sequence, result: Result) -> Result:
        """Return `result` with the positions that `choose` leaves out masked again."""
        unmasked = np.asarray(self.choose(sequence, result))
        if unmasked.dtype != bool or unmasked.shape != result.positions.shape:
            raise MercuryError(
                f"sampler={self.name}: choose must return a boolean for each of result.positions"
            )
        unmasked = unmasked | (self.passes_left == 1)
        tokens = np.where(unmasked, result.tokens, sequence.tokens[result.positions])
        return result._replace(tokens=tokens, unmasked=unmasked)

    def _canvas_length(self, request: Request, max_new_tokens: int) -> int:
        if self.setup.diffusion.objective.whole_sequence:
            return max_new_tokens  # the model sees the canvas's length, so none is added
        return super()._canvas_length(request, max_new_tokens)

    def _initialise(self, sequence: Sequence) -> None:
        start = sequence.num_prompt_tokens
        self.block_size = sequence.options.block_size or sequence.max_length - start
        if self.setup.diffusion.block_causal:  # the first block includes the end of the prompt
            start -= start % self.block_size
        self.begin_block(start)
        self.max_block_passes = sequence.options.refinement_steps
        self._constraint = GrammarConstraint.of(sequence)


class RuleDecoder(BlockDecoder):
    """A block decoder whose choice is made by a decoding rule, on the device, for a whole batch."""

    rule: ClassVar[Rule]

    def block_query(self, sequence: Sequence) -> Query:
        query = super().block_query(sequence)
        query.rule = type(self).rule
        query.threshold = sequence.options.threshold
        query.ancestral = self.ancestral
        return query

    def choose(self, sequence: Sequence, result: Result) -> np.ndarray:
        """This is never called, since the rule has chosen already."""
        return result.unmasked

    def _apply_choice(self, sequence: Sequence, result: Result) -> Result:
        """Return `result` as it is: under uniform noise a rule changes tokens that stay noisy."""
        if self.passes_left == 1 and not result.unmasked.all():
            raise MercuryError(f"sampler={self.name} left positions masked in a block's last pass")
        return result
