"""`revision`: the clean stream reviews a block before it is final."""

import random

import pytest
import torch
from helpers import Scripted, diffusion_config, language_model, random_model, reciting

import mercury
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.model.config import MoEConfig
from mercury.schema import ByteSize

END, MASK = 7, 8
TRUTH = [1, 2, 3, 4, 5, 6, 1, 2, 3, END]


def mistaken(drafts, only_at_first=False):
    """The clean stream is sure of `TRUTH`, and the noisy one of that with `drafts` in its place."""
    passes = []

    def logits(tokens, layout, sigma):
        passes.append(None)
        wrong = {} if only_at_first and len(passes) > 1 else drafts
        slots = zip(layout.position.tolist(), layout.is_clean.tolist(), strict=True)
        true = [*TRUTH, *[END] * 9]
        return (
            50
            * torch.eye(9)[
                [true[n] if clean else wrong.get(n - 1, true[n - 1]) for n, clean in slots]
            ]
        )

    return language_model(Scripted(9, logits), diffusion_config(9, block_size=5), [END])


def test_a_sound_draft_costs_one_pass_more_in_all():
    lm = language_model(reciting([1, 2] * 10 + [END], 9), diffusion_config(9, block_size=4), [END])
    plain, revised = (lm.generate([0], revision=share) for share in (0, 0.5))
    assert revised.token_ids == plain.token_ids == [1, 2] * 10
    assert (plain.forward_passes, revised.forward_passes) == (6, 7)


@pytest.mark.parametrize(
    ("drafts", "steps", "passes"),
    [
        ({1: 0}, 4, 4),  # draft, overwrite, review with the next draft, review
        ({4: 0}, 4, 4),  # nothing after it is left to review
        ({1: 0, 3: 0}, 4, 5),  # the second is masked again, and drafted again
        ({1: 0, 3: 0}, 2, 4),  # no pass is left for that, so both are overwritten
        ({1: END}, 4, 4),
    ],
)
def test_unlikely_tokens_are_replaced_before_anyone_sees_them_as_final(drafts, steps, passes):
    options = {"refinement_steps": steps, "temperature": 0}
    assert mistaken(drafts, True).generate([0], **options).token_ids != TRUTH[:-1]
    reply, updates = mistaken(drafts, True).follow([0], {"revision": 0.1, **options})
    for _ in updates:
        assert reply.token_ids == TRUTH[: len(reply.token_ids)]
    assert (reply.token_ids, reply.finish_reason) == (TRUTH[:-1], "stop")
    assert reply.forward_passes == passes


def test_a_missed_end_is_found_and_a_false_one_stays_if_no_pass_is_left():
    assert mistaken({9: 1}).generate([0], revision=0.1).token_ids == TRUTH[:-1]
    out = mistaken({2: END}).generate([0], revision=0.1, refinement_steps=2)
    assert (out.token_ids, out.forward_passes) == (TRUTH[:2], 2)


@pytest.mark.parametrize(("share", "token"), [(0.2, 1), (0.3, 0)])
def test_a_token_stands_if_it_has_that_share_of_the_best_ones_probability(share, token):
    clean, noisy = torch.tensor([[0.8, 0.2, 1e-9], [0.1, 0.9, 1e-9]]).log()
    model = Scripted(
        3, lambda _, layout, sigma: torch.where(layout.is_clean[:, None], clean, noisy)
    )
    lm = language_model(model, diffusion_config(3, block_size=1))
    assert lm.generate([0], temperature=0, revision=share, max_tokens=3).token_ids == [token] * 3


@pytest.mark.parametrize("seed", range(4))
def test_the_strictest_review_with_passes_to_spare_gives_the_autoregressive_reply(seed):
    model = random_model(8, seed, 160, time_conditioning=seed == 1)
    lm = language_model(model, diffusion_config(8, block_size=5 + seed), [0][: seed % 2])
    prompts, options = [[1], [2, 3] * 30], {"temperature": 0, "max_tokens": 23}
    wanted = lm.generate(prompts, sampler="autoregressive", **options)
    found = lm.generate(prompts, revision=1, refinement_steps=60, **options)
    assert [(o.token_ids, o.finish_reason) for o in found] == [
        (o.token_ids, o.finish_reason) for o in wanted
    ]


@pytest.mark.parametrize("seed", range(6))
def test_replies_keep_to_their_passes_and_do_not_depend_on_cache_or_batch(seed):
    rng = random.Random(seed)
    model = random_model(12, seed, 150, **rng.choice([{}, {"moe": MoEConfig(4)}]))
    size, steps = rng.choice([3, 8, 16]), rng.choice([2, 5, 8])
    config, ends = diffusion_config(12, block_size=size), [0][: seed % 2]
    prompts = [rng.choices(range(11), k=n) for n in (1, 60, 64, 65, 130)]
    options = {
        "sampler": rng.choice(["threshold", "entropy"][: 1 + (steps > 4)]),
        "refinement_steps": steps,
    }
    options |= {"revision": 0.3 if seed % 3 else 1, "seed": seed, "max_tokens": 24}
    lm = language_model(model, config, ends)
    wanted = lm.generate(prompts, cache="none", batch_size=1, **options)
    budget = CacheConfig("full", ByteSize(2 * lm.engine(1).cache.peak_bytes(150, 33)))
    assert language_model(model, config, ends, cache=budget).generate(prompts, **options) == wanted
    for out in wanted:
        assert 11 not in out.token_ids
        assert out.forward_passes <= (len(out.token_ids) // size + 1) * steps


@pytest.mark.parametrize(
    ("config", "cache", "sampler"),
    [
        (diffusion_config(next_token_weight=0), "full", None),
        (diffusion_config(whole_sequence=True), "full", None),
        (diffusion_config(), "int4", None),
        (diffusion_config(), "full", "euler"),
        (diffusion_config(), "full", "verified"),
    ],
)
def test_it_is_refused_where_it_cannot_work_unless_it_is_a_default(config, cache, sampler):
    lm = language_model(
        random_model(), config, cache=CacheConfig(cache), decoding={"revision": 0.5}
    )
    assert lm.options(sampler=sampler).revision == 0
    with pytest.raises(mercury.MercuryError, match="revision needs"):
        lm.generate([1], sampler=sampler, revision=0.5)


@pytest.mark.parametrize(("sampler", "steps"), [("threshold", 1), ("confidence", 4)])
def test_it_is_refused_if_drafting_takes_every_pass(sampler, steps):
    lm = language_model(random_model(), diffusion_config())
    with pytest.raises(mercury.MercuryError, match="a pass to spare"):
        lm.generate([1], sampler=sampler, refinement_steps=steps, revision=0.5)
