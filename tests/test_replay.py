"""Whole passes on a CPU: recorded, replayed in C, cut into slices, and on packed weights."""

import gc
import json
import random
import weakref

import pytest
import torch
from helpers import c_kernels, diffusion_config, language_model, mercury_cli, random_model
from safetensors.torch import load_file

import mercury
from mercury.engine.drafting.mixture import Mixture
from mercury.engine.graphs import CpuGraphs
from mercury.engine.model_runner import graphs_of
from mercury.kernels import native
from mercury.kernels.native import build, recording
from mercury.kernels.native.library import Library
from mercury.kernels.native.workspace import Buffer, Workspace
from mercury.model import rope
from mercury.model.config import MoEConfig

PRECISIONS = {"float32": {}, "bfloat16": {"dtype": "bfloat16"}, "int8": {"quantize": "int8"}}
PROMPTS = [[(7 * n + size) % 23 for n in range(size)] for size in (1, 60, 131, 300)]
VERIFIED = {"sampler": "verified", "draft_tokens": 5}
CASES = {
    "plain": ({"qk_norm": False}, {}, {"sampler": "autoregressive"}),
    "biases": ({"qkv_bias": True, "mlp_bias": True, "rope_width": 2}, {}, VERIFIED),
    "experts": ({"moe": MoEConfig(4, 2, 16, shared=1, router="sigmoid")}, {}, {}),
    "one expert": ({"moe": MoEConfig(4, 1, 6)}, {}, {"sampler": "entropy"}),
    "drafter": ({"drafter_rank": 3, "stream_embedding": True}, {}, VERIFIED),
    "time": (
        {"time_conditioning": True, "norm": "layer", "mlp": "gelu", "head_bias": True},
        {},
        {},
    ),
    "shifted": (
        {},
        {"whole_sequence": True, "logit_shift": True},
        {"cache": "dual", "block_size": 3},
    ),
}


@pytest.fixture(autouse=True)
def in_c(monkeypatch):
    c_kernels()
    monkeypatch.setattr(Mixture, "learn", lambda *_: None)  # so that two runs draft the same trees


def saved(folder, shape, objective):
    model = random_model(24, 0, 400, **shape)
    language_model(model, diffusion_config(**objective)).save(folder / "model")
    return folder / "model"


def hidden_states(lm, prompts, batch_size, **options):
    """What each request's passes predict from, in the order of its passes."""
    seen = {}

    def observe(queries, prediction, _):
        parts = prediction.hidden.split([len(query.positions) for query in queries])
        for query, part in zip(queries, parts, strict=True):
            seen[query.sequence].append(part)

    engine = lm.engine(batch_size, observe)
    for prompt in prompts:
        seen[
            engine.submit(lm.request(prompt, lm.options(temperature=0, max_tokens=9, **options)))
        ] = []
    while engine.step():
        pass
    return [torch.cat(parts) for parts in seen.values()]


@pytest.mark.parametrize("case", CASES)
def test_replays_give_pytorchs_hidden_states(tmp_path, use_kernels, threads, case):
    threads(2)
    shape, objective, options = CASES[case]
    lm = mercury.load(folder := saved(tmp_path, shape, objective))
    recorded, replayed = (hidden_states(lm, PROMPTS, 3, **options) for _ in range(2))
    assert len(graphs_of(lm.model)) > 1
    torch.testing.assert_close(replayed, recorded, atol=0, rtol=0)
    use_kernels("off")
    wanted = hidden_states(mercury.load(folder), PROMPTS, 3, **options)
    torch.testing.assert_close(replayed, wanted, atol=2e-4, rtol=0)
    assert not replayed[-1].equal(wanted[-1])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("kv_cache", ["full", "fp8"])
def test_narrow_weights_give_nearly_what_they_give_widened(tmp_path, case, precision, kv_cache):
    shape, objective, options = CASES[case]
    lm = mercury.load(saved(tmp_path, shape, objective), kv_cache=kv_cache, **PRECISIONS[precision])
    lm.save(tmp_path / "narrow")
    wide = mercury.load(tmp_path / "narrow", quantize="none", kv_cache=kv_cache)
    found, wanted = (
        torch.stack([x[0] for x in hidden_states(one, PROMPTS, 4, **options)]) for one in (lm, wide)
    )
    errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.median() < (0.002 if (precision, kv_cache) == ("int8", "full") else 0.05)


@pytest.mark.parametrize("instruction_set", build.instruction_sets())
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_pass_is_one_native_call_and_has_the_same_bits_in_any_batch(
    tmp_path, monkeypatch, use_kernels, threads, instruction_set, precision
):
    use_kernels(instruction_set), threads(2), rope._frequencies.cache_clear()
    lm = mercury.load(saved(tmp_path, {"qkv_bias": True}, {}), **PRECISIONS[precision])
    alone = hidden_states(lm, PROMPTS, 1, sampler="autoregressive")
    together = hidden_states(lm, PROMPTS, 4, sampler="autoregressive")
    torch.testing.assert_close(alone, together, atol=0, rtol=0)

    programs, run = [], Library.run
    monkeypatch.setattr(Library, "run", lambda *arguments: programs.append(run(*arguments)))
    monkeypatch.setattr(type(lm.model), "forward", lambda *_: 1 / 0)
    passes = lm.generate([1], sampler="autoregressive", max_tokens=5).forward_passes
    assert len(programs) == 3 * passes  # the backbone, the head and the sampling step


def test_a_replay_follows_weights_that_change_in_place_or_move():
    model, options = random_model(), {"sampler": "autoregressive"}
    lm = language_model(model, diffusion_config())
    (before,) = hidden_states(lm, [[1, 2]], 1, **options)
    model.norm.weight.data *= 2
    assert hidden_states(lm, [[1, 2]], 1, **options)[0].equal(2 * before)
    model.norm.weight.data = model.norm.weight.data / 2
    assert hidden_states(lm, [[1, 2]], 1, **options)[0].equal(before)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_products_that_are_left_to_the_blas_fall_back(tmp_path, monkeypatch, precision):
    folder = saved(tmp_path, {"moe": MoEConfig(4, 2, 16, dense_layers=1)}, {})
    (wanted,) = hidden_states(mercury.load(folder, dtype=precision), [[1, 2, 3]], 1)
    monkeypatch.setattr("mercury.kernels.native.operations._SMALL_MATRIX", 1000)
    monkeypatch.setattr(c_kernels(), "left_to_blas", {torch.float32, torch.bfloat16})
    lm = mercury.load(folder, dtype=precision)
    assert not isinstance(lm.model.layers[0].mlp.body.up.weight, native.Packed)
    (recorded,), (replayed,) = (hidden_states(lm, [[1, 2, 3]], 1) for _ in range(2))
    assert replayed.equal(recorded) and (recorded - wanted)[0].norm() < 0.05 * wanted[0].norm()


@torch.inference_mode()
def test_fallbacks_may_write_in_place_and_work_that_reads_values_is_not_replayed():
    kernels, x = c_kernels(), torch.randn(4, 8)

    def work():
        y = kernels.swiglu(x + x)
        y[1:].mul_(3)
        best, where = y.max(1)
        return kernels.add(y, best).T * where

    _, replay = recording.record(work, kernels, Workspace(), {})
    x.normal_()
    assert replay({}).equal(work())
    for reads in lambda: x * x.sum().item(), lambda: x[x > 0], lambda: (x > 0).nonzero():
        out, replay = recording.record(reads, kernels, Workspace(), {})
        assert replay is None and out.equal(reads())


def test_a_wrong_replay_is_left_out_with_a_warning(monkeypatch):
    lm = language_model(random_model(), diffusion_config())
    wanted = language_model(random_model(), diffusion_config()).generate([1], seed=0, max_tokens=9)
    monkeypatch.setattr(recording.Replay, "__call__", lambda self, _: self.result.zero_())
    with pytest.warns(UserWarning, match="a recorded pass failed its check"):
        assert lm.generate([1], seed=0, max_tokens=9) == wanted


@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_are_alive_together_never_overlap(seed):
    rng = random.Random(seed)
    buffers = [Buffer(rng.randint(0, 999), n // 2, n // 2 + rng.randint(0, 9)) for n in range(99)]
    Workspace().place(buffers)
    for step in range(60):
        alive = [x for x in buffers if x.first_step <= step <= x.last_step]
        taken = [byte for x in alive for byte in range(x.address, x.address + x.size)]
        assert len(taken) == len(set(taken))
    assert max(x.stop for x in buffers) < sum(x.size for x in buffers) / 2


@pytest.mark.parametrize("options", [VERIFIED, {"sampler": "entropy"}])
def test_slices_give_the_same_bits_also_to_prompts_that_share_pages(monkeypatch, options):
    lm = language_model(random_model(context_length=400), diffusion_config())
    prompts = [PROMPTS[3], PROMPTS[3][:150], [5], PROMPTS[3][:70] + PROMPTS[1]]
    monkeypatch.setattr(CpuGraphs, "max_tokens", 1024)
    whole = hidden_states(lm, prompts, 1, **options)
    monkeypatch.setattr(CpuGraphs, "max_tokens", 16)
    torch.testing.assert_close(hidden_states(lm, prompts, 4, **options), whole, atol=0, rtol=0)


def test_hooks_see_every_pass_and_recordings_do_not_keep_a_model_alive():
    lm, calls = language_model(random_model(), diffusion_config()), []
    wanted = lm.generate([1], seed=0, max_tokens=9)
    lm.model.norm.register_forward_hook(lambda *_: calls.append(None))
    assert lm.generate([1], seed=0, max_tokens=9) == wanted and len(calls) == wanted.forward_passes
    model = weakref.ref(lm.model)
    del lm
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("tied", [False, True])
def test_int8_covers_the_head_survives_an_export_and_converts(tmp_path, tied):
    model = random_model(70, moe=MoEConfig(4, 2, 16, dense_layers=1), tie_embeddings=tied)
    language_model(model, diffusion_config(70)).save(tmp_path / "plain")
    lm, ids = mercury.load(tmp_path / "plain", quantize="int8"), list(range(20))
    assert isinstance(lm.model.head.weight, native.Packed)
    lm.save(tmp_path / "small")
    mercury_cli("export", tmp_path / "plain", tmp_path / "exported", "quantize=int8")
    stored, plain = load_file(tmp_path / "small/model.safetensors"), model.state_dict()
    torch.testing.assert_close(load_file(tmp_path / "exported/model.safetensors"), stored)
    scales = {
        "embedding": "embedding_scale",
        "layers.1.mlp.body.experts.up.weight": "layers.1.mlp.body.experts.up.scale",
    }
    for name, of_scale in (
        scales if tied else scales | {"untied_head": "untied_head_scale"}
    ).items():
        codes, scale = stored[name], stored[of_scale][..., None]
        assert (
            codes.dtype == torch.int8
            and ((codes * scale - plain[name]).abs() <= 0.501 * scale).all()
        )
    versions = [
        json.loads((tmp_path / x / "config.json").read_text())["format_version"]
        for x in ("plain", "small")
    ]
    assert versions == [1, 2]

    again = mercury.load(tmp_path / "small")
    assert again.logits(ids).equal(lm.logits(ids)) and again.fingerprint() == lm.fingerprint()
    assert again.generate(ids, seed=0, max_tokens=9) == lm.generate(ids, seed=0, max_tokens=9)
    for kind, error in (("none", 1e-3), ("fp8", 0.3)):
        found = mercury.load(tmp_path / "small", quantize=kind).logits(ids)
        assert (found - lm.logits(ids)).norm() < error * found.norm()


@pytest.mark.parametrize(
    "options", [*PRECISIONS.values(), {"dtype": "float16", "quantize": "int8"}], ids=str
)
def test_packed_weights_also_serve_where_the_kernels_do_not(tmp_path, use_kernels, options):
    lm, ids = mercury.load(saved(tmp_path, {"tie_embeddings": True}, {}), **options), [1, 2, 3]
    wanted, fingerprint = lm.logits(ids), lm.fingerprint()
    assert wanted.dtype == lm.model.dtype and not wanted.is_inference()
    with torch.autocast("cpu", torch.float16 if lm.model.dtype == torch.float16 else None):
        assert len(lm.generate([1] * 300, max_tokens=4).token_ids) == 4
    use_kernels("off")
    assert (lm.logits(ids) - wanted).norm() < 0.05 * wanted.norm()
    assert len(lm.generate(ids, max_tokens=4, revision=0.5, refinement_steps=8).token_ids) == 4
    assert mercury.load(tmp_path / "model", **options).fingerprint() == fingerprint


@pytest.mark.parametrize("options", PRECISIONS.values(), ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_packed_model_can_be_cast(tmp_path, options, dtype):
    lm, ids = mercury.load(saved(tmp_path, {}, {}), **options), [1, 2, 3]
    wanted = lm.logits(ids).float()
    lm.generate(ids, max_tokens=2)
    stays_packed = dtype == lm.model.dtype or "quantize" in options
    assert isinstance(lm.model.to(dtype).head.weight, native.Packed) == stays_packed
    assert (lm.logits(ids) - wanted).norm() < 0.05 * wanted.norm()
    assert len(lm.generate(ids, max_tokens=4).token_ids) == 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_rows_that_are_not_whole_words_fall_back(tmp_path, dtype, quantize):
    folder = saved(tmp_path, {"width": 33, "mlp_width": 7}, {})
    (wanted,) = hidden_states(mercury.load(folder), [[1, 2]], 1)
    (found,) = hidden_states(mercury.load(folder, dtype=dtype, quantize=quantize), [[1, 2]], 1)
    assert (found[0] - wanted[0]).norm() < 0.1 * wanted[0].norm()


def test_logits_that_are_not_finite_are_an_error():
    for name in "untied_head", "layers.0.attention.body.qkv.weight":
        lm = language_model(random_model(), diffusion_config())
        lm.model.get_parameter(name).data[-2] = torch.nan
        with pytest.raises(mercury.MercuryError, match="not finite"):
            lm.generate([1])


def test_a_profile_names_the_kernels_that_ran():
    lm = language_model(random_model(), diffusion_config())
    with c_kernels().library.profile() as seconds:
        lm.generate([1], max_tokens=4)
    assert {"product", "attention", "sample"} <= set(seconds) and "pack" not in seconds
