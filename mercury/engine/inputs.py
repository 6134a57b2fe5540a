"""From the replies' own state to the tensors that a pass and a rule take."""

from collections import abc

import numpy as np
import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.schedules import MIN_TIME, Schedule, Step
from mercury.engine.decoding.rules import Draft, Prediction
from mercury.engine.sequence import Sequence, Slots
from mercury.kernels.sampling import SamplingParams
from mercury.model.devices import on_device
from mercury.model.head import Head


def rule_inputs(
    group: list[Slots], hidden: Tensor, head: Head, diffusion: DiffusionConfig
) -> tuple[Draft, Prediction]:
    """For slots that share a rule, laid end to end as `hidden` is."""
    replies, counts = [slots.reply for slots in group], [len(slots.positions) for slots in group]

    def joined(parts: list[np.ndarray]) -> Tensor:
        return on_device(np.concatenate(parts), hidden.device)

    def per_slot(values: abc.Sequence[float] | np.ndarray, dtype: type) -> Tensor:
        return on_device(np.array(values, dtype).repeat(counts), hidden.device)

    settings = SamplingParams(
        per_slot([slots.temperature for slots in group], np.float32),
        per_slot([reply.options.top_p for reply in replies], np.float32),
        joined([slots.seeds for slots in group]),
        diffusion.mask_token_id,
        min(slots.reply.options.top_p if slots.temperature else 1 for slots in group),
    )
    step = None
    if group[0].rule.ancestral:
        step = Step(*(per_slot(x.numpy(), np.float64) for x in _steps(replies, diffusion.schedule)))
    draft = Draft(
        joined([slots.reply.tokens[slots.positions] for slots in group]),
        per_slot(range(len(group)), np.int64),
        per_slot([slots.passes_left for slots in group], np.int64),
        per_slot([slots.threshold for slots in group], np.float32),
        step,
        diffusion.process(head.vocab_size),
    )
    return draft, Prediction(hidden, head.banning(diffusion.mask_token_id), settings)


def noise_levels(replies: list[Sequence], schedule: Schedule) -> np.ndarray:
    """Rules that keep no time are at the noise level that would mask as much as they have."""
    low, high = schedule.span()
    visible = np.array([1 - reply.open_share() for reply in replies])
    implied = -np.log(visible.clip(np.exp(-high), np.exp(-low)))
    timed = [reply.rule.ancestral for reply in replies]
    return np.where(timed, _steps(replies, schedule).sigma.numpy(), implied)


def _steps(replies: list[Sequence], schedule: Schedule) -> Step:
    progress = [(reply.block_passes, reply.options.refinement_steps) for reply in replies]
    taken, steps = torch.tensor(progress, dtype=torch.float64).T
    dt = (1 - MIN_TIME) / steps
    return schedule.step(1 - taken * dt, dt)
