"""SmolLM2-135M-Instruct from the hub, against transformers. Set MERCURY_TEST_HUB=1 to fetch it."""

import os
import shutil

import pytest
import torch
from conftest import USERS_ENVIRONMENT
from helpers import ROOT, evaluate, mercury_cli, python, write_rows
from test_other_formats import assert_opens_in_transformers

import mercury

pytestmark = pytest.mark.slow

CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Blue."},
        {"role": "user", "content": "Write a Python function that adds 2 numbers, 好吗?"},
    ],
]


@pytest.fixture(scope="module")
def folder():
    if not os.environ.get("MERCURY_TEST_HUB"):
        pytest.skip("MERCURY_TEST_HUB is not set")
    code = """from mercury.checkpoint.location import Location
place = Location("HuggingFaceTB/SmolLM2-135M-Instruct")
place.fetch_small_files()
print(place.weight_files()[0].parent)"""
    done = python("-c", code, env=USERS_ENVIRONMENT, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_logits_and_greedy_chats_are_transformers(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, lm = AutoTokenizer.from_pretrained(folder), mercury.load(folder)
    ours = lm.generate([CHATS[0][0]["content"], CHATS[1]], temperature=0, max_tokens=48, logprobs=5)
    for chat, out in zip(CHATS, ours, strict=True):
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = theirs.generate(**prompt, max_new_tokens=48, do_sample=False)
        reply = ids[0, prompt["input_ids"].shape[1] :]
        assert out.text == tokenizer.decode(reply, skip_special_tokens=True)
        logits = theirs(ids).logits.detach()
        torch.testing.assert_close(lm.logits(ids), logits, atol=1e-3, rtol=0)
        rows = logits[0, -len(reply) - 1 :][: len(out.token_ids)].log_softmax(1)
        top = torch.tensor([[x.logprob for x in entry.top_logprobs] for entry in out.logprobs])
        torch.testing.assert_close(top, rows.topk(5).values, atol=1e-3, rtol=0)
        assert lm.score(chat, out.token_ids) == pytest.approx(float(rows.amax(1).sum()), abs=1e-3)
    assert "Paris" in ours[0].text and ours[0].finish_reason == "stop"


@pytest.mark.long
def test_it_opens_in_transformers_after_a_lora_run(folder, tmp_path):
    rows = [{"prompt": f"What is {x} + 1?", "response": f"It is {x + 1}."} for x in range(8)]
    mercury_cli(
        *("train", "experiment=finetune", f"init_from={folder}", "lora.rank=4"),
        *(f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}", "data.max_length=64"),
        *("data.batch_size=1", "trainer.max_steps=2", "trainer.val_samples=0"),
        *("trainer.val_monte_carlo_error=9", f"run_dir={tmp_path / 'run'}"),
    )
    text, base = "What is 2 + 1? It is 3.", mercury.load(folder)
    tuned = assert_opens_in_transformers(tmp_path / "run/export", tmp_path / "theirs", text)
    assert not torch.allclose(tuned, base.logits(base.tokenizer.encode(text)), atol=0.01)


@pytest.mark.long
def test_compression_keeps_next_token_accuracy(folder, public_data):
    text = public_data / "wikitext2/wiki.test.raw"
    done = python(ROOT / "benchmarks/compression.py", folder, text, "--windows=3", timeout=600)
    kept = [float(line.split("(")[1].split("%")[0]) for line in done.stdout.splitlines()]
    assert len(kept) == 6 and min(kept) > 97, done.stdout + done.stderr  # 3 windows are noisy


@pytest.mark.parametrize(
    ("task", "file"),
    [
        ("gsm8k", "gsm8k/test.jsonl"),
        ("math", "math500/test.jsonl"),
        ("aime", "aime25/test.jsonl"),
        ("humaneval", "humaneval/HumanEval.jsonl.gz"),
        ("mbpp", "mbpp/sanitized-mbpp.json"),
        ("lcb", "livecodebench/sample.jsonl"),
    ],
)
def test_it_is_asked_and_graded_on_a_real_row(folder, public_data, tmp_path, task, file):
    if task in ("humaneval", "mbpp", "lcb") and not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    options = [f"task={task}", f"task.path={public_data / file}", "limit=1", "max_tokens=8"]
    results, (row,) = evaluate(tmp_path, f"checkpoint={folder}", *options)
    assert results["tokens"] == 8 and row["text"].strip() and row["correct"] is False
