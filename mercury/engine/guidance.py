"""Classifier-free guidance, as LLaDA uses it (Nie et al., 2025).

A guided sequence has a second row in each pass, which is the same but for masks in place of its
prompt. With the logits c of its own row and u of that unconditional one, tokens are drawn from

    u + guidance * (c - u).

The head is affine, so the same sum of the two rows' hidden states has those logits. Everything
after the backbone, such as the fused sampling step, therefore works on it unchanged.
"""

import numpy as np
import torch
from torch import Tensor

from mercury.engine.decoding.base import Plan, Query
from mercury.engine.sequence import Sequence
from mercury.model.devices import on_device


def is_guided(sequence: Sequence) -> bool:
    return sequence.options.guidance != 1


def unconditional_plan(sequence: Sequence, plan: Plan) -> Plan:
    """Return `plan` with its prompt masked."""
    tokens = plan.input.tokens.copy()
    tokens[: sequence.num_prompt_tokens] = sequence.mask_token_id
    return plan._replace(input=plan.input._replace(tokens=tokens))


def guided_hidden(hidden: Tensor, queries: list[Query]) -> Tensor:
    """Return [N, width] for the N positions of `queries`.

    `hidden` has a row for each of those, and then the unconditional row of each that is guided.
    """
    counts = [len(query.positions) for query in queries]
    scales = np.repeat([query.sequence.options.guidance for query in queries], counts)
    conditional, unconditional = hidden[: len(scales)], hidden[len(scales) :]
    rows = np.flatnonzero(scales != 1)
    scale = on_device(scales[rows, None].astype(np.float32), hidden.device)
    index = on_device(rows, hidden.device)
    guided = torch.lerp(unconditional.float(), conditional[index].float(), scale)
    return conditional.index_copy(0, index, guided.to(hidden.dtype))
