"""Prompts and items of the tasks, and the experiments that reproduce published tables."""

import csv
import math

import pytest
import torch
import transformers
from helpers import (
    ROOT,
    byte_tokenizer,
    evaluate,
    mercury_cli,
    refusal,
    regrade,
    write_rows,
)
from test_code import problem

import mercury
from mercury.evaluation.results import read_results
from mercury.evaluation.tasks import task_from_dict
from mercury.evaluation.tasks.base import ModelInfo


def prompts(chat, tokens_in=len, **settings):
    task = task_from_dict(settings)
    items = task.items()
    return list(map(task.prompter(items, ModelInfo(chat, tokens_in)), items.values()))


def test_worked_examples_come_from_any_file_and_never_from_the_task(tmp_path):
    path = write_rows(tmp_path / "test.jsonl", [{"question": "c?", "answer": "#### 3"}])
    (tmp_path / "shots.csv").write_text("Question;Answer\nc?;#### 3\na?;#### 1\nb?;So #### 2\n")
    task = {
        "name": "gsm8k",
        "path": str(path),
        "shots_path": str(tmp_path / "shots.csv"),
        "shots": 2,
    }
    plain = (
        "Question: a?\nAnswer: #### 1\n\nQuestion: b?\nAnswer: So #### 2\n\nQuestion: c?\nAnswer:"
    )
    assert prompts(False, **task) == [plain]
    assert prompts(True, **task, shots_as_turns=False) == [[{"role": "user", "content": plain}]]
    (chat,) = prompts(True, **task)
    assert [turn["content"] for turn in chat] == ["a?", "#### 1", "b?", "So #### 2", "c?"]
    assert [turn["role"][0] for turn in chat] == list("uauau")
    with pytest.raises(mercury.MercuryError, match="only 2 examples"):
        prompts(False, **{**task, "shots": 3})


def gpqa_file(path, count):
    """Invented questions."""
    options = ["Correct Answer", *(f"Incorrect Answer {n}" for n in (1, 2, 3))]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Pre-Revision Question", "Question", *options])
        writer.writerows(
            ["old", f"Ring {n}?\nWhy?", "[2+2] ", "[4+2]\n", "x", "0"] for n in range(count)
        )
    return path


def test_gpqa_options_are_whole_and_shuffled_and_its_questions_stay_private(tmp_path, capsys):
    path = gpqa_file(tmp_path / "gpqa.csv", 400)
    results, samples = regrade(tmp_path, ["Answer: D"] * 400, "task=gpqa", f"task.path={path}")
    assert results["accuracy"] == results["strict_accuracy"] == pytest.approx(0.25, abs=0.06)
    for prompt, row in zip(prompts(False, name="gpqa", path=str(path)), samples, strict=True):
        assert (
            f"\n{row['gold']}) [2+2]\n" in prompt and ") [4+2]\n" in prompt and "old" not in prompt
        )
    assert (
        prompts(False, name="gpqa", path=str(path), seed=1)[:9]
        != prompts(False, name="gpqa", path=str(path))[:9]
    )
    mercury_cli("report", tmp_path / "graded", "--samples", 3)
    assert "Ring" not in (tmp_path / "graded/samples.jsonl").read_text()
    assert "Answer: D" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("grader", "gold", "right", "wrong"),
    [
        ("exact", "Paris", "paris.", "Paris, Texas"),
        ("contains", "Paris", "It is Paris.", "Parisian"),
        ("number", "So #### 1,250", "$1250.00", "125"),
        ("math", r"So \boxed{0.5}", r"\boxed{\frac12}", r"\boxed{2}"),
        ("choice", "(b)", "Answer: B", "Answer: C"),
        ("code", "assert f(2) == 4", "def f(x): return 2 * x", "def f(x): return x"),
    ],
)
def test_a_users_own_file(tmp_path, grader, gold, right, wrong):
    path = write_rows(tmp_path / "own.jsonl", [{"Ask": "?", "Key": gold}] * 2)
    task = [
        "task=custom",
        f"task.path={path}",
        f"task.grader={grader}",
        "task.allow_unsandboxed=true",
    ]
    samples = regrade(
        tmp_path, [right, wrong], *task, "task.prompt_column=ask", "task.answer_column=key"
    )[1]
    assert [row["correct"] for row in samples] == [True, False]


def test_a_custom_chat_is_asked_up_to_its_last_answer(tmp_path):
    roles = ["system", "user", "assistant", "user", "assistant"]
    chat = [{"role": role, "content": str(n)} for n, role in enumerate(roles)]
    path = write_rows(tmp_path / "own.jsonl", [{"messages": chat}])
    assert prompts(True, name="custom", path=str(path)) == [chat[:-1]]


def test_a_needle_is_at_its_depth_in_a_text_of_its_length(tmp_path):
    def words(prompt):
        return len(prompt.split())

    grid = {"name": "needle", "lengths": [200, 2000], "depths": [0, 0.5, 1], "count": 2}
    items = task_from_dict(grid).items().values()
    for item, prompt in zip(items, prompts(False, words, **grid), strict=True):
        assert 0 <= item.groups["length"] - 48 - words(prompt) < 5 and prompt.count(item.gold) == 1
        if item.groups["length"] == 2000:
            assert prompt.index(item.gold) / len(prompt) == pytest.approx(
                item.groups["depth"], abs=0.02
            )
    texts = [item.gold if item.groups["depth"] == 1 else f"{item.gold}0" for item in items]
    task = ["task=needle", "task.lengths=[200,2000]", "task.depths=[0,0.5,1]", "task.count=2"]
    by = regrade(tmp_path, texts, *task)[0]["by"]
    assert (
        by["length,depth"]["2000,1"] == {"n": 2, "accuracy": 1}
        and by["depth"]["0.5"]["accuracy"] == 0
    )


def test_word_problems_are_scored_by_the_length_of_their_chain(tmp_path):
    items = task_from_dict({"name": "word_problems", "count": 60}).items().values()
    texts = [item.solution if item.solution.count("<<") == 3 else "" for item in items]
    by = regrade(tmp_path, texts, "task=word_problems", "task.count=60")[0]["by"]["steps"]
    assert {steps: own["accuracy"] for steps, own in by.items()} == {"2": 0, "3": 1, "4": 0}


@pytest.fixture
def judge(tmp_path):
    torch.manual_seed(0)
    shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64, "initializer_range": 0.3}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=len(byte_tokenizer()), bos_token_id=0, eos_token_id=0, **shape
        )
    )
    model.eval().save_pretrained(tmp_path / "judge")
    byte_tokenizer().save(tmp_path / "judge")
    return model


def test_judge_perplexity_stands_beside_entropy_and_repetition(judge, tmp_path):
    task = ["task=generation", f"task.judge={tmp_path}/judge", "task.window=1000"]
    task.append(f"task.path={write_rows(tmp_path / 'p.jsonl', [{'prompt': '77'}] * 3)}")
    results, samples = regrade(tmp_path, ["0123456789", "12" * 5000, ""], *task)
    ids = torch.tensor([[0, *byte_tokenizer().encode("770123456789")]])
    wanted = judge(ids, labels=ids.masked_fill(torch.arange(13) < 3, -100)).loss.item()
    (short,), long, empty = (row["windows"] for row in samples)
    assert short == pytest.approx(
        {"tokens": 10, "judge_nats": 10 * wanted, "entropy": math.log(10), "repeats": 0}
    )
    assert (len(long), empty, results["n"], results["empty_rate"]) == (10, [], 3, 1 / 3)
    last = results["by"]["position"]["9000"]
    assert (last["n"], last["repetition"], last["entropy"]) == pytest.approx((1, 1, math.log(2)))
    nats = sum(window["judge_nats"] for window in (short, *long))
    assert results["judge_perplexity"] == pytest.approx(math.exp(nats / 10_010))
    judge.save_pretrained(tmp_path / "bare")
    with pytest.raises(SystemExit, match="has no tokenizer"):
        regrade(tmp_path / "b", ["1"], *task, f"task.judge={tmp_path}/bare")
    mercury_cli("report", tmp_path / "graded", "--output", tmp_path / "report")
    assert (tmp_path / "report/generation-position.png").exists()


@pytest.mark.parametrize("task", ["needle task.lengths=[300]", "generation task.judge=JUDGE"])
def test_generated_tasks_run_on_a_model(export, judge, tmp_path, task):
    options = f"task={task}".replace("JUDGE", str(tmp_path / "judge")).split()
    results, _ = evaluate(
        tmp_path / "a", f"checkpoint={export}", *options, "limit=2", "max_tokens=8"
    )
    assert results["n"] == 2 and results["prompts_too_long"] == 0 and results["flops_per_token"] > 0


def test_every_published_table_runs_on_a_stand_in(text, export, tmp_path, capsys):
    """The reference stand-ins have 96 ids, so they read text through a tokenizer of characters."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    rules = Tokenizer(models.WordLevel({chr(32 + n): n for n in range(91)} | {"<end>": 91}, " "))
    rules.pre_tokenizer, rules.decoder = (
        pre_tokenizers.Split(Regex("."), "isolated"),
        decoders.Fuse(),
    )
    backend = transformers.PreTrainedTokenizerFast(tokenizer_object=rules, eos_token="<end>")
    backend.save_pretrained(tmp_path / "characters")
    sums = [{"question": f"{n}?", "answer": f"#### {n}"} for n in range(6)]
    stand_ins, named = ROOT / "tests/reference/checkpoints", f"tokenizer={tmp_path}/characters"
    aime = write_rows(tmp_path / "aime.jsonl", [{"problem": "?", "answer": "025"}])
    tables = {
        "table_fast_dllm": [
            *(f"checkpoint={stand_ins}/llada", named, "max_tokens=64"),
            f"task.path={write_rows(tmp_path / 'test.jsonl', sums[:1])}",
            f"task.shots_path={write_rows(tmp_path / 'train.jsonl', sums)}",
        ],
        "table_sedd": [
            *(f"checkpoint={stand_ins}/sedd", named),
            *(f"rows.{row}.task.draws=2" for row in ("wikitext2", "ptb")),
            *(f"rows.{row}.task.path={tmp_path}/text.txt" for row in ("wikitext2", "ptb")),
        ],
        "table_mercury2": [
            *(f"checkpoint={export}", "max_tokens=8", "rows.lcb.task.allow_unsandboxed=true"),
            f"rows.gpqa.task.path={gpqa_file(tmp_path / 'gpqa.csv', 2)}",
            f"rows.lcb.task.path={write_rows(tmp_path / 'lcb.jsonl', [problem()])}",
            f"rows.aime25.task.path={aime}",
        ],
    }
    assert sorted(tables) == sorted(path.stem for path in ROOT.glob("conf/experiment/table_*"))
    shown = {
        "table_fast_dllm": ["79.3%", "54.4", "Fast-dLLM", "speed-up"],
        "table_sedd": ["40.62", "114.24", "perplexity at most"],
    }
    for name, options in tables.items():
        mercury_cli("evaluate", f"experiment={name}", *options, f"run_dir={tmp_path / name}")
        printed = capsys.readouterr().out
        assert all(
            word in printed
            for word in shown.get(name, ["73.6%", "67.3%", "91.1%", "1,009", "press"])
        )
        assert f"experiment={name} is for mercury evaluate" in refusal(
            "train", f"experiment={name}"
        )
    suite = ["experiment=table_mercury2", *tables["table_mercury2"], f"run_dir={tmp_path}/again"]
    assert "write rows.gpqa.task.samples" in refusal("evaluate", *suite, "task.samples=2")
    assert "row gpqa: task.samples needs" in refusal("evaluate", *suite, "rows.gpqa.task.samples=2")
    assert (tmp_path / "again/aime25/results.json").exists()
    rows = {
        path.parent.name: read_results(path)["settings"]
        for path in tmp_path.glob("table_fast*/*/results.json")
    }
    assert {name: (own["sampler"], own["cache"]) for name, own in rows.items()} == {
        "plain": ("confidence", "none"),
        "cache": ("confidence", "prefix"),
        "parallel": ("threshold", "none"),
        "both": ("threshold", "prefix"),
    }


def test_a_chat_that_is_asked_in_one_message_gives_its_context_once(tmp_path):
    turns = {"system": "Be brief.", "user": "Why?", "assistant": "So."}
    row = {"messages": [{"role": role, "content": text} for role, text in turns.items()]}
    path = str(write_rows(tmp_path / "chats.jsonl", [row]))
    (chat,) = prompts(True, name="custom", path=path, shots_as_turns=False)
    assert chat == [{"role": "user", "content": "Be brief.\n\nWhy?"}]
