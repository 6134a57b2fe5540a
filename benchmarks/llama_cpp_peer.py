"""llama.cpp's own benchmarks, on weights that its own converter has written.

`docs/speed.md` says how to build it.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16", "int8": "q8_0"}


class LlamaCpp:
    """One model in one precision.

    Each method returns tokens per second, with flash attention or without, whichever is faster.
    """

    def __init__(self, source: Path, checkpoint: Path, precision: str, scratch: Path) -> None:
        self._programs, self._model = source / "build/bin", scratch / f"{precision}.gguf"
        options = "--outtype", GGUF_TYPES[precision], "--outfile", self._model
        _output_of(sys.executable, source / "convert_hf_to_gguf.py", checkpoint, *options)

    def prompt(self, length: int) -> float:
        return self._best_of_bench("-p", length, "-n", 0)

    def decoding(self, prompt: int, length: int) -> float:
        return self._best_of_bench("-p", 0, "-d", prompt, "-n", length)

    def batched(self, batch: int, prompt: int, length: int) -> float:
        sizes = "-c", batch * (prompt + length), "-npp", prompt, "-ntg", length, "-npl", batch
        command = "llama-batched-bench", *sizes, "--output-format", "jsonl", "-fa"
        return max(self._run(*command, choice)[0]["speed_tg"] for choice in ("on", "off"))

    def _best_of_bench(self, *sizes: object) -> float:
        rows = self._run("llama-bench", *sizes, "-fa", "on,off", "-r", 1, "-o", "jsonl")
        return max(row["avg_ts"] for row in rows)

    def _run(self, program: str, *options: object) -> list[dict[str, Any]]:
        common = "-m", self._model, "-t", torch.get_num_threads()
        lines = _output_of(self._programs / program, *common, *options).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]


def _output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout
