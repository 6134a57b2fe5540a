"""Which rows a step trains on, and with what noise.

Both are functions of the seed and the step number alone. So a resumed run needs no loader state,
and a step is the same however it is shared out among devices and micro-batches.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from mercury.data.corpus import Corpus
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import Document, Row, make_batch, make_batches, noise_seed

_MIN_PIECE_LENGTH = 8
# These are appended to a row's seed, so that cutting, dropping and noise are independent.
_CUTTING_STREAM = 1
_DROPPING_STREAM = 2


class MicroBatch(NamedTuple):
    """The rows that one device takes through one backward pass."""

    # The rows in groups, with a forward pass for each: a `Batch`, or whatever the objective takes.
    batches: list[Any]
    num_tokens: int  # of the data, each counted once though it may be in both streams
    num_step_targets: int  # in all of the step's micro-batches, which each loss is divided by
    # The objective takes the batches through the model this many more times, with no gradient.
    passes_without_gradient: int = 0
    other_flops: float = 0.0  # These went into making the rows, such as by generating them.

    def to(self, device: torch.device) -> "MicroBatch":
        return self._replace(batches=[batch.to(device) for batch in self.batches])


@dataclass(frozen=True)
class MicroBatches:
    """The endless sequence of a run's micro-batches, over a corpus that is shuffled each epoch.

    With n micro-batches in a step, item i holds every n-th row of step i // n, from row i % n on.
    """

    corpus: Corpus
    diffusion: DiffusionConfig
    batch_size: int  # the rows in a whole step
    per_step: int
    seed: int
    # Devices that shard weights must make the same number of passes, whatever their rows' lengths.
    single_pass: bool = False
    short_share: float = 0.0  # of the rows of joined texts, which are cut into shorter documents
    prompt_dropout: float = 0.0  # the share of the rows that have masks in place of their prompt

    def draws(self, step: int) -> tuple[list[int], list[int]]:
        """Return the epoch and the number in the corpus of each row of a whole step."""
        return shuffled_draws(len(self.corpus), self.seed, step, self.batch_size)

    def __getitem__(self, index: int) -> MicroBatch:
        step, offset = divmod(index, self.per_step)
        epochs, row_numbers = self.draws(step)
        share = slice(offset, None, self.per_step)
        contents = self.corpus.take(np.array(row_numbers[share]))
        rows = [
            Row(documents, noise_seed(self.seed, epoch, row))
            for documents, epoch, row in zip(
                contents, epochs[share], row_numbers[share], strict=True
            )
        ]
        # With shifted logits or a clean stream, nothing could predict a piece's first token.
        if not (self.diffusion.logit_shift or self.diffusion.has_clean_stream):
            rows = [_maybe_cut(row, self.short_share) for row in rows]
        if self.prompt_dropout:
            assert self.diffusion.mask_token_id is not None
            mask = self.diffusion.mask_token_id
            rows = [_maybe_without_prompt(row, self.prompt_dropout, mask) for row in rows]
        if self.single_pass:
            batches = [make_batch(rows, self.diffusion)]
        else:
            batches = make_batches(rows, self.diffusion)
        return MicroBatch(
            batches,
            num_tokens=sum(len(document.tokens) for row in rows for document in row.documents),
            num_step_targets=int(self.corpus.targets[row_numbers].sum()),
        )


def shuffled_draws(size: int, seed: int, step: int, count: int) -> tuple[list[int], list[int]]:
    """Return the epochs and the numbers of the `count` items that `step` draws from `size`."""
    epochs = []
    numbers = []
    for drawn in range(step * count, (step + 1) * count):
        epoch, place = divmod(drawn, size)
        epochs.append(epoch)
        numbers.append(int(_permutation(size, seed, epoch)[place]))
    return epochs, numbers


def _maybe_cut(row: Row, share: float) -> Row:
    """With probability `share`, cut a row of joined texts into 2, 4, 8 or more equal documents.

    With full attention over long rows alone, a new model stays at a unigram model's loss for many
    hundreds of steps, until it finds that near tokens matter. Short documents teach it that, and
    also the short canvases of decoding. The cuts ignore the text, so they give away nothing.
    """
    document = row.documents[0]
    max_halvings = (len(document.tokens) // _MIN_PIECE_LENGTH).bit_length() - 1
    if not document.joined or max_halvings < 1:
        return row
    rng = np.random.default_rng([*row.seed, _CUTTING_STREAM])
    if rng.random() >= share:
        return row
    count = 2 ** rng.integers(1, max_halvings + 1)
    tokens, targets = (np.array_split(x, count) for x in (document.tokens, document.target))
    pieces = [Document(*pair, ends=False) for pair in zip(tokens, targets, strict=True)]
    pieces[0] = pieces[0]._replace(uncounted=document.uncounted)
    return row._replace(documents=pieces)


def _maybe_without_prompt(row: Row, share: float, mask_token_id: int) -> Row:
    """With probability `share`, mask all that a chat gives, as guidance's second row has it."""
    document = row.documents[0]
    has_prompt = document.canvas > 0
    if not has_prompt or np.random.default_rng([*row.seed, _DROPPING_STREAM]).random() >= share:
        return row
    tokens = np.where(document.target, document.tokens, mask_token_id)
    return row._replace(documents=[document._replace(tokens=tokens)])


def validation_rows(corpus: Corpus, max_rows: int) -> list[Row]:
    """Return the same rows with the same seeds in every run, so that their losses compare."""
    numbers = _permutation(len(corpus), 0, 0)[:max_rows]
    pairs = zip(corpus.take(numbers), numbers.tolist(), strict=True)
    return [Row(documents, [number]) for documents, number in pairs]


@functools.lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
