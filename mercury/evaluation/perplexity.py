"""Measure `task=perplexity`: the likelihood of each text, in windows that fit the model's context.

The noisy stream gives a random estimate of an upper bound on the negative log-likelihood (`bound`),
and the clean stream gives its exact value (`causal`). A model reports those that it was trained on.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mercury.api import LanguageModel
from mercury.api.packing import packer_for
from mercury.data.examples import Example, Ids
from mercury.data.rows import Fields
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import Document, Row
from mercury.diffusion.likelihood import (
    Draws,
    draws_for_error,
    likelihoods,
    monte_carlo_error,
    per_token,
)
from mercury.errors import MercuryError
from mercury.evaluation.questions import RowKey
from mercury.evaluation.scores import perplexity_of
from mercury.evaluation.tasks.perplexity import Perplexity


class WindowedText(NamedTuple):
    """The text that one row of results is measured on."""

    key: RowKey
    # This is empty if the text cannot be made to fit, as with a chat that is longer than a window.
    windows: list[Row]


def with_block_size(diffusion: DiffusionConfig, block_size: int | None) -> DiffusionConfig:
    """Return `diffusion` with the block size for which the bound is wanted, if one is given."""
    if block_size is None:
        return diffusion
    if diffusion.objective.whole_sequence or not diffusion.denoises:
        raise MercuryError("block_size has no effect on the likelihood of a model without blocks")
    return dataclasses.replace(diffusion, block_size=block_size)


def joins_documents(lm: LanguageModel, task: Perplexity, examples: Mapping[int, Example]) -> bool:
    """Return whether texts are read end to end, because the model would see their lengths.

    A window of a whole-sequence model then holds several texts, and has a row of results itself.
    """
    has_texts = any(
        isinstance(example, str) or (isinstance(example, Ids) and example.target is None)
        for example in examples.values()
    )
    is_joined_already = task.join or task.end_each_row
    return has_texts and packer_for(lm.config, None, 2).joins_texts and not is_joined_already


def windowed_texts(
    lm: LanguageModel,
    task: Perplexity,
    examples: Mapping[int, Example],
    seed: int,
    limit: int | None,
) -> list[WindowedText]:
    """Return the first `limit` examples cut into windows, or that many windows of a joined text.

    A window's noise is seeded by its place in the data, so it does not depend on which batch or
    worker the window goes to.
    """
    packer = packer_for(lm.config, lm.tokenizer, min(lm.config.model.context_length, task.window))
    chosen = dict(itertools.islice(examples.items(), limit))
    windows: Iterable[list[Document]]
    if task.end_each_row:
        windows = itertools.islice(_fixed_windows(lm, examples, packer.max_length), limit)
    elif task.join:
        windows = itertools.islice(packer.rows(examples.values()), limit)
    elif joins_documents(lm, task, examples):
        windows = packer.rows(chosen.values())
    else:
        return [
            _windowed(example_id, packer.rows([example]), seed)
            for example_id, example in chosen.items()
        ]
    return [_windowed(index, [window], seed) for index, window in enumerate(windows)]


def _windowed(text_id: int, windows: Iterable[list[Document]], seed: int) -> WindowedText:
    rows = [Row(x, (seed, text_id, index)) for index, x in enumerate(windows) if x]
    return WindowedText(RowKey(text_id, 0), rows)


def _fixed_windows(
    lm: LanguageModel, examples: Mapping[int, Example], length: int
) -> Iterator[list[Document]]:
    """Yield SEDD's windows: every row with an end token, cut apart, less the remainder."""
    tokenizer, diffusion = lm.tokenizer, lm.config.diffusion
    if tokenizer is None:
        raise MercuryError("task.end_each_row needs a tokenizer; name one as tokenizer=")
    rows = ([*tokenizer.encode(str(text)), tokenizer.end_id] for text in examples.values())
    tokens = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
    length = min(length, len(tokens))
    # Only full attention can predict a window's first token.
    predicts_first = not (diffusion.has_clean_stream or diffusion.logit_shift)
    target = np.arange(length) >= (0 if predicts_first else 1)
    for start in range(0, len(tokens) - length + 1, length):
        yield [Document(tokens[start : start + length], target, ends=False)] if target.any() else []


def choose_draws(
    lm: LanguageModel,
    diffusion: DiffusionConfig,
    task: Perplexity,
    texts: Sequence[WindowedText],
    batch_size: int,
) -> Draws:
    """Return the draws that the task asks for, by their count or by the error that they leave."""
    windows = [window for text in texts for window in text.windows]
    if task.draws and diffusion.denoises:
        return Draws.of(task.draws, len(windows))
    return draws_for_error(lm.model, diffusion, windows, task.monte_carlo_error, batch_size)


def pilot_rows(
    diffusion: DiffusionConfig,
    task: Perplexity,
    batch_size: int,
    lm: LanguageModel,
    inputs: Sequence[Sequence[WindowedText]],
) -> Iterator[list[Fields]]:
    """Yield `choose_draws` of each list of texts as a row, so that an executor can run it."""
    for texts in inputs:
        yield [choose_draws(lm, diffusion, task, texts, batch_size)._asdict()]


def likelihood_rows(
    diffusion: DiffusionConfig,
    draws: Draws,
    batch_size: int,
    lm: LanguageModel,
    texts: Sequence[WindowedText],
) -> Iterator[list[Fields]]:
    """Yield a row with the tokens and the total nats of each text, `batch_size` rows at a time."""
    for start in range(0, len(texts), batch_size):
        group = texts[start : start + batch_size]
        windows = [window for text in group for window in text.windows]
        measured = likelihoods(lm.model, diffusion, windows, draws, batch_size)
        rows, end = [], 0
        for text in group:
            own = slice(end, end + len(text.windows))
            end = own.stop
            row: Fields = {"id": text.key.id, "tokens": int(measured.tokens[own].sum())}
            if diffusion.denoises:
                variance = measured.bound_variance[own].sum().item()
                row["bound_nats"] = measured.bound[own].sum().item()
                row["bound_variance"] = variance if math.isfinite(variance) else None
                row["draws"] = draws.total
            if diffusion.predicts_next_token:
                row["causal_nats"] = measured.causal[own].sum().item()
            rows.append(row)
        yield rows


def perplexity_metrics(rows: Sequence[Fields]) -> dict[str, Any]:
    """Return each stream's nats per token, their standard error, and the perplexity."""
    measured = [row for row in rows if row["tokens"]]
    tokens = torch.tensor([row["tokens"] for row in measured])
    metrics: dict[str, Any] = {
        "n": len(measured),
        "rows_too_long": len(rows) - len(measured),
        "tokens": int(tokens.sum()),
    }
    for name in ("bound", "causal"):
        if f"{name}_nats" in rows[0]:
            nats = torch.tensor([row[f"{name}_nats"] for row in measured], dtype=torch.float64)
            mean, standard_error = per_token(nats, tokens)
            metrics[name] = mean
            metrics[f"{name}_stderr"] = standard_error
            metrics[f"{name}_perplexity"] = perplexity_of(mean)
    variances = [row.get("bound_variance") for row in measured]
    if None not in variances:
        variance = torch.tensor(variances, dtype=torch.float64)
        metrics["bound_monte_carlo_stderr"] = monte_carlo_error(variance, tokens)
    if "bound" in metrics:
        metrics["draws"] = min(row.get("draws", 1) for row in measured)
    return metrics
