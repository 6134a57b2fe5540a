"""Running an evaluation: what it writes, what it costs, and how it resumes."""

import itertools
import json
import math
import subprocess
import sys
import time

import pytest
from helpers import (
    ROOT,
    byte_tokenizer,
    diffusion_config,
    evaluate,
    language_model,
    load_rows,
    mercury_cli,
    random_model,
    reciting,
    refusal,
    regrade,
    write_rows,
)

import mercury
from mercury.evaluation import executors, questions
from mercury.evaluation.costs import cost_metrics
from mercury.evaluation.questions import KeyedPrompt, RowKey
from mercury.evaluation.tasks.maths import GSM8K


@pytest.fixture
def gsm8k(tmp_path):
    rows = [{"question": f"What is {n}?", "answer": f"It is.\n#### {n}"} for n in ("1,250", 7, -3)]
    return ["task=gsm8k", f"task.path={write_rows(tmp_path / 'task.jsonl', rows)}"]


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


@pytest.mark.parametrize("answer", ["7,5", "1 25", "1.25E", "(3)", "#DIV/0!", "3 or 4\n####"])
def test_a_reference_answer_is_never_guessed(tmp_path, answer):
    path = write_rows(tmp_path / "task.jsonl", [{"question": "?", "answer": answer}])
    with pytest.raises(mercury.MercuryError, match=r"task\.jsonl:1: an answer is a number"):
        GSM8K(path=str(path)).items()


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
    assert evaluate(tmp_path / "a", *command) == (results, samples)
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


def test_causal_perplexity_is_exact_and_the_bound_has_an_error(export, tmp_path):
    texts, lm = [f"Ava has {n} pens. " * (n % 5 + 1) for n in range(30)], mercury.load(export)
    path = write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    command = [f"checkpoint={export}", "task=perplexity", f"task.path={path}"]
    command.append("task.monte_carlo_error=0.05")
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


def test_joined_texts_are_read_in_windows(export, tmp_path):
    path = write_rows(tmp_path / "texts.jsonl", [{"sentence": "1234"}] * 20)
    command = [f"checkpoint={export}", "task=perplexity", f"task.path={path}", "task.window=26"]
    results, samples = evaluate(tmp_path / "a", *command, "task.join=true")
    assert [row["tokens"] for row in samples] == [25] * 4 and results["bound_stderr"] > 0
    steadier, samples = evaluate(tmp_path / "b", *command, "task.join=true", "task.draws=64")
    assert steadier["causal"] == pytest.approx(results["causal"]) and samples[0]["tokens"] == 25
    assert steadier["draws"] == 64 and results["bound_monte_carlo_stderr"] < 0.02


def test_costs_count_reply_tokens_before_the_stop_and_every_pass(monkeypatch):
    """By a clock under which each pass takes a second."""
    tokenizer, prompts = byte_tokenizer(), ["1", "2", "3" * 600]
    vocab = len(tokenizer) + 1
    model = reciting(tokenizer.encode("123456Question: 9999"), vocab, 2)
    lm = language_model(model, diffusion_config(vocab), [tokenizer.end_id], tokenizer)
    monkeypatch.setattr(questions, "steady_clock", lambda: len(model.selected))
    options = questions.task_options(lm, GSM8K(), {})
    for batch_size in (1, 2):
        model.selected.clear()
        asks = [KeyedPrompt(RowKey(n, 0), prompt) for n, prompt in enumerate(prompts)]
        rows = list(itertools.chain(*questions.generate_rows(options, batch_size, lm, asks)))
        assert [row["finish_reason"] for row in rows] == ["stop", "stop", "prompt_too_long"]
        metrics, passes = cost_metrics(rows), len(model.selected)
        assert (metrics["prompts_too_long"], metrics["tokens"], passes) == (1, 12, 8 / batch_size)
        assert (metrics["tokens_per_forward"], metrics["tokens_per_second"]) == (
            12 / 8,
            12 / passes,
        )
        assert (metrics["first_token_seconds"], metrics["latency_p95_seconds"]) == (1, 4)


@pytest.mark.parametrize(
    ("whole", "options"),
    [
        (False, {"sampler": "autoregressive"}),
        (False, {"sampler": "confidence"}),
        (False, {"cache": "none"}),
        (True, {"cache": "dual", "block_size": 4}),
    ],
)
def test_flops_follow_what_the_model_is_fed_and_what_it_sees(whole, options):
    model, fed = random_model(), []
    lm = language_model(model, diffusion_config(whole_sequence=whole))
    model.register_forward_pre_hook(lambda _, inputs: fed.append((inputs[1], len(inputs[3]))))
    chosen = lm.options(max_tokens=12, **options)
    ((row,),) = questions.generate_rows(chosen, 1, lm, [KeyedPrompt(RowKey(0, 0), [1, 2, 3, 4, 5])])
    weights = sum(x.numel() for name, x in model.layers.named_parameters() if x.ndim == 2)
    wanted = 0
    for layout, predictions in fed:
        position = layout.position[0]
        seen = (
            17 * len(position)
            if whole
            else position.add(1).where(layout.is_clean[0], position.max() + 1).sum()
        )
        wanted += 2 * (weights * len(position) + 2 * 2 * 32 * seen + 24 * 32 * predictions)
    assert row["flops"] == wanted


def test_flops_leave_out_the_keys_beyond_a_sliding_window():
    def flops(**windows):
        lm = language_model(random_model(**windows), diffusion_config())
        chosen = lm.options(max_tokens=12, sampler="autoregressive", ignore_eos=True)
        prompt = KeyedPrompt(RowKey(0, 0), [1, 2, 3, 4, 5])
        ((row,),) = questions.generate_rows(chosen, 1, lm, [prompt])
        return row["flops"]

    # The passes read 16 tokens, and in one layer of width 32 each sees at most 4 keys.
    hidden = sum(max(keys - 4, 0) for keys in range(1, 17))
    assert flops() - flops(sliding_window=4, global_layers=(1,)) == 4 * 32 * hidden


def texts(samples):
    return [(row["id"], row["sample"], row["text"], row["correct"]) for row in samples]


SEVEN = ["task=word_problems", "limit=7", "max_tokens=12", "temperature=1", "batch_size=1"]


def test_after_a_kill_at_three_rows_a_rerun_generates_four(export, tmp_path, monkeypatch):
    command, real, asked = [f"checkpoint={export}", *SEVEN], questions.generate_rows, []
    _, whole = evaluate(tmp_path / "whole", *command)

    def dying(*arguments):
        yield from itertools.islice(real(*arguments), 3)
        assert len(load_rows(tmp_path / "a/samples.jsonl")) == 3  # on disk already
        raise RuntimeError("killed")

    monkeypatch.setattr(questions, "generate_rows", dying)
    with pytest.raises(RuntimeError, match="killed"):
        evaluate(tmp_path / "a", *command)
    with (tmp_path / "a/samples.jsonl").open("a") as file:
        file.write('{"id": 3, "te')
    assert "temperature=1.0" in refusal(
        "evaluate", *command, "temperature=2", f"run_dir={tmp_path}/a"
    )
    monkeypatch.setattr(questions, "generate_rows", lambda *x: asked.append(len(x[3])) or real(*x))
    results, samples = evaluate(tmp_path / "a", *command)
    assert asked == [4] and texts(samples) == texts(whole) and results["n"] == 7
    assert results["seconds"] == pytest.approx(sum(row["seconds"] for row in samples))
    assert evaluate(tmp_path / "a", *command, "limit=9")[1][:7] == samples and asked == [4, 2]
    assert "limit=9" in refusal("evaluate", *command, f"run_dir={tmp_path}/a")
    assert len(results["code"]["sha256"]) == len(results["weights"]["sha256"]) == 64


def test_a_folder_with_someone_elses_samples_is_left_alone(export, tmp_path):
    write_rows(tmp_path / "samples.jsonl", [{"id": 0}])
    assert "of its own" in refusal(
        "evaluate", f"checkpoint={export}", *SEVEN, f"run_dir={tmp_path}"
    )


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
def test_workers_give_the_rows_of_one_process(export, tmp_path, workers):
    command = [f"checkpoint={export}", *SEVEN]
    mercury_cli("evaluate", "-m", *command, f"workers={workers}", "seed=0,1", f"run_dir={tmp_path}")
    for seed in (0, 1):
        wanted = evaluate(tmp_path / f"one{seed}", *command, f"seed={seed}")[1]
        assert texts(load_rows(tmp_path / f"seed={seed}/samples.jsonl")) == texts(wanted)


@pytest.mark.slow
def test_a_killed_command_leaves_no_worker_and_resumes(export, tmp_path):
    import psutil

    command = [f"checkpoint={export}", *SEVEN, "limit=150", "max_tokens=64", "ignore_eos=true"]
    script = [sys.executable, ROOT / "evaluate.py", *command, "workers=2", f"run_dir={tmp_path}/a"]
    process, path = subprocess.Popen(script), tmp_path / "a/samples.jsonl"
    while process.poll() is None and not (path.exists() and path.stat().st_size):
        time.sleep(0.01)
    children = psutil.Process(process.pid).children()
    process.kill()
    assert process.wait() == -9 and not (tmp_path / "a/results.json").exists()
    alive = psutil.wait_procs(children, 10)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert texts(evaluate(tmp_path / "a", *command)[1]) == texts(
        evaluate(tmp_path / "b", *command)[1]
    )


def test_a_sweep_loads_the_model_once(export, tmp_path, monkeypatch):
    real, loads = executors.load, []
    monkeypatch.setattr(
        executors, "load", lambda *x, **options: loads.append(x) or real(*x, **options)
    )
    sweep = ["refinement_steps=1,2", "temperature=0,1", "limit=1", "max_tokens=4"]
    mercury_cli("evaluate", "-m", f"checkpoint={export}", *sweep, f"run_dir={tmp_path}")
    assert len(loads) == 1 and len(list(tmp_path.glob("*/results.json"))) == 4


def test_samples_differ_and_regrade_to_the_same_scores(export, tmp_path):
    command = [f"checkpoint={export}", "task.samples=3", "limit=2", "max_tokens=8"]
    assert "temperature above 0" in refusal("evaluate", *command, f"run_dir={tmp_path}/a")
    results, samples = evaluate(tmp_path / "a", *command, "temperature=1")
    assert len({row["text"] for row in samples}) == 6 and (results["n"], results["k"]) == (2, 3)
    again = evaluate(tmp_path / "b", "task.samples=3", f"predictions={tmp_path}/a/samples.jsonl")
    assert texts(again[1]) == texts(samples)


def test_pass_at_k_and_the_vote(gsm8k, tmp_path):
    answers = {0: ["1250", "5", "5", "?"], 1: ["?", "?", "?", "7"], 2: ["1", "-3", "-3.0", "2"]}
    pairs = [(index, text) for index, own in answers.items() for text in own]
    results, _ = regrade(tmp_path, pairs, *gsm8k, "task.samples=4", "task.k=2")
    rights = [[1, 0, 0, 0], [0, 0, 0, 1], [0, 1, 1, 0]]
    draws = [any(pair) for own in rights for pair in itertools.combinations(own, 2)]
    assert results["pass_at_k"] == pytest.approx(sum(draws) / len(draws))
    assert (results["accuracy"], results["majority_accuracy"]) == pytest.approx((1 / 3, 2 / 3))
    with pytest.raises(SystemExit, match=r"fewer than task\.samples=4 rows of id 2"):
        regrade(tmp_path, pairs[:-1], *gsm8k, "task.samples=4", "task.k=2")


@pytest.mark.slow
def test_the_rows_of_a_failed_job_never_reach_the_next(export, tmp_path, monkeypatch):
    real, faults = questions.grade_rows, [OSError("no space")]

    def failing(*arguments):
        for row in real(*arguments):
            if faults:
                raise faults.pop()
            yield row

    monkeypatch.setattr(questions, "grade_rows", failing)
    sweep = [
        "-m",
        f"checkpoint={export}",
        "limit=7",
        "workers=2",
        "ignore_eos=true",
        "max_tokens=3,9",
    ]
    assert "no space" in refusal("evaluate", *sweep, f"run_dir={tmp_path}")
    assert [row["tokens"] for row in load_rows(tmp_path / "max_tokens=9/samples.jsonl")] == [9] * 7


def test_a_resume_cannot_change_the_mask_token_unless_the_first_release_began(export, tmp_path):
    mask = mercury.load(export).config.diffusion.mask_token_id
    command = f"checkpoint={export}", "limit=1", "max_tokens=4"
    results, rows = evaluate(tmp_path, *command)
    command += (f"mask_token_id={mask}",)
    assert "results for mask_token_id=None" in refusal("evaluate", *command, f"run_dir={tmp_path}")
    del results["settings"]["mask_token_id"]
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert evaluate(tmp_path, *command)[1] == rows
