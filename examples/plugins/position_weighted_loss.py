from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from mercury.extend import Loss, Targets, Term, option, register


@register
@dataclass(frozen=True)
class PositionWeighted(Loss):
    """Early positions in a block count for more, since a draft is wasted after its first error."""

    name = "position_weighted"
    decay: float = option(0.9, "the weight of a position, relative to the one before it")

    def weigh(self, targets: Targets) -> Tensor:
        return self.decay ** (targets.position - targets.block_start)

    def metrics(self, terms: Mapping[str, Term], losses: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # This is logged as train/mean_weight.
        return {"mean_weight": self.weigh(terms["score_entropy"].targets)}
