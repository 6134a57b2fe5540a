"""What goes into a draft tree: lookup, calibrated chances, and a size that follows the load."""

import json
import random

import pytest
from helpers import (
    ROOT,
    byte_tokenizer,
    diffusion_config,
    language_model,
    python,
    random_model,
    reciting,
)
from servers import babbler

import mercury
from mercury.engine.drafting import planner
from mercury.engine.drafting.costs import CostCurve, measure_costs
from mercury.engine.drafting.lookup import LONGEST_ENDING, SuffixIndex
from mercury.engine.drafting.mixture import Calibration, Guess
from mercury.model.config import MoEConfig

DFLASH = ROOT / "tests/reference/more/dflash"
FREE_ROWS = CostCurve([1, 1024], [1.0, 1.001])
EIGHT_FREE_ROWS = CostCurve([1, 8, 16], [1.0, 1.001, 2.002])


def reciter(reply, costs=FREE_ROWS):
    """A causal model whose reply to the prompt [0] is `reply`, on a machine with these costs."""
    lm = language_model(reciting(reply, 64), diffusion_config(64, score_entropy_weight=0))
    lm.drafting.costs = costs
    return lm


def run(lm, count=1, **options):
    options = lm.options(sampler="verified", temperature=0, **options)
    engine = lm.engine(count)
    sequences = [engine.submit(lm.request([0], options)) for _ in range(count)]
    list(engine.drain())
    return sequences


@pytest.mark.parametrize("seed", range(5))
def test_lookup_offers_what_followed_the_longest_earlier_ending(seed):
    rng = random.Random(seed)
    text, index, done = tuple(rng.choices(range(3), k=150)), SuffixIndex("own"), 0
    while done < len(text):
        step = rng.randint(1, 5)
        index.add(text[:done][-LONGEST_ENDING:], text[done : done + step])
        done += step
        seen, followers = text[:done], []
        for length in 1, 2, 3, 4, 6, 10:
            ends = [n for n in range(length, len(seen)) if seen[n - length : n] == seen[-length:]]
            followers = [seen[n] for n in ends] or followers
        guesses = index.guesses(seen[-LONGEST_ENDING:])
        found = guesses[0].probabilities if guesses else {}
        assert set(found) == set(followers[-8:])
        assert sum(found.values()) == pytest.approx(1 if followers else 0)


def test_chances_come_to_match_how_often_each_guess_is_right():
    rng, calibration = random.Random(0), Calibration()
    guesses = [Guess({1: 1.0}, "overrated", 9.0), Guess({2: 1.0}, "underrated", 0.1)]
    for token in rng.choices([1, 2, 3], [0.2, 0.5, 0.3], k=2000):
        calibration.mixture(guesses, True).learn(token)
    assert calibration.mixture(guesses, True).probabilities() == pytest.approx(
        {1: 0.2, 2: 0.5}, abs=0.06
    )
    assert calibration.mixture(guesses, False).probabilities()[1] > 0.8  # Sampling learns apart.


def test_a_cost_curve_ignores_slow_moments_and_extends_its_last_slope():
    curve = CostCurve.fit({1: 5.0, 2: 9.0, 4: 5.3, 8: 8.0, 16: 16.0}, seconds_per_pair=0.01)
    assert [curve(rows) for rows in (1, 2, 4, 8, 32)] == pytest.approx([5, 5.1, 5.3, 8, 32])
    assert curve(1, pairs=100) == pytest.approx(6)


@pytest.mark.parametrize(
    "kind", ["drafter", "target", {"time_conditioning": True}, {"moe": MoEConfig(4)}], ids=str
)
@pytest.mark.parametrize("kernels", ["auto", "off"])
def test_costs_are_measured_once_and_change_no_reply(monkeypatch, use_kernels, kernels, kind):
    use_kernels(kernels)
    monkeypatch.setattr(planner, "measure_costs", measure_costs)
    if isinstance(kind, str):
        lm = mercury.load(DFLASH / "target", draft_model=DFLASH / kind)
    else:
        lm = language_model(random_model(layers=1, **kind), diffusion_config())
    lm.warm_up(lm.options(sampler="verified"))
    costs, draft_costs = lm.drafting.costs, lm.drafting.draft_costs
    assert 0 < costs(1) <= costs(8) <= costs(200) and bool(draft_costs) == isinstance(kind, str)
    options = {"temperature": 0.5, "seed": 0, "max_tokens": 30}
    wanted = lm.generate([1, 2], sampler="autoregressive", **options)
    assert lm.generate([1, 2], sampler="verified", **options).token_ids == wanted.token_ids
    assert lm.drafting.costs is costs and lm.drafting.draft_costs is draft_costs


def test_trees_shrink_to_nothing_as_the_batch_fills():
    reply = list(range(1, 11)) * 6
    work = {}
    for count in 1, 4, 16:
        sequence = run(reciter(reply, EIGHT_FREE_ROWS), count, max_tokens=60)[0]
        assert sequence.token_ids == reply
        work[count] = sequence.forward_passes, sequence.work.tokens
    assert work[1][0] < 28 < work[4][0] < 45
    assert work[16] == (60, 60)


@pytest.mark.parametrize(("seconds_per_row", "drafts"), [(1e-5, True), (1e-2, False)])
def test_a_tiny_model_drafts_in_a_full_batch_to_spare_the_engines_python(seconds_per_row, drafts):
    no_free_rows = CostCurve([1, 2], [seconds_per_row, 2 * seconds_per_row])
    sequence = run(reciter(list(range(1, 11)) * 6, no_free_rows), 16, max_tokens=60)[0]
    assert sequence.forward_passes < 30 if drafts else sequence.forward_passes == 60


@pytest.mark.parametrize("size", [0, 1, 3])
def test_draft_tokens_fixes_the_size_whatever_it_costs(size):
    lm = reciter([5] * 80, CostCurve([1, 2], [1.0, 100.0]))
    (sequence,) = run(lm, max_tokens=80, draft_tokens=size)
    assert 80 / (size + 1) <= sequence.forward_passes <= 80 / (size + 1) + 3


@pytest.mark.parametrize(("draft_seconds", "is_used"), [(0.01, True), (10.0, False)])
def test_a_draft_model_runs_only_if_it_pays(draft_seconds, is_used):
    lm = mercury.load(DFLASH / "target", draft_model=DFLASH / "target")
    lm.drafting.costs = FREE_ROWS
    lm.drafting.draft_costs = CostCurve([1, 1024], [draft_seconds, 1.001 * draft_seconds])
    (sequence,) = run(lm, max_tokens=40, ignore_eos=True, draft_lookup="none")
    assert sequence.forward_passes < 30 if is_used else sequence.forward_passes == 40


@pytest.mark.parametrize(
    ("first", "second", "is_helped"),
    [
        ("own", "own", False),
        ("own", "shared", False),
        ("shared", "own", False),
        ("shared", "shared", True),
    ],
)
def test_a_reply_drafts_for_another_only_if_both_ask(first, second, is_helped):
    lm = reciter(list(range(1, 51)))  # No token occurs twice, so a reply cannot help itself.
    run(lm, max_tokens=50, draft_lookup=first)
    (sequence,) = run(lm, max_tokens=50, draft_lookup=second)
    assert sequence.forward_passes < 25 if is_helped else sequence.forward_passes == 50


@pytest.mark.parametrize("stop", ["lo th", "there, hello w"])
def test_a_stop_inside_an_accepted_draft_ends_the_reply_there(stop):
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode("hello world, hello world, hello there, hello world, hello world")
    config = diffusion_config(len(tokenizer) + 1, score_entropy_weight=0)
    lm = language_model(reciting(ids, len(tokenizer) + 1), config, tokenizer=tokenizer)
    plain = lm.generate([0], sampler="autoregressive", stop=stop)
    found = lm.generate([0], sampler="verified", draft_tokens=15, stop=stop)
    assert (found.text, found.token_ids) == (plain.text, plain.token_ids)
    assert found.finish_reason == "stop"


def test_of_two_stops_in_one_draft_the_first_to_end_counts():
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode("xq1z9k")
    config = diffusion_config(len(tokenizer) + 1, score_entropy_weight=0)
    model = reciting(ids, len(tokenizer) + 1, first=len(ids))
    lm = language_model(model, config, tokenizer=tokenizer)
    out = lm.generate(ids, sampler="verified", draft_tokens=15, stop=["q1z9", "1"])
    assert (out.text, out.forward_passes) == ("xq", 2)


@pytest.mark.parametrize("temperature", [0, 1])
def test_wide_trees_keep_to_a_grammar(temperature):
    lm = babbler()
    row = {"type": "object", "properties": {"id": {"enum": [1, 22]}, "on": {"type": "boolean"}}}
    row |= {"required": ["id", "on"], "additionalProperties": False}
    schema = {"type": "array", "items": row, "minItems": 3, "maxItems": 3}
    form = {"type": "json_schema", "json_schema": {"name": "rows", "schema": schema}}
    options = {
        "response_format": form,
        "temperature": temperature,
        "seed": [0, 1],
        "max_tokens": 200,
    }
    wanted = lm.generate(["a", "b"], sampler="autoregressive", **options)
    found = lm.generate(["a", "b"], sampler="verified", draft_tokens=20, **options)
    assert [x.text for x in found] == [x.text for x in wanted]
    assert all(len(json.loads(x.text)) == 3 for x in found if x.finish_reason == "stop")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"draft_tokens": 64}, "draft_tokens"), ({"draft_lookup": "all"}, "draft_lookup")],
)
def test_bad_options_are_refused_by_name(options, cause):
    with pytest.raises(mercury.MercuryError, match=cause):
        reciter([1]).generate([0], sampler="verified", **options)


def test_the_demo_compares_the_two_samplers(tmp_path):
    tokenizer = byte_tokenizer()
    model = random_model(len(tokenizer), context_length=600, layers=1)
    config = diffusion_config(len(tokenizer), score_entropy_weight=0)
    language_model(model, config, tokenizer=tokenizer).save(tmp_path / "model")
    done = python(ROOT / "examples/same_words_sooner.py", tmp_path / "model", fresh=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("  yes  ") == 5
