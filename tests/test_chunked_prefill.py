"""A prompt that is read in chunks gets the same reply, and holds up no other."""

import contextlib
import itertools
import random

import numpy as np
import pytest
from helpers import byte_tokenizer, diffusion_config, language_model, random_model
from stand_ins import stand_in

import mercury
from mercury.api.outputs import generation_of
from mercury.api.scoring import scoring_request
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.engine.scheduler import CacheTooSmallError
from mercury.schema import ByteSize
from mercury.text.detokenizer import Detokenizer


def model_with(cache=None, noise="absorbing", **shape):
    model = random_model(context_length=700, **shape)
    return language_model(model, diffusion_config(noise=noise), cache=cache)


def prompt_of(length):
    return random.Random(length).choices(range(3, 23), k=length)


def assert_chunks_change_nothing(lm, chunk, lengths=(150, 5, 200, 150), **chosen):
    options = lm.options(max_tokens=8, seed=0, ignore_eos=True, **chosen)
    requests = [lm.request(prompt_of(length), options) for length in lengths]
    engine = lm.engine(3, prefill_tokens=chunk)
    sequences = [engine.submit(request) for request in requests]
    passes = sum(1 for _ in itertools.islice(engine.drain(), 2000))
    assert [generation_of(sequence) for sequence in sequences] == list(lm.run(requests, 3))
    assert passes >= max(lengths) // (chunk + 7) and engine.cache.bytes_in_use == 0


@pytest.mark.parametrize("chunk", [7, 64])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {}),
        ({}, {"sampler": "autoregressive"}),
        ({}, {"revision": 0.5, "refinement_steps": 8}),
        ({"self_conditioning": True}, {}),
        ({"noise": "uniform"}, {}),
        ({"sliding_window": 20, "global_layers": (1,)}, {}),
        ({"cache": CacheConfig("int4")}, {"sampler": "autoregressive", "temperature": 0}),
    ],
)
def test_the_reply_is_the_same(chunk, shape, options):
    assert_chunks_change_nothing(model_with(**shape), chunk, **options)


@pytest.mark.parametrize("name", ["llada21", "fast_dllm_v2", "nemotron", "bd3lm"])
def test_the_reply_of_another_family_is_the_same(name):
    lm = stand_in(name)
    assert_chunks_change_nothing(lm, 7, (41, 3, 30), temperature=0)


def test_long_texts_are_scored_one_after_another():
    engine = model_with().engine(4, prefill_tokens=128)
    requests = [scoring_request([3], prompt_of(length), None) for length in (300, 301, 5)]
    assert [len(report.running) for report in engine.drain(requests)] == [1, 2, 1, 1, 1, 1]


def test_a_draft_model_gets_its_keys_from_the_chunks(tmp_path):
    model_with().save(tmp_path / "model")
    lm = mercury.load(tmp_path / "model", draft_model=tmp_path / "model")
    chosen = {"temperature": 0, "max_tokens": 30, "draft_tokens": 5, "draft_lookup": "none"}
    engine = lm.engine(1, prefill_tokens=50)
    sequence = engine.submit(lm.request(prompt_of(200), lm.options(**chosen)))
    list(engine.drain())
    wanted = lm.generate(prompt_of(200), sampler="autoregressive", temperature=0, max_tokens=30)
    assert sequence.token_ids == wanted.token_ids and sequence.forward_passes < 20


@pytest.mark.parametrize("kv_cache", ["full", "int4"])
@pytest.mark.parametrize("shape", [{}, {"sliding_window": 100, "global_layers": (1,)}])
@pytest.mark.parametrize("chunk", [64, 100])
def test_the_smallest_budget_that_is_accepted_is_enough(kv_cache, shape, chunk):
    lm, text = model_with(**shape), prompt_of(382)
    options = lm.options(max_tokens=4, temperature=0)
    prompts = text, text[:190], prompt_of(318), text[:300], prompt_of(5)
    requests = [lm.request(prompt, options) for prompt in prompts]
    for budget in itertools.count(1024, 1024):
        lm.cache = CacheConfig(kv_cache, ByteSize(budget))
        engine = lm.engine(4, prefill_tokens=chunk)
        with contextlib.suppress(CacheTooSmallError):
            engine.check(requests[0])
            break
    sequences = [engine.submit(request) for request in requests]
    list(itertools.islice(engine.drain(), 200))
    assert [x.finish_reason for x in sequences] == ["length"] * 5
    if kv_cache == "full":
        assert list(map(generation_of, sequences)) == list(lm.run(requests, 1))


def test_other_replies_go_on_while_long_prompts_are_read():
    lm = model_with()
    engine, options = lm.engine(8, prefill_tokens=64), lm.options(sampler="autoregressive")
    first, second, short = (engine.submit(lm.request(prompt_of(n), options)) for n in (600, 500, 9))
    for _ in range(6):
        engine.step()
    assert short.num_output_tokens == 5
    assert (first.work.tokens, second.work.tokens, first.forward_passes) == (6 * 64, 0, 0)
    for sequence in (first, second, short):
        engine.cancel(sequence)
    assert engine.cache.bytes_in_use == 0

    # What the cancelled prompt had read is in the prefix cache.
    again = engine.submit(lm.request(prompt_of(600), options))
    while not again.forward_passes:
        engine.step()
    assert again.work.tokens == 600 - 6 * 64


@pytest.mark.parametrize("seed", range(20))
def test_text_is_decoded_incrementally(seed):
    rng, tokenizer, sizes = random.Random(seed), byte_tokenizer(), []

    def decode(ids):
        sizes.append(len(ids))
        return tokenizer.decode(ids)

    pieces = [tokenizer.encode(text) for text in ("hello", " 好", "é", "🙂\n")]
    pieces += [[token] for token in rng.choices(range(len(tokenizer)), k=4)] + [[tokenizer.end_id]]
    ids = np.concatenate(rng.choices(pieces, k=200))
    detokenizer, end = Detokenizer(decode), 0
    while end < len(ids):
        end += rng.randrange(4)
        assert detokenizer.text_of(ids[:end]) == tokenizer.decode(ids[:end].tolist())
    assert max(sizes) < 80 < len(ids) / 3


def test_the_second_row_of_guidance_is_cut_even_if_the_prompt_is_cached():
    lm, prompt = model_with(), prompt_of(600)
    engine = lm.engine(2, prefill_tokens=64)
    first = engine.submit(lm.request(prompt, lm.options(max_tokens=40, ignore_eos=True)))
    while not first.forward_passes:
        engine.step()
    request = lm.request(prompt, lm.options(max_tokens=8, guidance=1.5, seed=0))
    sequence = engine.submit(request)
    totals = [0, *(sequence.work.tokens for _ in engine.drain())]
    assert np.diff(totals).max() <= 2 * (64 + 8)
    assert [generation_of(sequence)] == list(lm.run([request], 1))
