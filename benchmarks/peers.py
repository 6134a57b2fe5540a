"""Mercury against llama.cpp, transformers and diffusers, on the same weights in the same run.

    python benchmarks/peers.py [--checkpoint HUB_ID] [--llama-cpp FOLDER] [--only PART]

The part `autoregressive` times a prompt of 128 tokens and the 128 greedy tokens after it, alone and
in a batch of 32, in each precision. llama.cpp takes part if its folder is given or is in LLAMA_CPP.
Our time includes the sampling and the scheduling, which its benchmarks leave out. The part
`diffusion` is the yardstick of `yardstick.py`.

The contenders take turns. A speed is the median of its turns, and a ratio is the median of the
turns' ratios. A limit is the longer of two times: that of reading the weights and the cache once
for each pass, and that of the arithmetic.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import limits
import numpy as np
import yardstick
from llama_cpp_peer import LlamaCpp
from workload import SMOL, load_in, machine

from mercury.api import LanguageModel
from mercury.api.footprint import footprint
from mercury.checkpoint.location import Location
from mercury.model.flops import flop_costs

PROMPT, LENGTH, BATCH = 128, 128, 32
_LLAMA_CPP_CACHE_BYTES = 2  # for each value, in its default float16


class Case(NamedTuple):
    name: str
    batch: int
    decodes: bool  # or else it reads the prompt


CASES = Case("decoding", 1, True), Case("prompt", 1, False), Case(f"batch {BATCH}", BATCH, True)


def ours(lm: LanguageModel, case: Case) -> float:
    """Tokens per second. The pass that reads the prompts is timed apart from those after it."""
    length = LENGTH + 1 if case.decodes else 1
    options = lm.options(
        sampler="autoregressive", temperature=0, max_tokens=length, ignore_eos=True
    )
    engine = lm.engine(case.batch)
    for prompt in np.random.randint(lm.config.model.vocab_size, size=(case.batch, PROMPT)).tolist():
        engine.submit(lm.request(prompt, options))
    began = time.perf_counter()
    assert len(engine.step()) == case.batch
    if not case.decodes:
        return PROMPT / (time.perf_counter() - began)
    began, tokens = time.perf_counter(), 0
    while replies := engine.step():
        tokens += len(replies)
    return tokens / (time.perf_counter() - began)


def theirs(peer: LlamaCpp, case: Case) -> Callable[[], float]:
    if not case.decodes:
        return functools.partial(peer.prompt, PROMPT)
    if case.batch == 1:
        return functools.partial(peer.decoding, PROMPT, LENGTH)
    return functools.partial(peer.batched, case.batch, PROMPT, LENGTH)


def limit(
    lm: LanguageModel, case: Case, cache_bytes: int, bandwidth: float, peak: float
) -> tuple[float, str]:
    """The most tokens per second that the processor allows, and what sets it."""
    config, costs = lm.config.model, flop_costs(lm.config.model)
    weights = footprint(config, lm.model.dtype, "full", 1).weight_bytes
    if case.decodes:
        tokens, keys = case.batch, case.batch * (PROMPT + LENGTH // 2)
        flops = costs.total(tokens, {None: keys}, tokens)
    else:
        tokens, keys, flops = PROMPT, PROMPT, costs.total(PROMPT, {None: PROMPT**2 // 2}, 1)
    cache = keys * 2 * config.layers * config.kv_heads * config.head_width * cache_bytes
    seconds, cause = max(((weights + cache) / bandwidth, "memory"), (flops / peak, "arithmetic"))
    return tokens / seconds, cause


def compare(lm: LanguageModel, peer: LlamaCpp | None, precision: str, turns: int) -> None:
    ours(lm, CASES[0])  # to build the kernels and to record the passes
    for case in CASES:
        contenders: dict[str, Callable[[], float]] = {"Mercury": functools.partial(ours, lm, case)}
        if peer is not None:
            contenders["llama.cpp"] = theirs(peer, case)
        speeds = defaultdict(list)
        for _ in range(turns if case.batch == 1 else -(-turns // 3)):
            for name, contender in contenders.items():
                speeds[name].append(contender())
        machine_limits = limits.bytes_per_second(), limits.flops_per_second(precision)
        cells = []
        for name, found in speeds.items():
            cache_bytes = lm.model.dtype.itemsize if name == "Mercury" else _LLAMA_CPP_CACHE_BYTES
            most, cause = limit(lm, case, cache_bytes, *machine_limits)
            speed, spread = statistics.median(found), f"({min(found):.0f} to {max(found):.0f})"
            cells.append(f"{name} {speed:6.1f} {spread:14} {speed / most:4.0%} of {cause:10}")
        if peer is not None:
            cells.append(f"{np.median(np.divide(speeds['Mercury'], speeds['llama.cpp'])):.2f}x")
        bandwidth, peak = (figure / 1e9 for figure in machine_limits)
        cells.append(f"[{bandwidth:.0f} GB/s, {peak:.0f} GFLOP/s]")
        print(f"{precision:9}{case.name:9}", *cells, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default=SMOL)
    parser.add_argument("--llama-cpp", type=Path, default=os.environ.get("LLAMA_CPP"))
    parser.add_argument("--only", choices=["autoregressive", "diffusion"])
    precisions = list(limits.WEIGHT_DTYPES)
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--turns", type=int, default=7, help="a third as many for the long cases")
    arguments = parser.parse_args()
    print(f"{arguments.checkpoint} on {machine()}, in tokens per second")
    if arguments.llama_cpp is None:
        print("llama.cpp is left out, since neither --llama-cpp nor LLAMA_CPP names its folder")
    for precision in arguments.precisions if arguments.only != "diffusion" else ():
        lm, peer = load_in(arguments.checkpoint, precision), None
        with tempfile.TemporaryDirectory() as scratch:
            if arguments.llama_cpp is not None:
                folder = Location(arguments.checkpoint).weight_files()[0].parent
                peer = LlamaCpp(arguments.llama_cpp, folder, precision, Path(scratch))
            compare(lm, peer, precision, arguments.turns)
    if arguments.only != "autoregressive":
        yardstick.compare(arguments.checkpoint, -(-arguments.turns // 3))


if __name__ == "__main__":
    main()
