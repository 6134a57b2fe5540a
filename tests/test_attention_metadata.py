"""The one description of a pass, against the visibility rule that training uses."""

import random

import numpy as np
import pytest
import torch

from mercury.engine.kv_cache.attention_metadata import attention_metadata
from mercury.engine.kv_cache.block_manager import BlockTable, CacheConfig, KVCache
from mercury.engine.kv_cache.kernel_attention import KernelAttention
from mercury.engine.kv_cache.quantisation import PAGE
from mercury.engine.kv_cache.spans import PassInput
from mercury.model.attention import Layout, visible
from mercury.model.config import ModelConfig

SHAPE = ModelConfig(9, 999, 1, heads=1)


def random_pass(seed):
    """Up to four sequences, each partly cached, under causal, block-causal or full attention."""
    rng = random.Random(seed)
    cache, inputs, spans = KVCache(SHAPE, CacheConfig(), torch.device("cpu"), torch.float32), [], []
    for number in range(rng.randint(1, 4)):
        size, table = rng.choice([1, 1, 4, 32]), BlockTable()
        kind = {"clean_block_size": size, "full_attention": rng.random() < 0.2}
        cached, final = sorted(size * rng.randint(0, 150 // size) for _ in range(2))
        draft = rng.choice([0, 3]) if size == 1 else 0
        tokens = np.full(final + draft + rng.randint(1, 25), number)
        cache.reserve(table, PassInput(tokens[: cached + 1], cached, **kind))
        inputs.append(PassInput(tokens, final, draft, **kind))
        spans.append(cache.reserve(table, inputs[-1]))
    cache.allocate()
    return cache, inputs, attention_metadata(cache, spans)


@pytest.mark.parametrize("seed", range(30))
def test_a_row_sees_what_it_would_see_in_training(seed):
    _, inputs, metadata = random_pass(seed)
    for index, (one, span) in enumerate(zip(inputs, metadata.spans, strict=True)):
        position = torch.arange(len(one.tokens))[None]
        clean_end = 0 if one.full_attention else one.num_final_tokens + one.num_draft_tokens
        is_clean = position < clean_end
        block = torch.where(is_clean, position - position % one.clean_block_size, clean_end)
        layout = Layout(0 * position, position, block, is_clean)
        wanted = visible(layout, layout)[0, span.start :]
        rows = slice(*metadata.query_start[index : index + 2])
        assert torch.equal(position < torch.tensor(metadata.visible_end[rows])[:, None], wanted)
        for window in None, 1, 7, 64:
            seen = visible(layout, layout, window)[0, span.start :]
            assert metadata.attention_pairs(index, window) == seen.sum()
    assert len(set(metadata.slot_mapping)) == len(metadata.positions)


@pytest.mark.parametrize("seed", range(30))
def test_chunks_feed_every_row_in_order_and_after_all_that_it_sees(seed):
    cache, _, metadata = random_pass(seed)
    chunks, attention = list(metadata.chunks(20)), KernelAttention(cache, metadata, SHAPE)
    rows = range(len(metadata.positions))
    assert [row for chunk in chunks for row in rows[chunk]] == list(rows)
    for chunk in chunks:
        arrays = attention.arrays(chunk)
        assert len(rows[chunk]) <= 20 or len(set(arrays["visible_end"])) == 1
        for first, end, _, written_offset in arrays["tiles"]:  # one for each sequence
            position, slots = arrays["position"][first:end], arrays["slot_mapping"][first:end]
            assert arrays["visible_end"][first:end].max() <= position[-1] + 1
            assert (arrays["pages"][written_offset + position // PAGE] == slots // PAGE).all()
