"""Where a run's batches come from: the data, or a teacher's replies. `rl` adds rollouts."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from mercury.api.packing import packer_for
from mercury.checkpoint.export import Export
from mercury.data.batches import MicroBatch, MicroBatches
from mercury.data.corpus import Corpus, load_corpus
from mercury.data.source import Source, Split
from mercury.diffusion.config import DiffusionConfig
from mercury.training.config import RunConfig
from mercury.training.signals import ignore_stop_signals
from mercury.training.teacher import teacher_corpus

if TYPE_CHECKING:
    from mercury.training.module import DiffusionModule


class BatchSource(ABC):
    """Supplies each rank's micro-batches, in two stages.

    `loader` reads ahead of training, perhaps in worker processes, so it cannot see the model.
    `prepare` is called just before each forward pass, with the model as it then is. Both must
    depend only on the step and on `state`, so that a resumed run equals an unbroken one.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.metrics: dict[str, float] = {}  # These are logged with the latest step.

    @abstractmethod
    def micro_batches(self) -> Any:
        """Return the endless sequence of all ranks' micro-batches, which is read by index."""

    def loader(self, first_step: int, rank: int) -> DataLoader:
        """Return the micro-batches of `rank` from `first_step` on. They never run out."""
        config = self.config
        first = first_step * config.micro_batches_per_step + rank
        return DataLoader(
            self.micro_batches(),
            batch_size=None,
            sampler=itertools.count(first, config.trainer.world_size),
            num_workers=config.data.workers,
            worker_init_fn=ignore_stop_signals,
        )

    def prepare(self, loaded: Any, module: "DiffusionModule") -> MicroBatch:
        """Return what to train on now, given an item of `micro_batches`."""
        return loaded

    def state(self, steps_taken: int) -> Any:
        """Return plain values that the next step needs and could not make again, or None."""
        return None

    def restore(self, state: Any) -> None:  # noqa: B027 (Most sources have no state.)
        """Take back what `state` returned, when the run resumes."""


class CorpusSource(BatchSource):
    """Draws each step's rows from a corpus that is fixed before the first."""

    def __init__(self, config: RunConfig, corpus: Corpus, diffusion: DiffusionConfig) -> None:
        super().__init__(config)
        self.corpus = corpus
        self.diffusion = diffusion

    def micro_batches(self) -> Any:
        config = self.config
        return MicroBatches(
            self.corpus,
            self.diffusion,
            config.data.batch_size,
            config.micro_batches_per_step,
            config.seed,
            single_pass=config.trainer.strategy != "ddp",
            short_share=config.data.short_share,
            prompt_dropout=config.data.prompt_dropout,
        )


def corpus_source(config: RunConfig, data: Source, initial: Export) -> CorpusSource:
    """Return the data as it is written, or with a teacher the replies of `initial` to it."""
    corpus = (
        teacher_corpus(config, data)
        if config.teacher.sampler
        else corpus_of(data, "train", initial)
    )
    return CorpusSource(config, corpus, initial.config.diffusion)


def corpus_of(data: Source, split: Split, initial: Export) -> Corpus:
    """Return one split of the data, tokenised and packed for the model `initial`.

    Held-out texts are never rearranged for filling in, so their metrics compare between runs.
    """
    packer = packer_for(initial.config, initial.tokenizer, data.config.max_length)
    packer = dataclasses.replace(packer, first_release=data.first_release)
    if split == "train":
        share = data.config.fim_share
        packer = dataclasses.replace(packer, fill_in=initial.config.fill_in, fim_share=share)
    return load_corpus(data, split, packer)
