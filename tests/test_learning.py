"""The experiments learn: the quickstart at full size, and the others briefly on public data."""

import csv
import json
import re

import pytest
from helpers import ROOT, load_rows, mercury_cli, python
from test_other_formats import assert_opens_in_transformers

import mercury

pytestmark = pytest.mark.slow


def last_logged(run_dir, name):
    rows = csv.DictReader((run_dir / "logs/version_0/metrics.csv").read_text().splitlines())
    return [float(row[name]) for row in rows if row[name]][-1]


def score(export, run_dir, *arguments):
    mercury_cli("evaluate", f"checkpoint={export}", f"run_dir={run_dir}", *arguments)
    return json.loads((run_dir / "results.json").read_text())


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("quickstart")
    mercury_cli("train", "experiment=quickstart", f"run_dir={run_dir}")
    return run_dir / "export"


def test_four_steps_match_autoregressive_decoding(quickstart, tmp_path):
    causal = score(quickstart, tmp_path / "a", "sampler=autoregressive")
    four = score(quickstart, tmp_path / "b", "refinement_steps=4")
    assert four["n"] == 500 and four["accuracy"] >= max(0.95, causal["accuracy"] - 0.02)
    assert four["tokens_per_forward"] > 8
    verified = score(quickstart, tmp_path / "c", "sampler=verified", "draft_tokens=15")
    assert verified["tokens_per_forward"] > 4
    checked, plain = (load_rows(tmp_path / name / "samples.jsonl") for name in "ca")
    assert [row["text"] for row in checked] == [row["text"] for row in plain]


def test_the_demos_model_opens_in_transformers(quickstart, tmp_path):
    assert_opens_in_transformers(quickstart, tmp_path / "theirs", "Tom has 3 apples. He buys 4.")


@pytest.mark.parametrize("option", ["kv_cache=int4", "quantize=fp8"])
def test_compression_keeps_the_accuracy(quickstart, tmp_path, option):
    plain, small = score(quickstart, tmp_path / "a"), score(quickstart, tmp_path / "b", option)
    assert small["accuracy"] >= 0.98 * plain["accuracy"]


@pytest.mark.parametrize(
    ("choice", "steps", "margin"),
    [
        ("objective=block", 200, 0.3),
        ("objective=sedd data.max_length=64 data.batch_size=24", 300, 0.2),
        pytest.param("noise=uniform", 200, 0.15, marks=pytest.mark.long),
        pytest.param("model.self_conditioning=true", 200, 0.6, marks=pytest.mark.long),
    ],
)
def test_the_bound_on_stories_against_a_unigram_model(public_data, tmp_path, choice, steps, margin):
    text = public_data / "tinystories/tinystories.txt"
    command = ["experiment=pretrain_tiny", "model=tiny", f"data.path={text}", f"run_dir={tmp_path}"]
    mercury_cli("train", *command, *choice.split(), f"trainer.max_steps={steps}")
    printed = python(ROOT / "benchmarks/unigram.py", tmp_path / "export", text, fresh=False).stdout
    assert last_logged(tmp_path, "val/bound") < float(re.search(r"\d\.\d+", printed)[0]) - margin
    assert mercury.load(tmp_path / "export").generate("Once upon", seed=0, ignore_eos=True).text


def test_a_model_tuned_on_gsm8k_is_scored_on_it(public_data, tmp_path):
    data = f"data.path={public_data / 'gsm8k/train.jsonl'}"
    options = ["model=tiny", "trainer.max_steps=100", f"run_dir={tmp_path}"]
    mercury_cli("train", "experiment=finetune", data, *options)
    task = ["task=gsm8k", f"task.path={public_data / 'gsm8k/test.jsonl'}", "limit=50"]
    results = score(tmp_path / "export", tmp_path / "e", *task, "max_tokens=64")
    assert (results["n"], results["data"]["rows"]) == (50, 1319) and results["unparsed_rate"] < 0.5
