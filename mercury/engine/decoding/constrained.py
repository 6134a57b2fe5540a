"""Grammar-constrained decoding, which holds a reply to `response_format` and to its tools.

A grammar reads from left to right, so a pass unmasks only positions that have no mask before them.
It can still unmask many: the run of tokens that the decoder chose, for as long as they are legal;
enough more to finish the block within its passes; and any tokens that the grammar forces. An
illegal token is drawn again from the legal ones, which at top_p=1 is the same as masking the
logits first.

Reasoning, and the content before a call, are free text. There a decoder unmasks in any order, and
the grammar catches up. When it meets the end of the free text or an illegal token, it masks again
whatever it could not read. That may cost a block one pass beyond `refinement_steps`.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from mercury.engine import random_streams
from mercury.engine.decoding.base import Result
from mercury.engine.decoding.rules import Prediction
from mercury.engine.request import Request
from mercury.engine.sequence import Sequence
from mercury.kernels.sampling import SamplingParams
from mercury.text.detokenizer import Detokenizer
from mercury.text.grammar import FormatError, matcher_error

if TYPE_CHECKING:
    from llguidance import LLMatcher


class _Progress:
    """Knows in which of its parts a reply is, and how long its reasoning has been."""

    def __init__(self, request: Request) -> None:
        self.tokens: list[int] = []
        self._layout = request.layout
        # A reply that can only be JSON stays in one part, so its text need not be followed.
        has_parts = request.layout and (request.layout.reasoning_tags or request.layout.calls)
        self._detokenizer = Detokenizer(request.decode) if has_parts and request.decode else None
        self._spans = request.layout and request.layout.spans("")
        self._reasoning_left = request.options.max_reasoning_tokens

    @property
    def is_in_reasoning(self) -> bool:
        return self._spans is not None and self._spans.answer_start is None

    @property
    def must_close_reasoning(self) -> bool:
        left = self._reasoning_left
        return self.is_in_reasoning and left is not None and left <= 0

    @property
    def is_in_free_text(self) -> bool:
        if self._layout is None or self._spans is None or self.must_close_reasoning:
            return False
        is_in_content = self._layout.has_free_content and self._spans.calls_start is None
        return self.is_in_reasoning or is_in_content

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if self.is_in_reasoning and self._reasoning_left is not None:
            self._reasoning_left -= 1
        if self._layout is not None and self._detokenizer is not None:
            self._spans = self._layout.spans(self._detokenizer.text_of(self.tokens))


class GrammarConstraint:
    """Follows one reply through its grammar."""

    def __init__(self, grammar: "LLMatcher", request: Request) -> None:
        self._matcher = grammar.deep_copy()
        self._end_ids = list(request.end_ids)
        self._reasoning_end = list(request.reasoning_end)
        self._option = request.options.grammar_option
        self._progress = _Progress(request)
        self._has_refused = False  # The next position must be drawn under the grammar.

    @classmethod
    def of(cls, sequence: Sequence) -> "GrammarConstraint | None":
        """Return the constraint of a sequence, or None if its request has no grammar."""
        request = sequence.request
        return None if request.grammar is None else cls(request.grammar, request)

    def allows_any_order(self, sequence: Sequence) -> bool:
        """Return whether a decoder may unmask as it likes, provided that it calls `catch_up`."""
        can_mask_again = sequence.mask_token_id is not None
        return can_mask_again and self._progress.is_in_free_text and not self._has_refused

    def catch_up(self, sequence: Sequence) -> None:
        """Read the tokens that now have no mask before them, and mask those that must wait."""
        position = sequence.num_prompt_tokens + len(self._progress.tokens)
        while position < sequence.canvas_end and not sequence.is_masked[position]:
            token = int(sequence.tokens[position])
            self._has_refused = not self._allows(token)
            if self._has_refused:
                break
            if token in self._end_ids:
                return
            self._consume(token)
            position += 1
            if self._matcher.is_stopped():
                sequence.end_at(position)
                break
        self._raise_if_failed()
        if not self.allows_any_order(sequence):
            later = position + np.flatnonzero(~sequence.is_masked[position : sequence.preview_end])
            masks = np.full(len(later), sequence.mask_token_id)
            sequence.write(later, masks, np.zeros(len(later), bool), sequence.confidence[later])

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
                token = self._draw_legal(prediction, logits, index)
                is_unchanged = False
            legal.append(token)
            if token in self._end_ids:
                break
            self._consume(token)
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
        if index < at_least or self._closing_token() is not None:
            return True
        return bool(self._matcher.compute_ff_tokens())

    def _consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._progress.add(token)
        self._has_refused = False

    def _closing_token(self) -> int | None:
        """Return the next token of the closing tag, once the reasoning has used up its tokens."""
        if not self._progress.must_close_reasoning:
            return None
        tag, tokens = self._reasoning_end, self._progress.tokens
        written = max(n for n in range(len(tag)) if tokens[len(tokens) - n :] == tag[:n])
        rest = tag[written:]
        # The tag has to wait if the last token ended inside a character.
        return rest[0] if self._matcher.validate_tokens(rest) == len(rest) else None

    def _allows(self, token: int) -> bool:
        if (closing := self._closing_token()) is not None:
            return token == closing
        if token in self._end_ids:
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def _draw_legal(self, prediction: Prediction, logits: Callable[[], Tensor], index: int) -> int:
        """Draw the token of the `index`-th position from those that the grammar allows next."""
        if (closing := self._closing_token()) is not None:
            return closing
        rows = slice(index, index + 1)
        row_logits, row = logits()[rows], prediction.rows(rows)
        params = row.sampling_params
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        is_legal = allowed[: row_logits.shape[1]] > 0
        self._raise_if_failed()
        is_legal[self._end_ids] = self._matcher.is_accepting()
        if params.banned is not None:
            is_legal[params.banned] = False
        if not is_legal.any():
            raise FormatError(f"{self._option} failed: the model has no token that may follow")
        device = row_logits.device
        seed = torch.from_numpy(random_streams.grammar_redraw_seeds(params.seed.cpu().numpy()))
        legal_logits = row_logits.masked_fill(~torch.from_numpy(is_legal).to(device), -torch.inf)
        redraw = SamplingParams(params.temperature, params.top_p, seed.to(device))
        return int(row.draw_from(legal_logits, redraw).token)

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise FormatError(f"{self._option} failed: {matcher_error(self._matcher)}")
