"""Losses on the head's logits, a chunk of tokens at a time.

Logits are by far the largest activations of a small model. Each chunk's are made, differentiated at
once and dropped, so none is kept and none is made twice. The price is that every token's weight
must be known beforehand: only the weighted sum has a gradient.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mercury.kernels.dispatch import require_close, trusted

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}  # a GPU needs more to keep busy


class Term(NamedTuple):
    """`loss(logits, *known)` for N tokens. It and every tensor here are [N]."""

    loss: Callable[..., Tensor]
    weight: Tensor
    known: tuple[Tensor, ...]
    # `fused(logits, weight, *known)` gives the same, and leaves the weighted gradient in `logits`.
    fused: Callable[..., Tensor] | None = None
    kind: Hashable = None  # what tells one `fused` from another


def head_loss(hidden: Tensor, head: Tensor, terms: Sequence[Term]) -> tuple[Tensor, list[Tensor]]:
    """The weighted sum, and each term's losses. The terms' tokens lie end to end in `hidden`."""
    wanted = (torch.is_grad_enabled() and x.requires_grad for x in (hidden, head))
    total, *losses = _HeadLoss.apply(hidden, head, terms, *wanted)
    return total, losses


def _differentiated(term: Term, logits: Tensor, wanted: bool) -> tuple[Tensor, Tensor | None]:
    variant = term.kind, logits.dtype, logits.shape[1]
    # A float16 gradient would underflow, and a float64 one is for checking others against.
    usable = len(logits) and logits.dtype in (torch.float32, torch.bfloat16)
    if term.fused and usable:  # noqa: SIM102
        if trusted("the loss kernel", logits.device, variant, lambda: _check(term, logits)):
            return term.fused(logits, term.weight, *term.known), logits if wanted else None
    return _by_autograd(term, logits, wanted)


def _by_autograd(term: Term, logits: Tensor, wanted: bool) -> tuple[Tensor, Tensor | None]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    with torch.set_grad_enabled(wanted):
        loss = term.loss(wide.requires_grad_(wanted), *term.known)
    if not wanted:
        return loss, None
    (grad,) = torch.autograd.grad(loss, wide, term.weight.to(loss.dtype))
    return loss.detach(), grad.to(logits.dtype)


@torch.inference_mode(False)
def _check(term: Term, logits: Tensor) -> None:
    """On the first tokens that it is given, with logits far from flat."""
    assert term.fused is not None
    weight, *known = (x[:16].clone() for x in (term.weight, *term.known))
    own = torch.randn(len(weight), logits.shape[1], generator=torch.Generator().manual_seed(0))
    own, few = (2 * own).to(logits), term._replace(weight=weight, known=tuple(known))
    loss, grad = _by_autograd(few, own.clone(), True)
    assert grad is not None
    require_close(term.fused(own, weight, *known), loss, torch.float32)
    require_close(own, grad, logits.dtype)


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
                chunk = term._replace(weight=weight, known=tuple(known))
                loss, grad = _differentiated(chunk, hidden[rows] @ head.T, of_hidden or of_head)
                pieces.append(loss.double())
                if grad is None:
                    continue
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
