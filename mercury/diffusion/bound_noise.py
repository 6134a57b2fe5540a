"""The noise under which the likelihood bound is estimated. It has no bias, and little variance.

For each block the bound is an integral over the noise level,

    the integral of  E[the block's score entropy at sigma]  d sigma.

Training draws a time and then hits each token independently. At low noise that seldom hits any, and
a token that it does hit weighs up to a thousand. The two estimators below avoid such weights. Each
takes one uniform number for each block, so stratifying that number stratifies the estimate.
Shapes: a batch has B rows of length T, and M blocks in all.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mercury.diffusion.layout import Batch, flat_indices, position_keys

_NUM_CELLS = 1024  # of the table from which a noise level is drawn


class BoundNoise(NamedTuple):
    """One draw of noise. Each field is [B, T], and means what that of `Noise` does."""

    is_hit: Tensor
    sigma: Tensor
    weight: Tensor


class _Blocks:
    """The noisy blocks of a batch, and the tokens in them that noise can hit."""

    def __init__(self, batch: Batch) -> None:
        layout = batch.layout
        keys = 2 * position_keys(layout.document, layout.block_start) + layout.is_clean
        unique, self.of_token = keys.unique(return_inverse=True)  # [B, T]
        self.indices = flat_indices(batch.can_be_hit)  # [N]
        self.of_index = self.of_token.take(self.indices)  # [N]
        self.size = self.of_index.bincount(minlength=len(unique))  # [M]
        self.time = batch.uniforms.time.new_zeros(len(unique))  # [M]: each block's one number
        self.time[self.of_index] = batch.uniforms.time.take(self.indices)
        self.hit_numbers = batch.uniforms.hit.take(self.indices)  # [N]
        self._shape = batch.tokens.shape

    def rank(self, values: Tensor) -> Tensor:
        """Return the rank of each of `values` [N] within its block, from 0 for the least."""
        order = values.argsort(stable=True)
        order = order[self.of_index[order].argsort(stable=True)]
        return order.argsort() - (self.size.cumsum(0) - self.size)[self.of_index]

    def noise(self, is_hit: Tensor, sigma: Tensor, weight: Tensor) -> BoundNoise:
        """Spread `is_hit` [N], and `sigma` and `weight` [M], over the batch."""
        spread = is_hit.new_zeros(self._shape).put_(self.indices, is_hit)
        return BoundNoise(spread, sigma[self.of_token], weight[self.of_token])


def masks_by_count(batch: Batch, sigma_min: float, sigma_max: float) -> BoundNoise:
    """Return absorbing noise that masks k of a block's n tokens, with k uniform from 1 to n.

    In terms of the probability p of a mask, the bound is the integral of E[the sum of the masked
    tokens' losses] / p. Exactly k masks have the probability C(n, k) p^k (1 - p)^(n - k), and that
    over p is 1 / k times the density of the k-th least of n uniform numbers. So we mask the tokens
    with the k least numbers, take the k-th as p, and weigh the sum by n / k. No weight exceeds n.
    """
    blocks = _Blocks(batch)
    count = (blocks.time * blocks.size).long().clamp(max=blocks.size - 1) + 1
    rank = blocks.rank(blocks.hit_numbers)
    is_last = rank == count[blocks.of_index] - 1
    probability = torch.zeros_like(blocks.time)
    probability[blocks.of_index[is_last]] = blocks.hit_numbers[is_last]
    sigma = -torch.log1p(-probability)
    # `Process.end_points` accounts for the noise levels that the schedule does not reach.
    is_in_range = (sigma_min <= sigma) & (sigma <= sigma_max)
    sigma = sigma.clamp(sigma_min, sigma_max)
    # The first factor undoes the 1 / (e^sigma - 1) of `Absorbing.score_entropy`.
    weight = sigma.expm1() * blocks.size / count.clamp(min=1) * is_in_range
    return blocks.noise(rank < count[blocks.of_index], sigma, weight)


def hits_by_importance(batch: Batch, sigma_min: float, sigma_max: float) -> BoundNoise:
    """Return uniform noise whose level is importance-sampled, and which usually hits a token.

    Where a block would escape noise more than half of the time, it is made to escape just half of
    the time, and both outcomes are reweighted. Its first hit is drawn from the geometric
    distribution, and the later tokens are hit independently.
    """
    blocks = _Blocks(batch)
    sigma, density = _draw_sigma(blocks.time, sigma_min, sigma_max)
    place = blocks.rank(blocks.indices)
    # The first token's number decides where the first hit is. It has no other use.
    number = torch.zeros_like(sigma)
    number[blocks.of_index[place == 0]] = blocks.hit_numbers[place == 0]

    any_hit = -torch.expm1(-sigma * blocks.size)
    drawn_any_hit = any_hit.clamp(min=0.5)
    has_hit = number < drawn_any_hit
    ratio = torch.where(has_hit, any_hit / drawn_any_hit, (1 - any_hit) / (1 - drawn_any_hit))
    first_hit = (-torch.log1p(-(number / drawn_any_hit).clamp(max=1) * any_hit) / sigma).floor()
    first_hit = torch.where(has_hit, first_hit.minimum(blocks.size - 1), torch.inf)[blocks.of_index]
    is_hit_alone = blocks.hit_numbers < -torch.expm1(-sigma)[blocks.of_index]
    is_hit = (place == first_hit) | ((place > first_hit) & is_hit_alone)
    return blocks.noise(is_hit, sigma, ratio / density)


def _draw_sigma(uniform: Tensor, sigma_min: float, sigma_max: float) -> tuple[Tensor, Tensor]:
    """Return a noise level for each of `uniform` [M], and the density with which it was drawn.

    The density is a mixture. Most of it is uniform in the probability of a hit, where a good
    model's loss lies. A part that is uniform in log sigma covers the loss's rise at low noise, and
    one that is uniform in sigma covers free scores that stay wrong at high noise.
    """
    ends = math.log(sigma_min), math.log(sigma_max)
    edges = torch.linspace(*ends, _NUM_CELLS + 1, dtype=torch.float64, device=uniform.device).exp()
    parts = (0.7, -torch.expm1(-edges)), (0.15, edges.log()), (0.15, edges)
    cumulative = torch.stack([share * (x - x[0]) / (x[-1] - x[0]) for share, x in parts]).sum(0)
    cell = (torch.searchsorted(cumulative, uniform, right=True) - 1).clamp(0, _NUM_CELLS - 1)
    density = (cumulative.diff() / edges.diff())[cell]
    return edges[cell] + (uniform - cumulative[cell]) / density, density
