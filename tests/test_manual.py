"""The manual: its links hold, and its commands and programs run as written, at a small size."""

import contextlib
import csv
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from helpers import QUICK, ROOT, SMALL, byte_tokenizer, interpreter, mercury_cli, write_rows
from servers import babbler, eventually, serving

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# Other programs, and what other tests run: the benchmarks' parts, a cluster, and lm-eval.
NOT_RUN = r"make |pip |hf |tritonserver |mercury lm-eval"
NOT_RUN += r"|.*(benchmarks/|hydra/launcher|pytest |digits\.py)"
ONLY_COMPOSED = r".*(experiment=table_|trainer=|data experiment=owt)"
ANSWER = "It is 7."
TRAINING = ["trainer.val_rows=2", "trainer.val_samples=0", "data.batch_size=4", "device=cpu"]
SHRUNK = {
    "evaluate": ["limit=4", "device=cpu"],
    "tune": ["limit=4", "max_tokens=12", "device=cpu"],
    "calibrate": ["rounds=1", "replies=8", "max_tokens=8", "device=cpu"],
    "bench": ["batch_sizes=[1]", "lengths=[8]", "prompt_length=8", "device=cpu"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if not re.match(NOT_RUN, line)]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A file or a folder for each name that the manual uses. `runs/a` has learnt its one answer."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "gsm8k").mkdir()
    rows = [{"question": f"What is {n} less {n - 7}?", "answer": "#### 7"} for n in range(7, 47)]
    for name in "chat in test dev prompts prompts_and_answers gsm8k/train gsm8k/test".split():
        write_rows(folder / f"{name}.jsonl", rows)
    write_rows(folder / "question.jsonl", [{"category": "qa", "turns": ["What is 7?"]}])
    write_rows(folder / "saved.jsonl", [{"id": 0, "text": "7"}])
    asked = [{"instruction": row["question"], "input": "", "output": ANSWER} for row in rows]
    (folder / "instructions.json").write_text(json.dumps(asked, indent=4))
    for name in "text held_out_prompts shakespeare tinystories tinystories_val".split():
        (folder / f"{name}.txt").write_text("".join(f"the cat sat {n}.\n\n" for n in range(40)))
    for name in "countdown", "sudoku":
        (folder / name).mkdir()
    write_rows(folder / "countdown/test.jsonl", [{"input": "1,2,3", "output": "6"}])
    (folder / "sudoku/test.csv").write_text("Puzzle,Solution\n0310200404001043,4312213434211243\n")
    (folder / "table.csv").write_text("problem,solution\n1+1,2\n2+2,4\n")
    (folder / "own.csv").write_text("prompt,answer\n1+1,2\n")
    (folder / "schema.json").write_text('{"type": "boolean"}')
    shutil.copytree(ROOT / "examples", folder / "examples")

    learn = ["experiment=finetune", f"data.path={folder}/chat.jsonl", "trainer.max_steps=60"]
    mercury_cli("train", *learn, *SMALL, "optimizer.lr=0.02", f"run_dir={folder}/learnt")
    for name in ("runs/a/export", "runs/quickstart/export", "owner/name"):
        shutil.copytree(folder / "learnt/export", folder / name)
    for name in ("runs/m/export", "GSAI-ML/LLaDA-8B-Instruct"):
        babbler(64, whole_sequence=True, next_token_weight=0).save(folder / name)
    shape = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, num_attention_heads=2))
    smol = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
    for name in (*smol, "openai-community/gpt2-large"):
        llama.save_pretrained(folder / name)
        byte_tokenizer().save(folder / name)
    return folder


def shrunk(name, arguments, page):
    typed = dict(argument.partition("=")[::2] for argument in arguments)
    if name == "train":
        own = [
            *TRAINING,
            "trainer.max_steps=2",
            "max_tokens=16",
            *SMALL[:4] * ("init_from" not in typed),
        ]
        own += {
            "quickstart": QUICK[1:2],
            "sudoku": ["data.sudoku.count=40", "trainer.val_questions=2"],
            "countdown": ["data.countdown.count=40", "trainer.val_questions=2"],
            "rl": ["rl.group_size=2", "rl.questions=10", "trainer.val_questions=2"],
            "moe_tiny": ["model.layers=2"],
            "block_drafter": ["teacher.max_tokens=8"],
        }.get(typed["experiment"], [])
        return own + ["trainer.max_steps=60", "optimizer.lr=0.02"] * (page == "walkthrough")
    if "predictions" in typed or "--template" in typed:
        return []
    short = ["max_tokens=12"] * (
        name in ("evaluate", "sample") and typed.get("task") != "perplexity"
    )
    return SHRUNK.get(name, []) + short + SMALL[:4] * (name == "bench" and "model" in typed)


def killed_once(arguments, run_dir):
    command = [sys.executable, "-m", "mercury", "train", *arguments]
    with subprocess.Popen([*command, "trainer.checkpoint_every_n_steps=1"]) as process:
        eventually(Path(run_dir, "checkpoints/last.ckpt").exists, 120)
        process.kill()
    assert not Path(run_dir, "export").exists()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) or page == "api"])
def test_its_commands_run(page, stand_ins, tmp_path, monkeypatch, capsys):
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MERCURY_PLUGINS", "")
    server = None
    with contextlib.ExitStack() as servers:
        for line in commands(page):
            program, name, *arguments = shlex.split(line, comments=True)
            name = name.removesuffix(".py")
            if program == "export":
                monkeypatch.setenv(*name.split("="))
            elif program == "curl":
                route = name.removeprefix("http://127.0.0.1:8000")
                status, answer = server.call(route, arguments[1])
                assert status == 200 and answer["choices"][0]["finish_reason"]
            elif name == "chat":
                monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
                mercury_cli(name, *arguments, "max_tokens=8")
            elif name == "serve":
                server = servers.enter_context(serving(arguments[0], *arguments[1:], "port=0"))
                monkeypatch.setenv("MERCURY_BASE_URL", server.url)
            elif re.match(ONLY_COMPOSED, line):
                mercury_cli(name, *arguments, "--cfg", "job")
            else:
                arguments += shrunk(name, arguments, page)
                run_dir = next((x[8:] for x in arguments if x.startswith("run_dir=")), None)
                if name == "train" and run_dir:  # it is about to be made, in place of a stand-in
                    shutil.rmtree(run_dir, ignore_errors=True)
                if name == "train" and run_dir == "runs/mine":
                    killed_once(arguments, run_dir)
                if page == "extending":  # in a process apart, since plugins stay registered
                    subprocess.run(
                        [*interpreter(fresh=False), "-m", "mercury", name, *arguments], check=True
                    )
                else:
                    mercury_cli(name, *arguments)
        for program in blocks(page, "python") if page != "extending" else ():
            exec(program, {})

    if page == "walkthrough":
        assert "resuming runs/mine" in capsys.readouterr().err
        rows = list(csv.DictReader(Path("runs/report/table.csv").read_text().splitlines()))
        assert sum(bool(row["accuracy"]) for row in rows) == 4 and "speed-up" in rows[0]
        assert ANSWER in [row["gold"] for row in rows]
        assert list(Path("runs/report").glob("*.png"))
