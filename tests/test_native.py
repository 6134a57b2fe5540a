"""The C kernels for CPUs, `quantize=int8` and `mercury bench`."""

import csv
import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import diffusion_config, language_model, mercury_cli, python, random_model, refusal

import mercury
from mercury.kernels import dispatch, native
from mercury.kernels.quantised import quantised
from mercury.model.config import MoEConfig


@pytest.fixture
def in_c():
    with torch.inference_mode():
        if not native.serves(torch.ones(1)):
            pytest.skip("the C kernels need Linux, AVX2 and a compiler")
        yield


@pytest.mark.parametrize("seed", range(8))
def test_products_are_right_and_a_row_does_not_depend_on_its_batch(in_c, seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    rows, outputs, width = rng.randint(1, 16), rng.randint(1, 300), 16 * rng.randint(1, 40)
    x, weight = torch.randn(2 * width, rows).T[:, ::2], torch.randn(outputs, width)
    found = native.linear(x, weight)
    torch.testing.assert_close(found.double(), x.double() @ weight.double().T, atol=1e-4, rtol=0)
    assert native.linear(x[-1:], weight).equal(found[-1:])

    x, (codes, scale) = torch.randn(rng.choice([1, 7, 200]), width), quantised(weight, torch.int8)
    x[:, 0] *= 100  # an outlier, as real models have
    found, wanted = native.linear_int8(x, codes, scale), x @ (codes * scale[:, None]).T
    assert (found - wanted).norm() < 1e-3 * wanted.norm()
    assert native.linear_int8(x[-1:], codes, scale).equal(found[-1:])


def test_int8_sums_cannot_overflow_and_hide_no_nan(in_c):
    codes, x = torch.full((4, 16384), -128, dtype=torch.int8), torch.ones(3, 16384)
    x[1], x[2, 5] = 0, torch.nan
    found = native.linear_int8(x, codes, torch.ones(4))[:, 0]
    assert found[:2].tolist() == pytest.approx([-128 * 16384, 0]) and found[2].isnan()


def test_swiglu_holds_at_extremes(in_c):
    x = torch.tensor([[-1e4, -90, -20, -1, 0, 1, 90, 1e4] + [2.0] * 8])
    torch.testing.assert_close(native.swiglu(x), 2 * F.silu(x[:, :8]))


@pytest.mark.parametrize("seed", range(6))
def test_the_engine_gives_pytorchs_hidden_states(in_c, seed, monkeypatch):
    rng = random.Random(seed)
    shape = {
        "heads": rng.choice([2, 6]),
        "head_width": rng.choice([4, 24]),
        "qk_norm": seed % 2 == 0,
    }
    shape |= rng.choice([{}, {"moe": MoEConfig(4)}, {"rope_width": 2}])
    whole, options = seed == 0, {"temperature": 0, "max_tokens": 9}
    options |= (
        {"cache": "dual", "block_size": 3}
        if whole
        else {"sampler": ["verified", "entropy"][seed % 2]}
    )
    lm = language_model(
        random_model(24, seed, 200, **shape), diffusion_config(whole_sequence=whole)
    )
    prompts, states = [rng.choices(range(23), k=size) for size in (1, 60, 131)], {}
    for choice in ("off", "auto"):
        monkeypatch.setenv("MERCURY_KERNELS", choice)
        dispatch.choice.cache_clear()
        engine, seen = lm.engine(3), states.setdefault(choice, [])
        engine.watch = lambda group, prediction, _, seen=seen: seen.append(prediction.hidden)
        for prompt in prompts:
            engine.submit(lm.request(prompt, lm.options(**options)))
        while engine.step():
            pass
    torch.testing.assert_close(states["auto"], states["off"], atol=1e-4, rtol=0)
    assert not states["auto"][0].equal(states["off"][0])


def test_a_broken_compiler_costs_a_warning_and_nothing_else(in_c, export, tmp_path):
    script = (
        "import mercury, sys; print(mercury.load(sys.argv[1]).generate('Ava', seed=0).token_ids)"
    )
    done = python(
        "-c", script, export, env={**os.environ, "CC": "false", "XDG_CACHE_HOME": str(tmp_path)}
    )
    assert done.stderr.count("the C library failed its check") == 1
    assert done.stdout.strip() == str(mercury.load(export).generate("Ava", seed=0).token_ids)


@pytest.mark.parametrize("moe", [None, MoEConfig(4, 2, 16)])
def test_int8_is_close_survives_an_export_and_converts(tmp_path, moe):
    plain = language_model(random_model(moe=moe, layers=1), diffusion_config())
    plain.save(tmp_path / "plain")
    lm, ids = mercury.load(tmp_path / "plain", quantize="int8"), list(range(20))
    weight = lm.model.layers[0].attention.body.qkv
    original = plain.model.layers[0].attention.body.qkv.weight
    assert weight.weight.dtype == torch.int8
    assert (
        (weight.weight * weight.scale[:, None] - original).abs() <= 0.501 * weight.scale[:, None]
    ).all()
    lm.save(tmp_path / "small")
    again = mercury.load(tmp_path / "small")
    assert again.logits(ids).equal(lm.logits(ids))
    assert again.generate(ids, seed=0, max_tokens=9) == lm.generate(ids, seed=0, max_tokens=9)
    for kind, error in (("none", 1e-5), ("fp8", 0.3)):
        found = mercury.load(tmp_path / "small", quantize=kind).logits(ids)
        assert (found - lm.logits(ids)).norm() < error * found.norm()


def bench(capsys, *arguments):
    mercury_cli("bench", *arguments, "prompt_length=5", "block_size=8", "format=csv", "device=cpu")
    return list(csv.DictReader(capsys.readouterr().out.splitlines()))


def test_bench_counts_fixed_passes_for_a_preset_and_a_checkpoint(capsys, export):
    rows = bench(
        capsys, "model=tiny", "vocab_size=99", "quantize=int8", "batch_sizes=[1,3]", "lengths=16"
    )
    assert [(row["decoding"], row["batch"]) for row in rows[:6]] == [
        (mode, batch) for batch in "13" for mode in ("diffusion", "verified", "autoregressive")
    ]
    assert [float(rows[n]["tokens/pass"]) for n in (0, 2, 3)] == [2, 1, 2]
    speeds = [float(row["tokens/s"]) for row in rows[:3]]
    assert float(rows[0]["speed-up"]) == pytest.approx(speeds[0] / speeds[2])
    row, *_ = bench(
        capsys, export, "modes=diffusion", "batch_sizes=1", "lengths=8", "refinement_steps=2"
    )
    assert float(row["tokens/pass"]) == 4 and float(row["peak memory (GB)"]) > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "or model= one of"),
        ("EXPORT model=tiny", "has its own shape"),
        ("EXPORT lengths=9999", "the context is 1024"),
        ("model=tiny modes=verifed", "did you mean"),
        ("model=tiny lengths=[]", "must not be empty"),
    ],
)
def test_bench_refuses(export, options, cause):
    assert cause in refusal("bench", *options.replace("EXPORT", f"checkpoint={export}").split())


def test_autocast_bypasses_them_and_logits_that_are_not_finite_are_an_error(in_c):
    lm = language_model(random_model(context_length=400), diffusion_config())
    with torch.autocast("cpu", torch.bfloat16):
        assert not native.serves(torch.ones(1))
        assert len(lm.generate([1] * 300, max_tokens=4).token_ids) == 4
    lm.model.head[3] = torch.nan
    with pytest.raises(mercury.MercuryError, match="not finite"):
        lm.generate([1])
