"""Where a run's rows come from."""

import dataclasses

from mercury.api.packing import packer_for
from mercury.checkpoint.config import CheckpointConfig
from mercury.data.corpus import Corpus, packed
from mercury.data.source import Source, Split
from mercury.text.tokenizer import Tokenizer


def corpus_of(
    source: Source, split: Split, config: CheckpointConfig, tokenizer: Tokenizer | None
) -> Corpus:
    """Held-out texts are never rearranged, so their metrics compare whatever the mix."""
    packer = packer_for(config, tokenizer, source.config.max_length)
    if split == "train":
        share = source.config.fim_share
        packer = dataclasses.replace(packer, fill_in=config.fill_in, fim_share=share)
    return packed(source, split, packer)
