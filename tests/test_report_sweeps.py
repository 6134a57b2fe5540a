"""Reports of training runs, means over seeds, best values, single replies, and large sweeps."""

import contextlib
import csv
import io
import json
import shutil

import numpy as np
import pytest
from helpers import QUICK, ROOT, logged, mercury_cli, refusal, regrade
from scipy import stats

from mercury.evaluation.report import figures
from mercury.evaluation.report.runs import Run
from mercury.evaluation.report.selection import score_of
from mercury.evaluation.scores import paired_speed_up


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The folder of eight runs at equal FLOPs, and what the command printed and logged."""
    folder = tmp_path_factory.mktemp("sweep")
    swept = "objective=block,autoregressive", "optimizer.lr=1e-6,0.01", "seed=0,1"
    common = "trainer.max_flops=4e8", "trainer.val_every_n_steps=3", "trainer.val_samples=0"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        mercury_cli("train", "-m", *QUICK, *swept, *common, f"run_dir={folder}")
    return folder, printed.getvalue()


def last(run_dir, name):
    return list(logged(run_dir, name).values())[-1]


def test_a_sweep_ends_with_the_table_of_its_runs(sweep, report):
    folder, printed = sweep
    assert printed == report(folder)
    rows = report(folder, "--format", "csv")
    assert len(rows) == 8 and {*list(rows[0])[:3]} == {"objective", "optimizer.lr", "seed"}
    for row in rows:
        lr = row["optimizer.lr"]
        (run_dir,) = folder.glob(f"objective={row['objective']},*={lr},seed={row['seed']}")
        assert float(row["causal (nats/token)"]) == last(run_dir, "val/causal")
        assert 4e8 <= float(row["FLOPs"]) == pytest.approx(last(run_dir, "total/flops"))
    steps = {row["objective"]: float(row["steps"]) for row in rows}
    assert steps["autoregressive"] > steps["block"]


def test_means_over_seeds_and_the_best_rate(sweep, report, tmp_path):
    folder, flags = sweep[0], ["--over", "seed", "--best", "optimizer.lr"]
    rows = report(folder, *flags, "--format", "csv", "--output", tmp_path)
    assert [(row["optimizer.lr"], row["runs"]) for row in rows] == [("0.01", "2")] * 2
    for row in rows:
        values = [last(x, "val/causal") for x in folder.glob(f"*={row['objective']},*=0.01,*")]
        wanted = stats.ttest_1samp(values, 0).confidence_interval()
        found = [float(row[f"causal (nats/token) {end}"]) for end in ("low", "high")]
        assert found == pytest.approx(list(wanted))
    assert "at an end of its sweep" in report(folder, *flags)
    for cost in "steps", "tokens", "flops":
        assert (tmp_path / f"training-{cost}.pdf").read_bytes().startswith(b"%PDF")
    assert "did you mean 'seed'" in refusal("report", folder, "--over", "sead")
    assert "do not differ" in refusal("report", folder, "--over", "data.batch_size")
    assert "is for evaluations" in refusal("report", folder, "--wrong")


def test_an_evaluation_knows_how_its_model_was_trained(sweep, report, tmp_path):
    checkpoints = f"checkpoint=glob({sweep[0]}/*=0.01,*/export)"
    mercury_cli("evaluate", "-m", checkpoints, "limit=3", "max_tokens=4", f"run_dir={tmp_path}")
    rows = report(tmp_path, "--over", "seed", "--format", "csv", "--output", tmp_path / "out")
    assert [(row["train.objective"], row["runs"]) for row in rows] == [
        ("autoregressive", "2"),
        ("block", "2"),
    ]
    assert "checkpoint" not in rows[0] and float(rows[0]["training FLOPs"]) >= 4e8
    assert float(rows[1]["speed-up low"]) <= float(rows[1]["speed-up"])
    other = report(tmp_path, "--baseline", "objective=block", "--over", "seed", "--format", "csv")
    assert float(other[1]["speed-up"]) == 1


def test_runs_are_read_without_checkpoints_and_from_the_first_release(sweep, report, tmp_path):
    skipped = shutil.ignore_patterns("*.ckpt", "*.safetensors")
    copy = shutil.copytree(sweep[0], tmp_path / "copy", ignore=skipped)
    with next(copy.glob("*/logs/*/metrics.csv")).open("a") as file:
        file.write("1,2.")  # A kill has cut this line.
    assert report(copy) == sweep[1]
    assert "| steps " in report(
        ROOT / "tests/formats/1", "--training", "--output", tmp_path / "out"
    )


def test_runs_that_are_no_replicas_are_not_pooled(sweep, report, train, tmp_path):
    common = *QUICK, "objective=block", "optimizer.lr=0.01", "trainer.val_samples=0", "seed=2"
    short = train("short", *common, "trainer.max_steps=1", "trainer.val_every_n_steps=3")
    other = train("other", *common, "trainer.max_flops=4e8")
    rows = report(
        *sweep[0].glob("*=block,*=0.01,*"), short, other, "--over", "seed", "--format", "csv"
    )
    assert sorted(row["runs"] for row in rows) == ["1", "1", "2"]
    assert all(row["bound (nats/token) low"] for row in rows)


def test_wrong_and_differing_rows(report, tmp_path):
    golds = [row["gold"] for row in regrade(tmp_path / "c", [""] * 4, "task=word_problems")[1]]
    regrade(tmp_path / "a", [golds[0], golds[1], "0", "0"], "task=word_problems")
    regrade(tmp_path / "b", [golds[0], "0", golds[2], "1"], "task=word_problems")

    def ids(*arguments):
        return [row["id"] for row in report(*arguments, "--format", "csv") if row["id"]]

    assert ids(tmp_path / "a", "--wrong") == ["2", "3"]
    assert ids(tmp_path / "a", "--wrong", "--samples", 1) == ["2"]
    assert ids(tmp_path / "a", tmp_path / "b", "--differ") == ["1", "2"]
    assert ids(tmp_path, "--differ", "--baseline", tmp_path / "c") == ["0", "1", "0", "2"]
    assert "--differ compares two runs" in refusal("report", tmp_path, "--differ")


def test_the_interval_of_a_speed_up_covers_the_truth():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(500):
        tokens = rng.integers(10, 200, 60)
        runs = [
            [
                {"id": n, "tokens": t, "seconds": t * rng.gamma(8, cost / 8)}
                for n, t in enumerate(tokens)
            ]
            for cost in (1, 2)
        ]
        _, low, high = paired_speed_up(*runs)
        covered += low <= 2 <= high
    assert 0.91 < covered / 500 < 0.98


@pytest.mark.slow
def test_two_hundred_runs_give_a_legible_plot(export, report, tmp_path, monkeypatch):
    mercury_cli(
        "evaluate", f"checkpoint={export}", "limit=2", "max_tokens=4", f"run_dir={tmp_path}/a"
    )
    results = json.loads((tmp_path / "a/results.json").read_text())
    for number in range(200):
        top_k, steps = divmod(number, 5)
        results["settings"] |= {"refinement_steps": 2**steps, "top_k": top_k}
        results |= {
            "accuracy": top_k / 400 + min(steps, 2) / 4,
            "tokens_per_forward": 4 / min(steps + 1, 3),
        }
        if not top_k:
            del results["settings"]["top_k"]  # An option at its default is not stored.
        (tmp_path / f"runs/{number}").mkdir(parents=True)
        (tmp_path / f"runs/{number}/results.json").write_text(json.dumps(results))
    drawn, label_points = [], figures.label_points
    monkeypatch.setattr(figures, "label_points", lambda *x: (label_points(*x), drawn.append(x[0])))
    printed = report(tmp_path / "runs", "--format", "csv", "--output", tmp_path / "out")
    assert {row["top_k"] for row in printed} == set(map(str, range(40)))
    axes = drawn[1]
    assert len(axes.figure.legends[0].get_texts()) == figures.MAX_NAMED_SERIES + 1
    assert "4, 8, 16" in [text.get_text() for text in axes.texts]
    boxes = [text.get_window_extent() for text in axes.texts]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert len(list(csv.reader((tmp_path / "out/table.csv").read_text().splitlines()))) == 201


def test_without_accuracy_the_best_run_has_the_lowest_judged_perplexity():
    def score(judge):
        results = {"accuracy": None, "judge": judge, "judge_perplexity": np.exp(judge)}
        return score_of([Run(ROOT, results)])

    assert score(2.0) > score(5.0)
