"""The sampling step on stored logits, by the C kernel or else in PyTorch.

In PyTorch, every operation over the whole vocabulary is a vectorised one on floats, and most work
in place. There is no sort, no boolean mask and no argmax over a whole row, since on a CPU each of
those costs several times more.

A token's weight is its probability after temperature, relative to that of the likeliest token.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.kernels.dispatch import c_kernels_for
from mercury.kernels.sampling.contract import (
    MIN_TEMPERATURE,
    VOCAB_TILE,
    Draw,
    SamplingParams,
    keep_in_nucleus,
    uniform,
)

# exp is slow where it underflows, so its argument is clamped to this floor. The weights of the
# clamped tokens are then set to zero, by a threshold just above exp(_EXP_FLOOR).
_EXP_FLOOR = -80.0
_MIN_WEIGHT = 2e-35


def sample_logits(logits: Tensor, params: SamplingParams) -> Draw:
    """Draw a token from each row of `logits` [N, V], which may be overwritten."""
    logits = logits.float()
    if padding := -logits.shape[1] % VOCAB_TILE:
        logits = F.pad(logits, (0, padding), value=-torch.inf)
    if kernels := c_kernels_for(logits, params.temperature, params.top_p):
        fields = kernels.sample(
            logits, params.temperature, params.top_p, params.seed, params.banned
        )
        return Draw(**fields)
    return _sample_in_pytorch(logits, params)


def _sample_in_pytorch(logits: Tensor, params: SamplingParams) -> Draw:
    if params.banned is not None:
        logits[:, params.banned] = -torch.inf
    tiled_logits = logits.unflatten(1, (-1, VOCAB_TILE))
    max_logit, best_tile = tiled_logits.amax(2).max(1)
    all_rows = torch.arange(len(logits), device=logits.device)
    best = tiled_logits[all_rows, best_tile].argmax(1).add_(best_tile, alpha=VOCAB_TILE)

    shifted = logits.sub_(max_logit[:, None])
    is_sampled = params.temperature >= MIN_TEMPERATURE
    weights = None
    if is_sampled.any():
        inverse_temperature = params.temperature.clamp(min=MIN_TEMPERATURE).reciprocal()
        weights = shifted * inverse_temperature[:, None]
        torch.threshold_(weights.clamp_(min=_EXP_FLOOR).exp_(), _MIN_WEIGHT, 0.0)

    # With Z = sum(exp(shifted)), the entropy is log Z - sum(exp(shifted) * shifted) / Z.
    exps = shifted.clamp_(min=_EXP_FLOOR).exp()
    exp_sum = exps.sum(1)
    log_exp_sum = exp_sum.log()
    entropy = log_exp_sum - exps.mul_(shifted).sum(1) / exp_sum

    token = best
    if weights is not None:
        scratch = exps.view_as(tiled_logits)  # Its values are no longer needed.
        token = _draw_with_top_p(weights.view_as(tiled_logits), scratch, best, is_sampled, params)
    return Draw(
        token=token,
        confidence=exp_sum.reciprocal(),
        entropy=entropy,
        log_normaliser=max_logit + log_exp_sum,
    )


def _draw_with_top_p(
    weights: Tensor, scratch: Tensor, best: Tensor, is_sampled: Tensor, params: SamplingParams
) -> Tensor:
    """Draw for each row of `weights` [N, vocab tiles, VOCAB_TILE]. A greedy row gets `best`."""
    seed = params.seed.cpu().numpy()
    token, total_weight = draw_tiled(weights, seed, attempt=0)

    def redraw(rows: Tensor, pivot: Tensor, attempt: int) -> tuple[Tensor, Tensor]:
        row_weights = weights if len(rows) == len(weights) else weights.index_select(0, rows)
        above = _keep_above(row_weights, pivot, out=scratch[: len(rows)])
        candidate, weight_above = draw_tiled(above, seed[rows.cpu().numpy()], attempt)
        return candidate, weight_above / total_weight[rows]

    return keep_in_nucleus(torch.where(is_sampled, token, best), best, params.top_p, redraw)


def draw_tiled(weights: Tensor, seed: np.ndarray, attempt: int) -> tuple[Tensor, Tensor]:
    """Draw a token for each row, in proportion to `weights` [N, vocab tiles, tile size].

    Return the tokens [N], and each row's total weight [N].
    """
    counters = np.arange(2) + 2 * attempt
    uniforms = torch.from_numpy(uniform(seed[:, None], counters)).to(weights.device)
    vocab_tile, total_weight = _inverse_cdf(weights.sum(2), uniforms[:, :1])
    all_rows = torch.arange(len(weights), device=weights.device)
    offset, _ = _inverse_cdf(weights[all_rows, vocab_tile], uniforms[:, 1:])
    return offset.add_(vocab_tile, alpha=weights.shape[2]), total_weight


def _inverse_cdf(weights: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Return where the running sum of `weights` [N, K] passes `fraction` [N, 1] of their total.

    The second result is that total.
    """
    cumulative = weights.cumsum(1, dtype=torch.float64)
    total = cumulative[:, -1:]
    index = torch.searchsorted(cumulative, fraction * total, right=True)
    return index[:, 0].clamp_(max=weights.shape[1] - 1), total[:, 0]


def _keep_above(weights: Tensor, pivot: Tensor, out: Tensor) -> Tensor:
    """Write `weights` to `out`, with zero for the token `pivot` [N] and all that rank below it."""
    all_rows = torch.arange(len(pivot), device=pivot.device)
    pivot_tile = pivot // VOCAB_TILE
    pivot_offset = pivot[:, None] % VOCAB_TILE
    pivot_tile_weights = weights[all_rows, pivot_tile]
    pivot_weight = pivot_tile_weights.gather(1, pivot_offset)
    just_below = pivot_weight.nextafter(torch.zeros_like(pivot_weight))

    def thresholds(count: int, pivot_index: Tensor) -> Tensor:
        """A token before the pivot wins a tie with it, so that token's threshold is lower."""
        is_before = torch.arange(count, device=pivot.device) < pivot_index
        return torch.where(is_before, just_below, pivot_weight)

    # One threshold serves a whole vocab tile, except in the pivot's, which is then done again.
    torch.gt(weights, thresholds(weights.shape[1], pivot_tile[:, None])[..., None], out=out)
    kept_in_pivot_tile = pivot_tile_weights > thresholds(VOCAB_TILE, pivot_offset)
    out[all_rows, pivot_tile] = kept_in_pivot_tile.to(out.dtype)
    return out.mul_(weights)
