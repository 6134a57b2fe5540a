"""How a GPU divides the attention of one pass, between our kernel and flash attention."""

from typing import NamedTuple

from mercury.engine.kv_cache.attention_metadata import AttentionMetadata
from mercury.engine.kv_cache.block_manager import KVCache
from mercury.kernels.dispatch import num_processors
from mercury.kernels.paging import FEW_ROWS, MANY_ROWS, Tiling
from mercury.model.config import ModelConfig

# Flash attention cannot be replayed, so it takes only spans that keep a GPU busy anyway.
MIN_FLASH_TOKENS = 1024
MIN_KEYS_TO_SPLIT = 1024
_MAX_KEY_SPLITS = 16


class FlashSpan(NamedTuple):
    """Rows that start a sequence and see only one another, so that no page need be read."""

    rows: slice
    is_causal: bool


def flash_spans(cache: KVCache, metadata: AttentionMetadata) -> dict[int, FlashSpan]:
    """Return the long spans that flash attention can take, by the index of their sequence."""
    if cache.quantises or cache.dtype.itemsize != 2:
        return {}
    found = {}
    for index, span in enumerate(metadata.spans):
        is_causal = span.clean_end > 0
        length = min(span.clean_end, span.stop) if is_causal else span.stop
        is_plain = span.clean_block_size == 1 if is_causal else length == span.num_visible_tokens
        if span.start == 0 and is_plain and length >= MIN_FLASH_TOKENS:
            first = metadata.query_start[index]
            found[index] = FlashSpan(slice(first, first + length), is_causal)
    return found


def tilings_of(cache: KVCache) -> list[Tiling]:
    """Return a tiling for each form of the kernel that may serve `cache`."""
    # A tile of many rows fits the registers only with 16-bit values that need no dequantising.
    is_light = cache.dtype.itemsize == 2 and not cache.quantises
    rows = [FEW_ROWS, MANY_ROWS] if is_light else [FEW_ROWS]
    return [Tiling(size, splits) for size in rows for splits in (1, 2)]


def tiling_for(cache: KVCache, metadata: AttentionMetadata, model: ModelConfig) -> Tiling:
    """Return tiles that suit the pass's mean sequence, and enough splits to occupy the GPU."""
    num_sequences = len(metadata.spans)
    query_rows = len(metadata.positions) * model.heads // model.kv_heads
    rows = tilings_of(cache)[-1].rows if query_rows > FEW_ROWS * num_sequences else FEW_ROWS
    if max(metadata.visible_end) < MIN_KEYS_TO_SPLIT:
        return Tiling(rows)
    num_programs = max(query_rows // rows, num_sequences) * model.kv_heads
    wanted = min(max(2 * num_processors(cache.device) // num_programs, 1), _MAX_KEY_SPLITS)
    return Tiling(rows, 1 << (wanted.bit_length() - 1))  # A power of two keeps the graphs few.
