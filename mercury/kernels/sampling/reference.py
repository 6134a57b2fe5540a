"""The sampling step as its definition: float64, with a sort. Tests hold the others to it."""

import torch
from torch import Tensor

from mercury.kernels.sampling.contract import MIN_TEMPERATURE, Draw, SamplingParams


def reference(logits: Tensor, settings: SamplingParams) -> tuple[Draw, Tensor]:
    """The greedy draw, and the [N, V] distribution that a sampled token must follow."""
    logits = logits.to(torch.float64, copy=True)
    if settings.banned is not None:
        logits[:, settings.banned] = -torch.inf
    raw = logits.softmax(1)
    greedy = Draw(
        logits.argmax(1), raw.amax(1), torch.special.entr(raw).sum(1), logits.logsumexp(1)
    )

    temperature = settings.temperature[:, None].double()
    tempered = (logits / temperature.clamp(min=MIN_TEMPERATURE)).softmax(1)
    ranked, order = tempered.sort(dim=1, descending=True, stable=True)
    top_p = settings.top_p[:, None].double()
    outside = (ranked.cumsum(1) - ranked >= top_p) & (top_p < 1) | (temperature < MIN_TEMPERATURE)
    outside[:, 0] = False
    kept = tempered.scatter(1, order, ranked * ~outside)
    return greedy, kept / kept.sum(1, keepdim=True)
