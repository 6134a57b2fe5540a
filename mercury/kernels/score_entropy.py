"""Score entropy and its gradient in Triton, for both kinds of noise.

A program takes one row of logits and overwrites it with the gradient, so nothing else of the
vocabulary's size exists. `head_loss` does the products around it with PyTorch's own kernels, and
`diffusion/processes.py` has the definitions, which add the terms that hold no logit.

Checked under Triton's interpreter and compiled for sm_80 and sm_90. It has never run on a GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

SPAN, WARPS = 2048, 8
_LOWEST, _EXP_LIMIT = tl.constexpr(-1e30), tl.constexpr(30.0)


@triton.jit
def _load(row: tl.tensor, ids: tl.tensor, banned: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    real = (ids < VOCAB) & (ids != banned)
    return tl.where(real, tl.load(row + ids, ids < VOCAB, 0.0).to(tl.float32), _LOWEST)


@triton.jit
def _log_normaliser(
    row: tl.tensor, banned: tl.tensor, VOCAB: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    top, total = tl.full((SPAN,), _LOWEST, tl.float32), tl.zeros((SPAN,), tl.float32)
    for start in range(0, VOCAB, SPAN):
        logits = _load(row, start + tl.arange(0, SPAN), banned, VOCAB)
        higher = tl.maximum(top, logits)
        top, total = higher, total * tl.exp(top - higher) + tl.exp(logits - higher)
    highest = tl.max(top, 0)
    return highest + tl.log(tl.sum(total * tl.exp(top - highest), 0))


@triton.jit
def _tame_exp(x: tl.tensor) -> tl.tensor:
    """The value and the slope."""
    slope = tl.exp(tl.minimum(x, _EXP_LIMIT))
    return slope * (1 + tl.maximum(x - _EXP_LIMIT, 0.0)), slope


@triton.jit(do_not_specialize=["banned"])
def masked_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    banned: tl.int32,
    FREE: tl.constexpr,
    VOCAB: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, target, weight = logits + index * VOCAB, tl.load(targets + index), tl.load(weights + index)
    normaliser = _log_normaliser(row, banned, VOCAB, SPAN)
    loss, pull = normaliser - tl.load(row + target).to(tl.float32), 1.0
    if FREE:
        log_scale = normaliser - tl.log(tl.full((), VOCAB - 1, tl.float32))
        scale, pull = _tame_exp(log_scale)
        loss += scale - 1 - log_scale
    tl.store(losses + index, loss)
    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    for start in range(0, VOCAB, SPAN):
        ids = start + tl.arange(0, SPAN)
        chance = tl.exp(_load(row, ids, banned, VOCAB) - normaliser)
        grad = weight * (pull * chance - tl.where(ids == target, 1.0, 0.0))
        tl.store(row + ids, grad.to(logits.dtype.element_ty), ids < VOCAB)


@triton.jit
def uniform_kernel(
    logits: tl.tensor,
    tokens: tl.tensor,  # [rows, 2]: the noisy one and the clean one
    factors: tl.tensor,  # [rows, 4]: see `uniform_entropy`
    losses: tl.tensor,
    FREE: tl.constexpr,
    VOCAB: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, own = logits + index * VOCAB, factors + 4 * index
    noisy, clean = tl.load(tokens + 2 * index), tl.load(tokens + 2 * index + 1)
    weight, floor, ratio, excess = (
        tl.load(own),
        tl.load(own + 1),
        tl.load(own + 2),
        tl.load(own + 3),
    )
    if not FREE:
        normaliser = _log_normaliser(row, -1, VOCAB, SPAN)
        chance_here = tl.exp(tl.load(row + noisy).to(tl.float32) - normaliser)
    loss, pulls = tl.zeros((SPAN,), tl.float32), tl.zeros((SPAN,), tl.float32)
    through, shift, pull_here = tl.zeros((SPAN,), tl.float32), 0.0, 0.0
    # The softmax's gradient needs sums over the whole row, so the second sweep is the one to write.
    for sweep in tl.static_range(2):
        for start in range(0, VOCAB, SPAN):
            ids = start + tl.arange(0, SPAN)
            log_score, other = _load(row, ids, -1, VOCAB), (ids < VOCAB) & (ids != noisy)
            if not FREE:
                chance = tl.exp(log_score - normaliser)
                log_score = tl.log((chance + floor) / (chance_here + floor))
            log_score = tl.where(other, log_score, 0.0)
            score, slope = _tame_exp(log_score)
            true = ratio + tl.where(ids == clean, excess, 0.0)
            pull = tl.where(other, slope - true, 0.0)  # by the log-score
            if sweep == 0:
                loss += tl.where(other, score - true * log_score, 0.0)
                if not FREE:
                    pulls += pull
                    through += pull * chance / (chance + floor)
            else:
                if not FREE:
                    pull = chance * (tl.where(other, pull / (chance + floor), pull_here) - shift)
                tl.store(row + ids, (weight * pull).to(logits.dtype.element_ty), ids < VOCAB)
        if sweep == 0:
            if not FREE:
                pull_here = -tl.sum(pulls, 0) / (chance_here + floor)
                shift = tl.sum(through, 0) + chance_here * pull_here
            tl.debug_barrier()
    tl.store(losses + index, tl.sum(loss, 0))


def masked_entropy(
    logits: Tensor, weight: Tensor, target: Tensor, banned: int | None, free: bool
) -> Tensor:
    """Cross-entropy, plus Z - 1 - log Z if the scale is `free`.

    `logits` [N, V] become the gradient of the losses' sum, weighted by `weight`.
    """
    losses = torch.empty(len(logits), device=logits.device)
    with torch.cuda.device_of(logits):
        masked_kernel[len(logits),](
            *(logits, target.contiguous(), weight.float().contiguous(), losses),
            *(-1 if banned is None else banned, free, logits.shape[1], SPAN),
            num_warps=WARPS,
        )
    return losses


def uniform_entropy(logits: Tensor, tokens: Tensor, factors: Tensor, free: bool) -> Tensor:
    """The sum of s - a log s over all tokens but the noisy one. `logits` become its gradient.

    A row of `factors` is its weight, the noise's floor under a probability, the true ratio a, and
    how much more than that the clean token has.
    """
    losses = torch.empty(len(logits), device=logits.device)
    with torch.cuda.device_of(logits):
        uniform_kernel[len(logits),](
            logits, tokens, factors.float(), losses, free, logits.shape[1], SPAN, num_warps=WARPS
        )
    return losses
