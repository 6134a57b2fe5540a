"""A block drafter's batches: replies, the places at which blocks start, and the target's states.

A block starts at a token of the reply, its anchor, and drafts the tokens after that one. Every
token of a reply but the last can be an anchor. Shapes: B rows of T tokens, with A anchors each.
"""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mercury.atomic import made_once
from mercury.checkpoint.export import Export
from mercury.data.batches import MicroBatch, MicroBatches
from mercury.data.corpus import Corpus
from mercury.data.source import Source
from mercury.errors import MercuryError
from mercury.model.attention import Layout
from mercury.model.block_drafter import BlockDrafter, LayerOutputs
from mercury.training.batch_sources import CorpusSource
from mercury.training.config import RunConfig
from mercury.training.module import DiffusionModule
from mercury.training.teacher import teacher_corpus

logger = logging.getLogger(__name__)

NO_ANCHOR = -1
_STATE_DTYPE = torch.bfloat16
_REPORT_EVERY = 500


class DrafterBatch(NamedTuple):
    """Replies with their prompts, padded on the right."""

    rows: list[int]  # their numbers in the corpus
    tokens: Tensor  # [B, T]
    lengths: Tensor  # [B]
    anchors: Tensor  # [B, A]: positions, or NO_ANCHOR
    # [B, T, layers + 1, width]: the outputs of the target's layers, and then its last hidden state.
    states: Tensor | None = None

    def to(self, device: torch.device) -> "DrafterBatch":
        moved = (None if x is None else x.to(device) for x in self[1:])
        return DrafterBatch(self.rows, *moved)  # type: ignore[arg-type]


def drafter_batch(
    corpus: Corpus, rows: list[int], max_anchors: int, seed: Sequence[int]
) -> DrafterBatch:
    """Return some rows of a teacher's corpus. A long reply gets a seeded sample of its anchors."""
    tokens, anchors = [], []
    for row, (reply,) in zip(rows, corpus.take(np.array(rows)), strict=True):
        positions = np.flatnonzero(reply.target)[:-1]
        if len(positions) > max_anchors:
            positions = np.random.default_rng([*seed, row]).choice(positions, max_anchors, False)
        tokens.append(torch.from_numpy(reply.tokens).long())
        # A reply of one token has no anchor, and its row still needs a block.
        anchors.append(torch.tensor(positions.tolist() or [NO_ANCHOR]))
    return DrafterBatch(
        rows,
        pad_sequence(tokens, batch_first=True),
        torch.tensor([len(row) for row in tokens]),
        pad_sequence(anchors, batch_first=True, padding_value=NO_ANCHOR),
    )


@torch.no_grad()
def with_computed_states(batch: DrafterBatch, start: Export) -> DrafterBatch:
    """Return `batch` with the states that the target of `start` computes for it."""
    assert isinstance(start.draft_model, BlockDrafter)
    tokens = batch.tokens.to(start.model.device)
    position = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    # No real token sees the padding, since that comes after it.
    layout = Layout(0 * position, position, position, torch.ones_like(tokens, dtype=torch.bool))
    outputs = LayerOutputs(start.draft_model.block.target_layers)
    last_hidden = start.model(tokens, layout, tap=outputs)
    return batch._replace(states=torch.stack([*outputs.kept(), last_hidden], 2).to(_STATE_DTYPE))


class StoredStates:
    """The target's states for every token of a corpus, in a memory-mapped file beside it."""

    def __init__(self, corpus: Corpus, start: Export) -> None:
        assert isinstance(start.draft_model, BlockDrafter)
        layers = start.draft_model.block.target_layers
        shape = corpus.tokens, len(layers) + 1, start.config.model.width
        size = int(np.prod(shape))

        def write(path: Path) -> None:
            gigabytes = size * _STATE_DTYPE.itemsize / 1e9
            logger.info(f"storing {gigabytes:.1f} GB of the target's hidden states")
            with path.open("wb") as file:
                for row in range(len(corpus)):
                    states = with_computed_states(drafter_batch(corpus, [row], 1, []), start).states
                    assert states is not None
                    file.write(states.cpu().view(torch.uint8).numpy().data)
                    if (row + 1) % _REPORT_EVERY == 0:
                        logger.info(f"stored the states of {row + 1:,} replies")

        path = made_once(corpus.path.with_suffix(f".{'-'.join(map(str, layers))}.states"), write)
        self._states = torch.from_file(str(path), size=size, dtype=_STATE_DTYPE).view(shape)
        self._starts = np.concatenate([[0], corpus.lengths.cumsum()])

    def added_to(self, batch: DrafterBatch) -> DrafterBatch:
        rows = [self._states[self._starts[row] : self._starts[row + 1]] for row in batch.rows]
        return batch._replace(states=pad_sequence(rows, batch_first=True).to(batch.tokens.device))


@dataclasses.dataclass(frozen=True)
class _DrafterMicroBatches:
    """The rows that `order` gives each micro-batch, laid out for a block drafter."""

    order: MicroBatches
    max_anchors: int

    def __getitem__(self, index: int) -> MicroBatch:
        order, corpus = self.order, self.order.corpus
        step, offset = divmod(index, order.per_step)
        _, of_step = order.draws(step)
        rows = of_step[offset :: order.per_step]
        groups = [rows] if order.single_pass else [[row] for row in rows]
        num_blocks = np.minimum(corpus.targets[of_step] - 1, self.max_anchors).sum()
        return MicroBatch(
            [drafter_batch(corpus, x, self.max_anchors, [order.seed, step]) for x in groups],
            num_tokens=int(corpus.lengths[rows].sum()),
            num_step_targets=max(int(num_blocks), 1),
        )


class DrafterSource(CorpusSource):
    """Supplies the target's replies with its states, which it stores or computes as it goes.

    On a CPU the target's pass costs more than the drafter's whole step, so by default the states
    are stored there. A GPU computes them faster than a disk would deliver them.
    """

    def __init__(self, config: RunConfig, data: Source, initial: Export) -> None:
        super().__init__(config, teacher_corpus(config, data), initial.config.diffusion)
        if len(self.corpus) and self.corpus.targets.max() < 2:
            raise MercuryError("no reply of init_from has a second token for a drafter to learn")
        self._start = initial
        self._on_cpu = initial.model.device.type == "cpu"
        chosen = config.block_drafter.store_states
        stores = (self._on_cpu if chosen is None else chosen) and len(self.corpus) > 0
        self._stored = StoredStates(self.corpus, initial) if stores else None

    def micro_batches(self) -> _DrafterMicroBatches:
        order = super().micro_batches()
        # One row keeps a CPU busy, so there a pass for each row saves the padding.
        order = dataclasses.replace(order, single_pass=order.single_pass or not self._on_cpu)
        return _DrafterMicroBatches(order, self.config.block_drafter.blocks_per_row)

    def prepare(self, loaded: MicroBatch, module: DiffusionModule) -> MicroBatch:
        if self._stored is None:
            batches = [with_computed_states(batch, self._start) for batch in loaded.batches]
        else:
            batches = [self._stored.added_to(batch) for batch in loaded.batches]
        return loaded._replace(batches=batches)
