"""Fit the learned temperature schedule, with the model frozen.

Tokens that one pass unmasks are drawn independently, so few passes give wilder text than the same
temperature gives autoregressively. The fit lowers KL(q || p), where q is the distribution of the
few-pass sampler and p is that of the clean stream at the same temperature. Each round samples
replies from q and takes one natural-gradient step on the schedule's weights. `docs/method.md`
derives it.
"""

import dataclasses
import math
from collections import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.api import LanguageModel
from mercury.checkpoint.export import Export
from mercury.diffusion.likelihood import per_token
from mercury.engine.decoding import SAMPLERS
from mercury.engine.decoding.base import Query
from mercury.engine.decoding.rules import Prediction, Refined
from mercury.engine.decoding.temperature import MAX_LOG_FACTOR, MIN_LOG_FACTOR, Features, log_factor
from mercury.engine.options import PLAIN_SAMPLING, Options, TemperatureSchedule
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.evaluation.tasks.base import Prompt
from mercury.schema import given

_MAX_TOKENS = 96
_NUM_FEATURES = len(Features._fields)
_RIDGE = 0.02  # as a fraction of the mean diagonal of the Fisher information
_LEARNING_RATE = 0.7
_MAX_STEP = 0.4  # of any weight in one round
_SCHEDULES: tuple[TemperatureSchedule, ...] = "constant", "linear", "learned"
# A filter, a penalty, revision and a grammar would each make the recorded log q inexact.
_FIXED_OPTIONS = {
    **PLAIN_SAMPLING,
    "tool_choice": "none",
    "response_format": "text",
    "revision": 0.0,
    "stop": (),
    "temperature_schedule": "constant",
    "top_p": 1.0,
}


class SampledBlocks(NamedTuple):
    """What was sampled in one round. Each array has a row for each block."""

    num_tokens: np.ndarray
    refinement_steps: np.ndarray
    log_ratio: np.ndarray  # log q - log p
    score: np.ndarray  # [blocks, features]: the gradient of log q with respect to the weights

    def divergence(self) -> tuple[float, float]:
        """Return the estimate of KL(q || p) in nats per token, and its standard error."""
        return per_token(torch.from_numpy(self.log_ratio), torch.from_numpy(self.num_tokens))


class Calibration(NamedTuple):
    """The fitted weights, and how each schedule does on replies that the fit never saw."""

    weights: tuple[float, ...]
    divergence: dict[str, tuple[float, float]]  # nats per token and standard error, by schedule

    @property
    def best(self) -> str:
        """The schedule of least divergence, if it beats `constant` by two standard errors."""
        least = min(self.divergence, key=self.divergence.__getitem__)
        baseline, baseline_error = self.divergence["constant"]
        found, found_error = self.divergence[least]
        is_better = baseline - found > 2 * math.hypot(baseline_error, found_error)
        return least if is_better else "constant"


class _Recorder:
    """Observes an engine, and keeps log q and its gradient for the token of each position."""

    def __init__(self, weights: abc.Sequence[float]) -> None:
        self._weights = weights
        self.log_q: dict[Sequence, np.ndarray] = {}  # each [positions]
        self.score: dict[Sequence, np.ndarray] = {}  # each [positions, features]

    def __call__(self, queries: list[Query], prediction: Prediction, refined: Refined) -> None:
        temperature = prediction.sampling_params.temperature[:, None]
        log_probabilities = (prediction.logits() / temperature).log_softmax(1)
        drawn = log_probabilities.gather(1, refined.tokens[:, None])[:, 0].where(refined.settled, 0)
        # For a softmax, d log q / d log temperature = -log q - entropy.
        slope = -drawn - torch.special.entr(log_probabilities.exp()).sum(1)
        sizes = [len(query.positions) for query in queries]
        for query, log_q, query_slope in zip(
            queries, drawn.cpu().split(sizes), slope.cpu().split(sizes), strict=True
        ):
            self._record(query, log_q.numpy(), query_slope.numpy())

    def _record(self, query: Query, log_q: np.ndarray, slope: np.ndarray) -> None:
        """Overwrite earlier passes' values: a position's last pass is the one that unmasks it."""
        sequence, features = query.sequence, query.temperature_features
        if sequence not in self.log_q:
            self.log_q[sequence] = np.zeros(sequence.canvas_end)
            self.score[sequence] = np.zeros((sequence.canvas_end, _NUM_FEATURES))
        self.log_q[sequence][query.positions] = log_q
        # The weights have no effect where the factor is held at an end of its range.
        if features and MIN_LOG_FACTOR <= log_factor(features, self._weights) <= MAX_LOG_FACTOR:
            self.score[sequence][query.positions] = np.outer(slope, features)
        else:
            self.score[sequence][query.positions] = 0


@dataclasses.dataclass(frozen=True)
class Calibrator:
    """Fits a model's temperature schedule on replies to `prompts`."""

    lm: LanguageModel
    prompts: abc.Sequence[Prompt]
    chosen: Mapping[str, Any]  # the user's decoding options
    replies: int  # in each round
    batch_size: int

    def fit(self, rounds: int, report: Callable[[str], None]) -> Calibration:
        """Take `rounds` steps, and then compare the schedules. `report` is told of each round."""
        settings, weights = self._settings(), np.zeros(_NUM_FEATURES)
        for index in range(rounds):
            blocks = self._sample(settings, "learned", weights, index)
            weights = weights - _natural_gradient(blocks)
            nats, _ = blocks.divergence()
            report(f"round {index + 1} of {rounds}: {nats:.3f} nats per token")
        divergence: dict[str, tuple[float, float]] = {
            schedule: self._sample(settings, schedule, weights, rounds).divergence()
            for schedule in _SCHEDULES
        }
        return Calibration(tuple(weights.round(4).tolist()), divergence)

    def _settings(self) -> list[Options]:
        """Return the options for each value of `refinement_steps` that the fit covers."""
        if not self.lm.config.diffusion.can_verify:
            raise MercuryError("calibrate needs a model with masked blocks and a next-token loss")
        for name in _FIXED_OPTIONS:
            if name in self.chosen:
                raise MercuryError(f"{name} has no effect with calibrate")
        sampler = self.lm.options(**self.chosen).sampler
        if SAMPLERS[sampler].matches_autoregressive:
            raise MercuryError(f"sampler={sampler} has no schedule; name one such as threshold")
        options = self.lm.options(
            **{"max_tokens": _MAX_TOKENS, **given(self.chosen), **_FIXED_OPTIONS}
        )
        if not options.temperature:
            raise MercuryError("a schedule scales the temperature, so calibrate needs one above 0")
        if "refinement_steps" in self.chosen:
            return [options]
        powers = range(1, max((options.block_size or 1).bit_length(), 2))
        return [dataclasses.replace(options, refinement_steps=2**power) for power in powers]

    def _sample(
        self,
        settings: list[Options],
        schedule: TemperatureSchedule,
        weights: np.ndarray,
        round_index: int,
    ) -> SampledBlocks:
        """Sample one round's replies, which take turns among `settings` and the prompts."""
        requests = []
        for index in range(round_index * self.replies, (round_index + 1) * self.replies):
            options = settings[index % len(settings)].for_sample(index)
            options = dataclasses.replace(options, temperature_schedule=schedule)
            prompt = self.prompts[index // len(settings) % len(self.prompts)]
            requests.append(self.lm.request(prompt, options))
        config = self.lm.config
        diffusion = dataclasses.replace(config.diffusion, temperature_weights=tuple(weights))
        export = Export(dataclasses.replace(config, diffusion=diffusion), self.lm.model, None)
        recorder = _Recorder(weights.tolist())
        engine = LanguageModel(export, self.lm.cache).engine(self.batch_size, recorder)
        sequences = [sequence for step in engine.drain(requests) for sequence in step.submitted]
        parts = [self._blocks_of(sequence, recorder) for sequence in sequences]
        return SampledBlocks(*map(np.concatenate, zip(*parts, strict=True)))

    def _blocks_of(self, sequence: Sequence, recorder: _Recorder) -> SampledBlocks:
        """Score a finished reply, with its end token, under the clean stream, and sum by block."""
        end = sequence.num_committed + (1 if sequence.finish_reason == "stop" else 0)
        reply = slice(sequence.num_prompt_tokens, end)
        log_p = self._clean_log_probabilities(sequence, end).numpy()
        log_ratio = recorder.log_q[sequence][reply] - log_p
        starts = np.arange(0, len(log_ratio), sequence.options.block_size)
        return SampledBlocks(
            num_tokens=np.diff(starts, append=len(log_ratio)),
            refinement_steps=np.full(len(starts), sequence.options.refinement_steps),
            log_ratio=np.add.reduceat(log_ratio, starts),
            score=np.add.reduceat(recorder.score[sequence][reply], starts),
        )

    def _clean_log_probabilities(self, sequence: Sequence, end: int) -> Tensor:
        """Return log p for each token of the reply up to `end`, at the request's temperature."""
        tokens = torch.from_numpy(sequence.tokens[:end])
        logits = self.lm.logits(tokens)[0, sequence.num_prompt_tokens - 1 : -1]
        reply = tokens[sequence.num_prompt_tokens :].to(logits.device)
        head = self.lm.model.head.banning(sequence.mask_token_id)
        return head.token_log_probs(logits, reply, sequence.options.temperature).cpu()


def _natural_gradient(blocks: SampledBlocks) -> np.ndarray:
    """Return the step: a ridge regression of the log ratio on the score.

    The mean log ratio at each value of `refinement_steps` is subtracted first, as a baseline.
    """
    advantage = blocks.log_ratio.copy()
    for steps in np.unique(blocks.refinement_steps):
        group = blocks.refinement_steps == steps
        advantage[group] -= advantage[group].mean()
    fisher = blocks.score.T @ blocks.score
    fisher += (_RIDGE * fisher.diagonal().mean() + 1e-9) * np.eye(_NUM_FEATURES)
    step = _LEARNING_RATE * np.linalg.solve(fisher, blocks.score.T @ advantage)
    return step / max(np.abs(step).max() / _MAX_STEP, 1)
