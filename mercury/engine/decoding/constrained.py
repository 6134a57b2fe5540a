"""Grammar-constrained decoding, which holds a reply to `response_format`.

A grammar reads from left to right, so a pass unmasks only positions that have no mask before them.
It can still unmask many: the run of tokens that the decoder chose, for as long as they are legal;
enough more to finish the block within its passes; and any tokens that the grammar forces. An
illegal token is drawn again from the legal ones, which at top_p=1 is the same as masking the
logits first.
"""

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from mercury.engine import random_streams
from mercury.engine.decoding.base import Result
from mercury.engine.sequence import Sequence
from mercury.kernels.sampling import SamplingParams, sample_logits
from mercury.text.grammar import FormatError, matcher_error

if TYPE_CHECKING:
    from llguidance import LLMatcher


class GrammarConstraint:
    """Follows one reply through its grammar."""

    def __init__(self, grammar: "LLMatcher", end_ids: Collection[int]) -> None:
        self._matcher = grammar.deep_copy()
        self._end_ids = list(end_ids)

    @classmethod
    def of(cls, sequence: Sequence) -> "GrammarConstraint | None":
        """Return the constraint of a sequence, or None if its request has no grammar."""
        request = sequence.request
        return None if request.grammar is None else cls(request.grammar, request.end_ids)

    def apply(self, sequence: Sequence, result: Result, at_least: int | None = None) -> Result:
        """Return `result` with only its `legal_prefix` unmasked."""
        legal = self.legal_prefix(sequence, result, at_least)
        tokens = np.where(result.unmasked, sequence.tokens[result.positions], result.tokens)
        tokens[: len(legal)] = legal
        return result._replace(tokens=tokens, unmasked=np.arange(len(tokens)) < len(legal))

    def legal_prefix(
        self, sequence: Sequence, result: Result, at_least: int | None = None
    ) -> list[int]:
        """Return legal tokens for the first of the result's positions, and advance the grammar.

        `at_least` positions get a token whether or not the decoder unmasked them. Pass None if
        later predictions depend on the earlier tokens, as the clean stream's do. The prefix then
        ends with what the decoder unmasked, or with the first token that had to be replaced.
        """
        prediction = result.prediction()
        logits = functools.cache(prediction.logits)
        matcher, legal, is_unchanged = self._matcher, list[int](), True
        for index, token in enumerate(result.tokens.tolist()):
            is_in_decoders_run = is_unchanged and result.unmasked[index]
            if not (is_in_decoders_run or self._must_unmask(index, at_least)):
                break
            if not (result.unmasked[index] and self._allows(token)):
                token = self._draw_legal(logits, index, prediction.sampling_params)
                is_unchanged = False
            legal.append(token)
            if token in self._end_ids:
                break
            matcher.consume_token(token)
            if matcher.is_stopped():
                break
        self._raise_if_failed()
        if matcher.is_stopped():  # nothing can follow
            sequence.end_at(int(result.positions[0]) + len(legal))
        return legal

    def _must_unmask(self, index: int, at_least: int | None) -> bool:
        """Return whether the block's pace or a token that the grammar forces needs this one."""
        if at_least is None:
            return False
        return index < at_least or bool(self._matcher.compute_ff_tokens())

    def _allows(self, token: int) -> bool:
        if token in self._end_ids:
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def _draw_legal(self, logits: Callable[[], Tensor], index: int, params: SamplingParams) -> int:
        """Draw the token of the `index`-th position from those that the grammar allows next."""
        rows = slice(index, index + 1)
        row_logits, params = logits()[rows], params.rows(rows)
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        is_legal = allowed[: row_logits.shape[1]] > 0
        self._raise_if_failed()
        is_legal[self._end_ids] = self._matcher.is_accepting()
        if params.banned is not None:
            is_legal[params.banned] = False
        if not is_legal.any():
            raise FormatError("response_format failed: the model has no token that may follow")
        device = row_logits.device
        seed = torch.from_numpy(random_streams.grammar_redraw_seeds(params.seed.cpu().numpy()))
        legal_logits = row_logits.masked_fill(~torch.from_numpy(is_legal).to(device), -torch.inf)
        redraw = SamplingParams(params.temperature, params.top_p, seed.to(device))
        return int(sample_logits(legal_logits, redraw).token)

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise FormatError(f"response_format failed: {matcher_error(self._matcher)}")
