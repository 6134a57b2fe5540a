"""Held-out likelihood: a bound from the noisy stream, and the exact value from the clean one.

The bound is a mean over draws of noise. A row's draws are independent replicates, and each
replicate is a set of stratified draws. The spread among the replicates gives the Monte Carlo error,
which more draws would remove. The spread among the rows gives the error that more data would.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import Row, make_batch
from mercury.diffusion.loss_output import NOISE_BINS, metric_means
from mercury.diffusion.objective import Objective, RouteObserver
from mercury.model.transformer import Transformer

# The attention mask is dense, so a pass is limited in tokens whatever the batch size is.
_MAX_TOKENS_PER_PASS = 8192
# The rows have at least this many degrees of freedom in all, so that their error is well known.
_MIN_DEGREES_OF_FREEDOM = 32
_MAX_REPLICATES = 16

_PILOT_TOKENS = 4096
_PILOT_REPLICATES = 4
_PILOT_STRATA = 4
_PILOT_SEED = 2**32 - 1  # It is appended to a row's seed, and is no replicate's number.
_DRAW_COUNTS = [2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024]
# An error of e usually takes about 20 / e^2 tokens. No more than this over e^2 are ever read.
_MAX_WORK = 100


class Draws(NamedTuple):
    """How many draws of noise each row gets: `replicates` sets of `strata` each."""

    replicates: int = 1
    strata: int = 1

    @classmethod
    def of(cls, count: int, num_rows: int) -> "Draws":
        """Divide `count` draws into as few replicates as give a good estimate of their error."""
        wanted = _replicates_for(num_rows)
        replicates = next((n for n in range(wanted, count) if count % n == 0), count)
        return cls(replicates, count // replicates)

    @property
    def total(self) -> int:
        return self.replicates * self.strata


class Likelihoods(NamedTuple):
    """The negative log-likelihood of some rows, in nats. The first four tensors are [rows]."""

    tokens: Tensor
    bound: Tensor
    bound_variance: Tensor  # of the estimate `bound`; NaN with only one replicate
    causal: Tensor
    levels: Tensor  # [levels of noise, 2]: the score entropy at each, and what it is divided by

    @classmethod
    def join(cls, parts: Sequence["Likelihoods"]) -> "Likelihoods":
        """Return the likelihoods of the rows of all `parts`."""
        *by_row, levels = zip(*parts, strict=True)
        return cls._make([*map(torch.cat, by_row), torch.stack(levels).sum(0)])

    @property
    def by_level(self) -> dict[str, float]:
        """The score entropy per token at each level of noise."""
        return metric_means(dict(zip(NOISE_BINS, self.levels, strict=True)))


@torch.no_grad()
def likelihoods(
    model: Transformer,
    diffusion: DiffusionConfig,
    rows: Sequence[Row],
    draws: Draws,
    batch_size: int,
    observer: RouteObserver | None = None,
) -> Likelihoods:
    """Measure `rows`. The `observer` sees every draw."""
    all_draws = list(itertools.product(range(draws.replicates), range(draws.strata)))
    tokens, causal = torch.zeros(2, len(rows), dtype=torch.float64)
    sums = torch.zeros(len(rows), draws.replicates, dtype=torch.float64)
    levels = torch.zeros(len(NOISE_BINS), 2, dtype=torch.float64)
    longest_first = sorted(range(len(rows)), key=lambda index: -_length(rows[index], diffusion))

    for is_first, some_draws in ((True, all_draws[:1]), (False, all_draws[1:])):
        # One draw gives the exact `causal`, but an observer needs to see both streams in all.
        config = diffusion if is_first or observer else _without_next_token_loss(diffusion)
        objective = Objective(config, model.config.vocab_size)
        pending = (
            (index, replicate, _draw_of(rows[index], replicate, stratum, draws))
            for index in longest_first
            for replicate, stratum in some_draws
        )
        for group in _groups(pending, batch_size, diffusion):
            indices, replicates, drawn_rows = zip(*group, strict=True)
            batch = make_batch(drawn_rows, config).to(model.device)
            output = objective.bound(model, batch, observer)
            where = torch.tensor(indices), torch.tensor(replicates)
            sums.index_put_(where, output.score_entropy.cpu(), accumulate=True)
            levels += torch.stack([output.metrics[name] for name in NOISE_BINS]).cpu()
            if is_first:
                tokens[where[0]] = output.num_targets.cpu().double()
                causal[where[0]] = output.next_token.cpu()

    means = sums / draws.strata
    # This is the sample variance, which is NaN for one replicate.
    variance = (means - means.mean(1, keepdim=True)).square().sum(1) / (draws.replicates - 1)
    return Likelihoods(tokens, means.mean(1), variance / draws.replicates, causal, levels)


def draws_for_error(
    model: Transformer,
    diffusion: DiffusionConfig,
    rows: Sequence[Row],
    error: float,
    batch_size: int,
    max_tokens: float = math.inf,
    measure: Callable[..., Likelihoods] = likelihoods,
) -> Draws:
    """Return enough draws for a Monte Carlo error of about `error` nats per token over `rows`.

    A pilot measures the variance on some of the rows. Its draws are not used again, since an
    estimate that stops when it looks steady is biased. If the draws would read more than
    `max_tokens`, there are fewer, but at least two. `measure` stands in for `likelihoods`.
    """
    if not diffusion.denoises:
        return Draws()
    length = sum(_length(row, diffusion) for row in rows)
    max_tokens = min(max_tokens, _MAX_WORK / error**2)
    affordable = [n for n in _DRAW_COUNTS if n * length <= max_tokens] or _DRAW_COUNTS[:1]
    pilot_tokens = _PILOT_REPLICATES * _PILOT_STRATA * min(length, _PILOT_TOKENS)
    if len(affordable) == 1 or affordable[-1] * length <= pilot_tokens:
        return Draws.of(affordable[-1], len(rows))  # A pilot would cost more than it could save.
    pilot_rows = [
        row._replace(seed=(*row.seed, _PILOT_SEED))
        for row in rows[:: max(length // _PILOT_TOKENS, 1)]
    ]
    pilot_draws = Draws(min(_replicates_for(len(pilot_rows)), _PILOT_REPLICATES), _PILOT_STRATA)
    pilot = measure(model, diffusion, pilot_rows, pilot_draws, batch_size)
    variance_per_token = pilot_draws.total * pilot.bound_variance.sum() / pilot.tokens.sum()
    num_tokens = sum(document.num_targets for row in rows for document in row.documents)
    wanted = variance_per_token.item() / num_tokens / error**2
    return Draws.of(next((n for n in affordable if n >= wanted), affordable[-1]), len(rows))


def summarise(measured: Likelihoods, diffusion: DiffusionConfig) -> dict[str, float]:
    """Return nats per token, with standard errors, for each stream that the model has trained."""
    metrics = {}
    tokens = measured.tokens
    if diffusion.denoises:
        metrics["bound"], metrics["bound_stderr"] = per_token(measured.bound, tokens)
        metrics["bound_monte_carlo_stderr"] = monte_carlo_error(measured.bound_variance, tokens)
    if diffusion.predicts_next_token:
        metrics["causal"], metrics["causal_stderr"] = per_token(measured.causal, tokens)
    return metrics


def per_token(nats: Tensor, tokens: Tensor) -> tuple[float, float]:
    """Return sum(`nats`) / sum(`tokens`), and its standard error. Both tensors are [rows].

    The error is taken over rows, so it covers the variation of both the text and the noise.
    """
    mean = nats.sum() / tokens.sum()
    num_rows = len(nats)
    if num_rows < 2:
        return mean.item(), math.nan
    variance = (nats - mean * tokens).square().sum() * num_rows / (num_rows - 1)
    return mean.item(), (variance.sqrt() / tokens.sum()).item()


def monte_carlo_error(variance: Tensor, tokens: Tensor) -> float:
    """Return the standard deviation of the bound per token between seeds, on the same rows."""
    return (variance.sum().sqrt() / tokens.sum()).item()


def _replicates_for(num_rows: int) -> int:
    return min(1 + math.ceil(_MIN_DEGREES_OF_FREEDOM / num_rows), _MAX_REPLICATES)


def _draw_of(row: Row, replicate: int, stratum: int, draws: Draws) -> Row:
    # NumPy ignores a seed's trailing zeros, so the replicates are numbered from 1.
    return Row(row.documents, (*row.seed, replicate + 1), stratum, draws.strata)


def _without_next_token_loss(diffusion: DiffusionConfig) -> DiffusionConfig:
    """Spare the head the clean stream's targets, unless that would change the rows' layout."""
    if diffusion.objective.whole_sequence or not diffusion.denoises:
        return diffusion
    objective = dataclasses.replace(
        diffusion.objective, predicts_next_token=False, targets="tokens"
    )
    return dataclasses.replace(diffusion, objective=objective)


def _length(row: Row, diffusion: DiffusionConfig) -> int:
    """Return the length of one stream of `row`."""
    fills_canvas = diffusion.objective.whole_sequence
    return sum(max(len(x.tokens), x.canvas if fills_canvas else 0) for x in row.documents)


def _groups(
    pending: Iterator[tuple[int, int, Row]], batch_size: int, diffusion: DiffusionConfig
) -> Iterator[list[tuple[int, int, Row]]]:
    """Cut `pending`, whose rows come longest first, into the batches of one pass each."""
    for longest in pending:
        size = min(batch_size, _MAX_TOKENS_PER_PASS // _length(longest[2], diffusion))
        yield [longest, *itertools.islice(pending, max(size - 1, 0))]
