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
from mercury.diffusion.streams import Batch, Row, make_batches


class Part(NamedTuple):
    """One device's micro-batch."""

    batches: list[Batch]
    step_targets: int  # in all of the step's parts: what every part's loss is divided by

    def to(self, device: torch.device) -> "Part":
        return Part([batch.to(device) for batch in self.batches], self.step_targets)


@dataclass(frozen=True)
class TrainingParts:
    """Part `index` is the `index % parts`-th share of step `index // parts`."""

    corpus: Corpus
    diffusion: DiffusionConfig
    batch_size: int
    parts: int
    seed: int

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
        return Part(make_batches(own, self.diffusion), int(self.corpus.targets[rows].sum()))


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
