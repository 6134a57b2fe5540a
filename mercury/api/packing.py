"""Sequence packing for a given model: how its examples are laid out in rows of a batch.

This is apart from `mercury.data.packing`, which knows nothing of checkpoints.
"""

from mercury.checkpoint.config import CheckpointConfig
from mercury.data.packing import Packer
from mercury.text.tokenizer import Tokenizer


def packer_for(config: CheckpointConfig, tokenizer: Tokenizer | None, max_length: int) -> Packer:
    """Return the packer that suits a model's attention pattern and its special tokens."""
    diffusion = config.diffusion
    return Packer(
        tokenizer,
        max_length,
        separate_turns=diffusion.objective.whole_sequence or diffusion.block_causal,
        vocab_size=config.model.vocab_size,
        end_ids=config.end_token_ids,
        start_token=config.start_token,
        joins_texts=diffusion.attention == "full",
        template_variables=config.defaults.get("chat_template_kwargs"),
    )
