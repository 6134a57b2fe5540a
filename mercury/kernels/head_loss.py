"""Losses on the head's logits, computed for a chunk of tokens at a time.

Logits are by far the largest activations of a small model. Each chunk's logits are computed,
differentiated at once and dropped, so none is kept and none is computed twice. The price is that
every token's weight must be known beforehand, because only the weighted sum has a gradient.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.kernels.checks import require_close
from mercury.kernels.dispatch import trusted

# This is the number of logits in a chunk, by device. A GPU needs more to keep it busy.
CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}
# The head is padded to a multiple of this many tokens. cuBLAS's fast kernels need aligned rows.
VOCAB_MULTIPLE = {"cpu": 1, "cuda": 64}
_NUM_CHECKED_TOKENS = 16


class HeadTerm(NamedTuple):
    """A weighted loss on the logits [N, vocabulary] of N tokens."""

    loss: Callable[..., Tensor]  # `loss(logits, *inputs)` returns [N]
    weight: Tensor  # [N]
    inputs: tuple[Tensor, ...]  # each has a row for each token, and is cut up with the logits
    # `fused(logits, weight, *inputs)` is a kernel that returns the same as `loss`, and overwrites
    # `logits` with the weighted gradient. The rows of `logits` may have gaps between them.
    fused: Callable[..., Tensor] | None = None
    fused_variant: Hashable = None  # Each variant of the kernel is checked once.

    def chunks(self, size: int) -> Iterator["HeadTerm"]:
        """Yield the same term for `size` tokens at a time. An empty term yields one empty chunk."""
        for start in range(0, max(len(self.weight), 1), size):
            tokens = slice(start, start + size)
            inputs = tuple(values[tokens] for values in self.inputs)
            yield self._replace(weight=self.weight[tokens], inputs=inputs)


def head_loss(
    hidden: Tensor, head: Tensor, terms: Sequence[HeadTerm]
) -> tuple[Tensor, list[Tensor]]:
    """Return the weighted sum of `terms`, and each term's losses, in float64.

    The logits are `hidden @ head.T`, and the rows of `hidden` [N, width] belong to the terms in
    turn. Only the sum has a gradient.
    """
    needs_hidden_grad = torch.is_grad_enabled() and hidden.requires_grad
    needs_head_grad = torch.is_grad_enabled() and head.requires_grad
    total, *losses = _HeadLoss.apply(hidden, head, terms, needs_hidden_grad, needs_head_grad)
    return total, losses


class _HeadLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, so that the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        terms: Sequence[HeadTerm],
        needs_hidden_grad: bool,
        needs_head_grad: bool,
    ) -> tuple[Tensor, ...]:
        device_type, vocab_size = hidden.device.type, len(head)
        if padding := -vocab_size % VOCAB_MULTIPLE[device_type]:
            head = F.pad(head, (0, 0, 0, padding))
        grad_hidden = torch.empty_like(hidden) if needs_hidden_grad else None
        grad_head = torch.zeros_like(head) if needs_head_grad else None
        needs_grad = needs_hidden_grad or needs_head_grad
        if torch.is_autocast_enabled(device_type):
            hidden = hidden.to(torch.get_autocast_dtype(device_type))
            head = head.to(hidden.dtype)
        chunk_size = max(CHUNK_LOGITS[device_type] // len(head), 1)
        start = 0
        losses = []
        for term in terms:
            chunk_losses = []
            for chunk in term.chunks(chunk_size):
                rows = slice(start, start + len(chunk.weight))
                start = rows.stop
                # The logits become their gradient. Those of the padding are zero, and stay so.
                grad = hidden[rows] @ head.T
                loss = _loss_and_grad(chunk, grad[:, :vocab_size], needs_grad)
                chunk_losses.append(loss.double())
                if grad_hidden is not None:
                    grad_hidden[rows] = grad @ head
                if grad_head is not None and grad_head.dtype == grad.dtype:
                    grad_head.addmm_(grad.T, hidden[rows])
                elif grad_head is not None:
                    grad_head += grad.T @ hidden[rows]
            losses.append(torch.cat(chunk_losses))
        ctx.grads = grad_hidden, None if grad_head is None else grad_head[:vocab_size]
        ctx.mark_non_differentiable(*losses)
        sums = [(term.weight * loss).sum() for term, loss in zip(terms, losses, strict=True)]
        return torch.stack(sums).sum(), *losses

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # The gradients are scaled in place, so they can be used only once.
        scaled = [None if grad is None else grad.mul_(grad_total) for grad in ctx.grads]
        ctx.grads = None
        return *scaled, None, None, None


def _loss_and_grad(term: HeadTerm, logits: Tensor, needs_grad: bool) -> Tensor:
    """Return the losses. With `needs_grad`, `logits` become the gradient of their weighted sum."""
    if term.fused is not None and _can_fuse(term, logits):
        return term.fused(logits, term.weight, *term.inputs)
    loss, grad = _by_autograd(term, logits, needs_grad)
    if grad is not None:
        loss = loss.clone()  # A plugin's loss may be a view of the logits.
        logits.copy_(grad)
    return loss


def _can_fuse(term: HeadTerm, logits: Tensor) -> bool:
    # A float16 gradient would underflow, and float64 is for checking the others against.
    if len(logits) == 0 or logits.dtype not in (torch.float32, torch.bfloat16):
        return False
    variant = term.fused_variant, logits.dtype, logits.shape[1]
    return trusted("the loss kernel", logits.device, variant, lambda: _check_kernel(term, logits))


def _by_autograd(term: HeadTerm, logits: Tensor, needs_grad: bool) -> tuple[Tensor, Tensor | None]:
    widened = logits.detach().to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
    with torch.set_grad_enabled(needs_grad):
        loss = term.loss(widened.requires_grad_(needs_grad), *term.inputs)
    if not needs_grad:
        return loss, None
    if not loss.requires_grad:  # A term such as accuracy is there only to be logged.
        return loss, torch.zeros_like(logits)
    (grad,) = torch.autograd.grad(loss, widened, term.weight.to(loss.dtype))
    return loss.detach(), grad.to(logits.dtype)


@torch.inference_mode(False)
def _check_kernel(term: HeadTerm, like: Tensor) -> None:
    """Compare the kernel with autograd on the term's first tokens, under logits far from flat."""
    assert term.fused is not None
    weight = term.weight[:_NUM_CHECKED_TOKENS].clone()
    inputs = tuple(values[:_NUM_CHECKED_TOKENS].clone() for values in term.inputs)
    generator = torch.Generator().manual_seed(0)
    logits = (2 * torch.randn(len(weight), like.stride(0), generator=generator)).to(like)
    logits = logits[:, : like.shape[1]]
    loss, grad = _by_autograd(term._replace(weight=weight, inputs=inputs), logits.clone(), True)
    assert grad is not None
    require_close(term.fused(logits, weight, *inputs), loss, torch.float32)
    require_close(logits, grad, like.dtype)
