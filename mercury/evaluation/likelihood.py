"""Held-out likelihood: a bound from the noisy stream, and the exact value from the causal one."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import Batch
from mercury.diffusion.objective import Loss, Objective, Watch
from mercury.model.transformer import Transformer


@torch.no_grad()
def row_losses(
    model: Transformer,
    diffusion: DiffusionConfig,
    batches: Iterable[Batch],
    watch: Watch | None = None,
) -> Loss:
    objective = Objective(diffusion, model.config.vocab_size)
    return Loss.join(objective.bound(model, batch.to(model.device), watch) for batch in batches)


def summarise(loss: Loss, diffusion: DiffusionConfig) -> dict[str, float]:
    """Nats per token. A stream that was not trained gives no figure."""
    figures = {}
    if diffusion.denoises:
        figures["bound"], figures["bound_stderr"] = per_token(loss.score_entropy, loss.targets)
    if diffusion.predicts_next_token:
        figures["causal"], figures["causal_stderr"] = per_token(loss.next_token, loss.targets)
    return figures


def per_token(nats: Tensor, tokens: Tensor) -> tuple[float, float]:
    """The ratio of sums, and its standard error over rows: both the text and the noise vary."""
    mean, rows = nats.sum() / tokens.sum(), len(nats)
    if rows < 2:
        return mean.item(), math.nan
    variance = (nats - mean * tokens).square().sum() * rows / (rows - 1)
    return mean.item(), (variance.sqrt() / tokens.sum()).item()
