"""What a run would train on, token by token, without loading or making a weight."""

import itertools
import json
from collections.abc import Iterator

import numpy as np

from mercury.data.corpus import Corpus
from mercury.data.source import Source
from mercury.diffusion.layout import Document
from mercury.text.tokenizer import Tokenizer
from mercury.training.batch_sources import corpus_of
from mercury.training.config import RunConfig
from mercury.training.start import starting_model


def preview(config: RunConfig, rows: int) -> str:
    source = Source(config.data)
    start = starting_model(config, source, weights=False)
    corpus = corpus_of(source, "train", start.config, start.tokenizer)
    held_out = corpus_of(source, "validation", start.config, start.tokenizer)
    lines = []
    for number, row in enumerate(corpus.take(np.arange(min(rows, len(corpus)))), 1):
        for index, document in enumerate(row, 1):
            lines.append(f"row {number}" + f", document {index}" * (len(row) > 1))
            lines += _runs(document, start.tokenizer)
        lines.append("")
    seen = config.trainer.max_steps * config.data.batch_size
    counts = {
        "files": ", ".join(map(str, source.files[:3])) + ", ..." * (len(source.files) > 3)
        or "none",
        "training": _counts(corpus),
        "held out": _counts(held_out),
        "truncated": "none: a text runs on into the next row, and an answer is never cut",
        "left out": f"{corpus.too_long + held_out.too_long:,} longer than"
        f" data.max_length={config.data.max_length}",
        "the run": f"{seen:,} rows, or {seen / max(len(corpus), 1):.2f} times through the data",
    }
    if config.teacher.sampler:
        counts["teacher"] = (
            "its replies will replace each last answer, and each text after its start"
        )
    return "\n".join([*lines, *(f"{name:11}{value}" for name, value in counts.items())])


def _counts(corpus: Corpus) -> str:
    return (
        f"{len(corpus):,} rows, {corpus.tokens:,} tokens, {corpus.targets.sum():,} of them learnt"
    )


def _runs(document: Document, tokenizer: Tokenizer | None) -> Iterator[str]:
    pairs = zip(document.tokens.tolist(), document.target.tolist(), strict=True)
    for learnt, run in itertools.groupby(pairs, lambda pair: pair[1]):
        spell = str if tokenizer is None else tokenizer.spelling
        pieces = (json.dumps(spell(token), ensure_ascii=False)[1:-1] for token, _ in run)
        yield f"  {'learnt' if learnt else 'given ':8}{'│'.join(pieces)}"
