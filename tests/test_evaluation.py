"""Graders, tasks and what an evaluation writes."""

import json
import math
from fractions import Fraction

import pytest
from helpers import (
    byte_tokenizer,
    diffusion_config,
    language_model,
    load_rows,
    mercury_cli,
    reciting,
    refusal,
    write_rows,
)

import mercury
from mercury.evaluation.numbers import read_answer
from mercury.evaluation.questions import answer_questions, task_options
from mercury.evaluation.tasks import GSM8K, Item


@pytest.fixture
def gsm8k(tmp_path):
    rows = [{"question": f"What is {n}?", "answer": f"It is.\n#### {n}"} for n in ("1,250", 7, -3)]
    return ["task=gsm8k", f"task.path={write_rows(tmp_path / 'task.jsonl', rows)}"]


def evaluate(run_dir, *arguments):
    mercury_cli("evaluate", *arguments, f"run_dir={run_dir}")
    return json.loads((run_dir / "results.json").read_text()), load_rows(run_dir / "samples.jsonl")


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


def test_only_the_ids_of_a_predictions_file_are_graded(gsm8k, tmp_path):
    saved = write_rows(
        tmp_path / "saved.jsonl", [{"id": 2, "text": "?"}, {"id": "0", "text": "1250"}]
    )
    results, samples = evaluate(tmp_path / "out", *gsm8k, f"predictions={saved}")
    assert [(sample["id"], sample["correct"]) for sample in samples] == [(0, True), (2, False)]
    assert (results["n"], results["accuracy"], results["unparsed_rate"]) == (2, 0.5, 0.5)
    assert results["tokens_per_second"] is None and results["data"]["rows"] == 3


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": 3, "text": ""}], "saved.jsonl:1: id must be a row of the task, 0 to 2"),
        ([{"id": -1, "text": ""}], "id must be a row"),
        ([{"id": 1, "text": ""}] * 2, "saved.jsonl:2: id 1 appears twice"),
        ([{"id": 1, "text": "", "question": "Why?"}], "not row 1 of task=gsm8k"),
        ([{"id": 1}], "the row has no 'text'"),
    ],
)
def test_bad_predictions_are_refused(gsm8k, tmp_path, rows, message):
    saved = write_rows(tmp_path / "saved.jsonl", rows)
    assert message in refusal("evaluate", *gsm8k, f"predictions={saved}", f"run_dir={tmp_path}/out")


@pytest.mark.parametrize("answer", ["7,5", "1 250", "1.25E+03", "(3)", "#DIV/0!", "3 or 4\n####"])
def test_a_reference_answer_is_never_guessed(tmp_path, answer):
    path = write_rows(tmp_path / "task.jsonl", [{"question": "?", "answer": answer}])
    with pytest.raises(mercury.MercuryError, match=r"task\.jsonl:1: an answer is a number"):
        GSM8K(str(path)).items()


def test_speed_counts_reply_tokens_before_the_stop_and_every_pass():
    tokenizer, task = byte_tokenizer(), GSM8K()
    items = [Item("1", Fraction(123456)), Item("2", Fraction(0)), Item("3" * 600, Fraction(0))]
    first, vocab = 1 + len(tokenizer.encode(task.prompt(items[0], False))), len(tokenizer) + 1
    model = reciting(tokenizer.encode("123456Question: 9999"), vocab, first)
    lm = language_model(model, diffusion_config(vocab), [tokenizer.end_id], tokenizer)
    figures, samples = answer_questions(lm, task, items, task_options(lm, task, {}), batch_size=1)
    assert [s["finish_reason"] for s in samples] == ["stop", "stop", "prompt_too_long"]
    assert (figures["accuracy"], figures["prompts_too_long"], figures["tokens"]) == (1 / 3, 1, 12)
    assert figures["tokens_per_forward"] == 12 / len(model.selected)
    assert figures["tokens_per_second"] == 12 / figures["seconds"]


def test_an_evaluation_is_greedy_and_its_samples_regrade_to_its_score(export, gsm8k, tmp_path):
    command = [f"checkpoint={export}", *gsm8k, "limit=2", "max_tokens=12"]
    results, samples = evaluate(tmp_path / "a", *command)
    wanted = mercury.load(export).generate(
        ["What is 1,250?", "What is 7?"], temperature=0, max_tokens=12
    )
    assert [sample["text"] for sample in samples] == [out.text for out in wanted]
    assert results["truncated_rate"] == sum(out.finish_reason == "length" for out in wanted) / 2
    again, _ = evaluate(tmp_path / "b", *gsm8k, f"predictions={tmp_path / 'a/samples.jsonl'}")
    assert [again[key] for key in ("n", "accuracy", "data")] == [
        2,
        results["accuracy"],
        results["data"],
    ]
    assert evaluate(tmp_path / "a", *command)[1] == samples
    assert "give another run_dir" in refusal(
        "evaluate", *command, "top_p=0.5", f"run_dir={tmp_path}/a"
    )


def test_results_of_other_weights_are_kept(export, tmp_path):
    command = [f"checkpoint={tmp_path / 'model'}", "limit=1", "max_tokens=4"]
    lm = mercury.load(export)
    lm.save(tmp_path / "model")
    evaluate(tmp_path / "a", *command)
    (tmp_path / "model").rename(tmp_path / "old")
    lm.model.embedding.data[0, 0] += 1
    lm.save(tmp_path / "model")
    assert "other weights" in refusal("evaluate", *command, f"run_dir={tmp_path}/a")


def test_a_sweep_ends_in_one_table(export, tmp_path, capsys):
    sweep = ["refinement_steps=1,10,2", "temperature=0,0.7", "limit=2", "max_tokens=16"]
    mercury_cli("evaluate", "-m", f"checkpoint={export}", *sweep, f"run_dir={tmp_path}")
    printed = capsys.readouterr().out
    results = json.loads((tmp_path / "refinement_steps=1,temperature=0.7/results.json").read_text())
    assert (results["settings"]["refinement_steps"], results["settings"]["temperature"]) == (1, 0.7)
    mercury_cli("report", tmp_path)
    assert capsys.readouterr().out == printed
    column = [line.split("|")[2].strip() for line in printed.splitlines()]
    assert column[:1] + column[2:] == ["refinement_steps", "1", "1", "2", "2", "10", "10"]


def test_causal_perplexity_is_exact_and_the_bound_has_an_error(export, tmp_path):
    texts, lm = [f"Ava has {n} pens. " * (n % 5 + 1) for n in range(30)], mercury.load(export)
    path = write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    command = [f"checkpoint={export}", "task=perplexity", f"task.path={path}"]
    results, samples = evaluate(tmp_path / "a", *command)
    nats = []
    for text in texts:
        ids = [lm.tokenizer.start_id, *lm.tokenizer.encode(text), lm.tokenizer.end_id]
        log_p = lm.logits(ids)[0, :-1, :-1].log_softmax(1)
        nats.append(-log_p[range(len(ids) - 1), ids[1:]].sum().item())
    assert [sample["causal_nats"] for sample in samples] == pytest.approx(nats, rel=1e-4)
    assert results["causal_perplexity"] == pytest.approx(
        math.exp(sum(nats) / results["tokens"]), rel=1e-4
    )
    alone, _ = evaluate(tmp_path / "b", *command, "batch_size=1")
    other, _ = evaluate(tmp_path / "c", *command, "seed=1")
    assert evaluate(tmp_path / "d", *command, "block_size=2")[0]["bound"] != results["bound"]
    assert alone["bound"] == pytest.approx(results["bound"], rel=1e-5)
    assert 0 < abs(other["bound"] - results["bound"]) < 5 * results["bound_stderr"]
