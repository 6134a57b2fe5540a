"""The sampling step: from hidden states to tokens, with each distribution's confidence and entropy.

It covers the output head, temperature, top-p and the draw.

    contract    the arguments, the result and the algorithm, which every back end shares
    dense       the step on stored logits, in C or in PyTorch
    fused       the step in Triton, fused with the head so that logits are never stored
    reference   the definition, with a sort in float64, against which the tests hold the others
"""

import torch
from torch import Tensor

from mercury.kernels.checks import require_close
from mercury.kernels.dispatch import trusted
from mercury.kernels.matmul import linear
from mercury.kernels.native import unpacked
from mercury.kernels.sampling.contract import Draw, SamplingParams
from mercury.kernels.sampling.dense import sample_logits

__all__ = ["Draw", "SamplingParams", "sample_logits", "sample_tokens"]

_CPU_CHUNK_ROWS = 64  # A CPU stores the logits of this many rows at a time.


def sample_tokens(
    hidden: Tensor, head: Tensor, params: SamplingParams, scale: Tensor | None = None
) -> Draw:
    """Draw a token for each row of `hidden` [N, width], from the logits `hidden @ head.T`.

    `head` is [V, width]. If it is quantised, it has a `scale` [V].
    """
    variant = (head.dtype, head.shape)
    if scale is None and trusted("the sampling kernel", head.device, variant, lambda: _check(head)):
        from mercury.kernels.sampling.fused import sample_fused

        return sample_fused(hidden.to(head.dtype), unpacked(head), params)
    if len(hidden) <= _CPU_CHUNK_ROWS or not hidden.is_cpu:
        return sample_logits(linear(hidden, head, scale), params)
    draws = []
    for start in range(0, len(hidden), _CPU_CHUNK_ROWS):
        rows = slice(start, start + _CPU_CHUNK_ROWS)
        draws.append(sample_tokens(hidden[rows], head, params.rows(rows), scale))
    return Draw.concatenate(draws)


def _check(head: Tensor) -> None:
    """Raise if the Triton kernel disagrees with `sample_logits` on this head."""
    from mercury.kernels.sampling.fused import sample_fused

    head = unpacked(head)
    rows = torch.arange(24, device=head.device)
    hidden = torch.randn(len(rows), head.shape[1], generator=torch.Generator().manual_seed(0))
    # The logits get a standard deviation of about 3, so that they are neither flat nor one-hot.
    typical_norm = head[:999].float().norm(dim=1).mean()
    hidden = (hidden.to(head.device) * (3 / typical_norm)).to(head.dtype)
    # The rows cover the temperatures 0, 0.5 and 1, each with and without top-p.
    params = SamplingParams(
        temperature=rows % 3 * 0.5, top_p=1 - rows % 2 * 0.3, seed=rows, banned=0, least_top_p=0.7
    )
    actual = sample_fused(hidden, head, params)
    # The head is cast in chunks, since a float64 copy of all of it could be gigabytes.
    logits = torch.cat([hidden.double() @ chunk.double().T for chunk in head.split(8192)], 1)
    expected = sample_logits(logits, params)
    require_close(actual.confidence, expected.confidence, torch.float32)
    require_close(actual.entropy, expected.entropy, torch.float32)
    require_close(actual.log_normaliser, expected.log_normaliser, torch.float32)
    # Rounding can move a draw from one token to the next, so two rows may differ.
    if (actual.token != expected.token).sum() > 2:
        raise ArithmeticError("it draws other tokens than its reference")
