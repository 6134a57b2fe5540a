"""What a run reports, and the experiments that ship."""

import math

import pytest
import torch
from helpers import (
    QUICK,
    ROOT,
    SMALL,
    Scripted,
    byte_tokenizer,
    diffusion_config,
    document,
    load_rows,
    logged,
    mercury_cli,
    random_model,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import mercury
from mercury.cli.launch import launch
from mercury.cli.train import run_config
from mercury.data.batches import MicroBatch
from mercury.diffusion.layout import Row, make_batch
from mercury.diffusion.loss_output import NOISE_BINS, metric_means
from mercury.diffusion.objective import Objective
from mercury.model.attention import PADDING, visible
from mercury.training.meter import StepMeter

EXPERIMENTS = sorted(path.stem for path in ROOT.glob("conf/experiment/*.yaml"))
EXPERIMENTS = [name for name in EXPERIMENTS if not name.startswith("table_")]


@pytest.mark.parametrize("min_time", [0.0, 0.3])
def test_a_uniform_guess_costs_the_same_at_every_noise_level(min_time):
    config = diffusion_config(9, min_time=min_time, block_size=32)
    rows = [Row([document([0], [n % 8] * 256)], [n]) for n in range(400)]
    model = Scripted(9, lambda tokens, *_: torch.zeros(len(tokens), 9))
    metrics = Objective(config, 9).loss(model, make_batch(rows, config)).metrics
    levels = metric_means({name: metrics[name] for name in NOISE_BINS})
    assert list(levels) == list(NOISE_BINS[min_time > 0 :])
    assert levels == pytest.approx(dict.fromkeys(levels, math.log(8)), rel=0.06)


@pytest.mark.parametrize(("whole", "window"), [(False, None), (True, None), (False, 3)])
def test_flops_are_those_of_the_products_that_are_needed(whole, window, monkeypatch):
    """The counter sees dense attention, and a last MLP that skips slots without a loss."""
    monkeypatch.setattr("mercury.model.mlp.MIN_WIDTH_TO_RECOMPUTE", 1)  # which adds no product
    model = random_model(sliding_window=window, global_layers=(1,) if window else ())
    config = diffusion_config(whole_sequence=whole)
    rows = [Row([document([1], range(n)), document([1, 2], range(7))], [n]) for n in (12, 12)]
    batch, meter = make_batch(rows, config), StepMeter(model)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        loss = Objective(config, 24).loss(model, batch)
        loss.total.backward()
    meter.add(MicroBatch([batch], 44, 38), loss)
    _, cost = meter.finish_step(lambda x: x, 1)
    assert (batch.layout.document != PADDING).all()
    masked = sum((~visible(batch.layout, batch.layout, x)).sum() for x in (window, None)) * 12 * 32
    skipped = (batch.tokens.numel() - loss.num_predictions.sum()) * 6 * 3 * 32 * 48
    head = loss.num_predictions.sum() * 2 * 32 * 24  # the counter has no rule for `addmm_`
    assert cost.flops == counter.get_total_flops() - masked + skipped + head
    assert cost.tokens == 44


def test_a_run_logs_noise_levels_speed_and_the_accuracy_that_its_export_has(train, tmp_path):
    options = ["task=word_problems", "trainer.val_questions=5", "trainer.val_every_n_steps=2"]
    run_dir = train("a", *QUICK, *options, "trainer.max_steps=4")
    for name in ("tokens_per_second", "mfu", "grad_norm", "noise_75-100"):
        assert logged(run_dir, f"train/{name}")[4] > 0
    assert list(logged(run_dir, "val/noise_0-25")) == [2, 4]
    assert list(logged(run_dir, "val/word_problems/accuracy")) == [2, 4]
    task = ["task=word_problems", "limit=5", "max_tokens=16", f"run_dir={tmp_path}/e"]
    mercury_cli("evaluate", f"checkpoint={run_dir}/export", *task)
    during, after = (
        load_rows(run_dir / "logs/answers.jsonl"),
        load_rows(tmp_path / "e/samples.jsonl"),
    )
    assert [row["text"] for row in during[5:]] == [row["text"] for row in after]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_composes_and_takes_two_small_steps(name, train, text, export, tmp_path):
    inherits, configs = name in ("finetune", "convert", "drafter", "block_drafter", "distill"), []
    is_rl = name.startswith("rl")
    generated = {"quickstart": "word_problems", "sudoku": "sudoku", "countdown": "countdown"}
    needed = [f"experiment={name}", *[text[1]] * (name not in generated and not is_rl)]
    needed += [f"init_from={export}"] * (inherits := inherits or is_rl) + ["task=countdown"] * is_rl
    launch("train", needed, lambda job: configs.append(run_config(job)))
    (full,) = configs
    shrunken = [*SMALL[4 * inherits :], "trainer.max_steps=2", "data.workers=0"]
    shrunken += [f"trainer.{key}=1" for key in ("devices", "num_nodes", "expert_parallel")]
    shrunken += ["trainer.strategy=ddp", "trainer.val_samples=1"]
    shrunken += ["trainer.val_questions=2"]
    if name in generated:
        shrunken += [f"data.{generated[name]}.count=50"]
    elif is_rl:
        shrunken += ["rl.group_size=2", "rl.questions=10", "task.count=2"]
    else:
        shrunken += ["data.max_length=32"]
    if name == "block_drafter":  # Greedy, this model may end every reply at once.
        shrunken += ["teacher.temperature=1"]
    if full.data.tokenizer:
        byte_tokenizer().save(tmp_path / "tokenizer")
        shrunken += [f"data.tokenizer={tmp_path}/tokenizer"]
    if full.model["moe"]["experts"]:
        shrunken += ["model.layers=2", "model.moe.expert_width=8"]
    run_dir = train("a", *needed, *shrunken)
    assert logged(run_dir, "train/skipped_steps") == {2: 0}
    lm = mercury.load(run_dir / "export")
    assert len(lm.generate("the", max_tokens=4, ignore_eos=True).token_ids) == 4

    if name.startswith("owt_"):
        tokens = full.trainer.max_steps * full.data.batch_size * full.data.max_length
        objective = lm.config.diffusion.objective
        assert round(tokens / 1e9) == 524
        assert (objective.whole_sequence, objective.scores, objective.next_token_weight) == {
            "owt_sedd": (True, "free", 0),
            "owt_mdlm": (True, "normalised", 0),
            "owt_block": (False, "normalised", 0),
            "owt_autoregressive": (False, "normalised", 1),
        }[name]
