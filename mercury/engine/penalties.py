"""Turn the requests' biases, penalties and filters into the `LogitProcessors` of one pass.

A penalty counts the tokens to the left of a position that are known when it is predicted. Under
diffusion, tokens that one pass unmasks together therefore do not penalise one another. A drafted
position counts its ancestors in the tree, so verified decoding stays exact.
"""

from typing import NamedTuple

import numpy as np
import torch

from mercury.engine.decoding.base import Query
from mercury.kernels.sampling.processors import LogitProcessors
from mercury.model.devices import on_device

# This outweighs any logit at any temperature. It is finite, so a grammar can still overrule it.
_DECISIVE_BIAS = 1e5


class _Adjustments(NamedTuple):
    """The first four fields of `LogitProcessors`, for one query."""

    tokens: np.ndarray
    bias: np.ndarray
    divisor: np.ndarray
    penalty: np.ndarray


def logit_processors(queries: list[Query], device: torch.device) -> LogitProcessors:
    """Return the processors of the queries' positions, laid end to end."""
    parts = [_adjustments(query) for query in queries]
    width = max(part.tokens.shape[1] for part in parts)

    def joined(arrays: tuple[np.ndarray, ...]) -> torch.Tensor:
        padded = [np.pad(x, ((0, 0), (0, width - x.shape[1])), mode="edge") for x in arrays]
        return on_device(np.concatenate(padded), device)

    counts = [len(query.positions) for query in queries]
    options = [query.sequence.options for query in queries]
    top_k = np.array([min(max(one.top_k, 0), 2**31) for one in options], np.int64)
    min_p = np.array([one.min_p for one in options], np.float32)
    tokens, bias, divisor, penalty = map(joined, zip(*parts, strict=True))
    return LogitProcessors(
        tokens,
        bias,
        divisor,
        penalty,
        top_k=on_device(top_k.repeat(counts), device),
        min_p=on_device(min_p.repeat(counts), device),
        max_top_k=int(top_k.max()),
        has_min_p=bool(min_p.any()),
    )


def _adjustments(query: Query) -> _Adjustments:
    sequence = query.sequence
    options, request, start = sequence.options, sequence.request, sequence.num_prompt_tokens
    indices = query.positions - start  # in the reply
    biases = {int(token): bias for token, bias in (options.logit_bias or {}).items()}
    choices = [request.choices.get(index, ()) for index in indices.tolist()]
    prompt = sequence.tokens[: start if options.repetition_penalty != 1 else 0]
    committed = sequence.tokens[start : sequence.num_committed if options.has_penalties else start]
    recent = _uncommitted_before(query) if options.has_penalties else []
    # Token 0 keeps the list from being empty.
    lists = [0], list(biases), request.end_ids, request.banned, prompt, committed, *recent, *choices
    tokens = np.unique(np.concatenate([np.asarray(ids, np.int64) for ids in lists]))

    shape = len(indices), len(tokens)
    bias, counts = np.zeros((2, *shape), np.float32)
    bias[:, tokens.searchsorted(list(biases))] = list(biases.values())
    bias[np.ix_(indices < options.min_tokens, np.isin(tokens, request.end_ids))] = -_DECISIVE_BIAS
    bias[:, tokens.searchsorted(request.banned)] = -_DECISIVE_BIAS
    for row, allowed in enumerate(choices):
        bias[row, tokens.searchsorted(allowed)] = _DECISIVE_BIAS
    counts += np.bincount(tokens.searchsorted(committed), minlength=len(tokens))
    for row, ids in enumerate(recent):
        np.add.at(counts[row], tokens.searchsorted(ids), 1)
    is_used = counts > 0
    divisor = np.where(is_used | np.isin(tokens, prompt), options.repetition_penalty, 1)
    penalty = options.presence_penalty * is_used + options.frequency_penalty * counts
    return _Adjustments(
        np.broadcast_to(tokens, shape), bias, divisor.astype(np.float32), penalty.astype(np.float32)
    )


def _uncommitted_before(query: Query) -> list[np.ndarray]:
    """Return, for each position, the known tokens between the committed ones and it."""
    if query.paths is not None:
        return [np.array(path, np.int64) for path in query.paths]
    sequence = query.sequence
    spans = (slice(sequence.num_committed, position) for position in query.positions.tolist())
    return [sequence.tokens[span][~sequence.is_masked[span]] for span in spans]
