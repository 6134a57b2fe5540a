"""`task=spec_bench` gives the speed for each category, and a report gives each one's speed-up."""

import csv
import json

import pytest
from helpers import evaluate, mercury_cli, refusal, write_rows

from mercury.evaluation.tasks import task_from_dict

ROWS = [
    {"question_id": 1, "category": "writing", "turns": ["Write a note.", "Shorten it."]},
    {"question_id": 2, "category": "maths", "turns": ["Mia has 4 stamps. Mia buys 8 more."]},
    {"question_id": 3, "category": "maths", "turns": ["Tom has 2 cards."]},
]


def items(path, **options):
    return task_from_dict({"name": "spec_bench", "path": str(path), **options}).items()


def test_speeds_by_category(export, tmp_path, capsys):
    task = ["task=spec_bench", f"task.path={write_rows(tmp_path / 'question.jsonl', ROWS)}"]
    speeds = {}
    for sampler in "autoregressive", "verified":
        chosen = [f"checkpoint={export}", f"sampler={sampler}", "max_tokens=12", "device=cpu"]
        results, rows = evaluate(tmp_path / "runs" / sampler, *task, *chosen)
        maths, found = [row for row in rows if row["id"]], results["by"]["category"]["maths"]
        tokens, passes, seconds = (
            sum(row[name] for row in maths) for name in ("tokens", "forward_passes", "seconds")
        )
        speeds[sampler] = tokens / seconds
        assert (found["n"], found["tokens_per_forward"]) == (2, pytest.approx(tokens / passes))
        assert found["tokens_per_second"] == pytest.approx(speeds[sampler])
    capsys.readouterr()
    mercury_cli("report", tmp_path / "runs", "--by", "--format", "markdown")
    line = next(x for x in capsys.readouterr().out.splitlines() if "maths" in x and "verified" in x)
    assert f"{speeds['verified'] / speeds['autoregressive']:.2f}x" in line


def test_a_table_gives_the_same_first_turns(tmp_path):
    with (tmp_path / "question.csv").open("w", newline="") as file:
        rows = [[row["category"], json.dumps(row["turns"])] for row in ROWS]
        csv.writer(file).writerows([["Category", "Turns"], *rows])
    found = items(tmp_path / "question.csv")
    assert found == items(write_rows(tmp_path / "question.jsonl", ROWS))
    assert found[0].question == "Write a note."


def test_prompts_that_are_left_out_leave_the_others_their_ids(tmp_path):
    path = write_rows(tmp_path / "question.jsonl", ROWS * 2)
    assert list(items(path, max_characters=20)) == [0, 2, 3, 5]
    assert list(items(path, max_characters=20, every=2)) == [0, 3]


@pytest.mark.parametrize(
    ("row", "option", "cause"),
    [
        ({"category": "qa"}, "limit=1", "turns"),
        ({"turns": ["Why?"]}, "limit=1", "category"),
        (ROWS[0], "task.max_characters=3", "max_characters"),
        (ROWS[0], "task.path=null", "task.path"),
    ],
)
def test_bad_files_are_refused_by_name(export, tmp_path, row, option, cause):
    task = ["task=spec_bench", f"task.path={write_rows(tmp_path / 'question.jsonl', [row])}"]
    assert cause in refusal(
        "evaluate", f"checkpoint={export}", *task, option, f"run_dir={tmp_path}/r"
    )


def test_the_published_file(public_data):
    found = items(public_data / "spec_bench/question.jsonl")
    assert len(found) == 240 and len({x.groups["category"] for x in found.values()}) == 13


def test_a_sweep_without_accuracy_has_a_report(export, tmp_path):
    path = write_rows(tmp_path / "q.jsonl", [{"category": "a", "turns": ["Mia has 3 stamps."]}])
    task = "task=spec_bench", f"task.path={path}", f"run_dir={tmp_path}/runs"
    sweep = "refinement_steps=1,2", "temperature=0,1", "max_tokens=4", "ignore_eos=true"
    mercury_cli("evaluate", "-m", f"checkpoint={export}", *task, *sweep)
    mercury_cli(
        "report", tmp_path / "runs", "--baseline", "ignore_eos=true", "--output", tmp_path / "out"
    )
    assert "tokens/s" in (tmp_path / "out/table.md").read_text()
    saved = write_rows(tmp_path / "saved.jsonl", [{"id": 0, "text": "x"}])
    assert "nothing to grade" in refusal("evaluate", *task, f"predictions={saved}")
