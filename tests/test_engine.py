"""The generation loop: batching, the cache, stopping and streaming."""

import contextlib
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
from helpers import (
    Scripted,
    byte_tokenizer,
    diffusion_config,
    language_model,
    random_model,
    reciting,
)

import mercury
from mercury import MercuryError
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.engine.scheduler import CacheTooSmallError

PROMPTS = [[3], [5, 1, 4, 1, 5, 9, 2], list(range(19))]
KINDS = {
    "block": {},
    "timed": {"scores": "free"},
    "uniform": {"noise": "uniform"},
    "whole": {"whole_sequence": True},
}
CASES = [("block", sampler) for sampler in ("threshold", "confidence", "entropy", "autoregressive")]
CASES += [
    ("timed", "euler"),
    ("timed", "threshold"),
    ("uniform", "analytic"),
    ("whole", "confidence"),
]


def lm_of(kind, end_ids=()):
    timed = kind in ("timed", "uniform")
    model = random_model(time_conditioning=timed, stream_embedding=kind == "uniform")
    return language_model(model, diffusion_config(**KINDS[kind]), end_ids)


def reciting_text(text):
    tokenizer = byte_tokenizer()
    vocab = len(tokenizer) + 1
    model = reciting([*tokenizer.encode(text), tokenizer.end_id], vocab)
    return language_model(model, diffusion_config(vocab), [tokenizer.end_id], tokenizer)


@pytest.mark.parametrize(("kind", "sampler"), CASES)
@pytest.mark.parametrize("temperature", [0, 0.9])
def test_a_reply_is_the_same_alone_together_and_admitted_late(kind, sampler, temperature):
    lm = lm_of(kind, end_ids=[7])
    options = {"sampler": sampler, "temperature": temperature, "seed": 5, "max_tokens": 22}
    alone = [lm.generate(prompt, **options) for prompt in PROMPTS]
    assert lm.generate(PROMPTS, **options) == alone
    assert lm.generate(PROMPTS[::-1], batch_size=2, **options) == alone[::-1]


@pytest.mark.parametrize("seed", range(4))
def test_requests_that_join_and_leave_at_random_do_not_touch_each_other(seed):
    rng, lm = random.Random(seed), lm_of("block", end_ids=[7])
    engine, replies = lm.engine(4), []
    for _ in range(14):
        sampler = rng.choice(["threshold", "entropy", "euler", "autoregressive"])
        options = lm.options(
            sampler=sampler,
            block_size=None if sampler == "autoregressive" else rng.randint(1, 9),
            refinement_steps=rng.randint(1, 5),
            temperature=rng.choice([0, 0.8]),
            top_p=rng.choice([1, 0.6]),
            cache=rng.choice(["exact", "none"]),
            max_tokens=rng.randint(1, 30),
            seed=rng.getrandbits(64),
        )
        replies.append(
            engine.submit(lm.request(rng.choices(range(24), k=rng.randint(1, 60)), options))
        )
        for _ in range(rng.randint(0, 3)):
            assert len(engine.step()) <= 4
        if rng.random() < 0.2:
            engine.cancel(rng.choice(replies))
    while engine.busy:
        engine.step()
    assert engine.cache.bytes_in_use == 0
    for reply in replies:
        (alone,) = lm.run([reply.request], 1)
        kept = len(reply.token_ids) if reply.finish_reason == "cancelled" else None
        assert reply.token_ids == alone.token_ids[:kept]


@pytest.mark.parametrize(("kind", "sampler"), CASES[:-1])
def test_the_exact_cache_equals_no_cache(kind, sampler):
    lm, options = lm_of(kind), {"sampler": sampler, "seed": 1, "max_tokens": 40}
    assert lm.generate(PROMPTS, cache="exact", **options) == lm.generate(
        PROMPTS, cache="none", **options
    )


def test_autoregressive_decoding_is_the_argmax_of_the_logits():
    lm, tokens = lm_of("block"), list(PROMPTS[1])
    for _ in range(20):
        tokens.append(int(lm.logits(tokens)[0, -1, :23].argmax()))
    out = lm.generate(PROMPTS[1], sampler="autoregressive", temperature=0, max_tokens=20)
    assert out.token_ids == tokens[7:] and out.forward_passes == 20


def test_seeds_decide_the_sample():
    lm = lm_of("block")
    first, second, again = lm.generate([[3]] * 3, seed=[1, 2, 1], temperature=2, max_tokens=24)
    assert first == again != second
    assert lm.generate([3], temperature=2) != lm.generate([3], temperature=2)


def test_a_smaller_limit_gives_a_prefix_and_the_context_is_a_limit():
    lm = lm_of("block")
    whole = lm.generate(PROMPTS[2], seed=0, max_tokens=10_000)
    assert len(whole.token_ids) == 96 - 19 and whole.finish_reason == "length"
    for limit in (1, 6, 13):
        assert (
            lm.generate(PROMPTS[2], seed=0, max_tokens=limit).token_ids == whole.token_ids[:limit]
        )
    assert len(lm.generate([1] * 95).token_ids) == 1
    with pytest.raises(MercuryError, match=r"too long: 96 tokens .* context of 96"):
        lm.generate([1] * 96)


def test_mask_and_end_ids_in_a_prompt_are_attended_and_unchanged():
    lm, prompt = lm_of("block", end_ids=[0]), [23, 0, 5, 23, 0]
    engine = lm.engine(1)
    reply = engine.submit(
        lm.request(prompt, lm.options(temperature=0, max_tokens=12, ignore_eos=True))
    )
    while engine.busy:
        engine.step()
    assert reply.tokens[:5].tolist() == prompt and len(reply.token_ids) == 12
    for changed in ([4, 0, 5, 23, 0], [23, 4, 5, 23, 0]):
        other = lm.generate(changed, temperature=0, max_tokens=12, ignore_eos=True)
        assert other.token_ids != reply.token_ids


def test_an_end_token_stops_the_reply_once_the_slots_before_it_are_settled():
    sure = reciting([1, 2, 3, 4, 5, 0, 6, 6], 8)

    def logits(tokens, layout, sigma):  # the end token is the surest, then from right to left
        return sure.logits(tokens, layout, sigma) * (0.01 * layout.position[:, None] % 0.065)

    model = Scripted(8, logits)
    lm = language_model(model, diffusion_config(8, block_size=16), [0])
    out = lm.generate([7], temperature=0, refinement_steps=16, max_tokens=64)
    assert (out.token_ids, out.finish_reason) == ([1, 2, 3, 4, 5], "stop")
    assert model.selected[:2] == [list(range(1, 17)), [1, 2, 3, 4, 5]]
    assert out.forward_passes == len(model.selected) == 6
    assert len(lm.generate([7], max_tokens=20, ignore_eos=True).token_ids) == 20


def test_a_finished_block_is_cached_by_the_next_blocks_first_pass():
    fed, sure = [], reciting([1] * 12, 4, first=3)
    model = Scripted(4, lambda tokens, *rest: fed.append(len(tokens)) or sure.logits(tokens, *rest))
    lm = language_model(model, diffusion_config(4))
    out = lm.generate([0, 0, 0], sampler="confidence", refinement_steps=2, max_tokens=12)
    assert fed == [3 + 4, 4, 4 + 4, 4, 4 + 4, 4] and out.forward_passes == 6
    assert model.selected[2:4] == [[7, 8, 9, 10], [9, 10]]


@pytest.mark.parametrize("sampler", ["threshold", "euler", "autoregressive"])
@pytest.mark.parametrize(
    ("stop", "wanted"),
    [
        (None, "hello world: 你好, there"),
        ("orl", "hello w"),
        (["there", "好,"], "hello world: 你"),
        ("world: no", "hello world: 你好, there"),
        ("hello", ""),
    ],
)
def test_a_stream_only_grows_and_ends_at_the_first_stop(sampler, stop, wanted):
    lm, options = (
        reciting_text("hello world: 你好, there"),
        {"stop": stop, "sampler": sampler, "seed": 0},
    )
    updates, out = list(lm.stream("", **options)), lm.generate("", **options)
    assert out.text == wanted == "".join(update.delta for update in updates)
    assert all(wanted.startswith(u.text) and u.draft.startswith(u.text) for u in updates)
    assert [u.result for u in updates] == [None] * (out.forward_passes - 1) + [out]
    assert not wanted or not lm.tokenizer.decode(out.token_ids[:-1]).startswith(wanted)
    assert out.finish_reason == "stop"


def test_a_special_token_can_be_a_stop():
    tokenizer = byte_tokenizer()
    model = reciting([*tokenizer.encode("12"), tokenizer.special_id("<|user|>"), 30], 400)
    lm = language_model(model, diffusion_config(400), (), tokenizer)
    assert lm.generate("", stop="<|user|>").text == "12"


def test_a_draft_shows_what_is_masked():
    updates = reciting_text("123456").stream("", sampler="confidence", refinement_steps=2)
    assert [update.draft for update in updates] == ["12░░", "1234", "123456░░", "123456"]


def test_a_whole_sequence_model_reads_its_suffix():
    tokenizer = byte_tokenizer()
    config = diffusion_config(len(tokenizer) + 1, whole_sequence=True)
    lm = language_model(random_model(len(tokenizer) + 1), config, tokenizer=tokenizer)
    one, other = (
        lm.generate("a", suffix=text, temperature=0, max_tokens=9) for text in ("xyz", "123")
    )
    assert len(one.token_ids) == 9 and one.token_ids != other.token_ids
    assert lm.generate("a", suffix=tokenizer.encode("xyz"), temperature=0, max_tokens=9) == one
    assert lm.generate("a", max_tokens=8, sampler="confidence", block_size=4).forward_passes == 8


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("block", {"temprature": 1}, "did you mean 'temperature'"),
        ("block", {"sampler": "eular"}, "did you mean 'euler'"),
        ("block", {"top_p": 0}, r"top_p must be in \(0, 1\]"),
        ("block", {"temperature": float("nan")}, "finite"),
        ("block", {"refinement_steps": 2.5}, "whole number"),
        ("block", {"seed": -1}, "seed must be in"),
        ("block", {"seed": [1, 2]}, "2 entries for 1 prompts"),
        ("block", {"batch_size": 0}, "batch_size must be at least 1"),
        ("block", {"sampler": "entropy", "threshold": 0.5}, "no effect"),
        ("block", {"sampler": "autoregressive", "block_size": 8}, "no effect"),
        ("block", {"suffix": "x"}, "whole-sequence"),
        ("block", {"stop": "x"}, "needs a tokenizer"),
        ("uniform", {"sampler": "confidence"}, "uniform noise has no mask"),
        ("whole", {"cache": "exact"}, "use none, prefix or dual"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(kind, options, message):
    with pytest.raises(MercuryError, match=message):
        lm_of(kind).generate([1], **options)


def test_a_stream_that_was_not_trained_is_refused():
    causal = language_model(random_model(), diffusion_config(score_entropy_weight=0))
    assert causal.generate([1], max_tokens=5).forward_passes == 5
    with pytest.raises(MercuryError, match="use sampler=autoregressive"):
        causal.generate([1], sampler="threshold")
    noisy = language_model(random_model(), diffusion_config(next_token_weight=0))
    with pytest.raises(MercuryError, match="next-token loss"):
        noisy.generate([1], sampler="autoregressive")


@pytest.mark.parametrize("prompt", [[24], [-1], [1.5], [[]], None, 3, "text", [{"role": "user"}]])
def test_a_bad_prompt_is_refused(prompt):
    with pytest.raises(MercuryError):
        lm_of("block").generate(prompt)


def test_prompts_may_be_tensors():
    lm, ids = lm_of("block"), torch.tensor([[1, 2], [3, 4]])
    assert lm.generate(ids, seed=0) == [lm.generate(row, seed=0) for row in ids.numpy()]
    assert lm.generate([]) == []


def test_a_default_seed_fixes_the_reply():
    lm = lm_of("block")
    wanted = lm.generate([1, 2], max_tokens=12, temperature=1, seed=5)
    lm.prefer({"seed": 5})
    assert lm.generate([1, 2], max_tokens=12, temperature=1) == wanted


def test_a_special_stop_string_holds_under_ignore_eos():
    tokenizer = byte_tokenizer()
    ids = [70, tokenizer.end_id, 71, tokenizer.special_id("<|user|>"), 72]
    size = len(tokenizer) + 1
    lm = language_model(reciting(ids, size), diffusion_config(size), [tokenizer.end_id], tokenizer)
    assert lm.generate([1], max_tokens=5, ignore_eos=True, stop="<|user|>").token_ids == ids[:3]


def with_fewest_window_pages(**options):
    """An engine with the smallest cache that admits the request, and its sequence."""
    model = random_model(context_length=1024, sliding_window=48)
    page = language_model(model, diffusion_config()).engine(1).cache.windows.pool.page_bytes
    for pages in range(1, 9):
        lm = language_model(model, diffusion_config(), cache=CacheConfig("full", pages * page))
        engine = lm.engine(1)
        with contextlib.suppress(CacheTooSmallError):
            return engine, engine.submit(lm.request([1, 3, 4, 5] * 10, lm.options(**options)))
    raise AssertionError("no cache admits it")


LARGE_TREES = {"sampler": "verified", "draft_tokens": 63, "temperature": 1, "seed": 0}


def test_a_cache_that_admits_a_request_holds_its_largest_trees():
    engine, sequence = with_fewest_window_pages(max_tokens=200, **LARGE_TREES)
    list(itertools.islice(engine.drain(), 400))
    assert sequence.finish_reason == "length"


def test_a_sequence_that_can_never_get_its_pages_fails_and_does_not_wait(monkeypatch):
    engine, sequence = with_fewest_window_pages(max_tokens=200)
    monkeypatch.setattr(engine.cache, "reserve", lambda *arguments: None)
    assert engine.step(strict=False) == [sequence] and not engine.busy
    assert "kv_budget" in str(sequence.error)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int16"])
def test_token_ids_may_have_any_integer_type(dtype):
    lm = language_model(random_model(300), diffusion_config(300))
    assert lm.encode(np.array([1, 3, 100], dtype)) == [1, 3, 100]


def test_a_model_without_a_noisy_stream_never_sees_later_tokens():
    config = diffusion_config(whole_sequence=True, score_entropy_weight=0)
    one, other = language_model(random_model(), config).logits([[1, 3, 4, 5], [1, 3, 4, 9]])
    torch.testing.assert_close(one[:3], other[:3])


def test_a_preference_for_no_cache_holds():
    lm = lm_of("block")
    lm.prefer({"cache": "none"})
    assert lm.options().cache == "none"


def test_loading_with_a_block_size_leaves_a_stored_schema_whole(tmp_path):
    tokenizer = byte_tokenizer()
    vocab = len(tokenizer) + 1
    lm = language_model(random_model(vocab), diffusion_config(vocab), [tokenizer.end_id], tokenizer)
    schema = {"type": "object", "properties": {"a": {"const": None}, "b": {}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    lm.prefer({"response_format": wanted})
    lm.save(tmp_path / "export")
    assert mercury.load(tmp_path / "export", block_size=8).options().response_format == wanted


def test_the_cache_is_freed_with_its_engine_and_needs_no_collection():
    lm = language_model(random_model(context_length=256), diffusion_config())
    engine = lm.engine(1)
    engine.submit(lm.request([1, 2, 3] * 50, lm.options(max_tokens=4)))
    list(engine.drain())
    pool = engine.cache.full  # This keeps any collection from freeing it.
    keys = weakref.ref(pool.layers[0][0])
    del engine
    assert keys() is None
