"""The drafter that a run starts from, and the export that the run ends in."""

import dataclasses
import itertools

import numpy as np
import torch

from mercury.api.loading import open_checkpoint
from mercury.checkpoint.export import Export
from mercury.data.corpus import Corpus
from mercury.data.source import Source
from mercury.errors import MercuryError
from mercury.model.block_drafter import BlockDrafter, BlockDrafterConfig
from mercury.model.config import ModelConfig
from mercury.model.weights import ALL_ROWS, ReadWeights
from mercury.training.config import RunConfig
from mercury.training.start import with_decoding_defaults
from mercury.training.teacher import load_initial, teacher_corpus

_DEFAULT_BLOCK_SIZE = 4
_DEFAULT_LAYER_DEPTHS = (0.27, 0.73, 1.0)  # as fractions of the target's


def target_with_new_drafter(config: RunConfig, data: Source) -> Export:
    """Return the frozen target on this rank's device, whose `draft_model` is the model to train.

    The drafter's vocabulary comes from the target's replies, so those are written first.
    """
    target = load_initial(config).export()
    shape, settings = target.config.model, config.block_drafter
    if not target.config.diffusion.predicts_next_token:
        raise MercuryError("a block drafter needs an init_from that predicts the next token")
    target = dataclasses.replace(target, config=with_decoding_defaults(target.config, config))
    default_layers = {max(round(depth * shape.layers) - 1, 0) for depth in _DEFAULT_LAYER_DEPTHS}
    block = BlockDrafterConfig(
        target_layers=settings.target_layers or tuple(sorted(default_layers)),
        num_target_layers=shape.layers,
        block_size=config.block_size or _DEFAULT_BLOCK_SIZE,
        mask_token_id=0,  # Any token serves, since each place in the block adds its own vector.
        logit_shift=True,
        normalises_features=True,
        reads_last_hidden=True,
        correction_rank=settings.correction_rank,
    )
    if settings.vocabulary is not None and settings.vocabulary < shape.vocab_size:
        corpus = teacher_corpus(config, data)
        vocabulary = _commonest_tokens(corpus, shape.vocab_size, settings.vocabulary)
        block = dataclasses.replace(block, vocabulary=vocabulary)
    torch.manual_seed(config.seed)
    drafter = BlockDrafter(_drafter_shape(config, shape), block)
    drafter.initialise_own_weights()
    return dataclasses.replace(target, draft_model=drafter)


def export_with_drafter(config: RunConfig, start: Export, read: ReadWeights) -> Export:
    """Return `init_from` in its own precision, carrying the drafter that `read` gives."""
    assert config.init_from is not None and isinstance(start.draft_model, BlockDrafter)
    target = open_checkpoint(
        config.init_from,
        mask_token_id=config.mask_token_id,
        tokenizer=config.data.tokenizer,
        family_options=config.family_options,
    )
    with torch.device("meta"):
        drafter = BlockDrafter(start.draft_model.config, start.draft_model.block)
    weights = {name: read(name, ALL_ROWS) for name in drafter.state_dict()}
    drafter.load_state_dict(weights, assign=True)
    exported = dataclasses.replace(target.config, decoding=start.config.decoding, tuned={})
    return Export(exported, target.model, target.tokenizer, drafter)


def _drafter_shape(config: RunConfig, target: ModelConfig) -> ModelConfig:
    """Return layers with the target's width, heads and RoPE."""
    assert config.block_drafter.layers is not None
    return ModelConfig(
        vocab_size=target.vocab_size,
        context_length=target.context_length,
        layers=config.block_drafter.layers,
        width=target.width,
        heads=target.heads,
        kv_heads=target.kv_heads,
        head_width=target.head_width,
        mlp_width=config.block_drafter.mlp_width or 2 * target.width,
        rope_base=target.rope_base,
        rope_scaling=target.rope_scaling,
        tie_embeddings=False,
        head_bias=target.head_bias,
    )


def _commonest_tokens(corpus: Corpus, vocab_size: int, count: int) -> tuple[int, ...]:
    """Return the `count` tokens that the replies use most. Among equals, the lower ids win."""
    occurrences = np.zeros(vocab_size, np.int64)
    for reply in itertools.chain.from_iterable(corpus.rows()):
        np.add.at(occurrences, reply.tokens[reply.target], 1)
    return tuple(sorted(np.argsort(-occurrences, kind="stable")[:count].tolist()))
