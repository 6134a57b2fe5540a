"""What speculative decoding learns about one loaded model, which all of its engines share."""

import dataclasses
from collections.abc import Hashable

from mercury.engine.drafting.costs import CostCurve
from mercury.engine.drafting.lookup import SuffixIndex
from mercury.engine.drafting.mixture import Calibration
from mercury.model.transformer import Transformer


@dataclasses.dataclass
class TreeAverages:
    """The running averages of the trees that were drafted in one way."""

    rows: float = 0.0
    accepted: float = 0.0  # as expected from the survivals
    count: int = 1  # The initial values count as one tree.

    def add(self, rows: int, accepted: float, window: int) -> None:
        """Average in one more tree. Those before the last `window` fade."""
        self.count += 1
        rate = 1 / min(self.count, window)
        self.rows += rate * (rows - self.rows)
        self.accepted += rate * (accepted - self.accepted)


@dataclasses.dataclass
class DraftingState:
    """The draft model, if there is one, and statistics. Only `shared_text` holds any text."""

    draft_model: Transformer | None = None
    calibration: Calibration = dataclasses.field(default_factory=Calibration)
    # The prompts and replies of the requests that chose `draft_lookup=shared`.
    shared_text: SuffixIndex = dataclasses.field(default_factory=lambda: SuffixIndex("shared"))
    costs: CostCurve | None = None  # of the model's passes, once they have been measured
    draft_costs: CostCurve | None = None
    tree_averages: dict[Hashable, TreeAverages] = dataclasses.field(default_factory=dict)
    exploration_seconds: float = 0.0  # that may be spent on the way of drafting that seems slower
