"""Take a batch through a loss: add noise, run both streams in one pass, and add up the terms.

`Objective.loss` calls the loss's `choose_noise`, runs the model, and then calls the loss's
`weigh`, `terms` and `metrics`. Every result is a sum, so that a step may be split among batches and
devices in any way and divided once at the end.
Shapes: a batch has B rows of length T, and a stream has N targets in it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.diffusion.bound_noise import BoundNoise, hits_by_importance, masks_by_count
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import (
    NO_TARGET,
    Batch,
    flat_indices,
    position_keys,
    predicting_indices,
)
from mercury.diffusion.loss_output import NOISE_BINS, LossOutput, noise_bin
from mercury.diffusion.losses.base import (
    SCORE_ENTROPY,
    DefaultLoss,
    Loss,
    Noise,
    Targets,
    Term,
)
from mercury.diffusion.losses.functions import (
    NO_CLEAN_PREDICTION,
    CleanStreamDivergence,
    CrossEntropy,
    ScoreEntropy,
    head_terms,
)
from mercury.diffusion.processes import Absorbing
from mercury.diffusion.schedules import MIN_TIME
from mercury.errors import MercuryError
from mercury.kernels.head_loss import CHUNK_LOGITS
from mercury.model.attention import Layout
from mercury.model.head import Head
from mercury.model.moe import Route
from mercury.model.transformer import Transformer

# This is called with the experts' routes, the batch and its noise levels [B, T]. It may return an
# auxiliary loss for each row, [B].
RouteObserver = Callable[[list[Route], Batch, Tensor], Tensor | None]

_TIME_GRID = 4096
_COIN_SCALE = 2**20  # A late binary digit of the number that chose a block's time is a fair coin.


class NoisyBatch(NamedTuple):
    """What noise has made of a batch. Each field is [B, T]."""

    tokens: Tensor  # what the model reads
    sigma: Tensor
    weight: Tensor  # on each position's score entropy
    scored: Tensor  # whether the position is a target of the noisy stream


class _Streams(NamedTuple):
    """The targets of both streams."""

    noisy: Targets
    clean: Targets
    # [B, T]: with `objective.targets=clean_stream`, the clean target for each noisy one.
    clean_index: Tensor | None


class Objective:
    """Computes a model's training loss, and its bound on the likelihood, for a batch.

    It combines a `Loss` with the settings that the manual calls the objective, `config.objective`.
    """

    def __init__(self, config: DiffusionConfig, vocab_size: int, loss: Loss | None = None) -> None:
        self.config = config
        self.process = config.process(vocab_size)
        self._loss = DefaultLoss() if loss is None else loss
        self._min_time = max(config.objective.min_time, MIN_TIME)

    def loss(
        self, model: Transformer, batch: Batch, observer: RouteObserver | None = None
    ) -> LossOutput:
        """Return the training loss, which need not be a bound on anything."""
        return self._evaluate(model, batch, self._choose_noise(batch), observer)

    def bound(
        self,
        model: Transformer,
        batch: Batch,
        observer: RouteObserver | None = None,
        loss: Loss | None = None,
    ) -> LossOutput:
        """Return an output whose `score_entropy` estimates an upper bound on -log p(row).

        The estimate is unbiased whatever the training loss is, and `next_token` is exact. A `loss`
        may weigh those two terms otherwise, as a policy gradient does.
        """
        plain = dataclasses.replace(self.config.objective, min_time=0, targets="tokens")
        objective = Objective(
            dataclasses.replace(self.config, objective=plain), self.process.vocab_size, loss
        )
        span = self.config.schedule.span()
        draw = masks_by_count if isinstance(self.process, Absorbing) else hits_by_importance
        output = objective._evaluate(model, batch, [draw(batch, *span)], observer, is_bound=True)
        end_points = self.process.end_points(*span)
        bound = output.score_entropy + end_points * batch.can_be_hit.sum(1)
        # The levels were not drawn as in training. So each sum is divided by the count of tokens
        # that training would have at that level on average.
        counts = (self._time_in_bins * int(batch.can_be_hit.sum())).tolist()
        metrics = dict(output.metrics)
        for name, count in zip(NOISE_BINS, counts, strict=True):
            metrics[name] = _metric(metrics[name][0], count)
        terms = {**output.terms, SCORE_ENTROPY: bound}
        return dataclasses.replace(output, terms=terms, metrics=metrics)

    @functools.cached_property
    def _time_in_bins(self) -> Tensor:
        """The share of the schedule's time that falls into each of `NOISE_BINS`."""
        times = torch.linspace(MIN_TIME, 1, _TIME_GRID, dtype=torch.float64)
        bins = noise_bin(self.config.schedule.sigma(times))
        return bins.bincount(minlength=len(NOISE_BINS)) / _TIME_GRID

    def add_noise(self, batch: Batch, min_time: float = MIN_TIME) -> NoisyBatch:
        """Return `batch` under the default noise, with times drawn from [`min_time`, 1)."""
        return self._apply_noise(batch, [self._draw_noise(batch, min_time)])

    def _evaluate(
        self,
        model: Transformer,
        batch: Batch,
        draws: Sequence[Noise | BoundNoise],
        observer: RouteObserver | None,
        is_bound: bool = False,
    ) -> LossOutput:
        # Each draw of noise gets a copy of the rows.
        copies = batch.repeat(len(draws))
        noised = self._apply_noise(copies, draws)

        # The forward pass, which returns the hidden states of the targets alone.
        streams = self._find_targets(copies, noised)
        noisy_indices = predicting_indices(copies.layout, streams.noisy._index, self.config)
        selected = torch.cat([noisy_indices, streams.clean._index])
        routes: list[Route] = []
        inputs = noised.tokens, copies.layout, noised.sigma
        estimate = None
        if model.config.self_conditioning and self.config.denoises:
            estimate = self._first_estimate(model, inputs, streams.noisy, noisy_indices)
            if not is_bound:  # Half of the blocks get none, as in a block's first pass.
                estimate *= (copies.uniforms.time * _COIN_SCALE % 1 < 0.5)[..., None]
        hidden = model(*inputs, selected, report=routes.append, estimate=estimate)

        # The terms, and any auxiliary loss of the experts' routers.
        head = model.head.banning(self.config.mask_token_id)
        terms = self._choose_terms(streams, noised, head, hidden)
        total, losses = _sum_terms(terms, streams, head, hidden)
        auxiliary = None if observer is None else observer(routes, copies, noised.sigma)
        if auxiliary is not None:
            total = total + auxiliary.sum()

        return self._summarise(batch, copies, noised, total / len(draws), terms, losses)

    @torch.no_grad()
    def _first_estimate(
        self,
        model: Transformer,
        inputs: tuple[Tensor, Layout, Tensor],
        targets: Targets,
        predicting: Tensor,
    ) -> Tensor:
        """Return [B, T, width]: what a pass without an estimate predicts for the noisy targets.

        It reads nothing that the second pass does not, so the two together still give a bound.
        """
        hidden, head = model(*inputs, predicting), model.head
        estimate = torch.zeros(*inputs[0].shape, model.config.width, device=hidden.device)
        chunk_rows = max(CHUNK_LOGITS[hidden.device.type] // head.vocab_size, 1)
        for start in range(0, len(hidden), chunk_rows):
            rows = slice(start, start + chunk_rows)
            logits = self.process.posterior_logits(
                head.logits(hidden[rows]).float(), targets.input_token[rows], targets.sigma[rows]
            )
            estimate.flatten(0, 1)[targets._index[rows]] = model.estimate_of(logits)
        torch.clear_autocast_cache()  # It holds casts of the weights that have no gradient.
        return estimate

    def _draw_noise(self, batch: Batch, min_time: float) -> Noise:
        schedule = self.config.schedule
        time = min_time + (1 - min_time) * batch.uniforms.time
        sigma = schedule.sigma(time)
        return Noise(
            is_hit=batch.can_be_hit & (batch.uniforms.hit < -torch.expm1(-sigma)),
            sigma=sigma,
            # The second factor is the length of the interval that the time is drawn from.
            weight=schedule.rate(time) * (1 - min_time),
            time=time,
            uniform=batch.uniforms.hit,
            can_be_hit=batch.can_be_hit,
            position=batch.layout.position,
            block_start=batch.layout.block_start,
            _schedule=schedule,
        )

    def _choose_noise(self, batch: Batch) -> list[Noise]:
        draws = self._loss.choose_noise(self._draw_noise(batch, self._min_time))
        is_list = isinstance(draws, list | tuple) and all(isinstance(x, Noise) for x in draws)
        if not is_list or not draws:
            raise MercuryError("a loss's choose_noise must return a list of at least one Noise")
        for noise in draws:
            for name in ("is_hit", "sigma", "weight"):
                if getattr(getattr(noise, name), "shape", None) != batch.tokens.shape:
                    raise MercuryError(f"Noise.{name} must be a tensor of the batch's shape")
        return draws

    def _apply_noise(self, copies: Batch, draws: Sequence[Noise | BoundNoise]) -> NoisyBatch:
        is_hit = torch.cat([noise.is_hit for noise in draws]).bool() & copies.can_be_hit
        replacements = self.process.pure_noise(copies.uniforms.replacement)
        return NoisyBatch(
            tokens=torch.where(is_hit, replacements, copies.tokens),
            sigma=torch.cat([noise.sigma for noise in draws]).double(),
            weight=torch.cat([noise.weight for noise in draws]).double(),
            scored=copies.can_be_hit & self.process.scored(is_hit),
        )

    def _find_targets(self, batch: Batch, noised: NoisyBatch) -> _Streams:
        noisy = flat_indices(noised.scored)
        clean = flat_indices((batch.next_token != NO_TARGET) & self.config.predicts_next_token)
        clean_index = None
        if self.config.objective.targets == "clean_stream":
            clean_index = _clean_index(batch, clean)
            is_predicted = clean_index.take(noisy) != NO_CLEAN_PREDICTION
            noisy = torch.cat([noisy[is_predicted], noisy[~is_predicted]])

        def targets(index: Tensor, tokens: Tensor, sigma: Tensor) -> Targets:
            return Targets(
                token=tokens.take(index),
                input_token=noised.tokens.take(index),
                position=batch.layout.position.take(index),
                block_start=batch.layout.block_start.take(index),
                sigma=sigma,
                _index=index,
            )

        return _Streams(
            noisy=targets(noisy, batch.tokens, noised.sigma.take(noisy)),
            clean=targets(clean, batch.next_token, noised.sigma.new_zeros(len(clean))),
            clean_index=clean_index,
        )

    def _choose_terms(
        self, streams: _Streams, noised: NoisyBatch, head: Head, hidden: Tensor
    ) -> dict[str, Term]:
        """Offer the loss the default terms, and return the ones that it chooses."""
        noisy, clean, clean_index = streams
        score_entropy = ScoreEntropy(self.process)
        function: Callable[[Tensor, Targets], Tensor] = score_entropy
        if clean_index is not None:
            clean_hidden = hidden.detach()[len(noisy.token) :]
            function = CleanStreamDivergence(score_entropy, head, clean_hidden, clean_index)
        factors = _per_target(self._loss.weigh(noisy), noisy, "what a loss's weigh returns")
        weight = noised.weight.take(noisy._index) * factors
        objective = self.config.objective
        terms = self._loss.terms(
            Term(noisy, function, weight, objective.score_entropy_weight),
            Term(clean, CrossEntropy(head), 1.0, objective.next_token_weight),
        )
        is_dict = isinstance(terms, dict) and all(isinstance(x, Term) for x in terms.values())
        if not is_dict or not terms:
            raise MercuryError("a loss's terms must return a dict of at least one Term, by name")
        checked = {}
        for name, term in terms.items():
            if term.targets is not noisy and term.targets is not clean:
                raise MercuryError(
                    f"the targets of the term '{name}' must be noisy.targets or clean.targets"
                )
            weight = _per_target(term.weight, term.targets, f"the weight of the term '{name}'")
            checked[name] = dataclasses.replace(term, weight=weight)
        return checked

    def _summarise(
        self,
        batch: Batch,
        copies: Batch,
        noised: NoisyBatch,
        total: Tensor,
        terms: dict[str, Term],
        losses: dict[str, Tensor],
    ) -> LossOutput:
        """Sum each term by row, and name what the logs show."""
        num_targets = batch.num_targets.sum()
        row_sums, by_position = {}, {}
        metrics = {"loss": _metric(total.detach(), num_targets)}
        for name, term in terms.items():
            by_position[name] = nats = torch.zeros_like(noised.sigma)
            nats.put_(term.targets._index, losses[name] * term.weight)
            row_sums[name] = nats.sum(1).view(-1, len(batch.tokens)).mean(0)
            metrics[name] = _metric(row_sums[name].sum(), num_targets)
            if name == SCORE_ENTROPY:
                metrics |= self._by_noise_bin(nats, noised.sigma, copies.can_be_hit)
        named = self._loss.metrics(terms, losses)
        if not (isinstance(named, dict) and all(isinstance(x, Tensor) for x in named.values())):
            raise MercuryError("a loss's metrics must return a dict of tensors, by name")
        if "loss" in named or "loss" in terms:
            raise MercuryError("'loss' names the total; give the term or the metric another name")
        for name, values in named.items():
            metrics[name] = _metric(values.detach().to(total).sum(), values.numel())
        return LossOutput(
            total=total[None],
            terms=row_sums,
            metrics=metrics,
            num_targets=batch.num_targets,
            num_predictions=num_targets.new_tensor([sum(map(len, losses.values()))]),
            layouts=[copies.layout],
            by_position=[by_position],
        )

    def _by_noise_bin(self, nats: Tensor, sigma: Tensor, can_be_hit: Tensor) -> dict[str, Tensor]:
        """Return score entropy, `nats` [B, T], as a metric for each of `NOISE_BINS`."""
        is_at_level = F.one_hot(noise_bin(sigma), len(NOISE_BINS)) * can_be_hit[..., None]
        sums = (is_at_level * nats[..., None]).sum((0, 1)) / (1 - self._min_time)
        counts = is_at_level.sum((0, 1)).double()
        return dict(zip(NOISE_BINS, torch.stack([sums, counts], 1), strict=True))


def _sum_terms(
    terms: dict[str, Term], streams: _Streams, head: Head, hidden: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the weighted sum of `terms`, which has a gradient, and each term's losses [N].

    `hidden` holds a row for each noisy target, and then one for each clean target.
    """
    is_noisy = [term.targets is streams.noisy for term in terms.values()]
    if is_noisy != [True, False]:  # The default terms take the rows as they lie, with no copy.
        num_noisy = len(streams.noisy.token)
        hidden = torch.cat([hidden[:num_noisy] if x else hidden[num_noisy:] for x in is_noisy])
    parts = []
    for name, term in terms.items():
        assert isinstance(term.weight, Tensor)
        parts += head_terms(name, term.function, term.targets, term.coefficient * term.weight, head)
    total, losses = head.loss(hidden, parts)
    sizes = [len(term.targets.token) for term in terms.values()]
    return total, dict(zip(terms, torch.cat(losses).split(sizes), strict=True))


def _clean_index(batch: Batch, clean: Tensor) -> Tensor:
    """Return [B, T]: which entry of `clean` predicts each token, or NO_CLEAN_PREDICTION."""
    keys = position_keys(batch.layout.document, batch.layout.position)
    predicted = keys.take(clean) + 1
    # After an early reply of a chat, filler can have the same positions as the next reply.
    has_clean_copy = torch.isin(keys, predicted) & ~batch.is_filler
    return torch.where(has_clean_copy, torch.searchsorted(predicted, keys), NO_CLEAN_PREDICTION)


def _per_target(values: Tensor | float, targets: Targets, description: str) -> Tensor:
    """Return `values`, which may be one number, as float64 [N] with no gradient."""
    if isinstance(values, int | float):
        return torch.full_like(targets.sigma, values)
    if not isinstance(values, Tensor) or values.shape not in ((), targets.sigma.shape):
        raise MercuryError(f"{description} must be a number, or a tensor with one for each target")
    return values.detach().to(targets.sigma).expand_as(targets.sigma)


def _metric(total: Tensor, count: Tensor | float) -> Tensor:
    return torch.stack([total, torch.as_tensor(count).to(total)])
