"""Self-conditioning in decoding: carry each pass's predictions to the next pass of their block.

This is done for every decoder alike. As in training, a position has an estimate only while it is
noise, which under uniform noise it is until its block is finished.
"""

import numpy as np

from mercury.diffusion.config import DiffusionConfig
from mercury.engine.decoding.base import Result
from mercury.engine.scheduler import Scheduled
from mercury.model.transformer import Transformer


def remember_estimates(
    scheduled: Scheduled, result: Result, model: Transformer, diffusion: DiffusionConfig
) -> None:
    """Keep what the last query of a pass predicted, if it denoised a block."""
    sequence = scheduled.sequence
    sequence.estimates = {}
    is_noisy = result.query.predicted_from[0] >= scheduled.span.clean_end
    if is_noisy and not scheduled.decoder.matches_autoregressive:
        logits = result.posterior(diffusion.process(model.config.vocab_size))
        estimates = model.estimate_of(logits).numpy(force=True)
        sequence.estimates = dict(zip(result.positions.tolist(), estimates, strict=True))


def estimates_of_pass(batch: list[Scheduled], width: int) -> np.ndarray:
    """Return [rows, width] for the rows of a pass. A row that has no estimate is zero."""
    parts = []
    for scheduled in batch:
        sequence, span = scheduled.sequence, scheduled.span
        parts.append(np.zeros((span.stop - span.start, width), np.float32))
        for position, estimate in sequence.estimates.items():
            is_noise = sequence.mask_token_id is None or sequence.is_masked[position]
            if is_noise and max(span.start, span.clean_end) <= position < span.stop:
                parts[-1][position - span.start] = estimate
    return np.concatenate(parts)
