"""`mercury bench`."""

import csv
import importlib

import pytest
from helpers import ROOT, mercury_cli, refusal

from mercury.kernels import dispatch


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
    ("options", "pytorch_rate", "kernel_is_peak"),
    [
        ("dtype=float32", 1e9, True),
        ("dtype=float32", 1e12, False),
        ("dtype=bfloat16", 1e9, True),
        ("quantize=int8", 1e9, True),
        ("dtype=float16", 1e9, False),  # The C kernels have no float16.
    ],
)
def test_the_peak_is_the_faster_of_pytorchs_product_and_ours(
    capsys, monkeypatch, options, pytorch_rate, kernel_is_peak
):
    if dispatch.c_kernels() is None:
        pytest.skip("this needs the C kernels")

    def ten_milliseconds(work):
        assert work().shape == (128, 2048)
        return 0.01

    monkeypatch.setattr("mercury.model.peak.measured_peak", lambda device, dtype: pytorch_rate)
    monkeypatch.setattr("mercury.model.peak.least_seconds", ten_milliseconds)
    row, *_ = bench(
        capsys, "model=tiny", "vocab_size=99", "modes=autoregressive", "lengths=4", options
    )
    peak = 2 * 128 * 2048**2 / 0.01 if kernel_is_peak else pytorch_rate
    reached = float(row["FLOPs/token"]) * float(row["tokens/s"])
    assert float(row["of peak"]) == pytest.approx(reached / peak)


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


def test_the_benchmark_scripts_find_a_preset(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    shape, _ = importlib.import_module("workload").preset("tiny", 100, 64, "model.layers=2")
    assert (shape.layers, shape.width, shape.vocab_size) == (2, 96, 100)
