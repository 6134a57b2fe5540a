"""What a loss comes to, as sums that can be added over batches and devices and divided once."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mercury.diffusion.losses.base import NEXT_TOKEN, SCORE_ENTROPY
from mercury.errors import MercuryError
from mercury.model.attention import Layout

# The logs sort noise into these bins, by the percentage of tokens that it hits.
NOISE_BINS = ("noise_0-25", "noise_25-50", "noise_50-75", "noise_75-100")


def noise_bin(sigma: Tensor) -> Tensor:
    """Return the index into `NOISE_BINS` of each `sigma`."""
    return (-len(NOISE_BINS) * torch.expm1(-sigma)).long().clamp(max=len(NOISE_BINS) - 1)


@dataclass(frozen=True)
class LossOutput:
    """What a loss comes to on one or more batches, in nats that are summed and not averaged."""

    total: Tensor  # [batches]: what training minimises, and the only field that has a gradient
    terms: dict[str, Tensor]  # [B] for each term: its sum over each row, without its coefficient
    metrics: dict[str, Tensor]  # [2] for each name in the logs: a sum, and the count to divide by
    num_targets: Tensor  # [B]
    num_predictions: Tensor  # [batches]: the tokens that went through the head
    layouts: list[Layout]  # of the forward passes that were made
    # For each of those passes and each term, [B, T]: the weighted loss at each position.
    by_position: list[dict[str, Tensor]] = dataclasses.field(default_factory=list)

    @property
    def score_entropy(self) -> Tensor:
        return self.terms[SCORE_ENTROPY]

    @property
    def next_token(self) -> Tensor:
        return self.terms[NEXT_TOKEN]

    @classmethod
    def join(cls, outputs: Iterable["LossOutput"]) -> "LossOutput":
        """Return the output of all these batches together."""
        parts = list(outputs)
        metrics = sum_metrics([part.metrics for part in parts])
        return cls(
            total=torch.cat([part.total for part in parts]),
            terms={name: torch.cat([x.terms[name] for x in parts]) for name in parts[0].terms},
            metrics=metrics,
            num_targets=torch.cat([part.num_targets for part in parts]),
            num_predictions=torch.cat([part.num_predictions for part in parts]),
            layouts=[layout for part in parts for layout in part.layouts],
            by_position=[nats for part in parts for nats in part.by_position],
        )


def sum_metrics(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Add up the `LossOutput.metrics` of several batches."""
    for part in parts:
        if differing := part.keys() ^ parts[0].keys():
            raise MercuryError(
                f"the loss gave '{min(differing)}' for some batches only; it must name the same"
                " terms and metrics for every batch"
            )
    return {name: torch.stack([part[name] for part in parts]).sum(0) for name in parts[0]}


def metric_means(metrics: Mapping[str, Tensor]) -> dict[str, float]:
    """Divide each metric's sum by its count. One that counted nothing is left out."""
    pairs = {name: pair.tolist() for name, pair in metrics.items()}
    return {name: total / count for name, (total, count) in pairs.items() if count}
