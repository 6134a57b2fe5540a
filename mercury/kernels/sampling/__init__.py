"""The fused sampling step: output head, confidence, entropy, temperature, top-p and the draw."""

import torch
from torch import Tensor

from mercury.kernels.dispatch import require_close, trusted
from mercury.kernels.matmul import linear
from mercury.kernels.native import unpacked
from mercury.kernels.sampling.contract import Draw, SamplingParams
from mercury.kernels.sampling.dense import sample_logits

__all__ = ["Draw", "SamplingParams", "sample_logits", "sample_tokens"]

_CPU_ROWS = 64  # whose logits are stored at a time


def sample_tokens(
    hidden: Tensor, head: Tensor, settings: SamplingParams, scale: Tensor | None = None
) -> Draw:
    """Draw a token for each of `hidden` [N, width] from the logits `hidden @ head.T`.

    An int8 `head` has a `scale` for each row.
    """
    device, variant = head.device, (head.dtype, head.shape)
    if scale is None and trusted("the sampling kernel", device, variant, lambda: _check(head)):
        from mercury.kernels.sampling.fused import sample_fused

        return sample_fused(hidden.to(head.dtype), unpacked(head), settings)
    if len(hidden) <= _CPU_ROWS or not hidden.is_cpu:
        return sample_logits(linear(hidden, head, scale), settings)
    chunks = (slice(start, start + _CPU_ROWS) for start in range(0, len(hidden), _CPU_ROWS))
    draws = [sample_tokens(hidden[rows], head, settings.rows(rows), scale) for rows in chunks]
    return Draw(*map(torch.cat, zip(*draws, strict=True)))


def _check(head: Tensor) -> None:
    from mercury.kernels.sampling.fused import sample_fused

    head = unpacked(head)
    rows = torch.arange(24, device=head.device)
    hidden = torch.randn(len(rows), head.shape[1], generator=torch.Generator().manual_seed(0))
    hidden = hidden.to(head.device) * (3 / head[:999].float().norm(dim=1).mean())
    settings = SamplingParams(rows % 3 * 0.5, 1 - rows % 2 * 0.3, rows, 0, 0.7)
    found = sample_fused(hidden := hidden.to(head.dtype), head, settings)
    logits = torch.cat([hidden.double() @ part.double().T for part in head.split(8192)], 1)
    wanted = sample_logits(logits, settings)
    for ours, theirs in zip(found[1:], wanted[1:], strict=True):
        require_close(ours, theirs, torch.float32)
    if (found.token != wanted.token).sum() > 2:  # rounding can move a draw across a border
        raise ArithmeticError("it draws other tokens than its reference")
