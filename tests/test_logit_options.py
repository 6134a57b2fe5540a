"""The options that change logits, and log-probabilities, against transformers and brute force."""

import collections
import itertools
import json
import math
import random

import pytest
import torch
from helpers import (
    diffusion_config,
    language_model,
    load_rows,
    mercury_cli,
    random_model,
    write_rows,
)
from servers import babbler
from transformers.generation import logits_process as theirs

import mercury
from mercury import MercuryError
from mercury.engine.kv_cache.block_manager import CacheConfig

PROMPT, MASK, END = [3, 9, 4, 9, 7], 23, 2
SAMPLERS = ["threshold", "confidence", "entropy_bound", "euler", "autoregressive", "verified"]


def model(noise="absorbing", end_ids=(), cache=None, context_length=96, **objective):
    diffusion = diffusion_config(noise=noise, **objective)
    return language_model(
        random_model(context_length=context_length), diffusion, end_ids, cache=cache
    )


def whole_sequence_model():
    return model(whole_sequence=True, next_token_weight=0)


def next_logits(lm, ids):
    logits = lm.logits(ids)[0].float()
    logits[:, MASK] = -torch.inf
    return logits


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({"top_k": 3}, [theirs.TopKLogitsWarper(3)]),
        ({"min_p": 0.2}, [theirs.MinPLogitsWarper(0.2)]),
        (
            {"top_k": 9, "top_p": 0.8, "min_p": 0.1},
            [
                theirs.TopKLogitsWarper(9),
                theirs.TopPLogitsWarper(0.8),
                theirs.MinPLogitsWarper(0.1),
            ],
        ),
        ({"repetition_penalty": 3.0}, [theirs.RepetitionPenaltyLogitsProcessor(3.0)]),
        ({"logit_bias": {5: 6}}, [theirs.SequenceBiasLogitsProcessor([[[5], 6.0]])]),
        ({"min_tokens": 1}, [theirs.MinNewTokensLengthLogitsProcessor(5, 1, list(range(12)))]),
    ],
)
def test_a_draw_has_the_distribution_that_transformers_gives_it(options, processors):
    lm, count, temperature = (
        model(end_ids=[*range(12)] if "min_tokens" in options else ()),
        1500,
        3.0,
    )
    warpers = [theirs.TemperatureLogitsWarper(temperature)]
    is_filter = "top_k" in options or "min_p" in options
    ordered = theirs.LogitsProcessorList(
        warpers + processors if is_filter else processors + warpers
    )
    wanted = ordered(torch.tensor([PROMPT]), next_logits(lm, PROMPT)[-1:])[0].softmax(0)
    replies = lm.generate(
        [PROMPT] * count,
        **{"top_p": 1, "temperature": temperature, "sampler": "autoregressive"} | options,
        seed=list(range(count)),
        max_tokens=1,
        batch_size=500,
    )
    found = torch.bincount(torch.tensor([x.token_ids[0] for x in replies]), minlength=24) / count
    assert (wanted > 0).sum() > 1 and not found[wanted == 0].any()
    assert ((found - wanted).abs() <= 4 * (wanted * (1 - wanted) / count).sqrt() + 2 / count).all()


def test_greedy_penalties_follow_their_formulas():
    lm, ids = model(), list(PROMPT)
    for _ in range(30):
        logits, counts = next_logits(lm, ids)[-1], collections.Counter(ids[len(PROMPT) :])
        logits[6] += 1
        logits = theirs.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([ids]), logits[None])[0]
        for token, count in counts.items():
            logits[token] -= 0.4 + 0.7 * count
        ids.append(int(logits.argmax()))
    options = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7}
    options |= {"temperature": 0, "max_tokens": 30, "logit_bias": {"6": 1}}
    for sampler in ("autoregressive", "verified"):
        assert lm.generate(PROMPT, sampler=sampler, **options).token_ids == ids[len(PROMPT) :]


@pytest.mark.parametrize("seed", range(6))
def test_verified_decoding_and_a_mixed_batch_change_nothing(seed):
    lm, rng = model(end_ids=[END]), random.Random(seed)
    pool = {"top_k": 4, "min_p": 0.1, "frequency_penalty": -0.5, "presence_penalty": 1}
    pool |= {"repetition_penalty": 0.8, "min_tokens": 20, "logit_bias": {4: 2}}
    chosen = [dict(rng.sample(list(pool.items()), size)) for size in (0, 1, 3, 7)]
    common = {"seed": seed, "max_tokens": 40, "logprobs": 2}
    requests = [
        lm.request(PROMPT * 2, lm.options(sampler="verified", draft_tokens=9, **common, **options))
        for options in chosen
    ]
    for found, options in zip(lm.run(requests, 4), chosen, strict=True):
        wanted = lm.generate(PROMPT * 2, sampler="autoregressive", **common, **options)
        assert found.token_ids == wanted.token_ids == [x.token_id for x in found.logprobs]
        values = [[x.logprob for x in reply.logprobs] for reply in (found, wanted)]
        assert values[0] == pytest.approx(values[1], abs=1e-3)


@pytest.mark.parametrize(
    ("noise", "options"),
    [
        *(("absorbing", {"sampler": sampler}) for sampler in SAMPLERS),
        ("absorbing", {"revision": 0.5, "refinement_steps": 8}),
        ("absorbing", {"editing_threshold": 0.3}),
        ("uniform", {"sampler": "analytic"}),
        ("uniform", {"sampler": "entropy_bound"}),
    ],
)
def test_every_sampler_obeys(noise, options):
    lm = model(noise, [END])
    options = {"seed": 0, "max_tokens": 20, "logprobs": 3, **options}
    reply = lm.generate(PROMPT, logit_bias={END: 100, 7: 60}, min_tokens=11, **options)
    assert (reply.token_ids, reply.finish_reason) == ([7] * 11, "stop")
    for entry in reply.logprobs:
        top = [x.logprob for x in entry.top_logprobs]
        assert entry.token_id == 7 and entry.logprob <= top[0] < 0 and top == sorted(top)[::-1]
    assert len(reply.logprobs) == 11
    if options.get("sampler") in ("threshold", "confidence", "autoregressive"):
        greedy = lm.generate(PROMPT, temperature=0, **options)
        assert lm.generate(PROMPT, temperature=5, top_k=1, **options) == greedy
        assert lm.generate(PROMPT, temperature=5, min_p=1, **options) == greedy


def test_under_diffusion_a_penalty_counts_what_is_known_to_the_left():
    options = {"sub_block_size": 1, "temperature": 0, "max_tokens": 20, "sampler": "confidence"}
    lm = babbler()
    options["logit_bias"] = dict.fromkeys(range(40, 60), 50)
    with torch.no_grad():
        lm.model.head.weight.mul_(0.01)
    assert len(set(lm.generate("a", **options, refinement_steps=8).token_ids)) < 20
    penalised = lm.generate(
        "a", **options, refinement_steps=8, presence_penalty=2, frequency_penalty=2
    )
    assert len(set(penalised.token_ids)) == 20


def test_a_stop_string_waits_for_min_tokens():
    lm = babbler()
    (token,) = lm.tokenizer.encode("x")
    options = {"logit_bias": {token: 100}, "stop": "xx", "max_tokens": 30}
    for sampler in ("threshold", "autoregressive"):
        assert lm.generate("a", **options, sampler=sampler).text == ""
        assert lm.generate("a", **options, sampler=sampler, min_tokens=9).text == "x" * 9


@pytest.mark.parametrize("kv_cache", ["full", "int4"])
def test_logprobs_and_score_are_those_of_the_logits(kv_cache):
    lm = model(cache=CacheConfig(kv_cache), context_length=400)
    options = {"temperature": 2, "top_k": 5, "presence_penalty": 1, "seed": 0, "max_tokens": 300}
    reply = lm.generate(PROMPT, sampler="autoregressive", logprobs=2, **options)
    rows = next_logits(lm, PROMPT + reply.token_ids)[len(PROMPT) - 1 : -1].log_softmax(1)
    wanted = rows.gather(1, torch.tensor(reply.token_ids)[:, None])[:, 0]
    # Rounding may move a quantised key to the next level.
    tolerance = 1e-3 if kv_cache == "full" else 0.3
    assert [x.logprob for x in reply.logprobs] == pytest.approx(wanted.tolist(), abs=tolerance)
    top = torch.tensor([[x.logprob for x in entry.top_logprobs] for entry in reply.logprobs])
    assert torch.allclose(top, rows.topk(2).values, atol=tolerance)
    assert lm.score(PROMPT, reply.token_ids) == pytest.approx(
        float(wanted.sum()), abs=9 * tolerance
    )
    assert lm.score(PROMPT, []) == 0 and lm.generate(PROMPT).logprobs is None


def test_under_diffusion_a_logprob_is_that_of_the_pass_that_wrote_it():
    lm = whole_sequence_model()
    options = {"sampler": "confidence", "refinement_steps": 2, "max_tokens": 4, "seed": 0}
    sequence, updates = lm.follow(PROMPT, options | {"logprobs": 0})
    reply, start = list(updates)[-1].result, len(PROMPT)
    for index, entry in enumerate(reply.logprobs):
        passes = sequence.unmasked_in_pass[start:]
        seen = [
            x if n < passes[index] else MASK for x, n in zip(reply.token_ids, passes, strict=True)
        ]
        wanted = next_logits(lm, PROMPT + seen)[start + index].log_softmax(0)[entry.token_id]
        assert entry.logprob == pytest.approx(float(wanted), abs=1e-3)


def test_without_a_clean_stream_the_score_is_the_bound():
    lm, reply = whole_sequence_model(), [5, 8]

    def nats(order):
        seen, total = [MASK, MASK], 0
        for index in order:
            row = next_logits(lm, PROMPT + seen)[len(PROMPT) + index].log_softmax(0)
            total += float(row[reply[index]])
            seen[index] = reply[index]
        return total

    wanted = sum(map(nats, itertools.permutations(range(2)))) / 2
    found = torch.tensor([lm.score(PROMPT, reply, seed=seed) for seed in range(8)])
    assert float(found.mean()) == pytest.approx(wanted, abs=0.12) and found.std() < 0.22
    assert found[0] == lm.score(PROMPT, reply)
    assert math.isfinite(model().score(PROMPT, reply, bound=True, noise_samples=4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": {"cat": 1}}, "logit_bias takes token ids as its keys, got 'cat'"),
        ({"logit_bias": {24: 1}}, "logit_bias takes ids below 24, got 24"),
        ({"logit_bias": {1: 101}}, "logit_bias.* must be in"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens must be at most max_tokens"),
        ({"logprobs": 21}, "logprobs must be in"),
        ({"repetition_penalty": 0}, "repetition_penalty must be in"),
    ],
)
def test_a_bad_value_is_named(options, message):
    with pytest.raises(MercuryError, match=message):
        model().generate(PROMPT, **options)


def test_a_bad_score_is_named():
    for reply, message in (([1] * 92, "have 97 tokens"), ("a", "tokenizer"), ([[1]], "a reply is")):
        with pytest.raises(MercuryError, match=message):
            model().score(PROMPT, reply)


def test_a_generation_config_applies_as_in_transformers(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.3, **shape)
    reference = LlamaForCausalLM(config).eval()
    reference.generation_config.update(repetition_penalty=1.5, min_new_tokens=20)
    reference.save_pretrained(tmp_path)
    wanted = reference.generate(torch.tensor([PROMPT]), max_new_tokens=20)[0, len(PROMPT) :]
    reply = mercury.load(tmp_path).generate(PROMPT, temperature=0, max_tokens=20)
    assert reply.token_ids == wanted.tolist()
    (tmp_path / "generation_config.json").write_text(
        '{"do_sample": true, "top_k": 7, "min_p": 0.1}'
    )
    options = mercury.load(tmp_path).options()
    assert (options.top_k, options.min_p) == (7, 0.1)


def test_the_command_shows_and_stores_them(export, tmp_path, capsys):
    options = [f"checkpoint={export}", "logprobs=2", "max_tokens=3", "min_tokens=3", "seed=0"]
    wanted = mercury.load(export).generate("Ava", logprobs=2, max_tokens=3, min_tokens=3, seed=0)
    mercury_cli("sample", *options, "--prompt", "Ava", "logit_bias={0:0}")
    lines = capsys.readouterr().out.splitlines()[-3:]
    assert [line.split()[0] for line in lines] == [f"{x.logprob:.3f}" for x in wanted.logprobs]
    prompts = write_rows(tmp_path / "in.jsonl", [{"prompt": "Ava", "logprobs": "mine"}])
    mercury_cli("sample", *options, f"prompts={prompts}", f"output={tmp_path}/out.jsonl")
    (row,) = load_rows(tmp_path / "out.jsonl")
    assert row["given_logprobs"] == "mine" and json.dumps(row, allow_nan=False)
    assert "".join(x["token"] for x in row["logprobs"]) == row["text"]
    assert [len(x["top_logprobs"]) for x in row["logprobs"]] == [2, 2, 2]
