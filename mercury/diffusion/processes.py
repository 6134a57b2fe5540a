"""The two kinds of noise, with their score entropy (Lou, Meng and Ermon, 2024).

The score s_y of a position estimates p_t(the sequence with y there) / p_t(the sequence). Given the
clean token, the same ratio a_y is known, and score entropy is the Bregman divergence

    sum over y != x_t of  rate(y -> x_t) * (s_y - a_y log s_y + a_y log a_y - a_y).

Each process below collapses that sum with what it knows of its rates. `docs/method.md` has the
steps. Shapes: `logits` and scores are [..., vocab_size]; tokens and float64 `sigma` are [...].
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.diffusion.schedules import Step

_EXP_LIMIT = 30.0  # `kernels/score_entropy.py` has the same limit.


def _safe_exp(x: Tensor) -> Tensor:
    """Return exp(x), continued along its tangent beyond any true ratio so it cannot overflow."""
    capped = x.clamp(max=_EXP_LIMIT)
    return capped.exp() * (1 + (x - capped))


def _gather(values: Tensor, tokens: Tensor) -> Tensor:
    return values.gather(-1, tokens[..., None])[..., 0]


@dataclass(frozen=True)
class Process(ABC):
    """A way to corrupt tokens, with the score entropy that teaches a model to undo it."""

    vocab_size: int
    free_scores: bool  # the head gives log-scores of any scale, and not a distribution

    @abstractmethod
    def pure_noise(self, uniform: Tensor) -> Tensor:
        """Return tokens as they are at t = 1, given `uniform` random numbers in [0, 1)."""

    @abstractmethod
    def scored(self, hit: Tensor) -> Tensor:
        """Return which positions have a loss, given those that the noise `hit`."""

    @abstractmethod
    def log_score(self, logits: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        """Return log-scores from the head's output. The current token's entry is zero."""

    @abstractmethod
    def posterior_logits(self, logits: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        """Return logits of the clean token given all the noisy tokens, this position's too."""

    @abstractmethod
    def score_entropy(self, logits: Tensor, noisy: Tensor, clean: Tensor, sigma: Tensor) -> Tensor:
        """Return the loss at `scored` positions, before the weight d sigma / dt."""

    @abstractmethod
    def fused_entropy(
        self, logits: Tensor, weight: Tensor, noisy: Tensor, clean: Tensor, sigma: Tensor
    ) -> Tensor:
        """Compute `score_entropy` in Triton, and overwrite `logits` with the weighted gradient."""

    @abstractmethod
    def end_points(self, sigma_min: float, sigma_max: float) -> float:
        """Return the nats per token that the bound must add for the noise outside this range."""


@dataclass(frozen=True)
class Absorbing(Process):
    """Absorbing noise turns tokens into the mask, and a masked token stays masked."""

    mask_id: int

    def pure_noise(self, uniform: Tensor) -> Tensor:
        return torch.full_like(uniform, self.mask_id, dtype=torch.long)

    def scored(self, hit: Tensor) -> Tensor:
        return hit

    def without_mask(self, logits: Tensor) -> Tensor:
        """Return `logits` with -inf for the mask, which is never a clean token."""
        return logits.index_fill(-1, torch.tensor([self.mask_id], device=logits.device), -torch.inf)

    def posterior_logits(self, logits: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        return self.without_mask(logits)

    def log_scale(self, log_normaliser: Tensor) -> Tensor:
        """Return log Z, where a masked position's scores are Z softmax(logits) / (e^sigma - 1)."""
        if self.free_scores:
            return log_normaliser - math.log(self.vocab_size - 1)
        return torch.zeros_like(log_normaliser)

    def log_score(self, logits: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        log_normaliser = self.without_mask(logits).logsumexp(-1)
        shift = self.log_scale(log_normaliser) - log_normaliser - sigma.expm1().log()
        return (logits + shift[..., None].to(logits.dtype)).scatter(-1, noisy[..., None], 0.0)

    def score_entropy(self, logits: Tensor, noisy: Tensor, clean: Tensor, sigma: Tensor) -> Tensor:
        # With normalised scores this is exactly the masked-diffusion ELBO: a weighted
        # cross-entropy. A free scale Z adds Z - 1 - log Z, which is zero at Z = 1.
        logits = self.without_mask(logits)
        loss = F.cross_entropy(logits, clean, reduction="none")
        if self.free_scores:
            log_scale = self.log_scale(logits.logsumexp(-1))
            loss = loss + _safe_exp(log_scale) - 1 - log_scale
        return loss / sigma.expm1()

    def fused_entropy(
        self, logits: Tensor, weight: Tensor, noisy: Tensor, clean: Tensor, sigma: Tensor
    ) -> Tensor:
        from mercury.kernels.score_entropy import masked_entropy

        odds = sigma.expm1()
        return masked_entropy(logits, weight / odds, clean, self.mask_id, self.free_scores) / odds

    def end_points(self, sigma_min: float, sigma_max: float) -> float:
        # Tokens that are already visible at the top, or still masked at the bottom, are guessed.
        return (math.exp(-sigma_max) - math.expm1(-sigma_min)) * math.log(self.vocab_size - 1)

    def unmask_probability(self, log_normaliser: Tensor, step: Step, analytic: bool) -> Tensor:
        """Return the probability that `step` unmasks a position. Above 1, it is certain.

        Both predictors (Euler and analytic) draw the token from softmax(logits), and differ
        only in this.
        """
        drop = (step.sigma - step.sigma_next).expm1() if analytic else step.linear_drop
        return drop * self.log_scale(log_normaliser).exp() / step.sigma.expm1()


@dataclass(frozen=True)
class Uniform(Process):
    """Uniform noise replaces tokens by uniformly random ones.

    Normalised logits are **leave-one-out**: the distribution of a position's clean token given all
    the other positions. Only for those is the score exactly the ratio of its noised probabilities.
    """

    def pure_noise(self, uniform: Tensor) -> Tensor:
        return (uniform * self.vocab_size).long().clamp(max=self.vocab_size - 1)

    def scored(self, hit: Tensor) -> Tensor:
        return torch.ones_like(hit)

    def _log_odds(self, sigma: Tensor) -> Tensor:
        """Return log(q(x | x) / q(y | x)), the odds that x stays itself against becoming one y."""
        return torch.log1p(self.vocab_size / sigma.expm1())

    def log_score(self, logits: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        if self.free_scores:
            return logits.scatter(-1, noisy[..., None], 0.0)
        floor = (sigma.expm1() / self.vocab_size).to(logits.dtype)
        log_noised = (logits.softmax(-1) + floor[..., None]).log()
        return log_noised - _gather(log_noised, noisy)[..., None]

    def log_score_given(self, clean: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        """Return the log-scores of a model that is sure of the clean token."""
        log_noised = F.one_hot(clean, self.vocab_size) * self._log_odds(sigma)[..., None]
        return log_noised - _gather(log_noised, noisy)[..., None]

    def posterior_logits(self, logits: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        if self.free_scores:  # Undo the noise, and clamp scores that no distribution has.
            noised = self.log_score(logits, noisy, sigma).softmax(-1)
            floor = -torch.expm1(-sigma) / self.vocab_size
            logits = (noised - floor[..., None]).clamp(min=1e-300).log()
        evidence = self._log_odds(sigma).expand(noisy.shape).to(logits.dtype)
        return logits.scatter_add(-1, noisy[..., None], evidence[..., None])

    def score_entropy(self, logits: Tensor, noisy: Tensor, clean: Tensor, sigma: Tensor) -> Tensor:
        # The true ratio takes two values. Every other token has 1 / odds if the current token is
        # the clean one. If it is not, they have 1, and the clean token has the odds.
        log_score = self.log_score(logits, noisy, sigma)
        log_odds = self._log_odds(sigma)
        kept = noisy == clean
        others = self.vocab_size - 1
        log_ratio = -log_odds * kept
        loss = _safe_exp(log_score).sum(-1) - 1
        loss = loss + log_ratio.exp() * (others * (log_ratio - 1) - log_score.sum(-1))
        clean_term = log_odds.exp() * log_odds - log_odds.expm1() * (1 + _gather(log_score, clean))
        return (loss + clean_term * ~kept) / self.vocab_size

    def fused_entropy(
        self, logits: Tensor, weight: Tensor, noisy: Tensor, clean: Tensor, sigma: Tensor
    ) -> Tensor:
        from mercury.kernels.score_entropy import uniform_entropy

        # The kernel sums what depends on the logits. `rest` and `excess` are the constant parts.
        size = self.vocab_size
        kept = noisy == clean
        log_odds = self._log_odds(sigma)
        log_ratio = -log_odds * kept
        excess = log_odds.expm1() * ~kept
        factors = torch.stack([weight / size, sigma.expm1() / size, log_ratio.exp(), excess], 1)
        loss = uniform_entropy(logits, torch.stack([noisy, clean], 1), factors, self.free_scores)
        rest = log_ratio.exp() * (size - 1) * (log_ratio - 1) + log_odds.exp() * log_odds * ~kept
        return (loss + rest - excess) / size

    def end_points(self, sigma_min: float, sigma_max: float) -> float:
        # This is the KL divergence from the prior at t = 1, and the noise still left at the end.
        return math.log(self.vocab_size) - self._entropy(sigma_max) + self._entropy(sigma_min)

    def _entropy(self, sigma: float) -> float:
        """Return the entropy of a noisy token, given the clean one."""
        other = -math.expm1(-sigma) / self.vocab_size
        same = math.exp(-sigma) + other
        return -same * math.log(same) - (self.vocab_size - 1) * other * math.log(other)

    def step_weights(self, log_score: Tensor, noisy: Tensor, step: Step, analytic: bool) -> Tensor:
        """Return the distribution of each token after `step`.

        It sums to 1, but inexact scores or long steps can make some of its entries negative.
        """
        score = _safe_exp(log_score)
        if analytic:  # Tweedie's formula takes the step's noise out, then applies Bayes' rule.
            hit = -torch.expm1(step.sigma_next - step.sigma)[..., None]
            undo = (step.sigma - step.sigma_next).exp()[..., None]
            weights = (score - hit * score.mean(-1, keepdim=True)) * undo * hit / self.vocab_size
        else:
            weights = score * step.linear_drop[..., None] / self.vocab_size
        return weights.scatter_add(-1, noisy[..., None], 1 - weights.sum(-1, keepdim=True))


@dataclass(frozen=True)
class UniformWithPosterior(Uniform):
    """Uniform noise for a model whose logits are the posterior, as DiffusionGemma's are.

    Taking out the evidence of a position's own token leaves the leave-one-out logits.
    """

    def posterior_logits(self, logits: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        return logits

    def log_score(self, logits: Tensor, noisy: Tensor, sigma: Tensor) -> Tensor:
        evidence = self._log_odds(sigma).expand(noisy.shape).to(logits.dtype)
        left_out = logits.scatter_add(-1, noisy[..., None], -evidence[..., None])
        return super().log_score(left_out, noisy, sigma)

    def fused_entropy(
        self, logits: Tensor, weight: Tensor, noisy: Tensor, clean: Tensor, sigma: Tensor
    ) -> Tensor:
        logits.scatter_add_(-1, noisy[:, None], -self._log_odds(sigma).to(logits.dtype)[:, None])
        return super().fused_entropy(logits, weight, noisy, clean, sigma)
