"""Measure `task=perplexity`: the likelihood of each text, in windows that fit the model's context.

The noisy stream gives a random estimate of an upper bound on the negative log-likelihood (`bound`),
and the clean stream gives its exact value (`causal`). A model reports those that it was trained on.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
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
from mercury.evaluation.questions import RowKey
from mercury.evaluation.scores import perplexity_of
from mercury.evaluation.tasks.perplexity import Perplexity

# The attention mask is dense, so a pass is limited in tokens whatever the batch size is.
_MAX_TOKENS_PER_PASS = 8192


class WindowedText(NamedTuple):
    """The text that one row of results is measured on."""

    key: RowKey
    # Each window appears `draws` times, with different noise. The list is empty if the text
    # cannot be made to fit, as with a chat whose prompt alone is longer than a window.
    windows: list[Row]
    draws: int


def with_block_size(diffusion: DiffusionConfig, block_size: int | None) -> DiffusionConfig:
    """Return `diffusion` with the block size for which the bound is wanted, if one is given."""
    if block_size is None:
        return diffusion
    if diffusion.objective.whole_sequence or not diffusion.denoises:
        raise MercuryError("block_size has no effect on the likelihood of a model without blocks")
    return dataclasses.replace(diffusion, block_size=block_size)


def windowed_texts(
    lm: LanguageModel, task: Perplexity, examples: Mapping[int, Example], seed: int
) -> Iterator[WindowedText]:
    """Yield each example cut into windows. With `task.join`, each window is a text by itself.

    A window's noise is seeded by its place in the data, so it does not depend on which batch or
    worker the window goes to.
    """
    window_length = min(lm.config.model.context_length, task.window)
    packer = packer_for(lm.config, lm.tokenizer, window_length)
    for example_id, example in examples.items():
        draws_by_window = [
            [Row(documents, (seed, example_id, window_index, draw)) for draw in range(task.draws)]
            for window_index, documents in enumerate(packer.rows([example]))
            if documents
        ]
        if task.join:
            for window_index, draws in enumerate(draws_by_window):
                yield WindowedText(RowKey(window_index, 0), draws, task.draws)
        else:
            windows = [window for draws in draws_by_window for window in draws]
            yield WindowedText(RowKey(example_id, 0), windows, task.draws)


def likelihood_rows(
    diffusion: DiffusionConfig, batch_size: int, lm: LanguageModel, texts: Sequence[WindowedText]
) -> Iterator[list[Fields]]:
    """Yield a row with the tokens and the total nats of each text, `batch_size` rows at a time."""
    for start in range(0, len(texts), batch_size):
        group = texts[start : start + batch_size]
        totals = torch.zeros(len(group), 3, dtype=torch.float64)  # Tokens, bound and causal nats.
        for text_indices, windows in _batches_by_length(group, batch_size):
            loss = row_losses(lm.model, diffusion, [make_batch(windows, diffusion)])
            per_window = torch.stack([loss.num_targets, loss.score_entropy, loss.next_token], 1)
            totals.index_add_(0, torch.tensor(text_indices), per_window.cpu())
        totals /= torch.tensor([[text.draws] for text in group])

        rows = []
        for text, (tokens, bound_nats, causal_nats) in zip(group, totals.tolist(), strict=True):
            row = {"id": text.key.id, "tokens": int(tokens)}
            if diffusion.denoises:
                row["bound_nats"] = bound_nats
            if diffusion.predicts_next_token:
                row["causal_nats"] = causal_nats
            rows.append(row)
        yield rows


def _batches_by_length(
    texts: Sequence[WindowedText], batch_size: int
) -> Iterator[tuple[list[int], list[Row]]]:
    """Yield batches of windows, each with the index in `texts` of every window's text.

    The longest windows come first, so that those in a batch need little padding.
    """
    pending = [(index, window) for index, text in enumerate(texts) for window in text.windows]
    pending.sort(key=lambda entry: _length(entry[1]), reverse=True)
    while pending:
        _, longest = pending[0]
        size = min(batch_size, max(_MAX_TOKENS_PER_PASS // _length(longest), 1))
        batch = pending[:size]
        pending = pending[size:]
        yield [index for index, _ in batch], [window for _, window in batch]


def _length(window: Row) -> int:
    return len(window.documents[0].tokens)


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
    return metrics
