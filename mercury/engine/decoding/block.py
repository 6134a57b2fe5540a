"""Block diffusion: denoise the reply one block at a time, from left to right.

A block starts as pure noise. Each pass predicts all of its masked positions, and some of them are
unmasked. After at most `refinement_steps` passes none is left, and the next block begins. That
block's first pass also feeds the finished block to the clean stream, which writes its keys and
values to the KV cache, so caching costs no pass of its own.

Two options change that order. Under `causal_first_token`, the clean stream reads the finished block
in a pass of its own, and predicts the next block's first token. Under `sub_block_size`, a pass
still reads the whole block, and predicts only its leftmost part that has masks.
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
from mercury.engine.kv_cache.spans import PassInput
from mercury.engine.request import Request
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError


class BlockDecoder(Decoder):
    """Denoises block after block. A subclass says which positions each pass unmasks."""

    follows_grammar = True
    takes_template = True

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
        if not self._needs_first_token(sequence):
            return Plan(self.block_input(sequence), [self.block_query(sequence)])
        query = self.query(sequence, np.array([self.block_start]), from_clean_stream=True)
        pass_input = self.block_input(sequence)
        return Plan(pass_input._replace(tokens=sequence.tokens[: self.block_start]), [query])

    def update(self, sequence: Sequence, result: Result) -> None:
        self.take_result(sequence, result)
        self.commit_block(sequence)

    def block_input(self, sequence: Sequence) -> PassInput:
        """Return the input of a pass that denoises the block."""
        diffusion, block_end = self.setup.diffusion, self.block_end(sequence)
        if diffusion.objective.whole_sequence:
            first_needed = self.block_start - 1 if diffusion.logit_shift else self.block_start
            return full_attention_input(sequence, first_needed, block_end, self.block_passes)
        size = self.block_size if diffusion.block_causal else 1
        return PassInput(
            sequence.tokens[:block_end],
            num_final_tokens=self.block_start,
            use_cache=sequence.options.cache == "exact",
            clean_block_size=size,
            clean_block_offset=diffusion.clean_block_offset(sequence.num_prompt_tokens, size),
        )

    def take_result(self, sequence: Sequence, result: Result) -> None:
        """Write the result of the query that `plan` made, and count the pass."""
        if not self._needs_first_token(sequence):
            self.unmask(sequence, result)
            self.block_passes += 1
            return
        if self._constraint is not None:
            result = self._constraint.apply(sequence, result)
        sequence.write(result.positions, result.tokens, result.unmasked, result.confidence)

    def commit_block(self, sequence: Sequence) -> None:
        """Commit what is unmasked from the left, and begin the next block that is not full."""
        sequence.commit(self.block_end(sequence))
        while not sequence.finish_reason and sequence.num_committed == self.block_end(sequence):
            self.begin_block(sequence.num_committed)
            sequence.commit(self.block_end(sequence))  # A template may have given its tokens.

    def begin_block(self, start: int) -> None:
        self.block_start = start
        self.block_passes = 0

    def block_query(self, sequence: Sequence) -> Query:
        """Return the query for the block's masked positions, at this pass's temperature."""
        options, positions = sequence.options, self.masked_positions(sequence)
        passes_left = self.passes_left
        if options.sub_block_size:
            positions, passes_left = self._leftmost_part(positions, options.sub_block_size)
        query = self.query(sequence, positions, pass_index=self.block_passes)
        query.passes_left = passes_left
        if options.temperature and options.temperature_schedule != "constant":
            features = Features(
                constant=1,
                progress=self.block_passes / options.refinement_steps,
                uncertainty=1 - sequence.confidence[positions].mean(),
                log_tokens_per_pass=math.log(max(len(positions) / passes_left, 1)),
            )
            weights = self.setup.diffusion.temperature_weights
            query.temperature *= temperature_factor(options.temperature_schedule, features, weights)
            query.temperature_features = features
        return query

    def unmask(self, sequence: Sequence, result: Result) -> None:
        """Write a pass's tokens to the block, as far as the choice and any grammar allow."""
        result = self._apply_choice(sequence, result)
        if self._constraint is not None and self._constraint.allows_any_order(sequence):
            sequence.write(result.positions, result.tokens, result.unmasked, result.confidence)
            self._constraint.catch_up(sequence)
            return
        if self._constraint is not None:
            # Under uniform noise every position is free to change until the last pass.
            passes_left = self._passes_for(result)
            can_unmask = sequence.mask_token_id is not None or passes_left == 1
            at_least = max(len(result.positions) // passes_left, 1) if can_unmask else None
            result = self._constraint.apply(sequence, result, at_least)
        sequence.write(result.positions, result.tokens, result.unmasked, result.confidence)

    def max_unquantised_tokens(self, sequence: Sequence) -> int:
        if self.setup.diffusion.objective.whole_sequence:
            return len(sequence.tokens)
        return 2 * self.block_size  # the finished block and the next

    def _passes_for(self, result: Result) -> int:
        """Return the passes that are left for these positions, which may be one sub-block."""
        query = result.query
        return query.passes_left if query.sequence.options.sub_block_size else self.passes_left

    def _needs_first_token(self, sequence: Sequence) -> bool:
        return sequence.options.causal_first_token and bool(sequence.is_masked[self.block_start])

    def _leftmost_part(self, masked: np.ndarray, sub_block_size: int) -> tuple[np.ndarray, int]:
        """Return the masked positions of the first sub-block that has any, and its passes.

        Sub-blocks share the block's passes in proportion to their masks. If there are fewer passes
        than sub-blocks, a pass takes several.
        """
        sub_block = (masked - self.block_start) // min(sub_block_size, self.block_size)
        unfinished = np.unique(sub_block)
        last_taken = unfinished[math.ceil(len(unfinished) / self.passes_left) - 1]
        taken = masked[sub_block <= last_taken]
        return taken, max(self.passes_left * len(taken) // len(masked), 1)

    def _apply_choice(self, sequence: Sequence, result: Result) -> Result:
        """Return `result` with the positions that `choose` leaves out masked again."""
        unmasked = np.asarray(self.choose(sequence, result))
        if unmasked.dtype != bool or unmasked.shape != result.positions.shape:
            raise MercuryError(
                f"sampler={self.name}: choose must return a boolean for each of result.positions"
            )
        unmasked = unmasked | (self._passes_for(result) == 1)
        tokens = np.where(unmasked, result.tokens, sequence.tokens[result.positions])
        return result._replace(tokens=tokens, unmasked=unmasked)

    def _canvas_length(self, request: Request, max_new_tokens: int) -> int:
        if self.setup.diffusion.objective.whole_sequence:
            return max_new_tokens  # the model sees the canvas's length, so none is added
        return super()._canvas_length(request, max_new_tokens)

    def _initialise(self, sequence: Sequence) -> None:
        start = sequence.num_prompt_tokens
        self.block_size = sequence.options.block_size or sequence.max_length - start
        self.begin_block(self.setup.diffusion.first_block_start(start, self.block_size))
        self.max_block_passes = sequence.options.refinement_steps
        self._constraint = GrammarConstraint.of(sequence)
        if sequence.request.template:
            self.commit_block(sequence)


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
