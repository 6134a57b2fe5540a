"""Graders of numbers, formulas and choices."""

from fractions import Fraction

import pytest
from helpers import evaluate, load_rows, regrade, write_rows

from mercury.evaluation.graders import symbolic
from mercury.evaluation.graders.latex import grade_latex, read_formulas
from mercury.evaluation.graders.numbers import grade_number, read_answer
from mercury.evaluation.graders.words import (
    grade_choice,
    grade_contains,
    grade_exact,
    grade_overlap,
)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("$1,250.00.", 1250),
        ("#### $1,250.00.", 1250),
        ("#### -1250", -1250),
        ("it costs -$1,250", -1250),
        ("so 9-2 = 7\n#### 7\n\nQuestion: and 4+5?\n#### 9", 7),
        ("#### 7 What is 4+5? #### 9", 7),
        ("#### Step 1: add\n3+4 = 7\n#### 7", 7),
        ("It is 7.\nQuestion: what is 4+5?\nAnswer: 9", 7),
        ("The answer is 18 dollars, for 9 eggs.", 18),
        ("The answer is not obvious.\nIt is 18.", 18),
        (r"so \boxed{\$1{,}250} in 3 days", 1250),
        ("A: 18\n", 18),
        ("#### 1. Find the cost\nIt is \\boxed{3}.\n#### 2. Add\nSo \\boxed{18}", 18),
        (r"\boxed{\frac{1}{2}}", 0.5),
        (r"The answer is 3 \times 6 = 18, since 2 = 2", 18),
        ("pages 10-12", 12),
        ("1,2,30", 30),
        ("#### 3/4", 0.75),
        ("#### .5", 0.5),
        ("no idea", None),
        ("####", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_answer_that_a_text_gives(text, answer):
    assert read_answer(text) == answer


@pytest.mark.parametrize(
    ("model", "right"),
    [
        ("6b_finetuning", 286),
        ("6b_verification", 515),
        ("175b_finetuning", 458),
        ("175b_verification", 742),
    ],
)
def test_the_grader_reproduces_openais_labels(public_data, tmp_path, model, right):
    solutions = [
        row[model] for row in load_rows(public_data / "gsm8k/example_model_solutions.jsonl")
    ]
    rows = [{"id": index, "text": one["solution"]} for index, one in enumerate(solutions)]
    results, samples = evaluate(
        tmp_path / "out",
        *["task=gsm8k", f"task.path={public_data / 'gsm8k/test.jsonl'}"],
        f"predictions={write_rows(tmp_path / 'saved.jsonl', rows)}",
    )
    assert [sample["correct"] for sample in samples] == [one["is_correct"] for one in solutions]
    assert (results["n"], results["accuracy"]) == (1319, right / 1319)


@pytest.mark.parametrize(
    ("text", "strict"), [("#### 1,250.", True), ("#### 1250.0", False), ("It is 1250", False)]
)
def test_the_strict_number_is_a_string_after_its_marker(text, strict):
    assert grade_number(Fraction(1250), text)[1:3] == (True, strict)


@pytest.mark.parametrize(
    ("gold", "answer", "correct", "strict"),
    [
        ("0.75", r"\frac{3}{4}", True, False),
        (r"\frac{3}{4}", r"\dfrac34", True, True),
        (r"\frac{3}{4}", "3/4", True, False),
        ("x-2y=0", "x+y=0", False, False),
        ("(1,3)", "[1,3)", False, False),
        ("(1,3)", "(3,1)", False, False),
        (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)", True, False),
        (r"2\sqrt{2}", r"\sqrt8", True, False),
        (r"10{,}000", "10000", True, True),
        ("12", "1 2", False, False),
        (r"90^\circ", "90", True, True),
        (r"\{1,2\}", r"\{2,1\}", True, False),
        ("x^2-1", "(x-1)(x+1)", True, False),
        ("5", "-5", False, False),
        ("5", "5, 6", False, False),
        (r"\text{east}", r"\text{seat}", False, False),
        (r"\frac{1}{3}", "0.33", False, False),
    ],
)
def test_formulas_compare_by_value(gold, answer, correct, strict):
    assert grade_latex(gold, rf"First \boxed{{0}}, so $\boxed{{{answer}}}$.")[1:3] == (
        correct,
        strict,
    )


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"so \boxed{\frac{1}{2}", None),
        (r"\boxed{1} and then \boxed{2", None),
        (r"\boxed{}", None),
        (r"$\boxed 5$", "5"),
        (r"\fbox{\{1\}}", r"\{1\}"),
        ("\\boxed{4}\n\nProblem:\nWhy? \\boxed{5}", "4"),
        (r"Final Answer: The final answer is $\frac{1}{2}$. I hope it is correct.", r"\frac{1}{2}"),
        ("Again:\nProblem: why?\nSo \\boxed{4}", "4"),
        ("The answer is $x$ = $2$.", "x = 2"),
        ("So.\n**Answer:** 12", "12"),
        ("The answer is 1.5. That took 3 steps.", "1.5"),
        (r"\frac{1}{2}", r"\frac{1}{2}"),
        ("We add 3 and 4 and then", None),
        ("{" * 100_000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_formula_that_a_text_gives(text, answer):
    assert read_formulas(text) == ([] if answer is None else [answer])


def test_a_tower_of_powers_times_out_and_the_next_is_graded(monkeypatch):
    monkeypatch.setattr(symbolic, "TIMEOUT_SECONDS", 2)
    assert grade_latex("1", r"\boxed{9^{9^{9^{9}}}}")[1:] == (False, False, "timeout")
    monkeypatch.setattr(symbolic, "TIMEOUT_SECONDS", 120)
    assert grade_latex("0.5", r"\boxed{1/2}").correct


def test_the_maths_grader_accepts_the_737_right_answers(public_data, tmp_path):
    path = public_data / "math_model_outputs/math_cot_100.jsonl"
    rows, wanted = load_rows(path), []
    for row in rows:  # the data's README names nine right answers that are labelled wrong
        for number, label in enumerate(row["score"]):
            wanted.append(bool(label) or row["idx"] == 3 or (row["idx"], number) == (72, 7))
    pairs = [(index, text) for index, row in enumerate(rows) for text in row["response"]]
    results, samples = regrade(tmp_path, pairs, "task=math", f"task.path={path}", "task.samples=8")
    print("strict", 800 * results["strict_accuracy"])
    assert [row["correct"] for row in samples] == wanted and sum(wanted) == 737


@pytest.mark.parametrize(
    ("task", "folder", "column", "count"),
    [
        ("math", "math500", "answer", 500),
        ("math", "math", None, 5000),
        ("aime", "aime24", "expected_answer", 30),
        ("aime", "aime25", "expected_answer", 30),
    ],
)
def test_every_gold_answer_matches_itself(public_data, tmp_path, task, folder, column, count):
    path = public_data / folder / "test.jsonl"
    texts = [rf"\boxed{{{row[column]}}}" if column else row["solution"] for row in load_rows(path)]
    results, samples = regrade(tmp_path, texts, f"task={task}", f"task.path={path}")
    assert [row["id"] for row in samples if not row["correct"]] == [] and results["n"] == count


@pytest.mark.parametrize(
    ("text", "letter", "strict"),
    [
        (r"\boxed{B}, since it is vitamin C", "B", False),
        (r"\boxed{\text{(B)}} or Answer: C", "C", False),
        ("Answer: B", "B", True),
        ("**Answer:** (B)", "B", False),
        ("Answer: A. No, wait.\nAnswer: $B$", "B", False),
        ("The answer is option B because of vitamin C.", "B", False),
        (" B) the second", "B", False),
        ("Not (A), which leaves (B).", "B", False),
        ("The answer is A molecule of water.", None, False),
        ("Answer: Carbon", None, False),
        ("Find the answer: first, add.\nAnswer: B", "B", True),
        ("Energy \\boxed{E}, so\nAnswer: B", "B", True),
        ("Answer: A benzene ring", "A", False),
        (r"Answer: $\text{B}$", "B", False),
        (r"\boxed{\text{B. 10 eV}}", "B", False),
        ("A cell needs vitamin C", None, False),
    ],
)
def test_the_choice_that_a_text_makes(text, letter, strict):
    assert grade_choice("B", text, "D")[:3] == (letter, letter == "B", strict)


def test_plain_answers():
    assert grade_exact("New York", " new  york.\n")[1:3] == (True, False)
    assert not grade_exact("York", "New York").correct
    found = [grade_contains("12", text).correct for text in ("It is 12.", "312", "12th", "是12个")]
    assert found == [True, False, False, True]
    assert not any(grade_contains("5", text).correct for text in ("-5", "3.5", "5,000", "5.1"))


@pytest.mark.parametrize(
    ("gold", "text", "right"),
    [
        ("He goes to the park.", "he GOES to a school", True),  # 2 pairs shared of 4 and 4
        ("He goes to the park.", "he goes to a big school", False),
        ("the cat sat", "sat cat the", False),
        ("Paris", "In Paris!", True),
        ("首都是北京", "是北京", True),
        ("...", "!", False),
    ],
)
def test_overlap_is_an_f1_of_one_half(gold, text, right):
    assert grade_overlap(gold, text).correct == right


@pytest.mark.parametrize("heading", ["Question", "Problem", "Q"])
@pytest.mark.parametrize(
    ("grade", "right", "wrong"),
    [(grade_number, "55", "3"), (grade_latex, "55", "3"), (grade_choice, "B", "C")],
)
def test_an_invented_question_is_ignored_and_a_restated_one_is_not(heading, grade, right, wrong):
    gold = Fraction(right) if grade is grade_number else right
    assert grade(gold, f"The answer is {right}\n{heading}: another\nThe answer is {wrong}").correct
    assert grade(gold, f"To restate it.\n{heading}: 47 + 8?\nThe answer is {right}").correct
