"""What differs between the kinds of run: where rows come from, the objective, and validation."""

import logging
from typing import NamedTuple

import lightning

from mercury.checkpoint.export import Export
from mercury.data.corpus import Corpus
from mercury.data.source import Source
from mercury.diffusion.objective import Objective
from mercury.errors import MercuryError
from mercury.training.batch_sources import BatchSource, corpus_of, corpus_source
from mercury.training.block_drafter.batches import DrafterSource
from mercury.training.block_drafter.objective import DrafterObjective
from mercury.training.block_drafter.validation import DrafterValidation
from mercury.training.callbacks import Validation
from mercury.training.config import RunConfig
from mercury.training.module import TrainingObjective
from mercury.training.rl.objective import PolicyObjective
from mercury.training.rl.questions import Questions
from mercury.training.rl.source import RolloutSource
from mercury.training.teacher import teacher_corpus

logger = logging.getLogger(__name__)


class Parts(NamedTuple):
    """What the one Lightning module is given for a run."""

    batch_source: BatchSource
    objective: TrainingObjective
    validation: lightning.Callback


def parts_of(config: RunConfig, data: Source, start: Export, is_rank_zero: bool) -> Parts:
    """Prepare the data of the run that begins from `start`, and return its parts."""
    diffusion, vocab_size = start.config.diffusion, start.config.model.vocab_size
    if isinstance(data, Questions):
        if is_rank_zero:
            data.log()
        policy = PolicyObjective(config.rl, diffusion, vocab_size)
        validation = Validation(config, start, corpus_of(data, "validation", start), None)
        return Parts(RolloutSource(config, data, start, policy), policy, validation)
    if config.block_drafter.layers:
        replies = DrafterSource(config, data, start)
        held_out = teacher_corpus(config, data, "validation")
        _check_data(config, replies.corpus, held_out, is_rank_zero)
        drafting = DrafterObjective(config.block_drafter.label_temperature)
        return Parts(replies, drafting, DrafterValidation(config, start, held_out))
    source, held_out = corpus_source(config, data, start), corpus_of(data, "validation", start)
    _check_data(config, source.corpus, held_out, is_rank_zero)
    if config.data.prompt_dropout and not source.corpus.has_prompts:
        raise MercuryError("data.prompt_dropout has no effect on texts, which have no prompts")
    objective = Objective(diffusion, vocab_size, config.build_loss())
    return Parts(source, objective, Validation(config, start, held_out, source.corpus))


def _check_data(config: RunConfig, corpus: Corpus, held_out: Corpus, is_rank_zero: bool) -> None:
    """Refuse data that has nothing to train on, and otherwise say what it has."""
    max_length = config.data.max_length
    if not corpus:
        too_long = f"every row is longer than data.max_length={max_length}"
        cause = too_long if corpus.too_long else "it has no text to learn"
        raise MercuryError(f"nothing to train on in {config.data.path or 'the data'}: {cause}")
    if not is_rank_zero:
        return
    targets = corpus.targets.sum()
    logger.info(f"data: {len(corpus):,} rows with {targets:,} targets, {len(held_out):,} held out")
    if dropped := corpus.too_long + held_out.too_long:
        logger.warning(f"warning: left out {dropped} rows longer than data.max_length={max_length}")
    if not held_out:
        logger.warning(
            "warning: nothing is held out, so no validation is logged; see data.validation_path"
        )
