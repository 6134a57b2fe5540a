"""`sampler=verified` gives the autoregressive reply, in fewer passes."""

import collections
import itertools
import random

import pytest
import torch
from helpers import Scripted, diffusion_config, language_model, random_model, reciting
from scipy.stats import chisquare

import mercury
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.model.config import MoEConfig
from mercury.schema import ByteSize


def agreeable(vocab=5, **shape):
    """Few tokens and a soft head, so that drafts hold about as often as they fail."""
    model = random_model(vocab, context_length=200, **shape)
    model.untied_head.data *= 0.6
    return model


@pytest.mark.parametrize("seed", range(12))
def test_replies_are_the_autoregressive_ones_under_any_cache_and_batch(seed):
    rng = random.Random(seed)
    shape = rng.choice([{}, {"moe": MoEConfig(4)}, {"time_conditioning": True}])
    precision = ["full", "fp8", "int4"][seed % 3]
    model, config = (
        agreeable(seed=seed, **shape),
        diffusion_config(5, block_size=rng.choice([2, 5, 16])),
    )
    lm = language_model(model, config, cache=CacheConfig(precision))
    start = rng.choices(range(4), k=70)
    prompts = [start[:size] for size in (1, 50, 63, 64, 70, 70)] + [start + [1] * 100]
    options = {"temperature": rng.choice([0, 0.5, 1]), "top_p": rng.choice([0.8, 1]), "seed": seed}
    options["max_tokens"] = rng.choice([33, 80])
    wanted = lm.generate(prompts, sampler="autoregressive", **options)
    if seed % 2:  # too little for them all, so that some are swapped out
        budget = ByteSize(2 * lm.engine(1).cache.peak_bytes(200, 33))
        lm = language_model(model, config, cache=CacheConfig(precision, budget))
    cache = "none" if seed == 6 else "exact"
    found = lm.generate(
        prompts, sampler="verified", batch_size=5, cache=cache, draft_tokens=8, **options
    )
    assert [out.token_ids for out in found] == [out.token_ids for out in wanted]
    assert sum(out.forward_passes for out in found) < sum(out.forward_passes for out in wanted)


def test_samples_have_the_models_exact_distribution():
    lm = language_model(agreeable(4), diffusion_config(4, block_size=3))
    replies = list(itertools.product(range(3), repeat=4))
    ids = torch.tensor([[0, *reply] for reply in replies])
    chances = lm.logits(ids)[:, :-1, :3].double().softmax(2).gather(2, ids[:, 1:, None]).prod(1)
    options = {"sampler": "verified", "temperature": 1, "top_p": 1, "max_tokens": 4}
    options["draft_tokens"] = 4
    outs = lm.generate([[0]] * 4000, seed=list(range(4000)), batch_size=500, **options)
    counts = collections.Counter(tuple(out.token_ids) for out in outs)
    common = (chances[:, 0] * 4000 >= 5).tolist()
    found, wanted = (
        [*itertools.compress(values, common), 4000 - sum(itertools.compress(values, common))]
        for values in ([counts[reply] for reply in replies], (4000 * chances[:, 0]).tolist())
    )
    assert sum(common) > 15 and chisquare(found, wanted).pvalue > 0.01
    assert {out.forward_passes for out in outs} == {2, 3, 4}  # drafts both held and failed


def test_a_perfect_drafter_takes_a_pass_for_each_block():
    reply = [n % 7 for n in range(33)] + [7]
    lm = language_model(reciting(reply, 9), diffusion_config(9, block_size=8), [7])
    out = lm.generate([0], sampler="verified")
    assert (out.token_ids, out.finish_reason, out.forward_passes) == (reply[:-1], "stop", 6)


def test_a_useless_drafter_costs_no_pass_and_stops_are_kept():
    def logits(tokens, layout, sigma):
        return 50 * torch.eye(9)[torch.where(layout.is_clean, layout.position % 7, 7)]

    lm = language_model(Scripted(9, logits), diffusion_config(9), [7])  # it drafts the end token
    out = lm.generate([0], sampler="verified", max_tokens=20, draft_lookup="none")
    assert (out.token_ids, out.forward_passes) == ([n % 7 for n in range(20)], 20)


@pytest.mark.parametrize(
    "kind", [{"score_entropy_weight": 0}, {"noise": "uniform"}, {"whole_sequence": True}]
)
def test_without_a_masked_stream_it_drafts_by_lookup(kind):
    lm = language_model(agreeable(), diffusion_config(5, **kind))
    options = {"temperature": 0, "max_tokens": 60}
    found = lm.generate([1], sampler="verified", draft_tokens=7, **options)
    assert found.token_ids == lm.generate([1], sampler="autoregressive", **options).token_ids
    assert found.forward_passes < 45


def test_it_needs_a_clean_stream():
    lm = language_model(random_model(), diffusion_config(next_token_weight=0))
    with pytest.raises(mercury.MercuryError, match="next-token loss"):
        lm.generate([1], sampler="verified")
