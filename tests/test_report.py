"""Tables, intervals and plots."""

import json
import shutil

import numpy as np
import pytest
from helpers import mercury_cli, python, refusal, regrade
from markdown_it import MarkdownIt
from scipy.stats import binomtest

from mercury.evaluation.report import figures
from mercury.evaluation.scores import paired_difference, wilson_interval


@pytest.fixture(scope="module")
def sweep(export, tmp_path_factory):
    folder, common = (
        tmp_path_factory.mktemp("sweep"),
        [f"checkpoint={export}", "limit=4", "max_tokens=16"],
    )
    mercury_cli(
        "evaluate",
        "-m",
        *common,
        "refinement_steps=1,10,2",
        "temperature=0,0.7",
        f"run_dir={folder}",
    )
    mercury_cli("evaluate", *common, "sampler=autoregressive", f"run_dir={folder}/causal")
    return folder


@pytest.mark.parametrize(("right", "count"), [(0, 30), (7, 30), (30, 30), (1000, 1319)])
def test_the_interval_is_wilsons(right, count):
    wanted = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right / count, count) == pytest.approx(tuple(wanted), abs=1e-6)


@pytest.mark.parametrize(
    ("count", "worse", "better"), [(30, 0.02, 0.1), (200, 0.1, 0.15), (500, 0, 0.01)]
)
def test_the_paired_interval_covers_the_truth(count, worse, better):
    draws = np.random.default_rng(0).choice(
        [-1, 0, 1], (2000, count), p=[worse, 1 - worse - better, better]
    )
    bounds = np.array([paired_difference(row.tolist())[1:] for row in draws])
    assert (
        0.93 < ((bounds[:, 0] <= better - worse) & (better - worse <= bounds[:, 1])).mean() < 0.995
    )


def test_a_sweep_becomes_one_table_and_its_plots(sweep, report, tmp_path):
    rows = report(sweep, "--format", "csv", "--output", tmp_path)
    assert [row["refinement_steps"] for row in rows] == ["", "1", "1", "2", "2", "10", "10"]
    for row in rows:
        ratio = float(row["tokens/s"]) / float(rows[0]["tokens/s"])
        assert float(row["speed-up"]) == pytest.approx(ratio)
        assert float(row["first token (s)"]) <= float(row["median (s)"]) <= float(row["p95 (s)"])
    names = "flops", "passes", "speed", "steps_by_temperature"
    plots = [f"word_problems-{name}.{suffix}" for name in names for suffix in ("pdf", "png")]
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "table.csv",
        "table.md",
        "table.tex",
        *plots,
    ]
    assert (tmp_path / "table.md").read_text() == report(sweep)
    assert report(sweep, "--format", "latex").count(r"\\") == 8
    others = report(sweep, "--format", "csv", "--baseline", "refinement_steps=10")
    assert [row["against row"] for row in others[1:]] == ["6", "7"] * 3  # at the same temperature
    assert "neither the folder nor a setting" in refusal("report", sweep, "--baseline", "top_p=3")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda own: own.update(machine="H100"), "on different hardware"),
        (lambda own: own["settings"].update(batch_size=1), "at different batch sizes"),
    ],
)
def test_speeds_that_were_timed_otherwise_give_no_ratio(sweep, report, tmp_path, change, why):
    path = shutil.copytree(sweep, tmp_path / "copy") / "causal/results.json"
    change(results := json.loads(path.read_text()))
    path.write_text(json.dumps(results))
    rows = report(tmp_path, "--format", "csv", "--output", tmp_path / "out")
    assert [row["speed-up"] for row in rows[1:]] == [""] * 6 and all(
        r["difference"] for r in rows[1:]
    )
    assert f"No speed-up is given for runs timed {why}" in report(tmp_path)
    assert len(list(tmp_path.glob("out/*speed*.png"))) == 2


def test_differences_are_paired_and_other_data_has_its_own_table(report, tmp_path):
    golds = [row["gold"] for row in regrade(tmp_path / "none", [""] * 100, "task=word_problems")[1]]
    regrade(tmp_path / "a", golds[:50] + [""] * 50, "task=word_problems")
    regrade(tmp_path / "b", golds[:60] + [""] * 40, "task=word_problems")
    _, b = report(tmp_path / "a", tmp_path / "b", "--baseline", tmp_path / "a", "--format", "csv")
    assert float(b["difference"]) == pytest.approx(0.1) and float(b["difference low"]) > 0.03
    assert float(b["accuracy low"]) < 0.51  # unpaired, the two would overlap
    regrade(tmp_path / "c", [""], "task=word_problems", "task.seed=1")
    assert report(tmp_path).count("| task ") == 2


def test_model_text_stays_text(report, tmp_path):
    texts = [
        "a|b <script>x</script> [l](http://x.y) `c` **d** _e_ &amp; \\ $m$",
        "=1+1",
        "@x",
        "\\input{f}%\n\x1b[2J&#_",
    ]
    regrade(tmp_path, texts, "task=word_problems")
    printed = report(tmp_path / "graded", "--samples", 4)
    tokens = MarkdownIt("commonmark").enable("table").parse(printed)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"} and "\x1b" not in printed
    assert texts[0] in ["".join(child.content for child in cell) for cell in cells]
    rows = report(tmp_path / "graded", "--samples", 4, "--format", "csv")
    assert [row["text"] for row in rows[1:4]] == [texts[0], "'=1+1", "'@x"]
    tex = report(tmp_path / "graded", "--samples", 4, "--format", "latex")
    assert r"\textbackslash{}input\{f\}\%\textbackslash{}n\textbackslash{}x1b{[}2J\&\#\_" in tex


def test_the_needle_grid_and_wandb(tmp_path):
    pytest.importorskip("wandb")
    regrade(tmp_path, [""] * 15, "task=needle")
    options = [tmp_path / "graded", "--output", tmp_path / "out", "--wandb", "tests"]
    done = python(
        "-c", "from mercury.cli.main import main; main()", "report", *options, fresh=False
    )
    assert done.returncode == 0, done.stderr
    (table,) = tmp_path.glob("out/wandb/offline-run-*/files/**/*.table.json")
    assert "accuracy low" in json.loads(table.read_text())["columns"]
    assert (tmp_path / "out/needle-needle.png").exists() and any(
        tmp_path.glob("out/wandb/**/*.png")
    )


@pytest.mark.parametrize("distance", [0.014, 0.018, 0.022])
def test_neighbouring_labels_are_not_read_as_one_number(distance):
    axes = figures.new_figure("")[1]
    points = [(0.5, "8"), (0.5 + distance, "2")]
    figures.label_points(axes, [figures.PointLabel(x, 0.5, text, "C0") for x, text in points])
    left, right = (text.get_window_extent() for text in axes.texts)
    assert left.y0 != pytest.approx(right.y0, abs=2) or right.x0 - left.x1 > 0.9 * left.width
