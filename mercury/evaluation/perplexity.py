"""The perplexity task: each document's likelihood, in windows that fit the model's context."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mercury.api import LanguageModel
from mercury.api.packing import packer_for
from mercury.data.examples import Example
from mercury.data.rows import Fields
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import Row, make_batch
from mercury.errors import MercuryError
from mercury.evaluation.likelihood import per_token, row_losses
from mercury.evaluation.tasks.perplexity import Perplexity

_MOST_TOKENS = 8192  # in one pass, whatever the batch size, since the mask is dense


class Reading(NamedTuple):
    """What one row of results is measured on."""

    key: tuple[int, int]
    windows: list[Row]
    draws: int  # how often each window is there


def with_block_size(diffusion: DiffusionConfig, size: int | None) -> DiffusionConfig:
    if size is None:
        return diffusion
    if diffusion.objective.whole_sequence or not diffusion.denoises:
        raise MercuryError("block_size has no effect on the likelihood of a model without blocks")
    return replace(diffusion, block_size=size)


def readings_for(
    lm: LanguageModel, task: Perplexity, examples: Mapping[int, Example], seed: int
) -> Iterator[Reading]:
    packer = packer_for(lm.config, lm.tokenizer, min(lm.config.model.context_length, task.window))
    for index, example in examples.items():
        windows = [
            [Row(documents, (seed, index, n, draw)) for draw in range(task.draws)]
            for n, documents in enumerate(packer.rows([example]))
            if documents
        ]
        if task.join:
            yield from (Reading((n, 0), own, task.draws) for n, own in enumerate(windows))
        else:
            yield Reading((index, 0), [row for own in windows for row in own], task.draws)


def likelihoods(
    diffusion: DiffusionConfig, batch_size: int, lm: LanguageModel, readings: Sequence[Reading]
) -> Iterator[list[Fields]]:
    """A row's noise is its own, so neither the batch nor the worker changes it."""
    for start in range(0, len(readings), batch_size):
        group = readings[start : start + batch_size]
        pairs = [(n, window) for n, reading in enumerate(group) for window in reading.windows]
        pairs.sort(key=lambda pair: -len(pair[1].documents[0].tokens))
        sums = torch.zeros(len(group), 3, dtype=torch.float64)
        while pairs:
            size = min(batch_size, max(_MOST_TOKENS // len(pairs[0][1].documents[0].tokens), 1))
            (owners, windows), pairs = zip(*pairs[:size], strict=True), pairs[size:]
            loss = row_losses(lm.model, diffusion, [make_batch(windows, diffusion)])
            found = torch.stack([loss.targets, loss.score_entropy, loss.next_token], 1)
            sums.index_add_(0, torch.tensor(owners), found.cpu())
        sums /= torch.tensor([[reading.draws] for reading in group])
        yield [
            {"id": reading.key[0], "tokens": int(tokens)}
            | ({"bound_nats": bound} if diffusion.denoises else {})
            | ({"causal_nats": causal} if diffusion.predicts_next_token else {})
            for reading, (tokens, bound, causal) in zip(group, sums.tolist(), strict=True)
        ]


def perplexity_figures(rows: Sequence[Fields]) -> dict[str, Any]:
    read = [row for row in rows if row["tokens"]]
    tokens = torch.tensor([row["tokens"] for row in read])
    figures: dict[str, Any] = {"n": len(read), "rows_too_long": len(rows) - len(read)}
    figures["tokens"] = int(tokens.sum())
    for stream in ("bound", "causal"):
        if f"{stream}_nats" in rows[0]:
            nats = torch.tensor([row[f"{stream}_nats"] for row in read], dtype=torch.float64)
            figures[stream], figures[f"{stream}_stderr"] = per_token(nats, tokens)
            figures[f"{stream}_perplexity"] = math.exp(min(figures[stream], 700))
    return figures
