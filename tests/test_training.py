"""Whole runs at a small size."""

import copy
import json
import math

import pytest
import torch
from helpers import (
    EXPERTS,
    QUICK,
    ROOT,
    SMALL,
    AfterStep,
    byte_tokenizer,
    load_rows,
    logged,
    python,
    refusal,
    state_of,
    write_rows,
)
from safetensors.torch import load_file

import mercury
from mercury.training.config import OptimizerConfig
from mercury.training.optimizer import MuonAdamW


@pytest.mark.parametrize(
    "choice",
    [
        "objective=block",
        "objective=block noise=uniform schedule=geometric",
        "objective.scores=free schedule=cosine optimizer=adamw optimizer.lr=0.01",
        "objective=sedd",
        "objective=sedd noise=uniform schedule=geometric",
        "model.moe.experts=8 model.moe.shared=1 trainer.gradient_checkpointing=true",
        "objective=mdlm optimizer.ema_decay=0",
        "objective=autoregressive trainer.precision=bf16-mixed",
    ],
)
def test_every_objective_learns_and_samples(train, text, choice):
    steps = ["trainer.max_steps=40", "trainer.val_every_n_steps=10", "data.validation_share=0.5"]
    run_dir = train("a", *text, *choice.split(), *steps, "trainer.val_rows=64")
    nats = logged(run_dir, "val/causal" if "autoregressive" in choice else "val/bound")
    assert list(nats) == [10, 20, 30, 40] and nats[40] < 0.93 * nats[10]
    lm = mercury.load(run_dir / "export")
    assert len(lm.generate("the cat", ignore_eos=True).token_ids) == 16


def test_validation_samples_use_the_runs_options_which_become_the_defaults(train, text):
    run_dir = train(
        "a", *text, "trainer.max_steps=3", "refinement_steps=2", "temperature=1.3", "seed=4"
    )
    samples, lm = load_rows(run_dir / "logs/samples.jsonl"), mercury.load(run_dir / "export")
    assert [row["text"] for row in samples] == [lm.generate("", seed=seed).text for seed in (4, 5)]
    assert samples[0]["text"] == lm.generate("", seed=4, refinement_steps=2, temperature=1.3).text
    assert samples[0]["text"] != lm.generate("", seed=4, refinement_steps=4, temperature=0.7).text


def test_validating_twice_gives_one_number(train, text):
    frozen = ["optimizer.lr=1e-30", "optimizer.muon_lr=1e-30", "trainer.val_every_n_steps=1"]
    first, second = logged(train("a", *text, "trainer.max_steps=2", *frozen), "val/bound").values()
    assert first == second


@pytest.mark.parametrize(
    "extra", [[], EXPERTS, ["trainer.accumulate_grad_batches=2", "data.workers=1"]]
)
def test_a_killed_run_resumes_exactly(train, extra):
    def kill(trainer, module):
        if trainer.global_step == 5:
            raise RuntimeError("killed")

    command = [*QUICK, "data.word_problems.count=23", "trainer.max_steps=10", *extra]
    command += ["trainer.checkpoint_every_n_steps=4"]
    whole = train("whole", *command)
    with pytest.raises(RuntimeError, match="killed"):
        train("parts", *command, callback=AfterStep(kill))
    steps = set()
    parts = train("parts", *command, callback=AfterStep(lambda t, _: steps.add(t.global_step)))
    assert steps - {4} == {5, 6, 7, 8, 9, 10}
    torch.testing.assert_close(state_of(parts), state_of(whole), rtol=0, atol=0)


def test_a_run_resumes_under_another_accumulation(train):
    def kill(trainer, module):
        if trainer.global_step == 4:
            raise RuntimeError("killed")

    command = [
        *QUICK,
        "trainer.max_steps=6",
        "trainer.checkpoint_every_n_steps=3",
        "optimizer=adamw",
    ]
    with pytest.raises(RuntimeError, match="killed"):
        train("parts", *command, callback=AfterStep(kill))
    parts = train("parts", *command, "trainer.accumulate_grad_batches=4")
    torch.testing.assert_close(state_of(parts), state_of(train("a", *command)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("choice", ["objective=autoregressive", "noise=uniform", "sampler=entropy"])
def test_the_quickstart_takes_other_samplers(train, choice):
    lm = mercury.load(train("a", *QUICK, choice, "trainer.max_steps=1") / "export")
    assert lm.options().sampler != "threshold"


def test_a_finished_run_can_be_repeated_or_extended_but_not_changed(train, text, tmp_path):
    run_dir = train("a", *text, "trainer.max_steps=2")
    weights = (run_dir / "export/model.safetensors").read_bytes()
    train("a", *text, "trainer.max_steps=2")
    assert "seed is 0, not 1" in refusal("train", *text, f"run_dir={run_dir}", "seed=1")
    assert (run_dir / "export/model.safetensors").read_bytes() == weights
    assert list(logged(train("a", *text, "trainer.max_steps=4"), "train/loss")) == [2, 4]
    (tmp_path / "text.txt").write_text("another text")
    assert "the data's hash" in refusal("train", *text, f"run_dir={run_dir}")
    (run_dir / "checkpoints/last.ckpt").write_bytes(b"damaged")
    assert "cannot resume from" in refusal("train", *text, f"run_dir={run_dir}")
    (run_dir / "checkpoints/last.ckpt").unlink()
    assert "has an export but no checkpoint" in refusal("train", *text, f"run_dir={run_dir}")


@pytest.mark.parametrize("extra", [[], EXPERTS])
def test_accumulation_does_not_change_a_run(train, extra):
    command = [*QUICK, *extra, "trainer.max_steps=3", "optimizer=adamw"]
    one, four = train("a", *command), train("b", *command, "trainer.accumulate_grad_batches=4")
    for name in ("train/loss", "train/grad_norm"):
        assert logged(four, name) == pytest.approx(logged(one, name), rel=1e-4)
    torch.testing.assert_close(state_of(four), state_of(one), atol=1e-4, rtol=0)


def poisoner(steps, states):
    def action(trainer, module):
        states.append(
            copy.deepcopy((module.state_dict(), trainer.optimizers[0].state_dict()["state"]))
        )
        if trainer.global_step == 1:
            module.model.norm.register_forward_hook(
                lambda *call: (
                    call[2] * math.nan
                    if trainer.global_step + 1 in steps and torch.is_grad_enabled()
                    else None
                )
            )

    return AfterStep(action)


@pytest.mark.parametrize("extra", [[], EXPERTS])
def test_a_nan_step_changes_nothing_and_is_reported(train, capsys, extra):
    states = []
    run_dir = train("a", *QUICK, *extra, "trainer.max_steps=4", callback=poisoner({3}, states))
    torch.testing.assert_close(states[2], states[1], rtol=0, atol=0)
    assert not states[3][1][0]["ema"].equal(states[2][1][0]["ema"])
    assert "step 3 was skipped" in capsys.readouterr().err
    assert logged(run_dir, "train/skipped_steps") == {4: 1}


def test_a_run_that_stays_nan_stops(train):
    with pytest.raises(SystemExit, match="training diverged"):
        train("a", *QUICK, "trainer.max_steps=30", callback=poisoner(range(2, 30), []))


def test_the_export_is_the_moving_average(train):
    history = []
    record = AfterStep(lambda _, module: history.append(module.model.embedding.detach().clone()))
    run_dir = train("a", *QUICK, "trainer.max_steps=6", "optimizer.ema_decay=0.2", callback=record)
    average = history[0]
    for decay, weights in zip([1 / 10, 2 / 11, 0.2, 0.2, 0.2], history[1:], strict=True):
        average = decay * average + (1 - decay) * weights
    torch.testing.assert_close(
        load_file(run_dir / "export/model.safetensors")["embedding"], average
    )


def test_fine_tuning_starts_from_the_export_and_reports_long_rows(train, text, tmp_path, capsys):
    base = (
        train("base", *text, "trainer.max_steps=2", "objective=mdlm", "schedule=cosine") / "export"
    )
    rows = [{"prompt": f"say {n}", "response": "yes " * n} for n in (1, 2, 3, 4, 99)]
    command = [
        "experiment=finetune",
        f"init_from={base}",
        "trainer.max_steps=1",
        "data.max_length=64",
    ]
    command += [f"data.path={write_rows(tmp_path / 'chat.jsonl', rows)}", "optimizer.lr=1e-9"]
    before, after = mercury.load(base), mercury.load(train("tuned", *command) / "export")
    assert "left out 1 rows longer than data.max_length=64" in capsys.readouterr().err
    torch.testing.assert_close(after.model.embedding, before.model.embedding)
    assert after.config.diffusion == before.config.diffusion
    assert (before.config.chat, after.config.chat, after.config.model.context_length) == (
        False,
        True,
        64,
    )
    for change in ("model.width=64", "noise=uniform"):
        assert f"{change} contradicts" in refusal(
            "train", *command, change, f"run_dir={tmp_path}/c"
        )


def test_experts_are_logged_exported_and_tuned_again_from_fp8(train, text, tmp_path):
    run_dir = train("a", *text, *EXPERTS, "trainer.max_steps=4")
    for name in ("train/experts/busiest", "val/experts/clean/entropy", "val/experts/idle"):
        assert logged(run_dir, name)[4] >= 0
    (load,) = load_rows(run_dir / "logs/expert_load.jsonl")
    assert len(load["clean"][0]) == 128 and sum(load["clean"][0]) > 0
    lm = mercury.load(run_dir / "export", quantize="fp8")
    assert lm.model.layers[0].mlp.body.router.bias.any()
    lm.save(tmp_path / "fp8")
    command = ["experiment=finetune", f"init_from={tmp_path / 'fp8'}", *text[1:3]]
    tuned = mercury.load(train("b", *command, "trainer.max_steps=1") / "export").config.model
    assert (tuned.moe, tuned.quantize) == (lm.config.model.moe, None)


def test_a_named_tokenizer_is_used(train, text, tmp_path):
    byte_tokenizer().save(tmp_path / "theirs")
    run_dir = train("a", *text, "trainer.max_steps=1", f"data.tokenizer={tmp_path / 'theirs'}")
    assert (
        mercury.load(run_dir / "export").tokenizer.fingerprint() == byte_tokenizer().fingerprint()
    )


def test_a_model_stops_at_the_token_that_ends_its_answers(train, tmp_path):
    byte_tokenizer().save(tmp_path / "theirs")
    template = "{% for m in messages %}{{ m.content }}<|system|>{% endfor %}"
    (tmp_path / "theirs/chat_template.jinja").write_text(template)
    data = write_rows(tmp_path / "chat.jsonl", [{"prompt": "hello", "response": "world"}])
    options = [f"data.path={data}", f"data.tokenizer={tmp_path / 'theirs'}", "trainer.max_steps=80"]
    options += ["objective=autoregressive", "optimizer.lr=0.02"]
    out = mercury.load(train("a", *SMALL, *options) / "export").generate("hello", temperature=0)
    assert (out.text, out.finish_reason) == ("world", "stop")


def test_a_sweep_gives_each_job_a_folder_and_refuses_ddp(train, text, tmp_path):
    run_dir = train("sweep", "-m", *text, "trainer.max_steps=1", "seed=1,2")
    one, two = (load_file(run_dir / f"seed={n}/export/model.safetensors") for n in (1, 2))
    assert not one["embedding"].equal(two["embedding"])
    message = refusal(
        "train", "-m", *text, "seed=1,2", "trainer.devices=2", f"run_dir={tmp_path}/b"
    )
    assert "launcher" in message


def test_wandb_logs_offline_and_resumes_its_run(text, tmp_path):
    pytest.importorskip("wandb")
    options = [
        "logger=wandb",
        "logger.offline=true",
        "trainer.max_steps=2",
        f"run_dir={tmp_path}/a",
    ]
    done = python(ROOT / "train.py", *text, *options, fresh=False)
    assert done.returncode == 0, done.stderr
    (record,) = tmp_path.glob("a/wandb/offline-run-*/*.wandb")
    assert b"val/bound" in record.read_bytes() and b"train/loss" in record.read_bytes()
    (table,) = record.parent.rglob("samples*.table.json")
    assert len(json.loads(table.read_text())["data"]) == 2

    done = python(ROOT / "train.py", *text, *options, "trainer.max_steps=3", fresh=False)
    assert done.returncode == 0, done.stderr
    first, second = (path.name for path in tmp_path.glob("a/wandb/offline-run-*/*.wandb"))
    assert first == second  # the name holds the run's id


@pytest.mark.parametrize("shape", [(24, 16), (16, 40)])
@pytest.mark.parametrize(("muon", "tolerance"), [(True, 0.05), (False, 1e-5)])
def test_the_optimizer_is_pytorchs(shape, muon, tolerance):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = (start.clone().requires_grad_() for _ in range(2))
    group = {"params": [ours], "muon": muon, "peak_lr": 0.02, "decay": 0.1}
    optimizers = [
        MuonAdamW([group], OptimizerConfig(betas=(0.9, 0.999))),
        (torch.optim.Muon if muon else torch.optim.AdamW)([theirs], lr=0.02, weight_decay=0.1),
    ]
    optimizers[0].init_state(ours, group)
    for step in range(5):
        optimizers[0].prepare(step, 1.0)
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < tolerance * (theirs - start).norm()  # their Muon is bfloat16
