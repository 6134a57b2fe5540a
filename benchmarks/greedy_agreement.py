"""Do `evaluate.py` and `sample.py` give transformers' greedy replies, in float32?

    python benchmarks/greedy_agreement.py gsm8k/test.jsonl spec_bench/question.jsonl

The first command answers GSM8K's first rows, and the second first turns that are spread evenly over
Spec-Bench (Xia et al., 2024). Where a reply differs, this prints by how much transformers preferred
its own token to the next best.
"""

import argparse
import functools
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

from mercury.evaluation.tasks.base import ModelInfo
from mercury.evaluation.tasks.maths import GSM8K

ROOT = Path(__file__).parent.parent
BATCH = 5


def rows_of(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(script: str, *options: object) -> None:
    began = time.perf_counter()
    command = [sys.executable, str(ROOT / script), *map(str, options)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print(f"{script} took {time.perf_counter() - began:.0f} s")


def compare(checkpoint: str, chats: list[Any], texts: list[str], max_tokens: int) -> None:
    """transformers answers a few chats of similar lengths at a time."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    decode, equal = functools.partial(tokenizer.decode, skip_special_tokens=True), 0
    order = sorted(range(len(chats)), key=lambda number: len(str(chats[number])))
    for first in range(0, len(order), BATCH):
        numbers = order[first : first + BATCH]
        ids = tokenizer.apply_chat_template(
            [chats[n] for n in numbers],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        wanted = {"return_dict_in_generate": True, "output_logits": True}
        out = model.generate(**ids, max_new_tokens=max_tokens, do_sample=False, **wanted)
        for row, number in enumerate(numbers):
            reply, text = out.sequences[row, ids["input_ids"].shape[1] :], texts[number]
            if decode(reply) == text:
                equal += 1
                continue
            starts = (decode(reply[: n + 1]).rstrip("\ufffd") for n in range(len(reply)))
            step = next((n for n, start in enumerate(starts) if not text.startswith(start)), -1)
            best, second = out.logits[step][row].topk(2).values.tolist()
            print(f"reply {number} differs at token {step}, by a margin of {best - second:.1e}")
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
        prompt_of = task.prompter(items, ModelInfo(True, len))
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
