"""The perplexity task: each document's likelihood, in windows that fit the model's context."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from mercury.api import LanguageModel
from mercury.checkpoint.export import Export
from mercury.data.examples import Example
from mercury.data.packing import Packer
from mercury.diffusion.streams import Row, make_batch
from mercury.errors import MercuryError
from mercury.evaluation.likelihood import row_losses, summarise
from mercury.evaluation.results import Outcome


def with_block_size(lm: LanguageModel, size: int) -> LanguageModel:
    diffusion = lm.card.diffusion
    if diffusion.objective.whole_sequence or not diffusion.denoises:
        raise MercuryError("block_size has no effect on the likelihood of a model without blocks")
    card = replace(lm.card, diffusion=replace(diffusion, block_size=size))
    return LanguageModel(Export(card, lm.model, lm.tokenizer))


def measure_perplexity(
    lm: LanguageModel, examples: Sequence[Example], window: int, seed: int, batch_size: int
) -> Outcome:
    diffusion, context = lm.card.diffusion, min(lm.card.model.context_length, window)
    packer = Packer.of(lm.card, lm.tokenizer, context)
    windows = [
        (index, Row(documents, (seed, index, number)))
        for index, example in enumerate(examples)
        for number, documents in enumerate(packer.rows([example]))
        if documents
    ]
    if not windows:
        raise MercuryError(f"no row of the task fits in a window of {context} tokens")
    windows.sort(key=lambda window: len(window[1].documents[0].tokens))
    batches = (
        make_batch([row for _, row in windows[start : start + batch_size]], diffusion)
        for start in range(0, len(windows), batch_size)
    )
    by_window = row_losses(lm.model, diffusion, batches)
    ids, owner = torch.tensor([index for index, _ in windows]).unique(return_inverse=True)
    sums = {
        name: x.new_zeros(len(ids), device="cpu").index_add(0, owner, x.cpu())
        for name, x in by_window._asdict().items()
        if name in ("score_entropy", "next_token", "targets")
    }
    loss = by_window._replace(**sums)

    figures: dict[str, Any] = {"n": len(ids), "rows_too_long": len(examples) - len(ids)}
    figures |= {"tokens": int(loss.targets.sum()), **summarise(loss, diffusion)}
    columns = {"id": ids, "tokens": loss.targets}
    for stream, nats in (("bound", loss.score_entropy), ("causal", loss.next_token)):
        if stream in figures:
            figures[f"{stream}_perplexity"] = math.exp(min(figures[stream], 700))
            columns[f"{stream}_nats"] = nats
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return Outcome(figures, [dict(zip(columns, row, strict=True)) for row in rows])
