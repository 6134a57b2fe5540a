"""Losses on the head's logits, a chunk of tokens at a time.

Logits are by far the largest activations of a small model. Each chunk's are made, differentiated at
once and dropped, so none is kept and none is made twice. The price is that every token's weight
must be known beforehand: only the weighted sum has a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}  # a GPU needs more to keep busy


class Term(NamedTuple):
    """`loss(logits, *known)` for N tokens. It and every tensor here are [N]."""

    loss: Callable[..., Tensor]
    weight: Tensor
    known: tuple[Tensor, ...]


def head_loss(hidden: Tensor, head: Tensor, terms: Sequence[Term]) -> tuple[Tensor, list[Tensor]]:
    """The weighted sum, and each term's losses. The terms' tokens lie end to end in `hidden`."""
    wanted = (torch.is_grad_enabled() and x.requires_grad for x in (hidden, head))
    total, *losses = _HeadLoss.apply(hidden, head, terms, *wanted)
    return total, losses


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        terms: Sequence[Term],
        of_hidden: bool,
        of_head: bool,
    ) -> tuple[Tensor, ...]:
        grad_hidden = torch.empty_like(hidden) if of_hidden else None
        grad_head = torch.zeros_like(head) if of_head else None
        if torch.is_autocast_enabled(kind := hidden.device.type):
            hidden, head = (x.to(torch.get_autocast_dtype(kind)) for x in (hidden, head))
        size, first, losses = max(CHUNK_LOGITS[kind] // len(head), 1), 0, []
        for term in terms:
            pieces = []
            for weight, *known in zip(*(x.split(size) for x in (term.weight, *term.known))):  # noqa: B905
                rows = slice(first, first := first + len(weight))
                logits = (hidden[rows] @ head.T).to(torch.promote_types(head.dtype, torch.float32))
                with torch.set_grad_enabled(of_hidden or of_head):
                    loss = term.loss(logits.requires_grad_(of_hidden or of_head), *known)
                pieces.append(loss.detach().double())
                if not loss.requires_grad:
                    continue
                grad = torch.autograd.grad(loss, logits, weight.to(loss.dtype))[0].to(head.dtype)
                if grad_hidden is not None:
                    grad_hidden[rows] = grad @ head
                if grad_head is not None and grad_head.dtype == grad.dtype:
                    grad_head.addmm_(grad.T, hidden[rows])
                elif grad_head is not None:
                    grad_head += grad.T @ hidden[rows]
            losses.append(torch.cat(pieces))
        ctx.grads = grad_hidden, grad_head
        ctx.mark_non_differentiable(*losses)
        sums = [(term.weight * loss).sum() for term, loss in zip(terms, losses, strict=True)]
        return torch.stack(sums).sum(), *losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # scaled in place, so they serve once
        return *(None if grad is None else grad.mul_(scale) for grad in grads), None, None, None
