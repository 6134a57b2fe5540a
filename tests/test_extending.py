"""The examples of docs/extending.md, from outside the package."""

import json
import os
import re
import shutil
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import pytest
import torch
from helpers import (
    QUICK,
    ROOT,
    Scripted,
    diffusion_config,
    language_model,
    mercury_cli,
    python,
    refusal,
)

import mercury
from mercury import MercuryError, registry
from mercury.diffusion import schedules
from mercury.engine.decoding import SAMPLERS
from mercury.evaluation.tasks import task_from_dict
from mercury.extend import Item, Refined, Schedule, register

EXAMPLES = ROOT / "examples/plugins"


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    for table in (SAMPLERS, schedules.SCHEDULES):
        monkeypatch.setattr(table, "_entries", dict(table._entries))


def test_the_page_shows_the_files_as_they_are():
    shown = re.findall(
        r"```(?:python|yaml)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S
    )
    files = [path for path in EXAMPLES.rglob("*") if path.suffix in (".py", ".yaml")]
    # Other pages link to these two.
    linked = {"complementary_masking.py", "phi3_family.py"}
    assert sorted(shown) == sorted(path.read_text() for path in files if path.name not in linked)
    assert all(len(path.read_text().splitlines()) < 60 for path in files)


def test_a_schedule_a_rule_and_a_task_work_in_every_command(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "my lab, it's")
    script = f"""
from mercury.cli.main import run
own = "schedule=power", "schedule.exponent=3"
run("train", [*{QUICK}, *own, "trainer.max_steps=2", "run_dir=a"])
for sampler in ("margin", "euler"):
    options = ["task=backwards", f"sampler={{sampler}}", f"run_dir={{sampler}}"]
    run("evaluate", ["checkpoint=a/export", *options])
own = "task=capitals", "task.path=a.csv", "task.samples=2", "temperature=1"
run("evaluate", ["checkpoint=a/export", *own, "run_dir=capitals"])
"""
    (tmp_path / "a.csv").write_text("country,capital\nPeru,Lima\n")
    done = python(
        "-c",
        script,
        cwd=tmp_path,
        env=os.environ | {"MERCURY_PLUGINS": "my lab, it's"},
        fresh=False,
    )
    assert done.returncode == 0, done.stderr
    card = json.loads((tmp_path / "a/export/config.json").read_text())
    assert card["diffusion"]["schedule"] == {"name": "power", "exponent": 3}
    results = json.loads((tmp_path / "margin/results.json").read_text())
    assert (results["task"], results["n"], results["settings"]["sampler"]) == (
        "backwards",
        3,
        "margin",
    )

    assert (tmp_path / "capitals/samples.jsonl").read_text().count('"gold": "Lima"') == 2

    with pytest.raises(MercuryError, match=r"unknown schedule 'power'.*MERCURY_PLUGINS"):
        mercury.load(tmp_path / "a/export")


def test_the_example_rule_settles_the_widest_margin_first():
    exec((EXAMPLES / "margin_rule.py").read_text(), {"__name__": "example"})
    # Slot 0 is the surest, and slot 1 leads its second by most.
    chances = torch.tensor([[1, 1, 1, 1], [0.55, 0.45, 0, 0], [0.5, 0.25, 0.25, 0]]) + 1e-9
    model = Scripted(4, lambda tokens, layout, sigma: chances.log()[layout.position])
    lm = language_model(model, diffusion_config(4, block_size=2))
    for sampler, order in {"margin": [2, 1], "confidence": [1, 2]}.items():
        reply, updates = lm.follow([0], {"sampler": sampler, "max_tokens": 2})
        assert len(list(updates)) == 2 and reply.unmasked_in_pass[1:].tolist() == order


@pytest.mark.parametrize("name", ["loglinear", "cosine", "geometric"])
def test_the_default_rate_is_the_derivative(name):
    schedule = schedules.SCHEDULES[name]()
    with torch.inference_mode():
        t = torch.linspace(0.001, 0.999, 9, dtype=torch.float64)
        torch.testing.assert_close(Schedule.rate(schedule, t), schedule.rate(t))


def test_a_rule_that_never_settles_fails_its_reply():
    @register
    def idle(draft, prediction):
        return Refined(draft.tokens, draft.threshold > 0.5, prediction.draw().confidence)

    lm = language_model(Scripted(4, lambda ids, *_: torch.zeros(len(ids), 4)), diffusion_config(4))
    assert lm.generate([0], sampler="idle", max_tokens=4).forward_passes == 1
    with pytest.raises(
        MercuryError, match="sampler=idle left positions masked in a block's last pass"
    ):
        lm.generate([0], sampler="idle", threshold=0.1)


def test_the_hash_of_items_is_of_their_content():
    class Answer:
        def __init__(self, value):
            self.value = value

    task = task_from_dict({"name": "word_problems"})
    golds = [{0, 8}, {8, 0}, Answer(1), Answer(1), Answer(2)]
    hashes = [task.describe({0: Item("?", gold)})["sha256"] for gold in golds]
    assert hashes[0] == hashes[1] != hashes[2] == hashes[3] != hashes[4]


def test_a_plugins_configs_may_inherit_and_may_not_take_a_name(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MERCURY_PLUGINS", str(tmp_path))
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text("defaults: [tiny, _self_]\nlayers: 7\n")
    mercury_cli("train", "model=mine", "--help")
    assert {"model.layers=7", "model.width=96"} <= set(capsys.readouterr().out.split())
    (tmp_path / "model/mine.yaml").rename(tmp_path / "model/small.yaml")
    assert "has the name of another config" in refusal("train", "--cfg", "job")


def test_mistakes_are_named(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class Falling(Schedule):
        name = "falling"

        def sigma(self, t):
            return 2 - t

    def threshold(draft, prediction): ...

    named = {"frozen": True, "namespace": {"name": "odd"}}
    for thing, message in [
        (3, "register takes"),
        (
            make_dataclass("Odd", [("path", Path, None)], bases=(Falling,), **named),
            "Odd.path must be",
        ),
        (threshold, "a sampler named 'threshold' already"),
        (type("Plain", (Falling,), {"name": "plain"}), "@dataclass"),
        (dataclass(frozen=True)(type("Bare", (Schedule,), {"name": "bare"})), "method 'sigma'"),
    ]:
        with pytest.raises(MercuryError, match=message):
            register(thing)
    assert register(register(Falling)) is Falling
    with pytest.raises(MercuryError, match="rises from 0"):
        schedules.schedule_from_dict({"name": "falling"})

    monkeypatch.setattr(registry.sys, "path", list(registry.sys.path))
    for name, message in {"broken_plugin": "NameError", "random": "name of another module"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.py").write_text("oops")
        monkeypatch.setenv("MERCURY_PLUGINS", str(tmp_path / name))
        with pytest.raises(MercuryError, match=f"{name}.py.*{message}"):
            SAMPLERS.get("mine")
