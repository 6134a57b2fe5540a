"""The sampling step on stored logits, by the C kernel or else in PyTorch.

Every pass over the vocabulary is a vectorised float operation into one of two buffers. There is no
sort, no boolean mask and no argmax over a whole row, which on a CPU all cost several times more.
"""

import numpy as np
import torch
from torch import Tensor

from mercury.kernels import native
from mercury.kernels.sampling.contract import (
    MIN_TEMPERATURE,
    TILE,
    Draw,
    SamplingParams,
    keep_in_nucleus,
    uniform,
)

# exp is slow where it underflows, so logits are floored here and the floor's weight is taken off.
_FLOOR = -80.0
_FLOOR_WEIGHT = 2e-35  # just above exp(_FLOOR)


def sample_logits(logits: Tensor, settings: SamplingParams) -> Draw:
    """Draw a token from each row of `logits` [N, V], which may be overwritten."""
    logits = logits.float()
    if logits.shape[1] % TILE:
        logits = torch.nn.functional.pad(logits, (0, -logits.shape[1] % TILE), value=-torch.inf)
    if kernels := native.kernels_for(logits, settings.temperature, settings.top_p):
        return Draw(*kernels.sample(logits, *settings[:4]))
    if settings.banned is not None:
        logits[:, settings.banned] = -torch.inf
    tiles = logits.unflatten(1, (-1, TILE))
    top, best_tile = tiles.amax(2).max(1)
    every = torch.arange(len(tiles), device=tiles.device)
    best = tiles[every, best_tile].argmax(1).add_(best_tile, alpha=TILE)

    shifted = logits.sub_(top[:, None])
    sampled = settings.temperature >= MIN_TEMPERATURE
    weights = None
    if sampled.any():
        weights = shifted * settings.temperature.clamp(min=MIN_TEMPERATURE).reciprocal()[:, None]
        torch.threshold_(weights.clamp_(min=_FLOOR).exp_(), _FLOOR_WEIGHT, 0.0)
    raw = shifted.clamp_(min=_FLOOR).exp()
    total = raw.sum(1)
    log_total = total.log()
    entropy = log_total - raw.mul_(shifted).sum(1) / total

    token = best
    if weights is not None:
        token = _draw(weights.view_as(tiles), raw.view_as(tiles), best, sampled, settings)
    return Draw(token, total.reciprocal(), entropy, top + log_total)


def _draw(
    weights: Tensor, scratch: Tensor, best: Tensor, sampled: Tensor, settings: SamplingParams
) -> Tensor:
    seed = settings.seed.cpu().numpy()
    token, total = draw_tiled(weights, seed, 0)

    def redraw(rows: Tensor, pivot: Tensor, attempt: int) -> tuple[Tensor, Tensor]:
        own = weights if len(rows) == len(weights) else weights.index_select(0, rows)
        above = _ranked_above(own, pivot, scratch[: len(rows)])
        candidate, mass = draw_tiled(above, seed[rows.cpu().numpy()], attempt)
        return candidate, mass / total[rows]

    return keep_in_nucleus(torch.where(sampled, token, best), best, settings.top_p, redraw)


def draw_tiled(weights: Tensor, seed: np.ndarray, attempt: int) -> tuple[Tensor, Tensor]:
    """A token in proportion to `weights` [N, tiles, tile size], and each row's total weight."""
    chance = torch.from_numpy(uniform(seed[:, None], np.arange(2) + 2 * attempt)).to(weights.device)
    tile, total = _invert(weights.sum(2), chance[:, :1])
    inside, _ = _invert(weights[torch.arange(len(tile), device=tile.device), tile], chance[:, 1:])
    return inside.add_(tile, alpha=weights.shape[2]), total


def _invert(weights: Tensor, chance: Tensor) -> tuple[Tensor, Tensor]:
    cumulative = weights.cumsum(1, dtype=torch.float64)
    total = cumulative[:, -1:]
    index = torch.searchsorted(cumulative, chance * total, right=True)
    return index[:, 0].clamp_(max=weights.shape[1] - 1), total[:, 0]


def _ranked_above(weights: Tensor, pivot: Tensor, out: Tensor) -> Tensor:
    """`weights` with zero for `pivot` and for every token ranked below it."""
    every = torch.arange(len(pivot), device=pivot.device)
    tile, inside = pivot // TILE, pivot[:, None] % TILE
    own_tile = weights[every, tile]
    level = own_tile.gather(1, inside)
    just_below = level.nextafter(torch.zeros_like(level))  # lets in the ties that have lower ids

    def bar(count: int, first_strict: Tensor) -> Tensor:
        lower = torch.arange(count, device=pivot.device) < first_strict
        return torch.where(lower, just_below, level)

    torch.gt(weights, bar(weights.shape[1], tile[:, None])[..., None], out=out)
    out[every, tile] = (own_tile > bar(TILE, inside)).to(out.dtype)
    return out.mul_(weights)
