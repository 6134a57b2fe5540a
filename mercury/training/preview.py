"""Show what a run would train on, token by token, without loading or making any weights."""

import itertools
import json
from collections.abc import Iterator

import numpy as np

from mercury.data.corpus import Corpus
from mercury.data.source import Source
from mercury.diffusion.layout import Document
from mercury.errors import MercuryError
from mercury.text.tokenizer import Tokenizer
from mercury.training.batch_sources import corpus_of
from mercury.training.config import RunConfig
from mercury.training.start import planned_model, starting_model

_MAX_FILES_SHOWN = 3


def preview(config: RunConfig, num_rows: int) -> str:
    """Return what `mercury data` prints: the first rows, and then counts for the whole data."""
    if config.rl.likelihood:
        raise MercuryError("an RL run writes its own rows; mercury evaluate shows a task's replies")
    if config.block_drafter.layers:
        raise MercuryError(
            "a block drafter trains on init_from's replies; mercury sample prompts=FILE shows them"
        )
    data = Source(config.data)
    start = starting_model(config, data, planned_model(config))
    data.omissions.warn(start.tokenizer.template if start.tokenizer else None)
    corpus = corpus_of(data, "train", start)
    held_out = corpus_of(data, "validation", start)
    lines = []
    for number, row in enumerate(corpus.take(np.arange(min(num_rows, len(corpus)))), 1):
        for index, document in enumerate(row, 1):
            lines.append(f"row {number}, document {index}" if len(row) > 1 else f"row {number}")
            lines += _document_lines(document, start.tokenizer)
        lines.append("")

    files = [str(path) for path in data.files[:_MAX_FILES_SHOWN]]
    if len(data.files) > _MAX_FILES_SHOWN:
        files.append("...")
    num_too_long = corpus.too_long + held_out.too_long
    summary = {
        "files": ", ".join(files) or "none",
        "training": _size_of(corpus),
        "held out": _size_of(held_out),
        "truncated": "none: a text runs on into the next row, and an answer is never cut",
        "left out": f"{num_too_long:,} longer than data.max_length={config.data.max_length}",
    }
    if config.trainer.max_steps and len(corpus):
        rows_in_run = config.trainer.max_steps * config.data.batch_size
        epochs = rows_in_run / len(corpus)
        summary["the run"] = f"{rows_in_run:,} rows, or {epochs:.2f} times through the data"
    if config.teacher.sampler:
        summary["teacher"] = (
            "its replies will replace each last answer, and each text after its start"
        )
    lines += [f"{name:11}{value}" for name, value in summary.items()]
    return "\n".join(lines)


def _size_of(corpus: Corpus) -> str:
    return (
        f"{len(corpus):,} rows, {corpus.tokens:,} tokens, {corpus.targets.sum():,} of them learnt"
    )


def _document_lines(document: Document, tokenizer: Tokenizer | None) -> Iterator[str]:
    """Yield a line for each run of tokens that are learnt, and for each run that is given."""
    spell = str if tokenizer is None else tokenizer.spelling
    pairs = zip(document.tokens.tolist(), document.target.tolist(), strict=True)
    for is_target, run in itertools.groupby(pairs, lambda pair: pair[1]):
        # JSON's escapes make a line break or a tab visible.
        pieces = (json.dumps(spell(token), ensure_ascii=False)[1:-1] for token, _ in run)
        yield f"  {'learnt' if is_target else 'given':8}{'│'.join(pieces)}"
