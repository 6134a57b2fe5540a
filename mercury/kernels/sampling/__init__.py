"""The sampling step: from hidden states to tokens, with each distribution's confidence and entropy.

It covers the output head, temperature, top-p and the draw.

    contract    the arguments, the result and the algorithm, which every back end shares
    dense       the step on stored logits, in C or in PyTorch
    fused       the step in Triton, fused with the head so that logits are never stored
    processors  the bias, the penalties, top-k and min-p, on stored logits
    reference   the definition, with a sort in float64, against which the tests hold the others
"""

import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from mercury.kernels.checks import is_faster, require_close
from mercury.kernels.dispatch import trusted
from mercury.kernels.matmul import linear
from mercury.kernels.native import unpacked
from mercury.kernels.sampling.contract import Draw, SamplingParams
from mercury.kernels.sampling.dense import sample_logits

__all__ = ["Draw", "SamplingParams", "sample_logits", "sample_tokens"]

_CHUNK_ROWS = {"cpu": 64, "cuda": 1024}  # A device stores the logits of this many rows at a time.
# Up to this many rows, reading the head takes most of the time, and the fused kernel is used.
_FEW_ROWS = 64
# For more rows, whether it was faster than stored logits, by the head and the kind of batch.
_FUSED_IS_FASTER: dict[Hashable, bool] = {}


def sample_tokens(
    hidden: Tensor, head: Tensor, params: SamplingParams, scale: Tensor | None = None
) -> Draw:
    """Draw a token for each row of `hidden` [N, width], from the logits `hidden @ head.T`.

    `head` is [V, width]. If it is quantised, it has a `scale` [V].
    """
    variant = (head.dtype, head.shape)
    if scale is None and trusted("the sampling kernel", head.device, variant, lambda: _check(head)):
        from mercury.kernels.sampling.fused import sample_fused

        hidden, head = hidden.to(head.dtype), unpacked(head)
        fused = functools.partial(sample_fused, hidden, head, params)
        if len(hidden) <= _FEW_ROWS or not hidden.is_cuda:
            return fused()
        # Both ways have float32 logits, so the draws do not depend on which one wins.
        stored = functools.partial(_sample_stored, hidden, params, _float32_logits(head))
        kind = head.device, variant, len(hidden).bit_length(), params.least_top_p < 1
        if kind not in _FUSED_IS_FASTER:
            _FUSED_IS_FASTER[kind] = is_faster(fused, stored, head.device)
        return fused() if _FUSED_IS_FASTER[kind] else stored()
    return _sample_stored(hidden, params, lambda rows: linear(rows, head, scale))


def _sample_stored(
    hidden: Tensor, params: SamplingParams, logits_of: Callable[[Tensor], Tensor]
) -> Draw:
    size = _CHUNK_ROWS[hidden.device.type]
    if len(hidden) <= size:
        return sample_logits(logits_of(hidden), params)
    chunks = (slice(start, start + size) for start in range(0, len(hidden), size))
    return Draw.concatenate([sample_logits(logits_of(hidden[x]), params.rows(x)) for x in chunks])


def _float32_logits(head: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a product by `head` on a GPU, whose sums are not rounded to the head's dtype."""
    if head.dtype == torch.float32:
        return lambda hidden: hidden @ head.T
    return lambda hidden: torch.mm(hidden, head.T, out_dtype=torch.float32)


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
