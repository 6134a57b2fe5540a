"""What the release b4d061b did, through its public surface alone. See pinned/README.md."""

import csv
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import mercury
from mercury.cli.main import main

PINNED = Path(__file__).parent / "pinned"
ROWS = PINNED / "rows.jsonl"

PROMPTS = [[3], [1, 4, 1, 5, 9, 2, 6], [(5 * n + n // 7) % 22 for n in range(70)]]
MASKED = ["threshold", "confidence", "entropy", "euler", "analytic"]
# For each stored model: options of `load`, and options of `generate`.
DECODING = {
    "block": [
        *(({}, {"sampler": name}) for name in [*MASKED, "autoregressive", "verified"]),
        ({}, {"threshold": 0.3, "refinement_steps": 3}),
        ({}, {"revision": 0.3, "refinement_steps": 6}),
        ({}, {"temperature_schedule": "linear", "block_size": 7, "top_p": 0.6}),
        ({}, {"cache": "none", "ignore_eos": True}),
    ],
    "experts": [({}, {"sampler": "confidence"}), ({}, {"sampler": "verified"})],
    "block_causal": [({}, {"sampler": "confidence"}), ({"block_size": 8}, {"threshold": 0.3})],
    "whole_sequence": [
        *(({}, {"sampler": name}) for name in MASKED),
        *(({}, {"cache": name, "block_size": 4}) for name in ("none", "prefix", "dual")),
        ({}, {"suffix": [7, 8]}),
    ],
    "uniform": [({}, {"sampler": name}) for name in ("euler", "analytic", "autoregressive")],
}
TRAINING = {
    "block": "objective=block",
    "uniform": "objective=block noise=uniform schedule=geometric",
    "free_scores": "objective.scores=free schedule=cosine",
    "clean_stream": "objective.targets=clean_stream",
    "sedd": "objective=sedd",
    "sedd_uniform": "objective=sedd noise=uniform schedule=geometric",
    "mdlm": "objective=mdlm",
    "autoregressive": "objective=autoregressive",
    "experts": "model.moe.experts=4 model.moe.expert_width=8 model.moe.router=sigmoid",
    "muon": "optimizer=muon",
}
SMALL_RUN = """experiment=finetune data.vocab_size=264 data.max_length=128 data.batch_size=4
    model.layers=2 model.width=16 model.heads=2 model.head_width=4 model.mlp_width=16
    optimizer.lr=0.01 trainer.max_steps=4 trainer.log_every_n_steps=1 trainer.val_rows=2
    max_tokens=8 device=cpu""".split()


def pinned(name, found):
    """The stored value. With MERCURY_TEST_PIN set, one that is missing is stored first."""
    path = PINNED / f"{name}.json"
    if os.environ.get("MERCURY_TEST_PIN") and not path.exists():
        path.parent.mkdir(exist_ok=True)
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return json.loads(path.read_text())


@pytest.fixture
def command(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["mercury", *map(str, arguments)])
        main()

    return run


def train(command, run_dir, name):
    choices = TRAINING[name].split()
    optimizer = [] if name == "muon" else ["optimizer=adamw"]
    command("train", *SMALL_RUN, *optimizer, *choices, f"data.path={ROWS}", f"run_dir={run_dir}")
    (log,) = run_dir.glob("logs/*/metrics.csv")
    return list(csv.DictReader(log.read_text().splitlines()))


@pytest.mark.parametrize("model", DECODING)
def test_replies(model):
    found = {}
    for load_options, options in DECODING[model]:
        lm = mercury.load(PINNED / "models" / model, **load_options)
        for temperature in 0, 0.9:
            chosen = {"temperature": temperature, **options}
            replies = lm.generate(PROMPTS, seed=1, max_tokens=14, **chosen)
            key = " ".join(f"{name}={value}" for name, value in (load_options | chosen).items())
            found[key] = [[x.token_ids, x.finish_reason, x.forward_passes] for x in replies]
    wanted = pinned(f"replies/{model}", found)
    for replies in found, wanted:
        for key in replies:
            if "sampler=verified" in key:  # Its passes depend on what they cost on this machine.
                replies[key] = [reply[:2] for reply in replies[key]]
    assert found == wanted


@pytest.mark.parametrize("name", TRAINING)
def test_training_steps(command, tmp_path, name):
    rows = train(command, tmp_path, name)
    logits = mercury.load(tmp_path / "export").logits(PROMPTS[1], sigma=1.0)
    found = {
        "losses": [round(float(row["train/loss"]), 5) for row in rows if row["train/loss"]],
        "logits": [round(value, 5) for value in logits[0, -1, :24].tolist()],
    }
    wanted = pinned(f"training/{name}", found)
    assert len(found["losses"]) == 4
    assert found["losses"] == pytest.approx(wanted["losses"], rel=1e-3)
    assert found["logits"] == pytest.approx(wanted["logits"], abs=2e-3)


def test_the_files_that_are_written(command, tmp_path):
    """A later release may add to these, and must keep all that is there."""
    log = train(command, tmp_path / "run", "experts")
    export, results = tmp_path / "run/export", tmp_path / "results"
    command("evaluate", f"checkpoint={export}", "limit=1", "device=cpu", f"run_dir={results}")
    checkpoint = torch.load(tmp_path / "run/checkpoints/last.ckpt", weights_only=True)
    weights = load_file(export / "model.safetensors")
    summary = json.loads((results / "results.json").read_text())
    found = {
        "export": dict.fromkeys(sorted(path.name for path in export.iterdir())),
        "config": json.loads((export / "config.json").read_text()),
        "tensors": {name: [str(x.dtype), *x.shape] for name, x in weights.items()},
        "state_dict": {name: list(x.shape) for name, x in checkpoint["state_dict"].items()},
        "card": checkpoint["mercury"]["card"],
        "recipe": checkpoint["mercury"]["recipe"],
        "log columns": dict.fromkeys(log[0]),
        "results": dict.fromkeys(summary),
        "settings": {name: x for name, x in summary["settings"].items() if name != "checkpoint"},
        "samples": dict.fromkeys(json.loads((results / "samples.jsonl").read_text())),
    }
    found = json.loads(json.dumps(found))
    for part, wanted in pinned("files", found).items():
        assert {name: found[part].get(name, "missing") for name in wanted} == wanted, part


def test_what_the_notebooks_import():
    from mercury.diffusion.processes import Absorbing, Uniform
    from mercury.diffusion.schedules import MIN_TIME, SCHEDULES

    assert 0 < MIN_TIME < 1 and {"loglinear", "cosine", "geometric"} <= set(SCHEDULES)
    assert Absorbing(5, False, 4).mask_id == 4 and Uniform(5, False).vocab_size == 5
