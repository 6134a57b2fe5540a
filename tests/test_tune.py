"""`mercury tune`."""

import dataclasses
import json
import shutil

import pytest
import torch
from helpers import (
    QUICK,
    Scripted,
    byte_tokenizer,
    diffusion_config,
    language_model,
    mercury_cli,
    refusal,
    write_rows,
)

import mercury
from mercury.evaluation import questions
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.tasks.base import Item, QuestionTask
from mercury.tuning.tune import Tuner


@pytest.fixture(autouse=True)
def a_second_for_each_pass(monkeypatch):
    clock = iter(range(10**9))
    monkeypatch.setattr(questions, "steady_clock", clock.__next__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Copying(QuestionTask):
    name, max_tokens = "copying", 8
    hardness: tuple[int, ...]

    def items(self):
        return {index: Item("", context=hard) for index, hard in enumerate(self.hardness)}

    def prompter(self, items, model):
        return lambda item: [item.context]

    def grade(self, item, text):
        return Grade(text, text == "a" * 8)


def tuned(hardness, allowed_loss=0.0, **chosen):
    """A block of 8 in which the prompt is how many passes it takes to get every slot right."""

    def logits(tokens, layout, sigma):
        hardness[0] = tokens[0].item() if layout.position[0] == 0 else hardness[0]
        settled = ((tokens != 299) & ~layout.is_clean).sum()
        right = layout.is_clean | (layout.position <= settled + 8 // max(hardness[0], 1))
        return torch.eye(300)[torch.where(right, *byte_tokenizer().encode("ab"))] * (
            3 - 0.01 * layout.position[:, None]
        )

    task, hardness, lines = Copying(hardness=tuple(hardness)), [1], []
    config = diffusion_config(300, block_size=8)
    lm = language_model(Scripted(300, logits), config, tokenizer=byte_tokenizer())
    chosen = {"sampler": "confidence", "revision": 0, "block_size": 8, "cache": "none", **chosen}
    return Tuner(lm, task, chosen, allowed_loss, None, 1, lines.append).search(), lines


@pytest.mark.parametrize(("allowed", "steps"), [(0, 4), (0.25, 2), (0.5, 1)])
def test_it_takes_the_fewest_passes_that_lose_no_more_than_is_allowed(allowed, steps):
    (reference, best, rejected), _ = tuned([1, 1, 1, 1, 2, 2, 4, 4], allowed)
    assert reference.settings == {"sampler": "autoregressive"} and reference.num_correct == 4
    assert (best.settings["refinement_steps"], rejected) == (steps, 0)
    assert [row["id"] for row in best.rows] == [1, 3, 5, 7]


def test_what_holds_on_the_tuning_rows_alone_is_not_saved():
    (_, best, rejected), lines = tuned([1, 4, 1, 1])
    assert (best.settings["refinement_steps"], rejected) == (4, 2)
    assert sum("too many wrong in the first 1" in line for line in lines) == 2
    (reference, best, _), _ = tuned([1, 8], refinement_steps=2)
    assert best is reference


@pytest.fixture
def learnt(train, tmp_path):
    rows = [{"prompt": f"Ava has {n}", "response": "a b c d e f 7"} for n in range(20)]
    path = write_rows(tmp_path / "a.jsonl", rows)
    command = [*QUICK, f"data.path={path}", "trainer.max_steps=60", "optimizer.lr=0.02"]
    task = ["task=custom", f"task.path={path}", "max_tokens=16", "limit=6"]
    return train("a", *command) / "export", task, lambda *more: train("a", *command, *more)


def test_it_saves_defaults_that_outlive_a_repeat_of_the_training_command(learnt, tmp_path, capsys):
    export, task, train_again = learnt
    before = (export / "config.json").read_text()
    mercury_cli("tune", f"checkpoint={export}", *task, f"output={tmp_path}/new", "threshold=0.5")
    assert (export / "config.json").read_text() == before
    assert mercury.load(tmp_path / "new").config.decoding["max_tokens"] == 16

    mercury_cli("tune", f"checkpoint={export}", *task, "sampler=entropy", "quantize=fp8")
    chosen = [x for x in capsys.readouterr().out.splitlines() if x.startswith("chosen")][-1]
    settings = dict(pair.split("=") for pair in chosen.split(": ")[1].split())
    config = json.loads((export / "config.json").read_text())
    assert settings["sampler"] == "entropy" and config["model"]["quantize"] is None
    assert {name: str(config["tuned"][name]) for name in settings} == settings
    for threshold in (0.5, 0.95):
        train_again(f"threshold={threshold}")
        assert mercury.load(export).config.defaults == {
            **config["decoding"],
            **config["tuned"],
            "threshold": threshold,
        }
    train_again("trainer.max_steps=61")
    assert "refinement_steps" not in mercury.load(export).config.defaults


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("limit=2 max_tokens=4", "no tuning row right"),
        ("limit=1", "another to confirm on"),
        ("allowed_loss=2", "allowed_loss must be in [0, 1)"),
        ("task=generation", "no accuracy"),
        ("output=EXPORT", "exists already"),
        ("sampler=thresold", "unknown sampler"),
        ("-m top_p=0.5,1", "one value per option"),
    ],
)
def test_tune_refuses_and_changes_nothing(export, tmp_path, option, cause):
    folder = shutil.copytree(export, tmp_path / "export")
    arguments = option.replace("EXPORT", str(export)).split()
    assert cause in refusal("tune", f"checkpoint={folder}", *arguments)
    assert (folder / "config.json").read_text() == (export / "config.json").read_text()


def test_options_that_leave_no_candidate_are_refused():
    with pytest.raises(mercury.MercuryError, match="nothing is left to search"):
        tuned([1, 2, 3, 4], sampler="verified", refinement_steps=4)
