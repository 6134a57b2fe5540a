"""Decoders and drafters of a user's own, written with `mercury.extend` alone."""

import random
import runpy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import ROOT, Scripted, byte_tokenizer, diffusion_config, language_model, random_model

from mercury import MercuryError
from mercury.engine.decoding import SAMPLERS
from mercury.engine.drafting.costs import CostCurve
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.extend import BlockDecoder, Decoder, Drafter, PassInput, Plan, Proposal, register

CAUSAL = diffusion_config(score_entropy_weight=0)


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.setattr(SAMPLERS, "_entries", dict(SAMPLERS._entries))
    monkeypatch.setattr(SAMPLERS, "_modules", dict(SAMPLERS._modules))
    for name, file in {"stable": "stable_decoder.py", "repeat": "repeat_drafter.py"}.items():
        SAMPLERS._entries.pop(name, None)
        runpy.run_path(ROOT / "examples/plugins" / file)


def wavering():
    """Position 1 is surest, 2 always prefers token 1, and 3 and 4 change their minds each pass."""

    def logits(tokens, layout, sigma):
        passes = int((tokens[~layout.is_clean] != 5).sum())
        best = torch.tensor([0, 0, 1, passes % 2, 2 + passes % 2])[layout.position]
        return torch.eye(6)[best] * torch.tensor([1, 9, 2, 4, 3])[layout.position, None]

    return language_model(Scripted(6, logits), diffusion_config(6))


@pytest.mark.parametrize(
    ("patience", "order"), [(1, [1, 1, 1, 1]), (2, [1, 2, 2, 3]), (9, [1, 4, 2, 3])]
)
def test_the_example_decoder_remembers_its_drafts(patience, order):
    options = {"sampler": "stable", "patience": patience, "temperature": 0, "max_tokens": 4}
    sequence, updates = wavering().follow([0], options)
    assert len(list(updates)) == max(order)
    assert sequence.unmasked_in_pass[1:].tolist() == order


@pytest.mark.parametrize("whole_sequence", [False, True])
def test_each_request_has_its_own_decoder_and_options(whole_sequence):
    lm = language_model(random_model(), diffusion_config(whole_sequence=whole_sequence))
    choices = [{"sampler": "stable", "patience": n} for n in (1, 2, 3)]
    choices += [{"sampler": "stable"}, {"sampler": "entropy"}, {"sampler": "repeat", "ngram": 1}]
    requests = [lm.request([3, 4], lm.options(max_tokens=12, seed=0, **x)) for x in choices]
    assert requests[3].options.to_dict()["patience"] == 2
    together = list(lm.run(requests, 6))
    assert together == list(lm.run(requests, 1))
    assert together[0].forward_passes < together[2].forward_passes


def test_a_users_choice_works_with_revision_and_with_a_grammar():
    tokenizer = byte_tokenizer()
    vocab = len(tokenizer) + 1
    lm = language_model(random_model(vocab), diffusion_config(vocab), tokenizer=tokenizer)
    schema = {"name": "x", "schema": {"enum": ["alpha", "beta"]}}
    asked = {"response_format": {"type": "json_schema", "json_schema": schema}, "seed": 0}
    for sampler in "stable", "repeat":
        assert lm.generate([1], sampler=sampler, **asked).text in ('"alpha"', '"beta"')
    greedy = {"temperature": 0, "max_tokens": 8}
    revised = lm.generate([1], sampler="stable", revision=1, refinement_steps=40, **greedy)
    assert revised.token_ids == lm.generate([1], sampler="autoregressive", **greedy).token_ids


@pytest.mark.parametrize("kv_cache", ["full", "int4"])
@pytest.mark.parametrize("seed", range(3))
def test_any_drafter_gives_the_autoregressive_reply(seed, kv_cache):
    lm = language_model(random_model(context_length=200), CAUSAL, cache=CacheConfig(kv_cache))
    rng = random.Random(seed)
    prompt = rng.choices(range(23), k=rng.randint(1, 70))
    options = {"temperature": seed / 2, "seed": seed, "max_tokens": 70}
    wanted = lm.generate(prompt, sampler="autoregressive", **options)

    @register
    @dataclass
    class Oracle(Drafter):
        name = "oracle"
        error_rate: float = 0.0

        def propose(self, sequence):
            truth = wanted.token_ids[sequence.num_output_tokens :]
            return Proposal(
                [rng.randrange(24) if rng.random() < self.error_rate else x for x in truth]
            )

    passes = []
    for error_rate in 0, 0.3, 1:
        found = lm.generate(
            prompt, sampler="oracle", error_rate=error_rate, block_size=7, **options
        )
        assert found.token_ids == wanted.token_ids
        passes.append(found.forward_passes)
    assert 10 <= passes[0] <= (10 if kv_cache == "full" else 12) < passes[1] < passes[2] <= 70


def test_the_example_drafter_saves_passes_on_a_causal_model_that_repeats():
    model = Scripted(9, lambda tokens, *_: 50 * torch.eye(9)[(tokens + 1) % 5])
    lm = language_model(model, diffusion_config(9, score_entropy_weight=0))
    found = lm.generate([0, 1, 2, 3, 4, 0, 1], sampler="repeat", max_tokens=20, draft_tokens=7)
    assert found.token_ids == [(2 + n) % 5 for n in range(20)] and found.forward_passes == 5


def test_a_draft_ends_where_it_is_unlikely_to_survive():
    @register
    @dataclass
    class Unsure(Drafter):
        name = "unsure"

        def propose(self, sequence):
            return Proposal([1] * 5, [0.9, 0.9, 0.9, 0.1, 1])

    model = Scripted(4, lambda tokens, *_: 50 * torch.eye(4)[torch.ones_like(tokens)])
    lm = language_model(model, diffusion_config(4, block_size=8))
    lm.drafting.costs = CostCurve([1, 2], [1.0, 1.2])
    assert lm.generate([0], sampler="unsure", max_tokens=12).forward_passes == 3


@dataclass
class Remasking(Decoder):
    """A procedure of its own: fill a block, mask its first token again, and draw that anew."""

    name = "remasking"

    def start(self, sequence):
        self.is_second_pass = False

    def plan(self, sequence):
        start = sequence.num_committed
        end = start + sequence.options.block_size
        positions = np.arange(start, start + 1 if self.is_second_pass else end)
        query = self.query(sequence, positions, pass_index=int(self.is_second_pass))
        return Plan(PassInput(sequence.tokens[:end], start), [query])

    def update(self, sequence, result):
        keep = self.is_second_pass | (result.positions > sequence.num_committed)
        tokens = np.where(keep, result.tokens, sequence.mask_token_id)
        sequence.write(result.positions, tokens, keep, result.confidence)
        sequence.commit()
        self.is_second_pass = not self.is_second_pass


def test_a_decoder_may_plan_its_own_passes():
    register(Remasking)
    # A noisy position predicts the number of masks in its block, and a mask is token 8.
    model = Scripted(9, lambda ids, *_: 50 * torch.eye(9)[(ids == 8).sum().expand(len(ids))])
    lm = language_model(model, diffusion_config(9))
    found = lm.generate([0], sampler="remasking", max_tokens=7)
    assert (found.token_ids, found.forward_passes) == ([1, 4, 4, 4, 1, 4, 4], 4)
    with pytest.raises(MercuryError, match="sampler=remasking cannot follow a response_format"):
        lm.options(sampler="remasking", response_format={"type": "json_object"})
    with pytest.raises(MercuryError, match="revision needs"):
        lm.options(sampler="remasking", revision=0.5)
    whole = language_model(model, diffusion_config(9, whole_sequence=True))
    with pytest.raises(MercuryError, match="sampler=remasking needs a model trained on blocks"):
        whole.options(sampler="remasking")


def test_options_belong_to_their_sampler():
    lm = wavering()
    for options, message in [
        ({"patience": 2}, "patience has no effect with sampler=threshold"),
        ({"sampler": "stable", "patience": "2"}, "patience must be a whole number"),
        ({"sampler": "stable", "patiense": 2}, "unknown option 'patiense'.*patience"),
        ({"sampler": "stable", "threshold": 0.5}, "threshold has no effect"),
    ]:
        with pytest.raises(MercuryError, match=message):
            lm.options(**options)
    lm.prefer({"sampler": "stable", "patience": 3})
    assert lm.options().sampler_options == {"patience": 3}
    assert lm.options(sampler="entropy").sampler_options == {}
    del SAMPLERS._entries["stable"]  # the checkpoint is opened where its plugin is not
    assert lm.options(sampler="entropy").sampler_options == {}


def test_mistakes_in_a_plugin_are_named():
    def plugin(base, frozen=False, **members):
        return dataclass(frozen=frozen)(type("Faulty", (base,), {"name": "faulty", **members}))

    with pytest.raises(MercuryError, match="@dataclass without frozen"):
        register(plugin(Remasking.__base__, True, plan=print, update=print))
    with pytest.raises(MercuryError, match="top_p has the name of a built-in option"):
        register(plugin(Remasking, __annotations__={"top_p": float}, top_p=1.0))
    with pytest.raises(MercuryError, match="needs a method 'choose'"):
        register(plugin(BlockDecoder))

    def beyond_the_pass(self, sequence):
        return Plan(PassInput(sequence.tokens[:3], 1), [self.query(sequence, np.array([3]))])

    lm = wavering()
    lm.drafting.costs = CostCurve([1, 2], [1.0, 1.0])
    for faulty, message in [
        (plugin(BlockDecoder, choose=lambda *_: [0, 1]), "a boolean for each"),
        (plugin(Drafter, propose=lambda *_: Proposal([99])), "proposed 99, which is no token id"),
        (plugin(Drafter, propose=lambda *_: Proposal([1], [])), "one probability for each"),
        (plugin(Remasking, plan=beyond_the_pass), "computes positions 0 to 2"),
    ]:
        register(faulty)
        with pytest.raises(MercuryError, match=message):
            lm.generate([0], sampler="faulty", max_tokens=4)
