"""llama.cpp's own benchmarks, on weights that its own converter has written.

`docs/speed.md` says how to build it.
"""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16", "int8": "q8_0"}


class Reply(NamedTuple):
    """What one reply cost."""

    tokens: int
    passes: int
    seconds: float  # with the prompt's, and without the loading of the model


class LlamaCpp:
    """One model in one precision.

    It runs with flash attention or without, whichever is faster. A float is in tokens per second.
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

    def reply(self, prompt: str, max_tokens: int, temperature: float, drafted: int) -> Reply:
        """Continue a rendered chat, with up to `drafted` tokens of prompt lookup in a pass."""
        log = _output_of(
            self._programs / "llama-lookup",
            *("-m", self._model, "-t", torch.get_num_threads(), "-fa", self._flash_attention),
            *("--no-escape", "-p", prompt, "-n", max_tokens - 1, "-c", 2048),
            *("--temp", temperature, "--seed", 0, "--spec-draft-n-max", drafted),
        )
        *_, encoded, decoded = re.findall(r"coded +(\d+) tokens in +([\d.]+) seconds", log)
        accepted = int(re.findall(r"n_accept += (\d+)", log)[-1])
        tokens = int(decoded[0])
        return Reply(tokens, tokens - accepted, float(encoded[1]) + float(decoded[1]))

    @functools.cached_property
    def _flash_attention(self) -> str:
        sizes = "-p", 0, "-n", 0, "-pg", "128,128", "-r", 2, "-o", "jsonl"
        speeds = {x: self._run("llama-bench", *sizes, "-fa", x)[0]["avg_ts"] for x in ("on", "off")}
        return max(speeds, key=speeds.__getitem__)

    def _best_of_bench(self, *sizes: object) -> float:
        rows = self._run("llama-bench", *sizes, "-fa", "on,off", "-r", 1, "-o", "jsonl")
        return max(row["avg_ts"] for row in rows)

    def _run(self, program: str, *options: object) -> list[dict[str, Any]]:
        common = "-m", self._model, "-t", torch.get_num_threads()
        lines = _output_of(self._programs / program, *common, *options).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]


def _output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + "\n" + done.stderr
