"""Held-out likelihood: a bound from the noisy stream, and the exact value from the clean one."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import Batch
from mercury.diffusion.objective import LossOutput, Objective, RouteObserver
from mercury.model.transformer import Transformer


@torch.no_grad()
def row_losses(
    model: Transformer,
    diffusion: DiffusionConfig,
    batches: Iterable[Batch],
    observer: RouteObserver | None = None,
) -> LossOutput:
    """Return each row's diffusion bound as `score_entropy`, and its exact loss as `next_token`."""
    objective = Objective(diffusion, model.config.vocab_size)
    return LossOutput.join(
        objective.bound(model, batch.to(model.device), observer) for batch in batches
    )


def summarise(losses: LossOutput, diffusion: DiffusionConfig) -> dict[str, float]:
    """Return nats per token, with a standard error, for each stream that the model has trained."""
    metrics = {}
    num_targets = losses.num_targets
    if diffusion.denoises:
        metrics["bound"], metrics["bound_stderr"] = per_token(losses.score_entropy, num_targets)
    if diffusion.predicts_next_token:
        metrics["causal"], metrics["causal_stderr"] = per_token(losses.next_token, num_targets)
    return metrics


def per_token(nats: Tensor, tokens: Tensor) -> tuple[float, float]:
    """Return sum(`nats`) / sum(`tokens`), and its standard error. Both tensors are [rows].

    The error is taken over rows, so it covers the variation of both the text and the noise.
    """
    mean = nats.sum() / tokens.sum()
    num_rows = len(nats)
    if num_rows < 2:
        return mean.item(), math.nan
    variance = (nats - mean * tokens).square().sum() * num_rows / (num_rows - 1)
    return mean.item(), (variance.sqrt() / tokens.sum()).item()
