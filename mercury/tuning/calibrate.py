"""Fit the learned temperature schedule, with the model frozen.

Tokens that one pass settles are drawn independently, so few passes give wilder text than the same
temperature does autoregressively. The fit lowers KL(q || p), where q is the few-pass sampler and p
the clean stream at the same temperature. `docs/method.md` has the update.
"""

import dataclasses
import itertools
import math
from collections import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from mercury.api import LanguageModel
from mercury.checkpoint.export import Export
from mercury.engine.decoding.rules import RULES, Prediction, Refined
from mercury.engine.decoding.temperature import LOG_RANGE, Stage
from mercury.engine.options import Options
from mercury.engine.sequence import Sequence, Slots
from mercury.errors import MercuryError
from mercury.evaluation.likelihood import per_token
from mercury.evaluation.tasks.base import Prompt
from mercury.schema import given

_MAX_TOKENS = 96
_FEATURES = len(Stage._fields)
_RIDGE = 0.02  # of the Fisher information's mean diagonal
_RATE, _LONGEST_STEP = 0.7, 0.4


class Blocks(NamedTuple):
    """What was drawn, with a row for each block."""

    tokens: np.ndarray
    steps: np.ndarray
    excess: np.ndarray  # log q - log p
    score: np.ndarray  # [blocks, features]: the gradient of log q by the weights

    def divergence(self) -> tuple[float, float]:
        """Nats per token, and their standard error."""
        return per_token(torch.from_numpy(self.excess), torch.from_numpy(self.tokens))


class Calibration(NamedTuple):
    weights: tuple[float, ...]
    divergence: dict[str, tuple[float, float]]  # by schedule, on draws that the fit never saw

    @property
    def best(self) -> str:
        """A schedule must gain two standard errors on none."""
        least = min(self.divergence, key=self.divergence.__getitem__)
        (before, one), (after, other) = self.divergence["constant"], self.divergence[least]
        return least if before - after > 2 * math.hypot(one, other) else "constant"


@dataclasses.dataclass(frozen=True)
class Calibrator:
    lm: LanguageModel
    prompts: abc.Sequence[Prompt]
    chosen: Mapping[str, Any]  # decoding options
    replies: int  # in each round
    batch_size: int

    def fit(self, rounds: int, report: Callable[[str], None]) -> Calibration:
        options, weights = self._options(), np.zeros(_FEATURES)
        for number in range(rounds):
            blocks = self._draw(options, "learned", weights, number)
            weights = weights - _natural_gradient(blocks)
            report(f"round {number + 1} of {rounds}: {blocks.divergence()[0]:.3f} nats per token")
        schedules = "constant", "linear", "learned"
        found = {s: self._draw(options, s, weights, rounds).divergence() for s in schedules}
        return Calibration(tuple(weights.round(4).tolist()), found)

    def _options(self) -> list[Options]:
        """One for each count of passes. Top-p and revision would make q inexact."""
        if not self.lm.config.diffusion.can_verify:
            raise MercuryError("calibrate needs a model with masked blocks and a next-token loss")
        fixed = {"top_p": 1.0, "temperature_schedule": "constant", "revision": 0.0, "stop": ()}
        fixed["response_format"] = "text"
        for name in sorted(fixed.keys() & self.chosen.keys()):
            raise MercuryError(f"{name} has no effect with calibrate")
        sampler = self.lm.options(**self.chosen).sampler
        if RULES[sampler].sequential:
            raise MercuryError(f"sampler={sampler} has no schedule; name one such as threshold")
        options = self.lm.options(**{"max_tokens": _MAX_TOKENS, **given(self.chosen), **fixed})
        if not options.temperature:
            raise MercuryError("a schedule scales the temperature, so calibrate needs one above 0")
        if "refinement_steps" in self.chosen:
            return [options]
        powers = range(1, max((options.block_size or 1).bit_length(), 2))
        return [dataclasses.replace(options, refinement_steps=2**power) for power in powers]

    def _draw(
        self, options: list[Options], schedule: Any, weights: np.ndarray, number: int
    ) -> Blocks:
        card = self.lm.config
        diffusion = dataclasses.replace(card.diffusion, temperature_weights=tuple(weights))
        export = Export(dataclasses.replace(card, diffusion=diffusion), self.lm.model, None)
        engine = LanguageModel(export, self.lm.cache).engine(self.batch_size)
        drawn: dict[Sequence, np.ndarray] = {}  # for each slot, its log q and then its score
        for index in range(number * self.replies, (number + 1) * self.replies):
            own = options[index % len(options)].for_sample(index)
            own = dataclasses.replace(own, temperature_schedule=schedule)
            reply = engine.submit(
                self.lm.request(self.prompts[index // len(options) % len(self.prompts)], own)
            )
            drawn[reply] = np.zeros((reply.eos_position, 1 + _FEATURES))

        def watch(group: list[Slots], prediction: Prediction, out: Refined) -> None:
            logs = self._tempered(prediction.logits(), prediction.settings.temperature[:, None])
            log_q = logs.gather(1, out.tokens[:, None])[:, 0].where(out.settled, 0)
            by_log_temperature = -log_q - torch.special.entr(logs.exp()).sum(1)
            values = torch.stack([log_q, by_log_temperature], 1).cpu().numpy()
            ends = itertools.accumulate(len(slots.positions) for slots in group)
            for (reply, _, at, *_), end in zip(group, ends, strict=True):
                own = values[end - len(at) : end]  # a slot's last pass is the one that settles it
                stage = reply.stage()
                free = LOG_RANGE[0] <= stage.log_factor(weights.tolist()) <= LOG_RANGE[1]
                drawn[reply][at] = np.hstack([own[:, :1], own[:, 1:] * stage * free])

        engine.watch = watch
        while engine.busy:
            engine.step()
        parts = (self._blocks(reply, values) for reply, values in drawn.items())
        return Blocks(*map(np.concatenate, zip(*parts, strict=True)))

    def _blocks(self, reply: Sequence, drawn: np.ndarray) -> Blocks:
        end = reply.num_committed + (reply.finish_reason == "stop")
        tokens = torch.from_numpy(reply.tokens[:end])
        logits = self.lm.logits(tokens)[0, reply.num_prompt_tokens - 1 : -1]
        logs = self._tempered(logits, reply.options.temperature).cpu()
        log_p = logs.gather(1, tokens[reply.num_prompt_tokens :, None])[:, 0].numpy()
        own = drawn[reply.num_prompt_tokens : end]
        starts = np.arange(0, len(own), reply.options.block_size)
        sums = (np.add.reduceat(x, starts) for x in (own[:, 0] - log_p, own[:, 1:]))
        steps = np.full(len(starts), reply.options.refinement_steps)
        return Blocks(np.diff(starts, append=len(own)), steps, *sums)

    def _tempered(self, logits: torch.Tensor, temperature: torch.Tensor | float) -> torch.Tensor:
        logits[:, self.lm.config.diffusion.mask_token_id] = -torch.inf
        return (logits.float() / temperature).log_softmax(1)


def _natural_gradient(blocks: Blocks) -> np.ndarray:
    """The regression of the excess on the score, with a baseline for each count of passes."""
    excess = blocks.excess.copy()
    for steps in np.unique(blocks.steps):
        excess[blocks.steps == steps] -= excess[blocks.steps == steps].mean()
    fisher = blocks.score.T @ blocks.score
    fisher += (_RIDGE * fisher.diagonal().mean() + 1e-9) * np.eye(_FEATURES)
    step = _RATE * np.linalg.solve(fisher, blocks.score.T @ excess)
    return step / max(np.abs(step).max() / _LONGEST_STEP, 1)
