"""Score entropy on the noisy stream and next-token loss on the clean one, from one pass."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.processes import Absorbing
from mercury.diffusion.schedules import MIN_TIME
from mercury.diffusion.streams import NO_TARGET, Batch
from mercury.kernels.head_loss import head_loss
from mercury.model.experts import Route
from mercury.model.transformer import Transformer

# Sees the experts' routes, the batch and its noise levels. It may return a further loss per row.
Watch = Callable[[list[Route], Batch, Tensor], Tensor | None]


class Loss(NamedTuple):
    """Nats summed over each row, [B]. Divide only once all of a step's rows are counted."""

    total: Tensor  # the weighted sum that is trained
    score_entropy: Tensor
    next_token: Tensor
    targets: Tensor

    @classmethod
    def join(cls, losses: Iterable["Loss"]) -> "Loss":
        return cls(*map(torch.cat, zip(*losses, strict=True)))


class Noised(NamedTuple):
    """A batch after the noise; each field is [B, T]."""

    tokens: Tensor
    sigma: Tensor
    weight: Tensor  # of each slot's score entropy
    scored: Tensor


class Objective:
    def __init__(self, config: DiffusionConfig, vocab_size: int) -> None:
        self.config = config
        self.process = config.process(vocab_size)

    def loss(self, model: Transformer, batch: Batch, watch: Watch | None = None) -> Loss:
        """The training loss. With `min_time` set, its score entropy is not a bound."""
        return self._evaluate(model, batch, max(self.config.objective.min_time, MIN_TIME), watch)

    def bound(self, model: Transformer, batch: Batch, watch: Watch | None = None) -> Loss:
        """Here `score_entropy` is an unbiased estimate of an upper bound on -log p(row)."""
        loss = self._evaluate(model, batch, MIN_TIME, watch)
        ends = self.process.end_points(*self.config.schedule.span()) * batch.noised.sum(1)
        return loss._replace(score_entropy=loss.score_entropy + ends)

    def add_noise(self, batch: Batch, min_time: float = MIN_TIME) -> Noised:
        time_chance, hit_chance, token_chance = batch.chance.unbind(-1)
        t = min_time + (1 - min_time) * time_chance
        sigma = self.config.schedule.sigma(t)
        hit = batch.noised & (hit_chance < -torch.expm1(-sigma))
        tokens = torch.where(hit, self.process.pure_noise(token_chance), batch.tokens)
        weight = self.config.schedule.rate(t) * (1 - min_time)
        return Noised(tokens, sigma, weight, batch.noised & self.process.scored(hit))

    def _evaluate(
        self, model: Transformer, batch: Batch, min_time: float, watch: Watch | None
    ) -> Loss:
        noised = self.add_noise(batch, min_time)
        predicts = (batch.next_token != NO_TARGET) & self.config.predicts_next_token
        noisy, clean = (slots.flatten().nonzero()[:, 0] for slots in (noised.scored, predicts))
        select, routes = torch.cat([noisy, clean]), list[Route]()
        hidden = model(noised.tokens, batch.layout, noised.sigma, select, routes=routes)
        of_noisy, of_clean = hidden.split([len(noisy), len(clean)])

        known = (x.take(noisy) for x in (noised.tokens, batch.tokens, noised.sigma))
        entropy = head_loss(self.process.score_entropy, of_noisy, model.head, *known)
        entropy = batch.row_sums(noisy, entropy * noised.weight.take(noisy))
        next_token = head_loss(self._next_token, of_clean, model.head, batch.next_token.take(clean))
        next_token = batch.row_sums(clean, next_token.double())
        weights = self.config.objective
        total = weights.score_entropy_weight * entropy + weights.next_token_weight * next_token
        if watch is not None and (extra := watch(routes, batch, noised.sigma)) is not None:
            total = total + extra
        return Loss(total, entropy, next_token, batch.targets)

    def _next_token(self, logits: Tensor, target: Tensor) -> Tensor:
        if isinstance(self.process, Absorbing):
            logits = self.process.without_mask(logits)
        return F.cross_entropy(logits, target, reduction="none")
