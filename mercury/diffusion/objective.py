"""Score entropy on the noisy stream and next-token loss on the clean one, from one pass."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.diffusion.layout import NO_TARGET, Batch, predicting_rows
from mercury.diffusion.processes import Absorbing
from mercury.diffusion.schedules import MIN_TIME
from mercury.kernels.head_loss import Term
from mercury.model.head import Head
from mercury.model.moe import Route
from mercury.model.transformer import Transformer

# Sees the experts' routes, the batch and its noise levels. It may return a further loss per row.
Watch = Callable[[list[Route], Batch, Tensor], Tensor | None]

# Noise is reported by the percentage of tokens that it hits.
NOISE_LEVELS = ("noise_0-25", "noise_25-50", "noise_50-75", "noise_75-100")


def noise_level(sigma: Tensor) -> Tensor:
    """An index into `NOISE_LEVELS`."""
    return (-len(NOISE_LEVELS) * torch.expm1(-sigma)).long().clamp(max=len(NOISE_LEVELS) - 1)


class Loss(NamedTuple):
    """Nats summed over each row, [B]. Divide only once all of a step's rows are counted."""

    total: Tensor  # [1]: the weighted sum over the batch, and the one field with a gradient
    score_entropy: Tensor
    next_token: Tensor
    targets: Tensor
    predictions: Tensor  # slots that met the head
    level_nats: Tensor  # [B, levels]: score entropy
    level_slots: Tensor  # [B, levels]: the slots that noise of that level may hit

    @classmethod
    def join(cls, losses: Iterable["Loss"]) -> "Loss":
        return cls(*map(torch.cat, zip(*losses, strict=True)))

    def by_level(self) -> dict[str, float]:
        """Score entropy per token at each noise level that occurred."""
        pairs = zip(self.level_nats.sum(0).tolist(), self.level_slots.sum(0).tolist(), strict=True)
        return {name: a / b for name, (a, b) in zip(NOISE_LEVELS, pairs, strict=True) if b}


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
        """The training loss. With `min_time` or `targets` set, its score entropy is not a bound."""
        return self._evaluate(model, batch, self.config.objective, watch)

    def bound(self, model: Transformer, batch: Batch, watch: Watch | None = None) -> Loss:
        """Here `score_entropy` is an unbiased estimate of an upper bound on -log p(row)."""
        plain = dataclasses.replace(self.config.objective, min_time=0, targets="tokens")
        loss = self._evaluate(model, batch, plain, watch)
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
        self, model: Transformer, batch: Batch, config: ObjectiveConfig, watch: Watch | None
    ) -> Loss:
        min_time = max(config.min_time, MIN_TIME)
        noised = self.add_noise(batch, min_time)
        predicts = (batch.next_token != NO_TARGET) & self.config.predicts_next_token
        noisy, clean = (slots.flatten().nonzero()[:, 0] for slots in (noised.scored, predicts))
        teachers = noisy[:0]
        if config.targets == "clean_stream":
            noisy, teachers = _taught_first(batch, noisy, clean)
        select = torch.cat([predicting_rows(batch.layout, noisy, self.config), clean])
        routes: list[Route] = []
        hidden = model(noised.tokens, batch.layout, noised.sigma, select, report=routes.append)

        rate, taught = noised.weight.take(noisy), len(teachers)
        weight, sigma = config.score_entropy_weight * rate, noised.sigma.take(noisy)
        known = noised.tokens.take(noisy), batch.tokens.take(noisy), sigma
        even = rate.new_full(clean.shape, config.next_token_weight)
        process, rest = self.process, tuple(x[taught:] for x in known)
        terms = [
            Term(process.score_entropy, weight[taught:], rest, process.fused_entropy, process),
            Term(self._next_token, even, (batch.next_token.take(clean),), self._fused_next_token),
        ]
        head = model.head
        if taught:
            lesson = hidden.detach()[len(noisy) + teachers], sigma[:taught]
            divergence = functools.partial(self._divergence, head)
            terms.insert(0, Term(divergence, weight[:taught], lesson))
        total, (*entropy, next_token) = head.loss(hidden, terms)
        if watch is not None and (extra := watch(routes, batch, noised.sigma)) is not None:
            total = total + extra.sum()

        nats = torch.zeros_like(noised.sigma).put_(noisy, torch.cat(entropy) * rate)
        level = F.one_hot(noise_level(noised.sigma), len(NOISE_LEVELS)) * batch.noised[..., None]
        return Loss(
            total=total[None],
            score_entropy=nats.sum(1),
            next_token=batch.row_sums(clean, next_token),
            targets=batch.targets,
            predictions=noised.scored.sum(1) + predicts.sum(1),
            level_nats=(level * nats[..., None]).sum(1) / (1 - min_time),
            level_slots=level.sum(1),
        )

    def _next_token(self, logits: Tensor, target: Tensor) -> Tensor:
        if isinstance(self.process, Absorbing):
            logits = self.process.without_mask(logits)
        return F.cross_entropy(logits, target, reduction="none")

    def _fused_next_token(self, logits: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        from mercury.kernels.score_entropy import masked_entropy

        return masked_entropy(logits, weight, target, self.config.mask_token_id, False)

    def _divergence(self, head: Head, logits: Tensor, teacher: Tensor, sigma: Tensor) -> Tensor:
        """Score entropy, with the distribution of `teacher`'s hidden states in a token's place."""
        assert isinstance(self.process, Absorbing)
        with torch.no_grad():
            wanted = self.process.without_mask(head.logits(teacher).to(logits.dtype)).softmax(1)
        cross = self.process.without_mask(logits).logsumexp(1) - (wanted * logits).sum(1)
        return (cross - torch.special.entr(wanted).sum(1)) / sigma.expm1()


def _taught_first(batch: Batch, noisy: Tensor, clean: Tensor) -> tuple[Tensor, Tensor]:
    """`noisy`, led by the slots that one of `clean` predicts too, and its index for each of those.

    The others are filler after an end token.
    """
    row = torch.arange(len(batch.tokens), device=noisy.device)[:, None]
    place = (row << 20 | batch.layout.document) << 24 | batch.layout.position
    wanted, offered = place.take(noisy), place.take(clean) + 1
    taught = torch.isin(wanted, offered)
    return torch.cat([noisy[taught], noisy[~taught]]), torch.searchsorted(offered, wanted[taught])
