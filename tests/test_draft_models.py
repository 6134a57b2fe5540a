"""`draft_model=`: DFlash's published layout, smaller causal models, and what an export carries."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, byte_tokenizer, diffusion_config, language_model, random_model
from safetensors.torch import load_file, save_file

import mercury
from mercury.checkpoint.export import save_export
from mercury.cli.tuning_config import TuningConfig
from mercury.engine.drafting import draft_models
from mercury.text.bpe import train_bpe

DFLASH = ROOT / "tests/reference/more/dflash"
RUN = json.loads((DFLASH / "generation.json").read_text())


def causal(vocab=6, tokenizer=None, **shape):
    model = random_model(vocab, context_length=300, **shape)
    return language_model(
        model, diffusion_config(vocab, score_entropy_weight=0), tokenizer=tokenizer
    )


@pytest.fixture
def draft_logits(monkeypatch):
    """The logits of every pass of a draft model."""
    seen, likeliest = [], draft_models._likeliest

    def record(logits, vocabulary):
        seen.append(logits.clone())
        return likeliest(logits, vocabulary)

    monkeypatch.setattr(draft_models, "_likeliest", record)
    return seen


@pytest.mark.parametrize("kernels", ["auto", "off", "on"])
def test_dflash_draft_logits_match_the_authors(use_kernels, draft_logits, kernels):
    use_kernels(kernels)
    expected = load_file(DFLASH / "expected.safetensors")
    lm = mercury.load(DFLASH / "target", draft_model=DFLASH / "drafter")
    options = {"temperature": 0, "draft_tokens": 1, "draft_lookup": "none", "max_tokens": 16}
    for ids, wanted in zip(expected["input_ids"], expected["draft_logits"], strict=True):
        draft_logits.clear()
        lm.generate(ids.tolist(), ignore_eos=True, **options)
        assert (draft_logits[0] - wanted).abs().max() < 2e-4


def test_dflash_drafts_as_its_authors_do_after_any_accepted_path(draft_logits):
    lm = mercury.load(DFLASH / "target", draft_model=DFLASH / "drafter")
    run, engine = RUN["runs"]["greedy"], lm.engine(1)
    options = lm.options(temperature=0, draft_tokens=9, max_tokens=32, ignore_eos=True)
    sequence = engine.submit(lm.request(RUN["prompt"], options))
    lengths = []
    while sequence.num_output_tokens < RUN["gen_length"]:
        engine.step()
        lengths.append(sequence.num_output_tokens)
    assert sequence.token_ids[: RUN["gen_length"]] == run["new_tokens"]
    ours = {n: x.argmax(1).tolist() for n, x in zip(lengths, draft_logits, strict=False)}
    starts = [1 + sum(run["gained_per_round"][:n]) for n in range(len(run["drafts"]))]
    theirs = {n: draft[1:] for n, draft in zip(starts, run["drafts"], strict=True)}
    common = ours.keys() & theirs.keys()
    assert len(common) >= 4 and all(ours[n] == theirs[n] for n in common)


@pytest.mark.parametrize(
    "options",
    [{}, {"quantize": "int8"}, {"dtype": "bfloat16"}, {"kv_cache": "fp8"}, {"kv_budget": "400KB"}],
)
@pytest.mark.parametrize("draft_model", ["drafter", "target"])
def test_a_draft_model_changes_no_reply(draft_model, options):
    lm = mercury.load(DFLASH / "target", draft_model=DFLASH / draft_model, **options)
    start = random.Random(0).choices(range(88), k=140)
    prompts = [start[:size] for size in (1, 60, 130, 140)]
    chosen = {"temperature": 0.4, "seed": 1, "max_tokens": 24, "ignore_eos": True}
    wanted = [out.token_ids for out in lm.generate(prompts, sampler="autoregressive", **chosen)]
    for size in None, 6:
        assert [x.token_ids for x in lm.generate(prompts, draft_tokens=size, **chosen)] == wanted


def test_a_shared_prefix_brings_the_drafters_keys_and_only_if_it_has_them(draft_logits):
    lm = mercury.load(DFLASH / "target", draft_model=DFLASH / "drafter")
    prompt = random.Random(1).choices(range(88), k=140)
    engine, computed, first_drafts = lm.engine(1), [], []
    for chosen in {"sampler": "autoregressive"}, {"draft_tokens": 1}, {"draft_tokens": 1}:
        draft_logits.clear()
        sequence = engine.submit(lm.request(prompt, lm.options(temperature=0, **chosen)))
        engine.step(), engine.step()
        engine.cancel(sequence)
        computed.append(sequence.work.tokens)
        first_drafts += draft_logits
    assert computed[1] >= 140 and computed[2] < 20
    assert torch.allclose(*first_drafts, atol=1e-5)


def test_a_causal_model_drafts_perfectly_for_itself(tmp_path):
    lm = causal(24)
    lm.model.untied_head.data *= 30
    lm.save(tmp_path / "a")
    lm = mercury.load(tmp_path / "a", draft_model=tmp_path / "a")
    out = lm.generate([1], temperature=0, max_tokens=60, draft_tokens=8, draft_lookup="none")
    assert out.forward_passes <= 20  # A chain ends early where the model is unsure of itself.


def test_vocabularies_may_differ_in_their_padding_alone(tmp_path):
    tokenizer = byte_tokenizer()
    for name, padding in ("small", 0), ("large", 40):
        causal(len(tokenizer) + padding, tokenizer).save(tmp_path / name)
    for target, draft in ("small", "large"), ("large", "small"):
        lm = mercury.load(tmp_path / target, draft_model=tmp_path / draft)
        options = {"temperature": 1, "seed": 0, "max_tokens": 40, "ignore_eos": True}
        wanted = lm.generate("hello", sampler="autoregressive", **options)
        assert lm.generate("hello", draft_tokens=8, **options).token_ids == wanted.token_ids
    other = train_bpe(["quite another text, quite another"] * 3, 300)
    causal(len(tokenizer) + 40, other).save(tmp_path / "other")
    with pytest.raises(mercury.MercuryError, match="vocabulary differs"):
        mercury.load(tmp_path / "large", draft_model=tmp_path / "other")


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("draft_model", ["drafter", "target"])
def test_a_saved_model_carries_its_draft_model(tmp_path, draft_logits, draft_model, quantize):
    lm = mercury.load(DFLASH / "target", draft_model=DFLASH / draft_model, quantize=quantize)
    lm.save(tmp_path / "both")
    first_drafts = []
    for model in lm, mercury.load(tmp_path / "both"):
        draft_logits.clear()
        model.generate(RUN["prompt"], temperature=0, draft_tokens=3, max_tokens=12)
        first_drafts.append(draft_logits[0])
    assert torch.equal(*first_drafts)


def test_a_tuned_copy_keeps_the_drafter_and_another_model_saved_there_does_not(tmp_path):
    lm = mercury.load(DFLASH / "target", draft_model=DFLASH / "drafter")
    settings = SimpleNamespace(checkpoint=DFLASH / "target", output=str(tmp_path / "copy"))
    TuningConfig.save(settings, lm, lambda config: config)
    assert mercury.load(tmp_path / "copy").drafting.draft_model is not None
    save_export(causal().export(), tmp_path / "copy")
    assert mercury.load(tmp_path / "copy").drafting.draft_model is None


def test_bad_draft_models_are_refused_by_name(tmp_path):
    def refused(cause, target=DFLASH / "target", draft_model=tmp_path / "drafter"):
        with pytest.raises(mercury.MercuryError, match=cause):
            mercury.load(target, draft_model=draft_model)

    causal(96, width=16).save(tmp_path / "narrow")
    refused("width is 32, and this one's is 16", tmp_path / "narrow", DFLASH / "drafter")
    causal(50).save(tmp_path / "few")
    refused("vocabulary differs", draft_model=tmp_path / "few")
    language_model(random_model(96), diffusion_config(96, next_token_weight=0)).save(tmp_path / "d")
    refused("neither a block drafter nor a causal model", draft_model=tmp_path / "d")
    refused("next-token loss", tmp_path / "d", DFLASH / "drafter")
    refused("give it as the draft_model", DFLASH / "drafter", None)
    refused("no such folder")

    shutil.copytree(DFLASH / "drafter", tmp_path / "drafter", copy_function=shutil.copyfile)
    (tmp_path / "drafter").chmod(0o755)
    weights = load_file(DFLASH / "drafter/model.safetensors")
    weights["context_norm.weight"] = weights.pop("hidden_norm.weight")
    save_file(weights, tmp_path / "drafter/model.safetensors")
    refused("hidden_norm.weight is missing")

    lm = mercury.load(DFLASH / "target", draft_model=DFLASH / "drafter")
    with pytest.raises(mercury.MercuryError, match="cache=none"):
        lm.generate([1], cache="none")
    lm.save(tmp_path / "both")
    stored = json.loads((tmp_path / "both/drafter.json").read_text())
    (tmp_path / "both/drafter.json").write_text(json.dumps(stored | {"format_version": 2}))
    refused("upgrade Mercury", tmp_path / "both", None)
