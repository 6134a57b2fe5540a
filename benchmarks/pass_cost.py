"""What a pass costs by its count of rows, and where the time goes.

    python benchmarks/pass_cost.py [--checkpoint HUB_ID] [--precision int8]

The rows are a block of one sequence after a prompt of 128 tokens, and each gets its logits and a
greedy token. One row is a pass of autoregressive decoding. The time is that of a whole step of the
engine. The sizes take turns, and each figure is the median of its steps.
"""

import argparse
import dataclasses
import statistics
import time
from collections import defaultdict

import limits
from workload import SMOL, load_in, machine

from mercury.api import LanguageModel
from mercury.api.presets import default_diffusion
from mercury.kernels import dispatch

PROMPT, ROWS = 128, (1, 2, 4, 8, 16, 32)


def timed_passes(lm: LanguageModel, rows: int) -> list[dict[str, float]]:
    """The seconds of each part, in passes that feed and predict exactly `rows` tokens."""
    kernels, engine = dispatch.c_kernels(), lm.engine(1)
    assert kernels is not None, "this needs the C kernels"
    block = {"sampler": "confidence", "block_size": rows, "refinement_steps": 100}
    chosen = block if rows > 1 else {"sampler": "autoregressive"}
    sequence = engine.submit(
        lm.request([1] * PROMPT, lm.options(temperature=0, ignore_eos=True, **chosen))
    )
    engine.step()
    found = []
    for _ in range(5):
        if rows > 1:  # the last pass unmasked one token, and this one is to predict it again
            sequence.num_committed = PROMPT
            sequence.is_masked[PROMPT:] = True
        before = sequence.work
        with kernels.library.profile() as seconds:
            began = time.perf_counter()
            engine.step()
            whole = time.perf_counter() - began
        assert sequence.work.tokens - before.tokens == rows
        assert sequence.work.predictions - before.predictions == rows
        products, attention, in_c = seconds["product"], seconds["attention"], sum(seconds.values())
        parts = {
            "products": products,
            "attention": attention,
            "other kernels": in_c - products - attention,
        }
        found.append({"pass": whole, **parts, "Python": whole - in_c})
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default=SMOL)
    parser.add_argument("--precision", choices=list(limits.WEIGHT_DTYPES), default="int8")
    parser.add_argument("--turns", type=int, default=20)
    arguments = parser.parse_args()
    lm = load_in(arguments.checkpoint, arguments.precision)
    lm.config = dataclasses.replace(lm.config, diffusion=default_diffusion(lm.config.model))
    passes: dict[int, list[dict[str, float]]] = defaultdict(list)
    for _ in range(arguments.turns):
        for rows in ROWS:
            passes[rows] += timed_passes(lm, rows)
    print(f"{arguments.checkpoint} in {arguments.precision} on {machine()}, in milliseconds")
    one_row = statistics.median(one["pass"] for one in passes[1])
    for rows, found in passes.items():
        medians = {part: statistics.median(one[part] for one in found) for part in found[0]}
        cells = (f"{part} {1000 * seconds:5.2f}" for part, seconds in medians.items())
        print(f"{rows:2} rows: {medians['pass'] / one_row:.2f}x", *cells, sep="   ")


if __name__ == "__main__":
    main()
