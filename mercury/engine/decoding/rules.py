"""Decoding rules: given one pass's prediction, what each slot holds next and which are settled.

A rule maps tensors to tensors. Positions are ranked on the raw distribution, so temperature and
top-p change which token is drawn and never the order in which positions are decided.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mercury.diffusion.processes import Absorbing, Process, Uniform
from mercury.diffusion.schedules import Step
from mercury.kernels.sampling import Draw, SamplingParams, sample_logits
from mercury.kernels.sampling.contract import split_seed, uniform
from mercury.kernels.sampling.dense import draw_tiled
from mercury.model.head import Head
from mercury.registry import Registry

_MOST_DOUBT = 0.7  # nats: about an even chance


class Draft(NamedTuple):
    """The N undecided slots of some blocks, block after block. Each tensor is [N]."""

    tokens: Tensor
    block: Tensor  # which block the slot is in, from zero
    passes_left: Tensor  # for that block, counting this one
    threshold: Tensor
    step: Step | None  # for timed rules
    process: Process

    def rank(self, merit: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's place in its block, best first and then leftmost, and the block's count."""
        order = merit.argsort(descending=True, stable=True)
        order = order[self.block[order].argsort(stable=True)]
        first, end = (torch.searchsorted(self.block, self.block, right=x) for x in (False, True))
        return order.argsort() - first, end - first

    def reveal(self, draw: Draw, chosen: Tensor) -> "Refined":
        """Settle the `chosen` slots, and in a block's last pass all."""
        settled = chosen | (self.passes_left == 1)
        return Refined(torch.where(settled, draw.token, self.tokens), settled, draw.confidence)


class Prediction(NamedTuple):
    """Hidden states and the head, left unmultiplied so that the product can be fused."""

    hidden: Tensor
    head: Head
    settings: SamplingParams

    def draw(self) -> Draw:
        return self.head.sample(self.hidden, self.settings)

    def logits(self) -> Tensor:
        """[N, V] in float32, with no chance for the mask."""
        logits = self.head.logits(self.hidden).float()
        if self.settings.banned is not None:
            logits[:, self.settings.banned] = -torch.inf
        return logits

    def rows(self, rows: slice) -> "Prediction":
        return Prediction(self.hidden[rows], self.head, self.settings.rows(rows))


class Refined(NamedTuple):
    """Each is [N]."""

    tokens: Tensor
    settled: Tensor
    confidence: Tensor  # the greatest probability


class Rule(NamedTuple):
    refine: Callable[[Draft, Prediction], Refined]
    causal: bool = False  # reads the clean stream, one token at a time
    ancestral: bool = False  # walks the noise schedule in equal steps
    checks: bool = False  # the clean stream checks what the noisy one drafts
    uses_threshold: bool = False  # takes the option `threshold`

    @property
    def sequential(self) -> bool:
        """Whether its replies are the clean stream's."""
        return self.causal or self.checks


def _next_token(draft: Draft, prediction: Prediction) -> Refined:
    draw = prediction.draw()
    return Refined(draw.token, torch.ones_like(draw.token, dtype=torch.bool), draw.confidence)


def _verified(draft: Draft, prediction: Prediction) -> Refined:
    """A drafted token holds if it is the one that the clean stream draws.

    So the reply is that stream's, token for token. Both streams use a position's one set of random
    numbers, which makes them agree often where their distributions are close.
    """
    assert isinstance(draft.process, Absorbing)
    draw, mask = prediction.draw(), draft.process.mask_id
    differs = draw.token != draft.tokens
    settled = _sum_before(draft, differs) == 0
    held = _sum_before(draft, differs & (draft.tokens != mask)) == 0
    # The next draft ends with the token that makes it unlikely to hold in full.
    doubt = _sum_before(draft, -draw.confidence.log() * ~settled)
    tokens = torch.where(settled | held & (doubt < _MOST_DOUBT), draw.token, mask)
    return Refined(tokens, settled, draw.confidence)


def _review(draft: Draft, prediction: Prediction) -> Refined:
    """A token stands unless it is `threshold` times less likely than the best, or worse."""
    hidden, head, _ = prediction
    draw = prediction.draw()
    logit = head.token_logits(hidden, draft.tokens)
    # Or the best could fall short of itself.
    precision = head.weight.dtype if head.scale is None else hidden.dtype
    rounding = 1e-3 + torch.finfo(precision).eps * logit.abs()
    chance = (logit + rounding - draw.log_normaliser).exp()
    stands = (chance >= draft.threshold * draw.confidence) | (draw.token == draft.tokens)
    return Refined(torch.where(stands, draft.tokens, draw.token), stands, draw.confidence)


def _sum_before(draft: Draft, values: Tensor) -> Tensor:
    """Over the earlier slots of each slot's block."""
    sums = values.double().cumsum(0) - values.double()
    return sums - sums[torch.searchsorted(draft.block, draft.block)]


def _threshold(draft: Draft, prediction: Prediction) -> Refined:
    """Every slot that is sure enough, and never so few that the last pass is left with most."""
    draw = prediction.draw()
    rank, slots = draft.rank(draw.confidence)
    least = (slots // draft.passes_left).clamp(min=1)
    return draft.reveal(draw, (draw.confidence >= draft.threshold) | (rank < least))


def _equal_share(merit: Callable[[Draw], Tensor], draft: Draft, prediction: Prediction) -> Refined:
    draw = prediction.draw()
    rank, slots = draft.rank(merit(draw))
    return draft.reveal(draw, rank * draft.passes_left < slots)


def _predictor(analytic: bool, draft: Draft, prediction: Prediction) -> Refined:
    """One step of the reverse process: by Euler's method, or by Tweedie's formula."""
    assert draft.step is not None
    # A stream of random numbers apart from those that draw the token.
    seed = split_seed(prediction.settings.seed.cpu().numpy(), 2**32)
    if isinstance(draft.process, Absorbing):
        draw = prediction.draw()
        chance = draft.process.unmask_chance(draw.log_normaliser, draft.step, analytic)
        return draft.reveal(draw, torch.from_numpy(uniform(seed, 0)).to(chance.device) < chance)

    assert isinstance(draft.process, Uniform)
    process, noisy, sigma = draft.process, draft.tokens, draft.step.sigma
    logits, settings = prediction.logits(), prediction.settings
    guess = sample_logits(process.posterior_logits(logits, noisy, sigma), settings)
    # Temperature and top-p act on the clean token, so under them the step heads for a drawn one.
    raw = ((settings.temperature == 1) & (settings.top_p == 1))[:, None]
    log_score = torch.where(
        raw,
        process.log_score(logits, noisy, sigma),
        process.log_score_given(guess.token, noisy, sigma),
    )
    weights = process.step_weights(log_score, noisy, draft.step, analytic).clamp(min=0)
    moved, _ = draw_tiled(weights[:, None], seed, 0)
    last = draft.passes_left == 1
    return Refined(torch.where(last, guess.token, moved), last, guess.confidence)


# Under `revision`, drafting is given half of a block's passes. But below this many, a hastier
# draft loses more than its review wins back.
LEAST_DRAFTING = 4
REVIEW = Rule(_review, causal=True)  # for `revision`, beside whichever rule drafts

_BUILT_IN = {
    "threshold": Rule(_threshold, uses_threshold=True),
    "confidence": Rule(partial(_equal_share, lambda draw: draw.confidence)),
    "entropy": Rule(partial(_equal_share, lambda draw: -draw.entropy)),
    "euler": Rule(partial(_predictor, False), ancestral=True),
    "analytic": Rule(partial(_predictor, True), ancestral=True),
    "autoregressive": Rule(_next_token, causal=True),
    "verified": Rule(_verified, checks=True),
}
RULES = Registry[Rule]("sampler")
for _name, _rule in _BUILT_IN.items():
    RULES.add(_name, _rule, __name__)
DECODERS = RULES
