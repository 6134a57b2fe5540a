"""The fused sampling step: output head, confidence, entropy, temperature, top-p and the draw."""

import functools
import importlib.util

from torch import Tensor

from mercury.kernels.sampling.contract import Draw, Settings
from mercury.kernels.sampling.dense import sample_logits

__all__ = ["Draw", "Settings", "sample_logits", "sample_tokens"]


def sample_tokens(hidden: Tensor, head: Tensor, settings: Settings) -> Draw:
    """Draw a token for each of `hidden` [N, width] from the logits `hidden @ head.T`."""
    if hidden.is_cuda and _has_triton():
        from mercury.kernels.sampling.fused import sample_fused

        return sample_fused(hidden, head, settings)
    return sample_logits(hidden @ head.T, settings)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
