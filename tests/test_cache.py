"""The paged cache: packing, sharing, the budget and swapping."""

import random

import numpy as np
import pytest
import torch
from helpers import diffusion_config, language_model, random_model

from mercury import MercuryError
from mercury.engine.kv_cache.attention_metadata import attention_metadata
from mercury.engine.kv_cache.block_manager import BlockTable, CacheConfig, KVCache
from mercury.engine.kv_cache.quantisation import FORMATS, PAGE, format_of
from mercury.engine.kv_cache.reference_attention import ReferenceAttention
from mercury.engine.kv_cache.spans import PassInput
from mercury.model.config import MoEConfig

PRECISIONS = ["full", "fp8", "int4", "adaptive"]


def lm_with(precision, budget=None, **shape):
    model = random_model(context_length=512, **shape)
    return language_model(model, diffusion_config(), cache=CacheConfig(precision, budget))


def text(length, seed=0):
    return random.Random(seed).choices(range(23), k=length)


def allocated(cache):
    """The bytes of the tensors that really exist."""
    tensors = [part for pool in cache.pools.values() for parts in pool.layers for part in parts]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def round_trip(name, pages):
    return FORMATS[name].dequantise(FORMATS[name].quantise(pages), pages.dtype)


def submit(lm, engine, prompts, **options):
    return [engine.submit(lm.request(prompt, lm.options(**options))) for prompt in prompts]


def test_packing_is_as_close_as_its_bits_allow():
    pages = torch.randn(3, PAGE, 4, 16, generator=torch.manual_seed(0))
    pages[:, :, 0, 3] += 200  # an outlying channel of the keys
    pages[:, 5, 2:] *= 1e-3  # a token with small values
    error = (round_trip("int4", pages) - pages).abs()
    for part, dim in ((slice(0, 2), 1), (slice(2, 4), 3)):
        least, most = pages[:, :, part].aminmax(dim=dim, keepdim=True)
        assert (error[:, :, part] <= (most - least) / 29 + least.abs() / 1000).all()
    error = (round_trip("fp8", pages) - pages).abs()
    assert error[:, :, :2].max() < 0.25  # on keys of spread 1, whatever their mean
    assert (error <= pages.abs() / 16 + pages.abs().amax(3, keepdim=True) * 1e-5)[:, :, 2:].all()


@pytest.mark.parametrize("name", ["fp8", "int4"])
@pytest.mark.parametrize("value", [0, 3, 1e-20, -1e9])
def test_a_constant_page_stays_finite(name, value):
    found = round_trip(name, torch.full((1, PAGE, 2, 8), float(value)))
    assert found.isfinite().all() and (abs(value) > 10 or (found - value).abs().max() < 1e-6)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("seed", range(3))
def test_attention_reads_earlier_pages_packed_and_the_newest_whole(precision, seed):
    """Against a loop over queries, with the sequence cut into passes at random."""
    rng, config = random.Random(seed), random_model(layers=1, context_length=512).config
    query, stored = torch.randn(2, 420, 4, 8)
    whole = stored[: 6 * PAGE].unflatten(0, (6, 1, PAGE))
    packed = torch.cat([round_trip(format_of(precision, i), x)[0] for i, x in enumerate(whole)])
    cache = KVCache(config, CacheConfig(precision), torch.device("cpu"), torch.float32)
    table, clean_end = BlockTable(), 0
    while clean_end < 400:
        clean_end = min(clean_end + rng.choice([1, 7, 64 - clean_end % 64, 150]), 400)
        end = clean_end + rng.choice([0, 20])
        span = cache.reserve(table, PassInput(np.zeros(end, int), clean_end))
        cache.allocate()
        fed = slice(span.start, end)
        found = ReferenceAttention(cache, attention_metadata(cache, [span]))(
            0, query[None, fed], *stored[None, fed].chunk(2, 2)
        )
        for position in range(span.start, end):
            cut = min(position, clean_end) // PAGE * PAGE
            seen = torch.cat(
                [packed[:cut], stored[cut : position + 1 if position < clean_end else end]]
            )
            key, value = seen.repeat_interleave(2, 1).chunk(2, 1)
            weights = (torch.einsum("hd,thd->ht", query[position], key) / 8**0.5).softmax(1)
            wanted = torch.einsum("ht,thd->hd", weights, value)
            torch.testing.assert_close(found[0, position - span.start], wanted)


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_logits_go_through_the_packed_cache(precision):
    exact, packed = (lm_with(one).logits(text(200))[0] for one in ("full", precision))
    torch.testing.assert_close(packed[:PAGE], exact[:PAGE], atol=1e-4, rtol=0)
    assert 1e-3 < (packed - exact)[PAGE:].abs().mean() < 0.15 * exact.std()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("seed", range(4))
def test_a_reply_depends_on_neither_batch_nor_sharing_nor_swapping(precision, seed):
    rng, shape = random.Random(seed), {"moe": MoEConfig(8, 2, 16)} if seed == 3 else {}
    free = lm_with(precision, **shape)
    budget = free.engine(1).cache.peak_bytes(400, 18)
    lm, replies = lm_with(precision, budget, **shape), []
    engine = lm.engine(8)

    def step():
        assert engine.step() and allocated(engine.cache) <= budget

    for index in range(14):
        prompt = text(rng.choice([0, 50, 64, 128, 290]), rng.randint(0, 1))
        prompt += text(
            rng.choice([1, 30, 60]) if not prompt or rng.random() < 0.7 else 0, 9 + index
        )
        options = (
            {"sampler": "autoregressive"} if index % 4 == 0 else {"block_size": rng.randint(3, 9)}
        )
        options |= {"cache": "none" if index == 5 else "exact", "refinement_steps": 2}
        replies += submit(
            lm, engine, [prompt], seed=index, max_tokens=rng.randint(20, 40), **options
        )
        step()
        if index % 6 == 5:
            engine.cancel(rng.choice(replies))
    while engine.busy:
        step()
    assert engine.cache.bytes_in_use == 0
    for reply in replies:
        (alone,) = free.run([reply.request], 1)
        kept = len(reply.token_ids) if reply.finish_reason == "cancelled" else None
        assert reply.token_ids == alone.token_ids[:kept]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shared", [0, 70])
def test_a_full_cache_swaps_requests_out_and_back(precision, shared):
    prompts = [text(shared) + text(50, seed) for seed in range(1, 7)]
    options, free = {"seed": 0, "max_tokens": 250, "block_size": 16}, lm_with(precision)
    budget = int(1.5 * free.engine(1).cache.peak_bytes(shared + 310, 32))
    engine, on_host = lm_with(precision, budget).engine(6), set()
    replies = submit(free, engine, prompts, **options)
    while engine.step():
        on_host |= {reply for reply in replies if reply.block_table.host_copies}
        assert allocated(engine.cache) <= budget
    assert on_host and replies[0] not in on_host and not engine.busy
    wanted = [(out.token_ids, out.forward_passes) for out in free.generate(prompts, **options)]
    assert [(reply.token_ids, reply.forward_passes) for reply in replies] == wanted


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_common_prefix_is_computed_and_stored_once(precision, batch_size):
    lm, fed = lm_with(precision), []
    prompts = [text(5 * PAGE) + text(9, seed) for seed in range(1, 9)]
    alone = [lm.generate(prompt, seed=0, max_tokens=4).token_ids for prompt in prompts]
    lm.model.register_forward_hook(lambda _, inputs, out: fed.append(inputs[0].numel()))
    engine = lm.engine(batch_size)
    replies = submit(lm, engine, prompts, seed=0, max_tokens=4)
    while engine.step():
        cache = engine.cache
        assert allocated(cache) <= cache.bytes_for(6 * PAGE) + 7 * cache.full.page_bytes
    assert sum(fed) == 5 * PAGE + 8 * 9 + 4 * sum(reply.forward_passes for reply in replies)
    assert [reply.token_ids for reply in replies] == alone


def test_sequences_of_very_different_lengths_share_a_pass():
    lm = language_model(random_model(context_length=1200), diffusion_config())
    prompts, options = [text(1100), text(5, 1), text(1050, 2)], {"seed": 0, "max_tokens": 8}
    assert lm.generate(prompts, **options) == [lm.generate(one, **options) for one in prompts]


def test_the_same_page_after_another_start_is_not_shared():
    lm = lm_with("full")
    prompts = [text(PAGE, seed) + text(PAGE + 5) for seed in (1, 2)]
    assert lm.generate(prompts, seed=0) == [lm.generate(prompt, seed=0) for prompt in prompts]


def test_memory_follows_the_tokens_in_use():
    lm = lm_with("full")
    engine, page = lm.engine(8), 2 * PAGE * 2 * 2 * 8 * 4
    submit(lm, engine, [text(300, seed) for seed in range(7)], max_tokens=4)
    submit(lm, engine, [[1]], max_tokens=40)
    engine.step()
    assert allocated(engine.cache) == (7 * 5 + 1) * page
    for _ in range(5):
        engine.step()
    assert allocated(engine.cache) == page


def test_adaptive_precision_falls_as_the_sequence_grows():
    cache = lm_with("adaptive").engine(1).cache
    per_token = [cache.bytes_for(length) / length for length in (64, 128, 256, 512)]
    assert per_token == sorted(set(per_token), reverse=True)
    assert lm_with("int4").engine(1).cache.bytes_for(512) < cache.bytes_for(512)
    assert lm_with("fp8").engine(1).cache.bytes_for(512) > cache.bytes_for(512)


def test_what_cannot_work_is_refused():
    with pytest.raises(MercuryError, match=r"needs 81\.92 kB of cache, and kv_budget is 20 kB"):
        lm_with("full", "20kB").generate([1])
    whole = diffusion_config(whole_sequence=True)
    with pytest.raises(MercuryError, match="needs cache=prefix"):
        language_model(random_model(), whole, cache=CacheConfig("int4")).generate([1])
    with pytest.raises(MercuryError, match="kv_budget must be a size"):
        CacheConfig(kv_budget="lots")


@pytest.mark.parametrize("precision", ["full", "int4"])
def test_pools_that_grow_in_place_give_the_same_replies(precision, monkeypatch):
    model = random_model(context_length=700, layers=1)
    lm = language_model(model, diffusion_config(block_size=16), cache=CacheConfig(precision))
    prompts, options = [[1] * 5, [2] * 560, [3] * 70], {"seed": 0, "max_tokens": 300}
    wanted = lm.generate(prompts, refinement_steps=1, **options)
    monkeypatch.setattr("mercury.engine.kv_cache.pool._MIN_MAPPED_BYTES", 1)
    assert lm.generate(prompts, refinement_steps=1, **options) == wanted
