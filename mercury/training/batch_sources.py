"""Where a run's batches come from: the data itself, or a teacher's replies to its prompts."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from typing import Any

from torch.utils.data import DataLoader

from mercury.api.packing import packer_for
from mercury.checkpoint.export import Export
from mercury.data.batches import MicroBatch, MicroBatches
from mercury.data.corpus import Corpus, load_corpus
from mercury.data.source import Source, Split
from mercury.model.transformer import Transformer
from mercury.training.config import RunConfig
from mercury.training.signals import ignore_stop_signals
from mercury.training.teacher import teacher_corpus


class BatchSource(ABC):
    """Supplies each rank's micro-batches, in two stages.

    `loader` reads ahead of training, perhaps in worker processes, so it cannot see the model.
    `prepare` is called just before each forward pass, with the model as it then is. Both must
    depend on the step and not on earlier calls, so that a resumed run equals an unbroken one.
    """

    def __init__(self, config: RunConfig, data: Source, initial: Export) -> None:
        self.config = config
        self.diffusion = initial.config.diffusion
        self.corpus = self.build_corpus(data, initial)

    @abstractmethod
    def build_corpus(self, data: Source, initial: Export) -> Corpus:
        """Return the rows that the steps are drawn from."""

    def micro_batches(self) -> Any:
        """Return the endless sequence of all ranks' micro-batches, which is read by index."""
        config = self.config
        return MicroBatches(
            self.corpus,
            self.diffusion,
            config.data.batch_size,
            config.micro_batches_per_step,
            config.seed,
            single_pass=config.trainer.strategy != "ddp",
            short_share=config.data.short_share,
        )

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

    def prepare(self, loaded: MicroBatch, model: Transformer, step: int) -> MicroBatch:
        """Return what to train on in `step`. An on-policy source generates its rollouts here."""
        return loaded


class CorpusSource(BatchSource):
    """Trains on the data as it is written."""

    def build_corpus(self, data: Source, initial: Export) -> Corpus:
        return corpus_of(data, "train", initial)


class TeacherSource(BatchSource):
    """Trains on the initial model's replies to the data's prompts, written before step 1."""

    def build_corpus(self, data: Source, initial: Export) -> Corpus:
        return teacher_corpus(self.config, data)


def batch_source_for(config: RunConfig, data: Source, initial: Export) -> BatchSource:
    if config.teacher.sampler:
        return TeacherSource(config, data, initial)
    return CorpusSource(config, data, initial)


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
