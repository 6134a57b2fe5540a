"""What a pass reads on a whole-sequence model, such as MDLM, SEDD, LLaDA or Dream.

Such a model has no clean stream. Every token sees every other, so a key changes whenever any token
does, and no cache is exact. The option `cache` chooses between recomputing everything and the two
approximations of Fast-dLLM (Wu et al., 2025). In both, a block's first pass reads the whole
sequence and stores its keys. The block's other passes reuse:

- under `prefix`, the keys before the block;
- under `dual`, the keys before it and those after it.
"""

from mercury.engine.kv_cache.spans import PassInput
from mercury.engine.sequence import Sequence


def full_attention_input(
    sequence: Sequence, first_needed: int, block_end: int, block_passes: int
) -> PassInput:
    """Return the input of a pass that needs the hidden states from `first_needed` to `block_end`.

    `block_passes` is the number of passes that the block has had.
    """
    mode = sequence.options.cache
    if mode == "none":
        return PassInput(sequence.tokens, 0, use_cache=False, full_attention=True)
    is_first_pass = block_passes == 0
    return PassInput(
        sequence.tokens,
        num_final_tokens=first_needed,
        full_attention=True,
        refresh_cache=is_first_pass,
        compute_end=block_end if mode == "dual" and not is_first_pass else None,
    )
