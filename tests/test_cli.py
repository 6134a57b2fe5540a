"""The commands, as a user types them."""

import os
import pty
import re
import subprocess

import pytest
import yaml
from helpers import (
    OPENING_LINE,
    QUICK,
    ROOT,
    interpreter,
    load_rows,
    mercury_cli,
    python,
    refusal,
    write_rows,
)

import mercury
from mercury.api import LanguageModel
from mercury.cli.commands import COMMANDS
from mercury.cli.launch import launch
from mercury.errors import MercuryError
from mercury.schema import flatten

AWKWARD = [
    "Hello, world",
    "it's",
    "你好",
    "def f(x):",
    "null",
    "${x^2}$",
    "${oc.env:HOME}",
    "-m",
    "a=b",
    "",
]


@pytest.mark.parametrize("text", AWKWARD)
def test_a_prompt_reaches_the_model_as_typed(export, text, monkeypatch, capsys):
    seen, real = [], LanguageModel.request
    monkeypatch.setattr(LanguageModel, "request", lambda lm, p, o: seen.append(p) or real(lm, p, o))
    for form in (["--prompt", text], [f"--prompt={text}"], [f"prompt={text}"]):
        mercury_cli("sample", f"checkpoint={export}", *form, "seed=3")
    assert seen == [text] * 3
    assert capsys.readouterr().out == 3 * (mercury.load(export).generate(text, seed=3).text + "\n")


def test_a_file_of_prompts_keeps_its_order_and_its_columns(export, tmp_path):
    chat = [{"role": "user", "content": "Ava"}]
    rows = [{"prompt": "Ava has 12 pens.", "tag": 1}, {"messages": chat}, {"prompt": [4, 5]}]
    source, output = write_rows(tmp_path / "in (1), ü.jsonl", rows), tmp_path / "new/2024"
    mercury_cli(
        "sample",
        f"checkpoint={export}",
        f"prompts={source}",
        f"output={output}",
        "seed=1",
        "--stop",
        "=",
    )
    wanted = mercury.load(export).generate(["Ava has 12 pens.", chat, [4, 5]], seed=1, stop="=")
    assert load_rows(output) == [
        {**row, **vars(out)} for row, out in zip(rows, wanted, strict=True)
    ]


def test_a_bad_row_leaves_the_old_output_alone(export, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}, {"prompt": "1" * 2000}])
    output = write_rows(tmp_path / "out.jsonl", [{"old": 1}])
    message = refusal("sample", f"checkpoint={export}", f"prompts={source}", f"output={output}")
    assert "in.jsonl:2: the prompt is too long" in message and load_rows(output) == [{"old": 1}]


def test_a_terminal_shows_the_draft_and_a_pipe_gets_plain_text(export):
    command = [ROOT / "sample.py", f"checkpoint={export}", "--prompt", "Ava", "temperature=0"]
    text = mercury.load(export).generate("Ava", temperature=0).text
    piped = python(*command, fresh=False)
    assert (piped.stdout, piped.stderr) == (text + "\n", OPENING_LINE)

    reader, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "PYTHONUTF8": "1"}
    subprocess.run(
        [*interpreter(fresh=False), *command],
        stdout=terminal,
        env=environment,
        check=True,
        timeout=120,
    )
    screen = os.read(reader, 1 << 16).decode()
    os.close(reader), os.close(terminal)
    assert "░" in screen and "\x1b[" in screen and screen.replace("\r", "").endswith(text + "\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train experiment=pretrain_tiny data.path=absent.txt", "no such file: absent.txt"),
        ("train experiment=pretrain_tiny", "data.path is required"),
        (
            "train experiment=quikstart",
            "unknown experiment 'quikstart'; did you mean 'quickstart'?",
        ),
        ("train experimnt=quickstart", "did you mean 'experiment'?"),
        ("train QUICK trainer.max_step=3", "did you mean 'trainer.max_steps'?"),
        ("train QUICK max_steps=3", "did you mean 'trainer.max_steps'?"),
        ("train QUICK tranier.max_steps=3", "did you mean 'trainer.max_steps'?"),
        ("train QUICK +model.layer=3", "did you mean 'model.layers'?"),
        ("train QUICK optimiser=adamw", "did you mean 'optimizer'?"),
        ("train QUICK trainer.max_steps=0", "trainer.max_steps must be at least 1, got 0"),
        ("train QUICK optimizer.lr=fast", "optimizer.lr must be a finite number"),
        ("train QUICK model.kv_heads=3", "must be a multiple of model.kv_heads"),
        ("train QUICK noise=uniform sampler=confidence", "uniform noise has no mask"),
        ("train QUICK noise=gaussian", "unknown noise 'gaussian'"),
        ("train QUICK data.max_length=8", "every row is longer than data.max_length=8"),
        ("train QUICK trainer.accumulate_grad_batches=3", "must be a multiple"),
        ("train QUICK init_from=absent", "cannot load a model from absent"),
        ("train QUICK device=cuda:99", "not available"),
        ("train QUICK seed=1,2", "sweep with -m"),
        ("train quickstart", "name=value"),
        ("sample --prompt a", "checkpoint is required"),
        ("sample MODEL", "--prompt"),
        ("sample MODEL --prompt", "--prompt needs text"),
        ("sample MODEL --promt a", "did you mean '--prompt'?"),
        ("sample MODEL --prompt a --temperature 1", "write temperature=VALUE"),
        ("sample MODEL --prompt two words", "'words'"),
        ("sample MODEL --prompt a refinment_steps=2", "did you mean 'refinement_steps'?"),
        ("sample MODEL --prompt a temperature=-1", "temperature must be at least 0"),
        ("sample MODEL --prompt a dtype=float8", "unknown dtype"),
        ("sample MODEL --prompt a seed=${nothing}", "nothing"),
        ("sample MODEL --prompt " + "1" * 2000, "the prompt is too long: 2003 tokens"),
        ("sample MODEL prompts=absent.jsonl", "no such file"),
        ("sample MODEL prompts=a.jsonl output=a.jsonl", "would overwrite"),
        ("sample checkpoint=absent --prompt a", "no such folder"),
        ("evaluate task=gsm8k", "give either checkpoint"),
        ("evaluate MODEL task=gsm8", "did you mean 'gsm8k'?"),
        ("evaluate MODEL task=gsm8k", "give a file as task.path"),
        ("evaluate MODEL task=gsm8k task.path=absent.jsonl", "no such file"),
        ("evaluate MODEL task=gsm8k task.seed=1", "unknown option 'task.seed'"),
        ("evaluate MODEL task=perplexity temperature=1", "temperature has no effect"),
        ("evaluate MODEL task.path=a.jsonl", "needs its task"),
        ("evaluate MODEL experiment=quickstart", "is for mercury train"),
        ("evaluate MODEL task=custom", "task=custom needs task.path"),
        ("evaluate MODEL task.k=2", "pass@2 needs task.samples"),
        ("evaluate MODEL task=lcb task.end_date=May", "task.end_date must be a date"),
        ("evaluate MODEL task=needle task.lengths=[5000] limit=1", "no prompt of the task fits"),
        ("evaluate MODEL limit=0", "limit must be at least 1"),
        ("evaluate -m MODEL top_p=2,3", "top_p must be in"),
        ("evaluate -m MODEL tempratur=0,1", "did you mean 'temperature'?"),
        ("train QUICK balance.loss_weight=1", "a model that has no experts"),
        ("train QUICK model.moe.experts=4 balance.bias_rate=1", "router=softmax"),
        ("sample MODEL --prompt a kv_cache=int8", "did you mean 'int4'?"),
        ("sample MODEL --prompt a quantize=fp4", "did you mean 'fp8'?"),
        ("sample MODEL --prompt a kv_budget=1kB", "raise it or lower max_tokens"),
        ("evaluate MODEL task=perplexity kv_cache=int4", "kv_cache has no effect"),
        ("info", "model= one of base, large"),
        ("info bse", "did you mean 'base'?"),
        ("info base memory=big", "memory must be a size"),
        ("info MODEL length=5000", "exceeds the context"),
        ("info MODEL model=base", "has its own shape"),
        ("export MODEL", "output is required"),
        ("report absent", "no results.json in absent"),
        ("trian", "did you mean 'train'?"),
    ],
    ids=lambda value: value[:50],
)
def test_bad_input_gets_one_line(export, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    arguments = arguments.replace("QUICK", " ".join(QUICK)).replace("MODEL", f"checkpoint={export}")
    assert message in refusal(*arguments.split())


def test_the_line_is_all_that_a_process_prints(tmp_path):
    done = python(ROOT / "train.py", "data.path=absent.txt", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (
        1,
        "",
        "error: no such file: absent.txt\n",
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_examples_without_loading_torch_or_hydra(command):
    script = ROOT / f"{command}.py"
    start = [script] if script.exists() else ["-m", "mercury", command]
    done = python("-X", "importtime", *start, "--help")
    assert done.returncode == 0 and f"  mercury {command} " in done.stdout
    assert not re.search("torch|hydra|pydantic", done.stderr)


@pytest.mark.parametrize("command", [["train", "model=moe_tiny"], ["evaluate", "task=lcb"]])
def test_help_lists_the_options_that_hydra_composes(command, capsys):
    mercury_cli(*command, "--cfg", "job")
    composed = flatten(yaml.safe_load(capsys.readouterr().out))
    mercury_cli(*command, "--help")
    listed = dict(re.findall(r"^  ([\w.]+)=(\[.*?\]|\S+)", capsys.readouterr().out, re.M))
    for name, value in composed.items():
        assert name.endswith(".name") or yaml.safe_load(listed[name]) == value, name


def test_a_sweep_names_each_job_that_failed(tmp_path, capsys):
    def fail(job):
        raise MercuryError(f"seed {job.values['seed']} diverged")

    with pytest.raises(MercuryError, match="seed 1 diverged"):
        launch("train", ["-m", "seed=1,2", f"run_dir={tmp_path}"], fail)
    assert "job seed=2 failed: seed 2 diverged" in capsys.readouterr().err
