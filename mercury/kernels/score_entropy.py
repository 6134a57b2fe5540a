"""Score entropy and its gradient in Triton, for absorbing noise and for uniform noise.

One program takes one row of logits, a vocab tile at a time, and overwrites the row with its
gradient. So no other tensor of the vocabulary's size is made. `head_loss.py` does the matmuls
before and after these kernels. `diffusion/processes.py` defines the losses, and adds their terms
that do not depend on the logits.

With `FREE_SCORES`, the logits are log-scores of any scale. Otherwise they give a distribution.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

VOCAB_TILE = 2048
WARPS = 8

_NO_TOKEN = -1  # The kernels ban this id if no token is banned.
_LOWEST = tl.constexpr(-1e30)  # This stands for -inf, whose differences would be NaN.
_EXP_LIMIT = tl.constexpr(30.0)  # It must equal the limit in `diffusion/processes.py`.


@triton.jit
def _load_logits(
    row: tl.tensor, ids: tl.tensor, banned: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """Return the logits of `ids` in float32, with `_LOWEST` for `banned` and past the end."""
    allowed = (ids < VOCAB) & (ids != banned)
    return tl.where(allowed, tl.load(row + ids, ids < VOCAB, 0.0).to(tl.float32), _LOWEST)


@triton.jit
def _logsumexp(
    row: tl.tensor, banned: tl.tensor, VOCAB: tl.constexpr, VOCAB_TILE: tl.constexpr
) -> tl.tensor:
    """Return the logsumexp of a row. Each lane keeps a running maximum and a sum scaled to it."""
    lane_max, lane_sum = (
        tl.full((VOCAB_TILE,), _LOWEST, tl.float32),
        tl.zeros((VOCAB_TILE,), tl.float32),
    )
    for start in range(0, VOCAB, VOCAB_TILE):
        logits = _load_logits(row, start + tl.arange(0, VOCAB_TILE), banned, VOCAB)
        new_max = tl.maximum(lane_max, logits)
        lane_max, lane_sum = (
            new_max,
            lane_sum * tl.exp(lane_max - new_max) + tl.exp(logits - new_max),
        )
    row_max = tl.max(lane_max, 0)
    return row_max + tl.log(tl.sum(lane_sum * tl.exp(lane_max - row_max), 0))


@triton.jit
def _safe_exp(x: tl.tensor) -> tl.tensor:
    """Return exp(x), continued along its tangent beyond `_EXP_LIMIT`, and its derivative."""
    slope = tl.exp(tl.minimum(x, _EXP_LIMIT))
    return slope * (1 + tl.maximum(x - _EXP_LIMIT, 0.0)), slope


@triton.jit(do_not_specialize=["banned"])
def masked_kernel(
    logits: tl.tensor,  # [N, VOCAB], overwritten with the gradient
    targets: tl.tensor,  # [N]
    weights: tl.tensor,  # [N]
    losses: tl.tensor,  # [N], written
    banned: tl.int32,
    FREE_SCORES: tl.constexpr,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,  # from one row of logits to the next
    VOCAB_TILE: tl.constexpr,
) -> None:
    """Compute one row of `masked_entropy`. The grid is [N]."""
    index = tl.program_id(0).to(tl.int64)
    row, target, weight = (
        logits + index * STRIDE,
        tl.load(targets + index),
        tl.load(weights + index),
    )
    log_normaliser = _logsumexp(row, banned, VOCAB, VOCAB_TILE)
    # `grad_normaliser` is the derivative of the loss with respect to `log_normaliser`.
    loss, grad_normaliser = log_normaliser - tl.load(row + target).to(tl.float32), 1.0
    if FREE_SCORES:
        log_scale = log_normaliser - tl.log(tl.full((), VOCAB - 1, tl.float32))
        scale, grad_normaliser = _safe_exp(log_scale)
        loss += scale - 1 - log_scale
    tl.store(losses + index, loss)
    tl.debug_barrier()  # Every thread must read the target's logit before one overwrites it.
    for start in range(0, VOCAB, VOCAB_TILE):
        ids = start + tl.arange(0, VOCAB_TILE)
        probs = tl.exp(_load_logits(row, ids, banned, VOCAB) - log_normaliser)
        grad = weight * (grad_normaliser * probs - tl.where(ids == target, 1.0, 0.0))
        tl.store(row + ids, grad.to(logits.dtype.element_ty), ids < VOCAB)


@triton.jit
def uniform_kernel(
    logits: tl.tensor,  # [N, VOCAB], overwritten with the gradient
    tokens: tl.tensor,  # [N, 2]
    factors: tl.tensor,  # [N, 4]
    losses: tl.tensor,  # [N], written
    FREE_SCORES: tl.constexpr,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,  # from one row of logits to the next
    VOCAB_TILE: tl.constexpr,
) -> None:
    """Compute one row of `uniform_entropy`, which describes the arguments. The grid is [N]."""
    index = tl.program_id(0).to(tl.int64)
    row, row_factors = logits + index * STRIDE, factors + 4 * index
    noisy, clean = tl.load(tokens + 2 * index), tl.load(tokens + 2 * index + 1)
    weight, floor, ratio, excess = (
        tl.load(row_factors),
        tl.load(row_factors + 1),
        tl.load(row_factors + 2),
        tl.load(row_factors + 3),
    )
    if not FREE_SCORES:
        log_normaliser = _logsumexp(row, -1, VOCAB, VOCAB_TILE)
        noisy_prob = tl.exp(tl.load(row + noisy).to(tl.float32) - log_normaliser)
    # With g_y as the derivative of the loss with respect to the probability p_y, the derivative
    # with respect to the logit is p_y (g_y - grad_mean), where grad_mean is the sum of p_y g_y.
    # That needs sums over the whole row. So the first sweep sums, and the second writes.
    loss, grad_sum = tl.zeros((VOCAB_TILE,), tl.float32), tl.zeros((VOCAB_TILE,), tl.float32)
    others_mean, grad_mean, grad_noisy_prob = tl.zeros((VOCAB_TILE,), tl.float32), 0.0, 0.0
    for sweep in tl.static_range(2):
        for start in range(0, VOCAB, VOCAB_TILE):
            ids = start + tl.arange(0, VOCAB_TILE)
            log_score, is_other = _load_logits(row, ids, -1, VOCAB), (ids < VOCAB) & (ids != noisy)
            if not FREE_SCORES:
                probs = tl.exp(log_score - log_normaliser)
                log_score = tl.log((probs + floor) / (noisy_prob + floor))
            log_score = tl.where(is_other, log_score, 0.0)
            score, slope = _safe_exp(log_score)
            true_ratio = ratio + tl.where(ids == clean, excess, 0.0)
            # This is the derivative with respect to the log-score, which free logits are.
            grad = tl.where(is_other, slope - true_ratio, 0.0)
            if sweep == 0:
                loss += tl.where(is_other, score - true_ratio * log_score, 0.0)
                if not FREE_SCORES:
                    grad_sum += grad
                    others_mean += grad * probs / (probs + floor)
            else:
                if not FREE_SCORES:
                    grad = probs * (
                        tl.where(is_other, grad / (probs + floor), grad_noisy_prob) - grad_mean
                    )
                tl.store(row + ids, (weight * grad).to(logits.dtype.element_ty), ids < VOCAB)
        if sweep == 0:
            if not FREE_SCORES:
                # The noisy token's probability is in the denominator of every score.
                grad_noisy_prob = -tl.sum(grad_sum, 0) / (noisy_prob + floor)
                grad_mean = tl.sum(others_mean, 0) + noisy_prob * grad_noisy_prob
            tl.debug_barrier()  # Every thread must finish reading before one starts to write.
    tl.store(losses + index, tl.sum(loss, 0))


def masked_entropy(
    logits: Tensor, weight: Tensor, target: Tensor, banned: int | None, free_scores: bool
) -> Tensor:
    """Return each row's cross-entropy [N] against `target` [N], with no probability on `banned`.

    With `free_scores`, the loss also has Z - 1 - log Z, where Z = sum(exp(logits)) / (V - 1).
    `logits` [N, V] are overwritten with the gradient of `sum(weight * losses)`.
    """
    losses = torch.empty(len(logits), device=logits.device)
    with torch.cuda.device_of(logits):
        masked_kernel[(len(logits),)](
            logits=logits,
            targets=target.contiguous(),
            weights=weight.float().contiguous(),
            losses=losses,
            banned=_NO_TOKEN if banned is None else banned,
            FREE_SCORES=free_scores,
            VOCAB=logits.shape[1],
            STRIDE=logits.stride(0),
            VOCAB_TILE=VOCAB_TILE,
            num_warps=WARPS,
        )
    return losses


def uniform_entropy(logits: Tensor, tokens: Tensor, factors: Tensor, free_scores: bool) -> Tensor:
    """Return each row's sum [N] of `s_y - a_y log s_y` over every token y but the noisy one.

    With `free_scores`, the score s_y is exp(logits[y]). Otherwise it is
    (p_y + floor) / (p_noisy + floor), where p = softmax(logits). The true ratio a_y is `ratio`,
    plus `excess` at the clean token.

    Args:
        logits: [N, V]. They are overwritten with the gradient of `sum(weight * losses)`.
        tokens: [N, 2]. Each row's noisy token and its clean token.
        factors: [N, 4]. Each row's weight, floor, ratio and excess.
    """
    losses = torch.empty(len(logits), device=logits.device)
    with torch.cuda.device_of(logits):
        uniform_kernel[(len(logits),)](
            logits=logits,
            tokens=tokens,
            factors=factors.float(),
            losses=losses,
            FREE_SCORES=free_scores,
            VOCAB=logits.shape[1],
            STRIDE=logits.stride(0),
            VOCAB_TILE=VOCAB_TILE,
            num_warps=WARPS,
        )
    return losses
