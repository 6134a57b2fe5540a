"""Countdown and Sudoku: the generators, the graders, and the public files."""

import csv
import itertools
import json
import math
import re
from fractions import Fraction

import pytest
from helpers import SMALL, evaluate, load_rows, refusal, regrade, write_rows

from mercury.data import countdown, sudoku
from mercury.evaluation.graders.puzzles import grade_countdown, read_grid
from mercury.evaluation.tasks import task_from_dict
from mercury.evaluation.tasks.base import ModelInfo

PUZZLE, SOLUTION = "0310200404001043", "4312213434211243"


def obeys_the_rules(grid):
    size = math.isqrt(len(grid))
    box = math.isqrt(size)
    rows = [grid[start : start + size] for start in range(0, len(grid), size)]
    boxes = [
        [rows[top + i][left + j] for i in range(box) for j in range(box)]
        for top, left in itertools.product(range(0, size, box), repeat=2)
    ]
    return all(
        set(unit) == set("123456789"[:size]) for unit in [*rows, *zip(*rows, strict=True), *boxes]
    )


@pytest.fixture(scope="module")
def all_small_grids():
    rows = ["".join(row) for row in itertools.permutations("1234")]
    halves = [a + b for a in rows for b in rows if not set(a[:2]) & set(b[:2])]
    return [top + bottom for top in halves for bottom in halves if obeys_the_rules(top + bottom)]


def test_a_small_sudoku_has_one_solution_among_all_grids(all_small_grids):
    assert len(all_small_grids) == 288
    for puzzle, solution in sudoku.SudokuProblems(200).generate("train"):
        fits = re.compile(puzzle.replace("0", "."))
        assert [grid for grid in all_small_grids if fits.fullmatch(grid)] == [solution]
        assert 7 <= puzzle.count("0") <= 12


def test_a_large_sudoku_is_valid_and_has_one_solution():
    for puzzle, solution in sudoku.SudokuProblems(5, size=9, blanks=45).generate("test"):
        assert obeys_the_rules(solution) and puzzle.count("0") == 45
        assert list(sudoku.solutions(list(map(int, puzzle)))) == [list(map(int, solution))]


@pytest.mark.parametrize("numbers", [2, 3, 5])
def test_a_countdown_solution_is_right_by_pythons_own_arithmetic(numbers):
    for given, target, expression in countdown.CountdownProblems(150, 0, numbers).puzzles("train"):
        assert sorted(map(int, re.findall(r"\d+", expression))) == sorted(given)
        assert eval(re.sub(r"\d+", r"F(\g<0>)", expression), {"F": Fraction}) == target
        assert grade_countdown(given, target, countdown.answer_of(expression)).correct


def test_the_splits_share_no_grid_and_no_numbers():
    grids = [{x for _, x in sudoku.SudokuProblems(600).generate(s)} for s in ("train", "test")]
    assert grids[0].isdisjoint(grids[1]) and len(grids[0]) <= 200 and len(grids[1]) <= 88
    pairs = countdown.CountdownProblems(1000, numbers=2)
    numbers = [{frozenset(x[0]) for x in pairs.puzzles(split)} for split in ("train", "test")]
    assert numbers[0].isdisjoint(numbers[1])


def test_every_public_puzzle_is_in_the_test_split(public_data, tmp_path):
    path = public_data / "sudoku/test.csv"
    solutions = [row["Solution"] for row in csv.DictReader(path.read_text().splitlines())]
    assert {sudoku.split_of(list(map(int, grid))) for grid in solutions} == {"test"}
    results, _ = regrade(tmp_path, solutions, "task=sudoku", f"task.path={path}")
    assert (results["n"], results["accuracy"], results["cell_accuracy"]) == (256, 1, 1)
    rows = load_rows(public_data / "countdown/test.jsonl")
    assert {countdown.split_of(json.loads(f"[{row['input']}]")) for row in rows} == {"test"}


@pytest.mark.parametrize(
    ("box", "correct"),
    [
        ("49 + 55 - 53", True),
        ("(55-53)+49 = 51", True),
        ("51 = 49 + (55 \u2212 53)", True),
        (r"\left(55 - 53\right) + 49", True),
        ("-53 + 49 + 55", True),
        ("49 + 55 + 53", False),
        ("49 + 2", False),
        ("49 + 55 - 53 + 53 - 53", False),
        ("51", False),
        ("49 55 53", False),
        ("49 + 55 - 53.0", False),
        ("49 ** 55 ** 53", False),
        ("49 // 55 + 53", False),
        ("__import__('os').getpid()", False),
        ("(" * 150 + "49+55-53" + ")" * 150, True),
        ("(" * 390, False),
        ("-" * 5000 + "49", False),
        ("49 / (55 - 55) - 53", False),
    ],
)
def test_countdown_replies(box, correct):
    assert (
        grade_countdown([49, 55, 53], 51, rf"First \boxed{{1}}, then \boxed{{{box}}}").correct
        == correct
    )


def test_countdown_is_exact_and_needs_a_box():
    assert grade_countdown([8, 3, 8, 3], 24, r"\boxed{\frac{8}{3 - \frac{8}{3}}}").correct
    assert grade_countdown([6, 4, 2], 12, r"\boxed{6 \times 4 \div 2}").correct
    assert not grade_countdown([7, 2, 1], 3, r"\boxed{7 / 2 * 1}").correct
    assert grade_countdown([1, 2], 3, "1 + 2").answer is None


@pytest.mark.parametrize(
    "text",
    [
        SOLUTION,
        f"The puzzle {PUZZLE} has 16 cells. So: {SOLUTION}.",
        f"{PUZZLE}\n{SOLUTION}",
        f"<answer>\n{SOLUTION}\n</answer> as in step 1234123412341234",
        rf"\boxed{{{SOLUTION}}}",
        "In 4 rows:\n4 3 1 2\n2 1 3 4\n3 4 2 1\n1 2 4 3",
        "[[4, 3, 1, 2], [2, 1, 3, 4], [3, 4, 2, 1], [1, 2, 4, 3]]",
    ],
)
def test_a_grid_is_found_however_it_is_laid_out(text):
    assert read_grid(text, 16) == SOLUTION


def test_sudoku_scores_blank_cells_beside_solved_grids(tmp_path):
    rows = [{"puzzle": PUZZLE, "solution": SOLUTION}] * 4
    rows[1] = {"puzzle": int(PUZZLE), "solution": int(SOLUTION)}  # as pandas would save it
    path = write_rows(tmp_path / "grids.jsonl", rows)
    texts = [SOLUTION, "1" + SOLUTION[1:], SOLUTION[:4], "no"]
    results, rows = regrade(tmp_path, texts, "task=sudoku", f"task.path={path}")
    assert [row["right_blanks"] for row in rows] == [8, 7, 2, 0]
    assert [row["partial_credit"] for row in rows] == [1, 7 / 8, 0, 0]
    assert (results["accuracy"], results["cell_accuracy"]) == (0.25, 17 / 32)


@pytest.mark.parametrize(
    ("task", "text", "cause"),
    [
        ("sudoku", "Puzzle,Solution\n3.102E+14,4.31221E+15\n", "keep these columns as text"),
        ("sudoku", f"Puzzle,Solution\n{PUZZLE},4312213434211240\n", "does not solve"),
        ("countdown", 'input,output\n"1,two",3\n', "whole numbers"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, task, text, cause):
    (tmp_path / "rows.csv").write_text(text)
    options = f"task={task}", f"task.path={tmp_path}/rows.csv", f"run_dir={tmp_path}/out"
    assert cause in refusal("evaluate", *options, "predictions=none.jsonl")


def test_only_a_pretrained_model_is_told_the_rules():
    task = task_from_dict({"name": "countdown", "count": 1})
    items = task.items()
    bare, told = (
        task.prompter(items, ModelInfo(True, len, pretrained=x))(items[0])[0]["content"]
        for x in (False, True)
    )
    assert re.fullmatch(r"Numbers: \[\d+, \d+, \d+\]\nTarget: \d+", bare)
    assert told.endswith(bare) and "exactly once" in told


@pytest.mark.parametrize(("name", "harder"), [("sudoku", "blanks=10"), ("countdown", "numbers=4")])
def test_an_experiment_trains_on_what_its_task_asks(train, tmp_path, name, harder):
    options = f"data.{name}.count=40", f"data.{name}.{harder}", "trainer.val_questions=2"
    run_dir = train("run", f"experiment={name}", *SMALL, *options, "trainer.max_steps=2")
    asked = [row["question"] for row in load_rows(run_dir / "logs/answers.jsonl")]
    own = f"task={name}", f"task.{harder}", "limit=2", "max_tokens=4"
    _, rows = evaluate(tmp_path / "scores", f"checkpoint={run_dir}/export", *own)
    assert [row["question"] for row in rows] == asked
    other_data = f"data.{name}.seed=1", f"run_dir={run_dir}"
    assert "seed is 0" in refusal("train", f"experiment={name}", *SMALL, *options, *other_data)
