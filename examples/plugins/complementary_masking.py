from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.extend import Loss, Noise, Targets, Term, register


def cross_entropy(logits: Tensor, targets: Targets) -> Tensor:
    return F.cross_entropy(logits, targets.token, reduction="none")


@register
@dataclass(frozen=True)
class ComplementaryMasking(Loss):
    """Each row is trained under a mask and under its complement, as in Fast-dLLM v2.

    So every token is masked exactly once, and its cross-entropy needs no weight for the noise
    level. This is for absorbing noise.
    """

    name = "complementary_masking"

    def choose_noise(self, noise: Noise) -> list[Noise]:
        # If the first draw masks a token with probability p, its complement does with 1 - p.
        probability = 1 - torch.exp(-noise.sigma)
        complement = replace(noise, is_hit=~noise.is_hit, sigma=-torch.log(probability))
        return [noise, complement]

    def terms(self, noisy: Term, clean: Term) -> dict[str, Term]:
        # The loss is the mean over the two draws, and a token is masked in only one of them.
        masked = replace(noisy, function=cross_entropy, weight=2.0)
        return {"masked_cross_entropy": masked, "next_token": clean}
