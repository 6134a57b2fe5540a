"""Limits in tokens, FLOPs and time, and the totals that they are compared with."""

import json

import pytest
import torch
from helpers import QUICK, CutOff, cut_off_after, logged, refusal, state_of

from mercury.schema import Duration, check
from mercury.training.config import OptimizerConfig, TrainerConfig
from mercury.training.length import Totals
from mercury.training.optimizer import learning_rate_factor

EVERY_STEP = [*QUICK, "trainer.log_every_n_steps=1", "trainer.val_rows=0", "trainer.val_samples=0"]


@pytest.mark.parametrize(("name", "limit"), [("flops", 1e9), ("tokens", 5000), ("seconds", 0.3)])
def test_a_run_ends_at_the_first_step_that_reaches_its_limit(train, name, limit):
    option = {"seconds": "time"}.get(name, name)
    run_dir = train("run", *EVERY_STEP, f"trainer.max_{option}={limit}")
    *earlier, last = logged(run_dir, f"total/{name}").values()
    assert max(earlier, default=0) < limit <= last
    flops = logged(run_dir, "total/flops")
    assert flops[max(flops)] == pytest.approx(sum(logged(run_dir, "train/flops").values()))
    assert json.loads((run_dir / "export/training.json").read_text())[name] == pytest.approx(last)


def test_the_rate_decays_with_what_is_left(train):
    run_dir = train("run", *EVERY_STEP, "trainer.max_flops=2e9", "optimizer.lr=0.001")
    used, rates = logged(run_dir, "total/flops"), logged(run_dir, "train/lr")
    late = [step for step in rates if step > len(rates) / 2]
    assert len(late) > 5 and max(rates.values()) == pytest.approx(0.001)
    for step in late:
        assert rates[step] == pytest.approx(0.001 * (1 - used[step - 1] / 2e9) / 0.6, rel=1e-4)


def test_a_typed_count_of_steps_still_holds(train):
    run_dir = train("run", *EVERY_STEP, "trainer.max_flops=1e20", "trainer.max_steps=3")
    assert list(logged(run_dir, "train/loss")) == [1, 2, 3]


def test_a_resumed_run_keeps_its_totals(train, capsys):
    command = [*EVERY_STEP, "trainer.max_flops=1e9", "trainer.checkpoint_every_n_steps=2"]
    with pytest.raises(CutOff):
        train("broken", *command, callback=cut_off_after(5))
    broken, whole = train("broken", *command), train("whole", *command)
    torch.testing.assert_close(state_of(broken), state_of(whole), atol=0, rtol=0)
    assert logged(broken, "total/flops") == logged(whole, "total/flops")
    train("whole", *command)
    assert "raise trainer.max_flops to go on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 90), ("1.5m", 90), ("1h30m", 5400), ("01:30:00", 5400), ("1-00:00:05", 86405)],
)
def test_a_time_has_several_spellings(text, seconds):
    assert check("max_time", text, Duration) == seconds


@pytest.mark.parametrize(
    "option", ["max_time=soon", "max_time=0", "max_flops=-1", "max_steps=null"]
)
def test_a_bad_limit_is_refused(tmp_path, option):
    message = refusal("train", *QUICK, f"trainer.{option}", f"run_dir={tmp_path}")
    assert f"trainer.{option.partition('=')[0]}" in message


def test_a_late_step_of_a_run_of_unknown_length_has_the_peak_rate():
    """The first release's checkpoints have no totals, so a budget at first gives no length."""
    expected_steps = Totals(steps=2000).expected_steps(TrainerConfig(max_flops=1e15))
    assert learning_rate_factor(2000, expected_steps, OptimizerConfig()) == 1
