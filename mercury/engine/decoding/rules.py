"""Decoding rules: from one pass's predictions, the token of each position and which to unmask.

A rule is a function from tensors to tensors, with no state. It runs on the model's device, once
for all sequences of the batch that use it. Positions are ranked on the model's raw distribution,
so temperature and top-p change which token is drawn, and never the order of unmasking.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mercury.diffusion.processes import Absorbing, Process, Uniform
from mercury.diffusion.schedules import Step
from mercury.engine import random_streams
from mercury.kernels.sampling import Draw, SamplingParams, sample_logits
from mercury.kernels.sampling.contract import uniform
from mercury.kernels.sampling.dense import draw_tiled
from mercury.kernels.sampling.processors import LogitProcessors
from mercury.model.head import Head

_PROCESSED_ROWS = 128  # The logits of this many rows are stored at a time, if they must be.


class Refined(NamedTuple):
    """What a rule returns. Each tensor is [N]."""

    tokens: Tensor  # what each position holds next
    settled: Tensor  # true where the position is now unmasked
    confidence: Tensor  # the greatest probability


class Draft(NamedTuple):
    """A rule's input: the N masked positions that a pass predicts, block after block.

    Each tensor is [N]. The class has nothing to do with the draft of speculative decoding. Its
    name, like `reveal` and `Refined.settled` for unmasking, is part of the public API.
    """

    tokens: Tensor  # what each position holds now
    block: Tensor  # the index of its block among those in the batch, from zero
    passes_left: Tensor  # for that block, counting this one
    threshold: Tensor  # that option, or `entropy_bound` or `revision` for those rules
    step: Step | None  # the noise levels of this step, for an ancestral sampler
    process: Process

    def rank(self, merit: Tensor) -> tuple[Tensor, Tensor]:
        """Return each position's rank in its block, and the number of positions in that block.

        The position with the highest score `merit` [N] has rank 0, and ties go to the leftmost.
        """
        order = merit.argsort(descending=True, stable=True)
        order = order[self.block[order].argsort(stable=True)]
        block_first = torch.searchsorted(self.block, self.block)
        block_end = torch.searchsorted(self.block, self.block, right=True)
        return order.argsort() - block_first, block_end - block_first

    def reveal(self, draw: Draw, chosen: Tensor) -> Refined:
        """Unmask the `chosen` positions with the tokens of `draw`. A last pass unmasks all."""
        unmasked = chosen | (self.passes_left == 1)
        return Refined(torch.where(unmasked, draw.token, self.tokens), unmasked, draw.confidence)


class Prediction(NamedTuple):
    """The model's output for N positions.

    It holds hidden states and not logits, so that the head can be fused with sampling.
    """

    hidden: Tensor  # [N, width]
    head: Head  # which gives the mask token no probability
    sampling_params: SamplingParams
    processors: LogitProcessors | None = None

    def draw(self) -> Draw:
        """Draw a token for each position, under all the sampling options of its request."""
        if self.processors is None:
            return self.head.sample(self.hidden, self.sampling_params)
        starts = range(0, len(self.hidden), _PROCESSED_ROWS)
        chunks = (self.rows(slice(start, start + _PROCESSED_ROWS)) for start in starts)
        return Draw.concatenate([chunk.draw_from(chunk.logits()) for chunk in chunks])

    def draw_from(self, logits: Tensor, params: SamplingParams | None = None) -> Draw:
        """Draw as `draw` does, from other `logits` [N, vocabulary], which may be overwritten."""
        sample = sample_logits if self.processors is None else self.processors.draw
        return sample(logits, params or self.sampling_params)

    def logits(self) -> Tensor:
        """Return the model's own [N, vocabulary] in float32. The mask token's logit is -inf."""
        return self.head.logits(self.hidden).float()

    def adjusted(self, logits: Tensor) -> Tensor:
        """Return `logits` [N, vocabulary] with any bias and penalties."""
        return logits if self.processors is None else self.processors.adjusted(logits)

    def token_logits(self, tokens: Tensor) -> Tensor:
        """Return [N]: each position's logit of `tokens` [N], with any bias and penalties."""
        if self.processors is None:
            return self.head.token_logits(self.hidden, tokens)
        return self.adjusted(self.logits()).gather(1, tokens[:, None])[:, 0]

    def rows(self, rows: slice | list[int]) -> "Prediction":
        processors = self.processors and self.processors.rows(rows)
        return Prediction(self.hidden[rows], self.head, self.sampling_params.rows(rows), processors)


Rule = Callable[[Draft, Prediction], Refined]


def draw_everywhere(draft: Draft, prediction: Prediction) -> Refined:
    """Draw a token at every position, and leave it to the decoder which of them to keep."""
    draw = prediction.draw()
    return Refined(draw.token, torch.ones_like(draw.token, dtype=torch.bool), draw.confidence)


def above_threshold(draft: Draft, prediction: Prediction) -> Refined:
    """Unmask every position whose confidence reaches the threshold, as Fast-dLLM does.

    The most confident are unmasked in any case, at the pace that finishes the block in its passes.
    Otherwise the last pass could be left to draw most of the block independently.
    """
    draw = prediction.draw()
    rank, num_masked = draft.rank(draw.confidence)
    at_least = (num_masked // draft.passes_left).clamp(min=1)
    return draft.reveal(draw, (draw.confidence >= draft.threshold) | (rank < at_least))


def most_confident(draft: Draft, prediction: Prediction) -> Refined:
    """Unmask an equal share in each pass, by confidence: LLaDA's low-confidence remasking."""
    draw = prediction.draw()
    return _equal_share(draft, draw, draw.confidence)


def lowest_entropy(draft: Draft, prediction: Prediction) -> Refined:
    """Unmask an equal share in each pass, where the entropy is lowest, as Dream does."""
    draw = prediction.draw()
    return _equal_share(draft, draw, -draw.entropy)


def within_entropy_bound(draft: Draft, prediction: Prediction) -> Refined:
    """Unmask the positions that `below_entropy_bound` accepts, with `threshold` as the bound.

    The pace is at least that which finishes the block in its passes, as in `above_threshold`.
    """
    draw = prediction.draw()
    rank, num_masked = draft.rank(-draw.entropy)
    accepted = below_entropy_bound(draw.entropy, draft.block, rank, draft.threshold)
    return draft.reveal(draw, accepted | (rank < num_masked // draft.passes_left))


def below_entropy_bound(
    entropy: Tensor, block: Tensor, rank: Tensor, bound: Tensor | float
) -> Tensor:
    """Return where the positions of lower `rank` in the block have an entropy of at most `bound`.

    That sum bounds the error of drawing the accepted positions independently. Each tensor is [N],
    and `block` rises.
    """
    block_first = torch.searchsorted(block, block)
    place = block_first + rank
    ranked = torch.empty_like(entropy, dtype=torch.float64).scatter_(0, place, entropy.double())
    before = ranked.cumsum(0) - ranked
    return before[place] - before[block_first] <= bound


def leave_undrawn(draft: Draft, prediction: Prediction) -> Refined:
    """Draw nothing. This is for a decoder that needs all the logits, and so draws for itself."""
    nothing = torch.zeros_like(draft.threshold)
    return Refined(draft.tokens, nothing.bool(), nothing)


def in_random_order(draft: Draft, prediction: Prediction) -> Refined:
    """Unmask an equal share in each pass, chosen at random.

    With a pass for each token this is the first-hitting sampler, which BD3-LM uses.
    """
    return _equal_share(draft, prediction.draw(), _unmasking_numbers(prediction.sampling_params))


def euler_step(draft: Draft, prediction: Prediction) -> Refined:
    """Take one step of the reverse process by Euler's method."""
    return _reverse_step(draft, prediction, analytic=False)


def analytic_step(draft: Draft, prediction: Prediction) -> Refined:
    """Take one step of the reverse process by Tweedie's formula: SEDD's analytic sampler."""
    return _reverse_step(draft, prediction, analytic=True)


def review(draft: Draft, prediction: Prediction) -> Refined:
    """Accept a token whose probability is at least `threshold` times the best token's.

    `settled` is true for those. Every other position gets a new draw. This serves `revision`.
    """
    hidden, head = prediction.hidden, prediction.head
    draw = prediction.draw()
    logit = prediction.token_logits(draft.tokens)
    # This logit is rounded differently from the fused step's. Without a tolerance, the best token
    # could seem less likely than itself.
    precision = head.weight.dtype if head.scale is None else hidden.dtype
    tolerance = 1e-3 + torch.finfo(precision).eps * logit.abs()
    probability = (logit + tolerance - draw.log_normaliser).exp()
    accepted = (probability >= draft.threshold * draw.confidence) | (draw.token == draft.tokens)
    return Refined(torch.where(accepted, draft.tokens, draw.token), accepted, draw.confidence)


def _equal_share(draft: Draft, draw: Draw, score: Tensor) -> Refined:
    """Unmask the ceil(masked / passes left) positions of each block that score highest."""
    rank, num_masked = draft.rank(score)
    return draft.reveal(draw, rank * draft.passes_left < num_masked)


def _unmasking_numbers(params: SamplingParams) -> Tensor:
    """Return [N] numbers in [0, 1), which are independent of those that draw the tokens."""
    seeds = random_streams.reverse_step_seeds(params.seed.cpu().numpy())
    return torch.from_numpy(uniform(seeds, 0)).to(params.seed.device)


def _reverse_step(draft: Draft, prediction: Prediction, analytic: bool) -> Refined:
    assert draft.step is not None
    params = prediction.sampling_params
    if isinstance(draft.process, Absorbing):
        draw = prediction.draw()
        probability = draft.process.unmask_probability(draw.log_normaliser, draft.step, analytic)
        return draft.reveal(draw, _unmasking_numbers(params) < probability)

    assert isinstance(draft.process, Uniform)
    process, noisy, sigma = draft.process, draft.tokens, draft.step.sigma
    logits = prediction.logits()
    clean_draw = prediction.draw_from(process.posterior_logits(logits, noisy, sigma))
    # The sampling options apply to the clean token. With any of them the step therefore moves
    # towards a drawn clean token, and with none it uses the model's scores as they are.
    is_untempered = ((params.temperature == 1) & (params.top_p == 1))[:, None]
    is_untempered &= prediction.processors is None
    log_score = torch.where(
        is_untempered,
        process.log_score(logits, noisy, sigma),
        process.log_score_given(clean_draw.token, noisy, sigma),
    )
    weights = process.step_weights(log_score, noisy, draft.step, analytic).clamp(min=0)
    seeds = random_streams.reverse_step_seeds(params.seed.cpu().numpy())
    next_noisy, _ = draw_tiled(weights[:, None], seeds, 0)
    is_last_pass = draft.passes_left == 1
    tokens = torch.where(is_last_pass, clean_draw.token, next_noisy)
    return Refined(tokens, is_last_pass, clean_draw.confidence)
