"""What users stored with an earlier release still opens, whole. See formats/README.md."""

import ast
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, evaluate, load_rows, mercury_cli

import mercury
from mercury.training.block_drafter.batches import DrafterBatch, with_computed_states
from mercury.training.block_drafter.objective import draft_all_blocks


@pytest.fixture(params=["1"])
def expected(request, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/formats" / request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_logits(expected, name, checkpoint="run/export"):
    lm = mercury.load(checkpoint)
    assert lm.encode(expected["prompt"]) == expected["ids"]
    found = lm.logits(expected["ids"])[0, -1, :24]
    torch.testing.assert_close(found, torch.tensor(expected[name]), atol=2e-3, rtol=0)
    return lm


def test_the_export(expected):
    options = assert_logits(expected, "logits").options()
    assert (options.refinement_steps, options.block_size, options.max_tokens) == (3, 4, 8)


def test_the_training_checkpoint_gives_its_export_and_resumes(expected):
    options = [*Path("options.txt").read_text().split(), "run_dir=run"]
    for steps, name in {2: "logits", 4: "resumed logits"}.items():
        shutil.rmtree("run/export")
        mercury_cli("train", *options, f"trainer.max_steps={steps}")
        assert_logits(expected, name)


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_training_checkpoint_is_a_model_and_resumes(expected, version):
    """Version 2 is the run of `formats/1` again, on two ranks."""
    shutil.rmtree("run")
    shutil.copytree(ROOT / f"tests/formats/{version}/run", "run")
    assert_logits(expected, "logits", "run/checkpoints/last.ckpt")
    mercury_cli(
        "train", *Path("options.txt").read_text().split(), "run_dir=run", "trainer.max_steps=4"
    )
    assert_logits(expected, "resumed logits")


def test_the_results_are_reported_and_extended(expected, capsys):
    before = load_rows(Path("results/samples.jsonl"))
    mercury_cli("report", "results", "--samples", 1)
    assert before[0]["question"][:20] in capsys.readouterr().out
    options = "checkpoint=run/export", "limit=3", "max_tokens=8", "device=cpu"
    results, rows = evaluate(Path("results"), *options)
    assert results["n"] == 3 and rows[:2] == before


def test_the_triton_repository_names_a_class_that_exists(expected):
    stored = ast.parse(Path("repository/mercury/1/model.py").read_text())
    (line,) = [node for node in stored.body if isinstance(node, ast.ImportFrom)]
    source = (ROOT / line.module.replace(".", "/")).with_suffix(".py").read_text()
    assert f"class {line.names[0].name}:" in source


def test_an_export_with_a_block_drafter_drafts_as_it_did(tmp_path):
    folder = ROOT / "tests/formats/drafter-1"
    expected = json.loads((folder / "expected.json").read_text())
    lm = mercury.load(folder / "export")
    found = first_draft(lm, expected["ids"])
    torch.testing.assert_close(found, torch.tensor(expected["draft_logits"]), atol=5e-3, rtol=0)
    lm.save(tmp_path / "again")
    for name in "drafter.json", "drafter.safetensors":
        assert (tmp_path / "again" / name).read_bytes() == (folder / "export" / name).read_bytes()


@torch.no_grad()
def first_draft(lm, ids):
    """The logits of the block that starts at the fifth token from the end."""
    drafter, anchors = lm.drafting.draft_model, torch.tensor([[len(ids) - 5]])
    batch = DrafterBatch([0], torch.tensor([ids]), torch.tensor([len(ids)]), anchors)
    hidden = draft_all_blocks(drafter, with_computed_states(batch, lm.export())).hidden
    return drafter.head.logits(hidden[0, 0])


@pytest.mark.parametrize(("version", "head"), [("1-int8", torch.float32), ("2", torch.int8)])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_int8_export_keeps_its_head_and_is_saved_as_it_was(tmp_path, version, head, quantize):
    folder = ROOT / "tests/formats" / version
    expected = json.loads((folder / "expected.json").read_text())
    lm = mercury.load(folder / "export", quantize=quantize)
    assert lm.model.head.weight.dtype == head and lm.fingerprint() == expected["weights"]
    found = lm.logits(expected["ids"])[0, -1, :24]
    torch.testing.assert_close(found, torch.tensor(expected["logits"]), atol=2e-4, rtol=0)
    lm.save(tmp_path / "again")
    for name in "config.json", "model.safetensors":
        assert (tmp_path / "again" / name).read_bytes() == (folder / "export" / name).read_bytes()
