"""The options that a plugin's sampler declares, in evaluations, reports and tuning."""

import csv
import runpy
from dataclasses import dataclass

import pytest
from helpers import ROOT, evaluate, mercury_cli, refusal

import mercury
from mercury.engine.decoding import SAMPLERS
from mercury.extend import Grade, Item, QuestionTask
from mercury.tuning.tune import Tuner


@pytest.fixture(autouse=True)
def stable_sampler(monkeypatch):
    """Register the example sampler `stable`, which has the option `patience`, for one test."""
    monkeypatch.setattr(SAMPLERS, "_entries", dict(SAMPLERS._entries))
    monkeypatch.setattr(SAMPLERS, "_modules", dict(SAMPLERS._modules))
    SAMPLERS._entries.pop("stable", None)
    runpy.run_path(ROOT / "examples/plugins/stable_decoder.py")


def test_a_samplers_option_is_recorded_compared_and_reported(export, tmp_path, capsys):
    common = [f"checkpoint={export}", "limit=2", "max_tokens=4"]
    by_default, _ = evaluate(tmp_path / "a", *common, "sampler=stable")
    chosen, _ = evaluate(tmp_path / "b", *common, "sampler=stable", "patience=3")
    baseline, _ = evaluate(tmp_path / "c", *common, "sampler=autoregressive")
    assert (by_default["settings"]["patience"], chosen["settings"]["patience"]) == (2, 3)
    assert not {"patience", "sampler_options"} & baseline["settings"].keys()

    assert evaluate(tmp_path / "a", *common, "sampler=stable", "patience=2")[0] == by_default
    assert "patience=2, not 3" in refusal(
        "evaluate", *common, "sampler=stable", "patience=3", f"run_dir={tmp_path}/a"
    )

    capsys.readouterr()
    mercury_cli("report", tmp_path, "--format", "csv")
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [(row["sampler"], row["patience"]) for row in rows] == [
        ("autoregressive", ""),
        ("stable", "2"),
        ("stable", "3"),
    ]


@dataclass(frozen=True, kw_only=True)
class AlwaysRight(QuestionTask):
    name = "always_right"
    max_tokens = 4

    def items(self):
        return {0: Item("One?"), 1: Item("Two?")}

    def grade(self, item, text):
        return Grade(text, True)


def test_tune_gives_a_samplers_option_to_that_sampler_alone(export):
    lines = []
    chosen = {"sampler": "stable", "patience": 3}
    tuner = Tuner(mercury.load(export), AlwaysRight(), chosen, 0.0, None, 1, lines.append)
    assert tuner.search().reference.settings == {"sampler": "autoregressive"}
    candidates = [line for line in lines if line.startswith("tuning:")]
    assert candidates and all("sampler=stable" in x and "patience=3" in x for x in candidates)
    assert not any("threshold" in line for line in candidates)
