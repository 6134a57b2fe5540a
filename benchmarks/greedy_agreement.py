"""Do `evaluate.py` and `sample.py` give transformers' greedy replies, in float32?

    python benchmarks/greedy_agreement.py gsm8k/test.jsonl spec_bench/question.jsonl

The first command answers GSM8K's first rows, and the second first turns that are spread evenly over
Spec-Bench (Xia et al., 2024). Where a reply differs, this prints by how much transformers preferred
its own token to the next best.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from workload import SMOL

from mercury.evaluation.tasks.base import Reader
from mercury.evaluation.tasks.maths import GSM8K

ROOT = Path(__file__).parent.parent


def rows_of(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(script: str, *options: object) -> None:
    began = time.perf_counter()
    command = [sys.executable, str(ROOT / script), *map(str, options)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print(f"{script} took {time.perf_counter() - began:.0f} s")


def compare(checkpoint: str, chats: list[Any], texts: list[str], max_tokens: int) -> None:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(checkpoint)
    began, equal, tokens = time.perf_counter(), 0, 0
    for number, (chat, text) in enumerate(zip(chats, texts, strict=True)):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        wanted = {"return_dict_in_generate": True, "output_logits": True}
        out = model.generate(**ids, max_new_tokens=max_tokens, do_sample=False, **wanted)
        reply = out.sequences[0, ids["input_ids"].shape[1] :]
        tokens += len(reply)
        starts = (
            tokenizer.decode(reply[: n + 1], skip_special_tokens=True) for n in range(len(reply))
        )
        if tokenizer.decode(reply, skip_special_tokens=True) == text:
            equal += 1
            continue
        differs = (
            n for n, start in enumerate(starts) if not text.startswith(start.rstrip("\ufffd"))
        )
        step = next(differs, len(reply) - 1)
        best, second = out.logits[step][0].topk(2).values.tolist()
        print(f"reply {number} differs at token {step}, where the margin is {best - second:.1e}")
    print(f"transformers took {time.perf_counter() - began:.0f} s for {tokens} tokens")
    print(f"{equal} of {len(texts)} replies are equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("spec_bench", type=Path)
    parser.add_argument("--checkpoint", default=SMOL)
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()
    checkpoint, count, max_tokens = arguments.checkpoint, arguments.rows, arguments.max_tokens
    common = f"checkpoint={checkpoint}", f"max_tokens={max_tokens}", "temperature=0", "device=cpu"
    with tempfile.TemporaryDirectory() as scratch:
        folder, task = Path(scratch), GSM8K(path=str(arguments.gsm8k))
        options = "task=gsm8k", f"task.path={task.path}", f"limit={count}", f"run_dir={folder}/run"
        run("evaluate.py", *common, *options)
        items, rows = task.items(), rows_of(folder / "run/samples.jsonl")
        prompt_of = task.prompter(items, Reader(True, len))
        chats: list[Any] = [prompt_of(items[row["id"]]) for row in rows]
        compare(checkpoint, chats, [row["text"] for row in rows], max_tokens)

        questions = rows_of(arguments.spec_bench)
        chosen = np.linspace(0, len(questions) - 1, count).astype(int)
        prompts = [questions[index]["turns"][0] for index in chosen]
        (folder / "in.jsonl").write_text("".join(json.dumps({"prompt": x}) + "\n" for x in prompts))
        run("sample.py", *common, f"prompts={folder}/in.jsonl", f"output={folder}/out.jsonl")
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        compare(
            checkpoint, chats, [row["text"] for row in rows_of(folder / "out.jsonl")], max_tokens
        )


if __name__ == "__main__":
    main()
