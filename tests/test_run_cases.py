"""Commands that are interrupted, misdirected or given too much say so, and lose nothing."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    QUICK,
    ROOT,
    AfterStep,
    byte_tokenizer,
    diffusion_config,
    evaluate,
    language_model,
    load_rows,
    logged,
    mercury_cli,
    python,
    random_model,
    reciting,
    refusal,
    state_of,
    write_rows,
)
from servers import eventually

import mercury
from mercury import MercuryError
from mercury.api import LanguageModel
from mercury.atomic import replacing
from mercury.data.corpus import load_corpus
from mercury.data.packing import Packer
from mercury.data.source import DataConfig, Source
from mercury.evaluation.tasks.base import ModelInfo
from mercury.evaluation.tasks.needle import Needle
from mercury.logs import log_to_stderr
from mercury.text.bpe import train_bpe

NO_PROCESS = 2**22 + 1  # Linux gives no process a higher number.


def chinese_texts(num_characters):
    rng = random.Random(0)
    characters = [chr(0x4E00 + 7 * n) for n in range(num_characters)] + ["é", "🙂", " the"]
    return ["".join(rng.choices(characters, k=40)) for _ in range(200)]


def test_a_trained_bpe_keeps_characters_whole_or_says_that_it_cannot(capsys):
    log_to_stderr()
    texts = chinese_texts(300)

    def splits_characters(size):
        tokenizer = train_bpe(texts, size)
        ids = [token for text in texts for token in tokenizer.encode(text)]
        assert tokenizer.decode(ids) == "".join(texts) and len(tokenizer) <= size
        return any("\ufffd" in tokenizer.spelling(token) for token in set(ids))

    assert splits_characters(400)
    advised = int(capsys.readouterr().err.partition("data.vocab_size=")[2].split()[0])
    assert not splits_characters(advised) and not capsys.readouterr().err


def test_a_draft_shows_half_a_character_as_undecided():
    tokenizer = byte_tokenizer()
    size = len(tokenizer) + 1
    model = reciting([*tokenizer.encode("北京é"), tokenizer.end_id], size)
    lm = language_model(model, diffusion_config(size, block_size=9), tokenizer.end_ids, tokenizer)
    updates = list(lm.stream([1], sampler="euler", refinement_steps=9, seed=0))
    assert updates[-1].text == "北京é" and not any("\ufffd" in x.draft for x in updates)


def test_an_export_without_its_template_is_refused(export, tmp_path):
    copy = shutil.copytree(export, tmp_path / "copy")
    for damage in (lambda path: path.write_text(""), Path.unlink):
        damage(copy / "chat_template.jinja")
        with pytest.raises(MercuryError, match=r"chat_template\.jinja is missing or empty"):
            mercury.load(copy)
    assert mercury.load(copy, chat=False).generate("a", max_tokens=2, ignore_eos=True).token_ids


def test_a_glob_sweeps_over_its_matches_and_no_sweep_is_empty(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b, c"):
        shutil.copytree(export, f"runs/{name}/export")
    small = ["limit=1", "max_tokens=2", "run_dir=e"]
    mercury_cli("evaluate", "-m", "checkpoint=glob(runs/*/export)", *small)
    found = [
        json.loads(x.read_text())["settings"]["checkpoint"] for x in Path().glob("e/*/results.json")
    ]
    assert sorted(found) == ["runs/a/export", "runs/b, c/export"]
    assert "matches nothing" in refusal("evaluate", "-m", "checkpoint=glob(none/*)")
    assert "add -m" in refusal("evaluate", "checkpoint=glob(runs/*/export)")
    for sweep in ("seed=range(3,3)", "task=glob(none*)", "sampler=glob(*)"):
        assert "sweeps over no values" in refusal("evaluate", "-m", sweep)


def test_a_folder_of_results_is_known_by_its_content(export, tmp_path):
    def grade(*texts):
        path = write_rows(tmp_path / "p.jsonl", [{"id": n, "text": x} for n, x in enumerate(texts)])
        return [f"predictions={path}", f"run_dir={tmp_path}/graded"]

    mercury_cli("evaluate", *grade("1"))
    mercury_cli("evaluate", *grade("1", "2"))
    for others in (("1", "3"), ("1",)):
        assert "other predictions" in refusal("evaluate", *grade(*others))
    assert len(load_rows(tmp_path / "graded/samples.jsonl")) == 2

    small = "limit=1", "max_tokens=2"
    _, rows = evaluate(tmp_path / "e", f"checkpoint={export}", *small)
    for spelling in (f"{export}/", os.path.relpath(export)):
        assert evaluate(tmp_path / "e", f"checkpoint={spelling}", *small)[1] == rows


def test_a_run_that_ends_worse_than_guessing_says_so_and_names_each_rate(train, capsys):
    run = [*QUICK, "trainer.max_steps=8", "trainer.val_samples=0", "optimizer.warmup_steps=0"]
    run += ["optimizer.decay_share=0", "optimizer.muon_lr=0.02"]
    for rate, warns in ((10, True), (0.003, False)):
        run_dir = train(str(rate), *run, f"optimizer.lr={rate}")
        assert ("worse than guessing" in capsys.readouterr().err) == warns
        assert (logged(run_dir, "train/lr"), logged(run_dir, "train/muon_lr")) == (
            {8: rate},
            {8: 0.02},
        )


def test_dropout_changes_training_and_a_run_with_it_resumes_exactly(train):
    run = [*QUICK, "trainer.max_steps=4", "trainer.val_samples=0", "trainer.val_rows=0"]
    run += ["trainer.checkpoint_every_n_steps=2", "trainer.accumulate_grad_batches=2"]

    def stop(trainer, module):
        if trainer.global_step == 3:
            raise MercuryError("stopped")

    with pytest.raises(SystemExit, match="stopped"):
        train("cut", *run, "dropout=0.3", callback=AfterStep(stop))
    resumed = state_of(train("cut", *run, "dropout=0.3", "trainer.gradient_checkpointing=true"))
    whole, plain = (state_of(train(str(p), *run, f"dropout={p}")) for p in (0.3, 0))
    torch.testing.assert_close(resumed, whole)
    assert not whole["model.embedding"].allclose(plain["model.embedding"], atol=1e-4)


def test_the_next_writer_cleans_up_after_a_killed_one(tmp_path):
    (tmp_path / f".out.{NO_PROCESS}.partial").mkdir()
    (tmp_path / f".out.{NO_PROCESS}.old").mkdir()
    (tmp_path / f".out.{NO_PROCESS}.old/notes.txt").write_text("mine")
    living = tmp_path / f".out.{os.getppid()}.partial"
    living.touch()
    with replacing(tmp_path / "out") as scratch:
        scratch.mkdir()
    assert sorted(tmp_path.rglob("*")) == [living, tmp_path / "out", tmp_path / "out/notes.txt"]


def test_sample_resumes_after_an_interruption(export, tmp_path, monkeypatch):
    prompts = write_rows(tmp_path / "in.jsonl", [{"prompt": f"北京 {n}\u2028"} for n in range(6)])
    command = [f"checkpoint={export}", f"prompts={prompts}", "max_tokens=3", "batch_size=1"]
    asked, real = [], LanguageModel.run

    def interrupted(lm, requests, batch_size):
        asked.append(len(requests))
        for count, generation in enumerate(real(lm, requests, batch_size)):
            if count == 4:
                raise KeyboardInterrupt
            yield generation

    mercury_cli("sample", *command, "seed=1", f"output={tmp_path}/whole.jsonl")
    monkeypatch.setattr(LanguageModel, "run", interrupted)
    for seed in (2, 1):  # Rows that were made under other settings are not kept.
        with pytest.raises(SystemExit, match="130"):
            mercury_cli("sample", *command, f"seed={seed}", f"output={tmp_path}/out.jsonl")
    with (tmp_path / "out.jsonl.unfinished").open("a") as file:
        file.write('{"half a ro')
    mercury_cli("sample", *command, "seed=1", f"output={tmp_path}/out.jsonl")
    text = (tmp_path / "out.jsonl").read_text(encoding="utf-8")
    assert text == (tmp_path / "whole.jsonl").read_text(encoding="utf-8") and asked == [6, 6, 2]
    assert "北京" in text and len(text.splitlines()) == 6 and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("limit", [100, 3000, 10_000])
def test_a_full_disk_in_an_export_is_one_line(export, tmp_path, limit):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    lm = language_model(
        random_model(300, layers=1, width=2, mlp_width=2, head_width=2),
        diffusion_config(300),
        tokenizer=mercury.load(export).tokenizer,
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            lm.save(tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".arrow", ".json", ".jsonl"])
def test_a_truncated_cache_is_made_again(tmp_path, suffix):
    path = write_rows(tmp_path / "a.jsonl", [{"text": f"北京 {n}"} for n in range(60)])

    def read():
        source = Source(DataConfig(str(path), validation_share=0.2, cache_dir=str(tmp_path)))
        corpus = load_corpus(source, "train", Packer(byte_tokenizer(), 16, False))
        return corpus.tokens, source.held_out().read_text(encoding="utf-8")

    wanted = read()
    (cached,) = tmp_path.glob(f"mercury/*{suffix}")
    os.truncate(cached, cached.stat().st_size // 2)
    assert read() == wanted and "北京" in wanted[1]


def test_a_huge_prompt_is_refused_after_tokenising_a_little(export, monkeypatch):
    lm, lengths = mercury.load(export), []
    encode = lm.tokenizer._encode
    monkeypatch.setattr(
        lm.tokenizer, "_encode", lambda x, **y: lengths.append(len(x)) or encode(x, **y)
    )
    for prompt in ("word " * 3_000_000, [{"role": "user", "content": " Mia" * 10**6}]):
        with pytest.raises(MercuryError, match="the prompt is too long"):
            lm.generate(prompt)
    assert sum(lengths) < 50_000

    def count(prompt):
        lengths.append(len(prompt))
        return len(prompt)

    task = Needle(lengths=(131_072,), count=1)
    with pytest.raises(MercuryError, match="starts at 131072, and the model has a context of 1024"):
        task.prompter(task.items(), ModelInfo(True, count, 1024))
    task = Needle(lengths=(512, 131_072), count=1, depths=(0,))
    prompts = list(
        map(task.prompter(task.items(), ModelInfo(True, count, 1024)), task.items().values())
    )
    assert len(prompts[0]) < 512 and len(prompts[1]) > 1024 and max(lengths) < 50_000


@pytest.mark.slow
def test_wandb_without_a_login_is_one_line(tmp_path):
    pytest.importorskip("wandb")
    environment = {k: v for k, v in os.environ.items() if k not in ("WANDB_MODE", "WANDB_API_KEY")}
    command = [ROOT / "train.py", *QUICK, "logger=wandb", f"run_dir={tmp_path}/a"]
    environment |= {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc")}
    done = python(*command, env=environment, stdin=subprocess.DEVNULL, fresh=False)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "wandb login" in done.stderr


@pytest.mark.slow
def test_workers_that_tokenise_end_with_their_parent(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing, time
from mercury.data import tokenising
from mercury.data.examples import Ids
from mercury.data.packing import Packer

if __name__ == "__main__":
    chunks = [[Ids((1, 2), None)]] * 99
    documents = tokenising._tokenise_in_workers(chunks, Packer(None, 8, False), 1)
    next(documents)
    print(multiprocessing.active_children()[0].pid, flush=True)
    time.sleep(60)
""")
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE
    ) as parent:
        stat = Path(f"/proc/{int(parent.stdout.readline())}/stat")
        assert stat.exists()
        parent.send_signal(signal.SIGTERM)
    eventually(lambda: not stat.exists() or stat.read_text().split()[2] == "Z", 10)
