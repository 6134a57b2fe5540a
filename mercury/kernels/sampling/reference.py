"""The definition of the sampling step, with a sort in float64. Tests hold every back end to it."""

import torch
from torch import Tensor

from mercury.kernels.sampling.contract import MIN_TEMPERATURE, Draw, SamplingParams


def reference(logits: Tensor, params: SamplingParams) -> tuple[Draw, Tensor]:
    """Return the greedy draw from `logits` [N, V], and the distribution [N, V] of a sampled one."""
    logits = logits.to(torch.float64, copy=True)
    if params.banned is not None:
        logits[:, params.banned] = -torch.inf
    probs = logits.softmax(1)
    greedy = Draw(
        token=logits.argmax(1),
        confidence=probs.amax(1),
        entropy=torch.special.entr(probs).sum(1),
        log_normaliser=logits.logsumexp(1),
    )

    temperature = params.temperature[:, None].double()
    top_p = params.top_p[:, None].double()
    tempered = (logits / temperature.clamp(min=MIN_TEMPERATURE)).softmax(1)
    ranked, order = tempered.sort(dim=1, descending=True, stable=True)
    mass_above = ranked.cumsum(1) - ranked
    dropped = ((mass_above >= top_p) & (top_p < 1)) | (temperature < MIN_TEMPERATURE)
    dropped[:, 0] = False  # The likeliest token is always kept.
    nucleus = tempered.scatter(1, order, ranked.masked_fill(dropped, 0.0))
    return greedy, nucleus / nucleus.sum(1, keepdim=True)
