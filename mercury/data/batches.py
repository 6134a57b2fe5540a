"""Which rows a step trains on, and with what noise.

Both are functions of the seed and the step number alone. So a resumed run needs no loader state,
and a step is the same however it is shared out among devices and micro-batches.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from mercury.data.corpus import Corpus
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import Batch, Row, make_batch, make_batches


class Part(NamedTuple):
    """One device's micro-batch."""

    batches: list[Batch]
    tokens: int  # of the data, each counted once
    step_targets: int  # in all of the step's parts: what every part's loss is divided by

    def to(self, device: torch.device) -> "Part":
        return self._replace(batches=[batch.to(device) for batch in self.batches])


@dataclass(frozen=True)
class TrainingParts:
    """Part `index` is the `index % parts`-th share of step `index // parts`."""

    corpus: Corpus
    diffusion: DiffusionConfig
    batch_size: int
    parts: int
    seed: int
    # Devices that share weights must make the same number of passes, whatever their rows' lengths.
    one_pass: bool = False

    def __getitem__(self, index: int) -> Part:
        step, part = divmod(index, self.parts)
        drawn = np.arange(step * self.batch_size, (step + 1) * self.batch_size)
        epochs, places = np.divmod(drawn, len(self.corpus))
        rows = np.array(
            [
                _shuffled(len(self.corpus), self.seed, epoch)[place]
                for epoch, place in zip(epochs, places, strict=True)
            ]
        )
        mine = slice(part, None, self.parts)
        seeds = [(self.seed, epoch, row) for epoch, row in zip(epochs, rows, strict=True)]
        own = list(map(Row, self.corpus.take(rows[mine]), seeds[mine]))
        diffusion = self.diffusion
        batches = [make_batch(own, diffusion)] if self.one_pass else make_batches(own, diffusion)
        tokens = sum(len(document.tokens) for row in own for document in row.documents)
        return Part(batches, tokens, int(self.corpus.targets[rows].sum()))


def validation_batches(
    corpus: Corpus, diffusion: DiffusionConfig, batch_size: int, most_rows: int
) -> list[Batch]:
    """The same rows under the same noise in every run, so that their losses compare."""
    rows = _shuffled(len(corpus), 0, 0)[:most_rows]
    chunks = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
    return [
        batch
        for chunk in chunks
        for batch in make_batches(list(map(Row, corpus.take(chunk), chunk[:, None])), diffusion)
    ]


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
