"""Gather what the decoders planned into the tensors that the model and a decoding rule take."""

import numpy as np
import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.schedules import MIN_TIME, Schedule, Step
from mercury.engine.decoding.base import Plan, Query
from mercury.engine.decoding.rules import Draft, Prediction
from mercury.kernels.sampling import SamplingParams
from mercury.model.devices import on_device
from mercury.model.head import Head


def rule_inputs(
    queries: list[Query], hidden: Tensor, head: Head, diffusion: DiffusionConfig
) -> tuple[Draft, Prediction]:
    """Return a rule's two arguments. The queries' positions lie end to end, as in `hidden`."""
    counts = [len(query.positions) for query in queries]

    def concatenated(parts: list[np.ndarray]) -> Tensor:
        return on_device(np.concatenate(parts), hidden.device)

    def per_position(per_query: list[float] | range | np.ndarray, dtype: type) -> Tensor:
        return on_device(np.array(per_query, dtype).repeat(counts), hidden.device)

    params = SamplingParams(
        temperature=per_position([query.temperature for query in queries], np.float32),
        top_p=per_position([query.sequence.options.top_p for query in queries], np.float32),
        seed=concatenated([query.seeds for query in queries]),
        banned=diffusion.mask_token_id,
        least_top_p=min(
            query.sequence.options.top_p if query.temperature else 1 for query in queries
        ),
    )
    step = None
    if queries[0].ancestral:
        steps = _reverse_steps(queries, diffusion.schedule)
        step = Step(*(per_position(field.numpy(), np.float64) for field in steps))
    draft = Draft(
        tokens=concatenated([query.sequence.tokens[query.positions] for query in queries]),
        block=per_position(range(len(queries)), np.int64),
        passes_left=per_position([query.passes_left for query in queries], np.int64),
        threshold=per_position([query.threshold for query in queries], np.float32),
        step=step,
        process=diffusion.process(head.vocab_size),
    )
    return draft, Prediction(hidden, head.banning(diffusion.mask_token_id), params)


def noise_levels(plans: list[Plan], schedule: Schedule) -> np.ndarray:
    """Return the noise level sigma that a time-conditioned model is told for each plan.

    An ancestral sampler is at a known time of the schedule. Any other keeps no time, and is given
    the level at which the expected fraction of masks, 1 - exp(-sigma), is the actual one.
    """
    queries = [plan.queries[-1] for plan in plans]
    least, greatest = schedule.span()
    unmasked = np.array([1 - _masked_fraction(plan) for plan in plans])
    implied = -np.log(unmasked.clip(np.exp(-greatest), np.exp(-least)))
    is_ancestral = [query.ancestral for query in queries]
    return np.where(is_ancestral, _reverse_steps(queries, schedule).sigma.numpy(), implied)


def _masked_fraction(plan: Plan) -> float:
    """Return the fraction of masks in the noisy block, or in the canvas under full attention."""
    sequence = plan.queries[-1].sequence
    if plan.input.full_attention:
        start, end = sequence.num_prompt_tokens, sequence.canvas_end
    else:
        start, end = plan.input.clean_end, len(plan.input.tokens)
    return sequence.is_masked[start:end].sum() / max(end - start, 1)


def _reverse_steps(queries: list[Query], schedule: Schedule) -> Step:
    """Return each query's next step, when time falls from 1 in `refinement_steps` equal steps."""
    counts = [(query.sequence.options.refinement_steps, query.passes_left) for query in queries]
    total, left = torch.tensor(counts, dtype=torch.float64).T
    dt = (1 - MIN_TIME) / total
    return schedule.step(1 - (total - left) * dt, dt)
