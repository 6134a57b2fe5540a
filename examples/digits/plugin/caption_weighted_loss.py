from dataclasses import dataclass

import torch
from torch import Tensor

from mercury.extend import Loss, Targets, option, register

CAPTION_POSITION = 1


@register
@dataclass(frozen=True)
class CaptionWeighted(Loss):
    """A caption is one token beside 64 pixels, so it is given more weight."""

    name = "caption_weighted"
    weight: float = option(8.0, "of the caption, relative to one pixel")

    def weigh(self, targets: Targets) -> Tensor:
        return torch.where(targets.position == CAPTION_POSITION, self.weight, 1.0)
