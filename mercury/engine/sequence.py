"""The state of one request while it is being answered: its tokens, its stops and its counters.

A sequence starts as the prompt followed by a canvas, the positions that the reply may fill, which
hold pure noise. Its decoder unmasks positions of the canvas in any order. A token is committed
once it and all before it are unmasked. Committed tokens are final, and are what a caller sees.

    | prompt | committed | masked and unmasked positions | suffix |
    0        ^           ^ num_committed                 ^ canvas_end
             num_prompt_tokens

Whether a position is masked is a flag, and is never read from its token. So a prompt may contain
the mask token, and uniform noise, which has no mask token, uses the same flag for "not yet final".
"""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np
import torch

from mercury.diffusion.processes import Process
from mercury.engine import random_streams
from mercury.engine.kv_cache.block_manager import BlockTable
from mercury.engine.request import GAP, Request
from mercury.errors import MercuryError
from mercury.model.flops import ByWindow
from mercury.text.detokenizer import Detokenizer

FinishReason = Literal["stop", "length", "cancelled", "failed"]


class Work(NamedTuple):
    """What the passes of a sequence have computed, in the units that `FlopCosts` prices."""

    tokens: int  # that went through the layers
    attention_pairs: ByWindow  # of a query and a key that it sees
    predictions: int  # rows that went through the head


@dataclasses.dataclass(frozen=True)
class TokenLogprob:
    """A token with its log-probability in nats. The class is public."""

    token: str  # its text, or "" if the model has no tokenizer
    token_id: int
    logprob: float
    top_logprobs: tuple["TokenLogprob", ...] = ()  # the likeliest tokens at the same position


class Sequence:
    """The tokens of one request, and whether it has finished. It has no say in how to decode.

    Positions count from the start of the prompt. A decoder changes a sequence through `write`,
    `commit` and `end_at`. Speculative decoding also puts its draft straight into `tokens`, where it
    stays flagged as masked.
    """

    def __init__(
        self, request: Request, max_new_tokens: int, canvas_length: int, process: Process
    ) -> None:
        self.request = request
        self.options = request.options
        self.num_prompt_tokens = len(request.prompt)
        self.num_committed = self.num_prompt_tokens  # it counts the prompt too
        self.max_length = self.num_prompt_tokens + max_new_tokens
        self.canvas_end = self.num_prompt_tokens + canvas_length
        # The position of the first unmasked end token, or `canvas_end` while there is none.
        self.eos_position = self.canvas_end
        # `lm.stream` shows the work in progress up to this position.
        self.preview_end = self.num_prompt_tokens

        self.seeds = random_streams.position_seeds(request.seed(), self.canvas_end)
        canvas = slice(self.num_prompt_tokens, self.canvas_end)
        noise = process.pure_noise(
            torch.from_numpy(random_streams.initial_noise(self.seeds[canvas]))
        )
        self.tokens = np.array([*request.prompt, *noise.tolist(), *request.suffix])
        self.is_masked = np.zeros(len(self.tokens), bool)
        self.is_masked[canvas] = True
        self.mask_token_id: int | None = getattr(process, "mask_id", None)
        # These two describe the last pass that predicted each position. Passes count from 1.
        self.unmasked_in_pass = np.zeros(self.canvas_end, int)
        self.confidence = np.zeros(self.canvas_end, float)
        # By position, what a model with self-conditioning reads of the last pass.
        self.estimates: dict[int, np.ndarray] = {}
        self.logprobs: dict[int, TokenLogprob] = {}  # by position, if the request asks for them
        self.processes_logits = request.processes_logits

        self.is_given = np.zeros(len(self.tokens), bool)  # by a template
        self.block_table = BlockTable()
        self.unconditional_table = BlockTable()  # Under guidance, the second row's keys are here.
        self.forward_passes = 0
        self.work = Work(tokens=0, attention_pairs={}, predictions=0)
        self.finish_reason: FinishReason | None = None
        self.error: MercuryError | None = None
        self._detokenizer = Detokenizer(request.decode) if request.decode else None
        self._ends_without_token = False
        self._stop_string_index: int | None = None
        if request.template:
            self._write_template(np.array(request.template))

    @property
    def num_output_tokens(self) -> int:
        return self.num_committed - self.num_prompt_tokens

    @property
    def token_ids(self) -> list[int]:
        """The committed tokens of the reply."""
        return self.tokens[self.num_prompt_tokens : self.num_committed].tolist()

    def text(self) -> str:
        """Return `token_ids` as text, without a stop string that begins inside the last token."""
        if self._detokenizer is None:
            return ""
        if self.finish_reason:
            return self._detokenizer.decode(self.token_ids)[: self._stop_string_index]
        return self._detokenizer.text_of(self.tokens[self.num_prompt_tokens : self.num_committed])

    def count_work(self, tokens: int, attention_pairs: ByWindow, predictions: int) -> None:
        """Record what one more forward pass computes for this sequence."""
        earlier_pairs = self.work.attention_pairs
        self.work = Work(
            self.work.tokens + tokens,
            {window: earlier_pairs.get(window, 0) + x for window, x in attention_pairs.items()},
            self.work.predictions + predictions,
        )

    def write(
        self,
        positions: np.ndarray,
        tokens: np.ndarray,
        unmasked: np.ndarray,
        confidence: np.ndarray,
    ) -> None:
        """Put `tokens` at `positions`, which become masked wherever `unmasked` is false.

        Each array is [N]. No position may be committed already. One that a template gives stays as
        it is.
        """
        if self.request.template:
            is_free = ~self.is_given[positions]
            arrays = positions, tokens, unmasked, confidence
            positions, tokens, unmasked, confidence = (array[is_free] for array in arrays)
        self.tokens[positions] = tokens
        self.is_masked[positions] = ~unmasked
        self.unmasked_in_pass[positions] = self.forward_passes
        self.confidence[positions] = confidence
        if len(positions):
            self.preview_end = max(self.preview_end, max(positions.tolist()) + 1)
        if self.request.end_ids:
            # An end token that has been masked again no longer ends the reply.
            latest = self.eos_position if self._ends_without_token else self.canvas_end
            self.eos_position = self._first_end_token(latest)

    def end_at(self, position: int) -> None:
        """End the reply before `position` without an end token, as a completed grammar does."""
        self.eos_position = min(self.eos_position, position)
        self._ends_without_token = True

    def commit(self, end: int | None = None) -> None:
        """Commit the unmasked tokens that have no masked one before them, up to position `end`.

        This finishes the sequence if it reaches an end token, a stop string or `max_tokens`.
        """
        previously_committed = self.num_committed
        reply_end = min(self.eos_position, self.max_length)
        end = reply_end if end is None else min(end, reply_end)
        while self.num_committed < end and not self.is_masked[self.num_committed]:
            self.num_committed += 1
        has_grown = self.num_committed > previously_committed
        if self.options.stop and has_grown and self._cut_at_stop_string(previously_committed):
            self.finish_reason = "stop"
        elif self.num_committed == reply_end:
            is_complete = self._ends_without_token and self.eos_position <= self.max_length
            is_cut_short = reply_end == self.max_length and not is_complete
            self.finish_reason = "length" if is_cut_short else "stop"

    def _write_template(self, template: np.ndarray) -> None:
        """Unmask the given tokens, and make the reply end where the template does."""
        given = np.flatnonzero(template != GAP)
        ones = np.ones(len(given))
        self.end_at(self.num_prompt_tokens + len(template))
        self.write(self.num_prompt_tokens + given, template[given], ones.astype(bool), ones)
        self.is_given[self.num_prompt_tokens + given] = True

    def _first_end_token(self, default: int) -> int:
        """Return the position of the first unmasked end token, if that is before `default`."""
        start, end = self.num_committed, min(self.preview_end, default)
        pairs = zip(
            self.tokens[start:end].tolist(), self.is_masked[start:end].tolist(), strict=True
        )
        for position, (token, is_masked) in enumerate(pairs, start):
            if token in self.request.end_ids and not is_masked:
                return position
        return default

    def _cut_at_stop_string(self, first_new_position: int) -> bool:
        """Return whether the new tokens complete a stop string. If so, cut the reply before it."""
        decode, stops = self.request.decode, self.options.stop
        assert decode is not None
        # A token has at least one byte, so a stop string spans at most this many earlier tokens.
        reach = max(len(stop.encode()) for stop in stops) + 1
        start = max(self.num_prompt_tokens, first_new_position - reach)
        recent_text = decode(self.tokens[start : self.num_committed].tolist())
        if not any(stop in recent_text for stop in stops):
            return False
        text = decode(self.token_ids)
        where = self._stoppable_range(text)
        indices = [index for stop in stops if (index := text.find(stop, *where)) >= 0]
        if not indices:
            return False
        self._stop_string_index = min(indices)
        kept_text = text[: self._stop_string_index]
        while self.num_output_tokens and decode(self.token_ids[:-1]).startswith(kept_text):
            self.num_committed -= 1
        return True

    def _stoppable_range(self, text: str) -> tuple[int, int | None]:
        """Return the part of `text` in which a stop string counts.

        That is after `min_tokens`. Under a grammar it is only the free content, since stopping
        anywhere else would lose a call or the answer.
        """
        request = self.request
        assert request.decode is not None
        start = len(request.decode(self.token_ids[: self.options.min_tokens]))
        if request.grammar is None or request.layout is None:
            return start, None
        spans = request.layout.spans(text)
        if spans.answer_start is None or not request.layout.has_free_content:
            return 0, 0
        if spans.reasoning is not None:  # The whitespace after it is no part of the content.
            start = max(start, len(text) - len(text[spans.answer_start :].lstrip()))
        return start, spans.calls_start
