"""One request while it is being answered: its canvas of tokens, and when it is finished.

The canvas is the prompt followed by pure noise. Blocks of it are refined from left to right. What
is undecided is a flag per slot and never a token's id, so a prompt may hold any id.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch

from mercury.diffusion.config import DiffusionConfig
from mercury.engine.decoding.constrained import Guide
from mercury.engine.decoding.rules import RULES, Prediction, Rule
from mercury.engine.decoding.temperature import Stage, factor
from mercury.engine.kv_cache.block_manager import Feed, Span, Table
from mercury.engine.request import Request
from mercury.errors import MercuryError
from mercury.kernels.sampling.contract import split_seed, uniform
from mercury.model.config import ModelConfig

FinishReason = Literal["stop", "length", "cancelled", "failed"]


class Slots(NamedTuple):
    """Positions of one reply that a pass predicts, and how they are then decided."""

    reply: "Sequence"
    rule: Rule
    positions: np.ndarray
    lag: np.ndarray | bool  # whether each is predicted by the clean stream, from the slot before it
    seeds: np.ndarray
    temperature: float
    threshold: float
    passes_left: int


class Outcome(NamedTuple):
    """What a pass made of some `Slots`."""

    positions: np.ndarray
    tokens: np.ndarray
    settled: np.ndarray
    confidence: np.ndarray


class Sequence:
    def __init__(self, request: Request, model: ModelConfig, diffusion: DiffusionConfig) -> None:
        self.request, self.options = request, request.options
        self.rule = RULES[self.options.sampler]
        self._whole = diffusion.objective.whole_sequence and not self.rule.causal
        self._shift, self._temperature_weights = (
            diffusion.logit_shift,
            diffusion.temperature_weights,
        )
        self.num_prompt_tokens = self.num_committed = len(
            request.prompt
        )  # of the reply; of what is not yet final
        room = request.room(model.context_length)
        length = min(self.options.max_tokens, room)
        self._block_size = self.options.block_size or length
        self._clean_block = self._block_size if diffusion.block_causal else 1
        self.block_start = (
            self.num_prompt_tokens - self.num_prompt_tokens % self._clean_block
        )  # of the active block
        # Blocks are not cut at max_tokens, so a shorter limit gives a prefix of the same reply.
        spare = (self.block_start - self.num_prompt_tokens - length) % self._block_size
        slots = length if self._whole else min(length + spare, room)
        self._limit, self.eos_position = (
            self.num_prompt_tokens + length,
            self.num_prompt_tokens + slots,
        )

        process = diffusion.process(model.vocab_size)
        self._seeds = split_seed(request.seed(), np.arange(self.eos_position))
        noise = process.pure_noise(
            torch.from_numpy(uniform(self._seeds[self.num_prompt_tokens :], 0))
        )
        self.tokens = np.array([*request.prompt, *noise.tolist(), *request.suffix])
        self.is_masked = np.zeros(len(self.tokens), bool)
        self.is_masked[self.num_prompt_tokens : self.eos_position] = True
        self._canvas_end = self.eos_position
        # Of the last pass that predicted each slot.
        self.unmasked_in_pass, self.confidence = (
            np.zeros(self.eos_position, kind) for kind in (int, float)
        )

        self.block_passes = self.forward_passes = 0
        self.work = (0, 0, 0)  # tokens fed, pairs of a query and a key, and predictions
        self.finish_reason: FinishReason | None = None
        self.error: MercuryError | None = None
        self.block_table = Table()
        self._guide = request.grammar and Guide(request.grammar, request.end_ids)
        self.masks = diffusion.noise == "absorbing"  # or else open slots hold real tokens
        self._stop_index: int | None = None

    @property
    def block_end(self) -> int:
        return min(self.block_start + self._block_size, self._canvas_end)

    @property
    def num_output_tokens(self) -> int:
        return self.num_committed - self.num_prompt_tokens

    @property
    def token_ids(self) -> list[int]:
        """The part of the reply that is final."""
        return self.tokens[self.num_prompt_tokens : self.num_committed].tolist()

    def text(self) -> str:
        """`token_ids` as text. A stop string may begin inside the last token, and is left out."""
        text = self.request.decode(self.token_ids) if self.request.decode else ""
        return text[: self._stop_index]

    def feed(self) -> Feed:
        """What the next pass sees: a finished block's cache write rides along with it."""
        cache = self.options.cache
        if not self._whole:
            end = self.block_start if self.rule.causal else self.block_end
            return Feed(self.tokens[:end], self.block_start, cache == "exact", self._clean_block)
        if cache == "none":
            return Feed(self.tokens, 0, keep=False, block=0)
        # Fast-dLLM's caches: a block's first pass reads all, and its keys serve the other passes.
        fresh = not self.block_passes
        stop = self.block_end if cache == "dual" and not fresh else None
        return Feed(self.tokens, self.block_start - self._shift, block=0, fresh=fresh, stop=stop)

    def most_open(self) -> int:
        """The most tokens whose keys one pass may write, besides a prompt's."""
        return len(self.tokens) if self._whole else 2 * self._block_size

    def undecided(self) -> np.ndarray:
        """The positions that the next pass predicts."""
        return (
            self.block_start
            + self.is_masked[self.block_start : min(self.block_end, self.eos_position)].nonzero()[0]
        )

    def slots(self) -> list[Slots]:
        """`take` is then called for each."""
        positions, options = self.undecided(), self.options
        seeds = split_seed(self._seeds[positions], self.block_passes + 1)
        settings = self._temperature(), options.threshold, self._passes_left()
        return [
            Slots(self, self.rule, positions, self.rule.causal or self._shift, seeds, *settings)
        ]

    def _passes_left(self) -> int:
        return self.options.refinement_steps - self.block_passes

    def open_share(self) -> float:
        """How much of what the model sees as noisy is still undecided."""
        low, high = (
            (self.num_prompt_tokens, self._canvas_end)
            if self._whole
            else (self.block_start, self.block_end)
        )
        return self.is_masked[low:high].sum() / max(high - low, 1)

    def stage(self) -> Stage:
        slots, steps = self.undecided(), self.options.refinement_steps
        crowding = math.log(max(len(slots) / self._passes_left(), 1))
        return Stage(1, self.block_passes / steps, 1 - self.confidence[slots].mean(), crowding)

    def _temperature(self) -> float:
        schedule, chosen = self.options.temperature_schedule, self.options.temperature
        if schedule == "constant" or not chosen:
            return chosen
        return chosen * factor(schedule, self.stage(), self._temperature_weights)

    def count(self, span: Span, predictions: int) -> None:
        """Add a pass to `work`. A clean token sees to the end of its block, and others see all."""
        self.forward_passes += 1
        clean = range(span.start, min(span.clean_end, span.stop) if span.block else 0)
        fed, size = span.stop - span.start, max(span.block, 1)
        pairs = sum(at // size + 1 for at in clean) * size + (fed - len(clean)) * span.end
        self.work = self.work[0] + fed, self.work[1] + pairs, self.work[2] + predictions

    def take(self, slots: Slots, outcome: Outcome, prediction: Callable[[], Prediction]) -> None:
        """Take in one pass's result, or fail."""
        if self.finish_reason:  # by an earlier part of the pass
            return
        try:
            if not math.isfinite(sum(outcome.confidence.tolist())):
                raise MercuryError("the model's logits are not finite; try a wider dtype")
            if not (slots.rule.sequential or slots.passes_left > 1 or outcome.settled.all()):
                raise MercuryError(f"sampler={self.options.sampler} left a block's last pass open")
            self._advance(
                self._guided(outcome, self._guide, prediction) if self._guide else outcome
            )
        except MercuryError as error:
            self.finish_reason, self.error = "failed", error

    def _guided(
        self, outcome: Outcome, guide: Guide, prediction: Callable[[], Prediction]
    ) -> Outcome:
        positions, tokens, settled, confidence = outcome
        # Under uniform noise every slot is free to change until the last pass, which settles all.
        early = not self.rule.sequential and (self.masks or self._passes_left() == 1)
        least = max(len(positions) // self._passes_left(), 1) if early else None
        taken = guide.walk(tokens, settled, least, prediction())
        if guide.complete:
            self.eos_position = min(self.eos_position, int(positions[0]) + len(taken))
        tokens = np.where(settled, self.tokens[positions], tokens)
        tokens[: len(taken)] = taken
        return Outcome(positions, tokens, np.arange(len(tokens)) < len(taken), confidence)

    def _advance(self, outcome: Outcome) -> None:
        self._write(outcome)
        self.block_passes += 1
        self._commit(self.block_end)
        if self.num_committed == self.block_end and not self.finish_reason:
            self.block_start, self.block_passes = self.block_end, 0

    def _write(self, outcome: Outcome) -> None:
        positions, tokens, settled, confidence = outcome
        self.tokens[positions], self.is_masked[positions] = tokens, ~settled
        self.unmasked_in_pass[positions], self.confidence[positions] = (
            self.forward_passes,
            confidence,
        )
        if not self.options.ignore_eos:  # nothing after an end token needs deciding
            slots = slice(self.num_committed, min(self.block_end, self.eos_position))
            pairs = zip(self.tokens[slots].tolist(), self.is_masked[slots].tolist(), strict=True)
            for position, (token, is_open) in enumerate(pairs, self.num_committed):
                if token in self.request.end_ids and not is_open:
                    self.eos_position = position
                    break

    def _commit(self, until: int) -> None:
        """Make final what is decided before `until` and has no gap before it."""
        before, last = self.num_committed, min(self.eos_position, self._limit)
        while self.num_committed < min(until, last) and not self.is_masked[self.num_committed]:
            self.num_committed += 1
        if self.options.stop and self.num_committed > before and self._cut_at_stop(before):
            self.finish_reason = "stop"
        elif self.num_committed == last:
            whole = self._guide and self._guide.complete and self.eos_position <= self._limit
            self.finish_reason = "length" if last == self._limit and not whole else "stop"

    def _cut_at_stop(self, before: int) -> bool:
        decode, stops = self.request.decode, self.options.stop
        assert decode is not None
        reach = max(len(stop.encode()) for stop in stops) + 1  # a token has at least one byte
        recent = decode(
            self.tokens[max(self.num_prompt_tokens, before - reach) : self.num_committed].tolist()
        )
        if not any(stop in recent for stop in stops):
            return False
        text = self.text()
        self._stop_index = min((text.index(stop) for stop in stops if stop in text), default=None)
        if self._stop_index is None:
            return False
        kept = text[: self._stop_index]
        while self.num_committed > self.num_prompt_tokens and decode(
            self.token_ids[:-1]
        ).startswith(kept):
            self.num_committed -= 1
        return True
