"""How memory and the time for a token grow during one reply of 10,240 tokens.

    python benchmarks/long_replies.py [PRESET]

Each row is for the 1,024 tokens up to it. Attention's share is the time inside its kernel.
"""

import sys
import time

import torch
from workload import preset, resident_bytes

from mercury.api.presets import untrained
from mercury.kernels import dispatch

STRETCH, LENGTH, PROMPT = 1024, 10_240, 128


def main() -> None:
    shape, _ = preset(sys.argv[1] if sys.argv[1:] else "smol", 49_152, PROMPT + LENGTH)
    lm, kernels = untrained(shape, torch.device("cpu"), torch.float32), dispatch.c_kernels()
    assert kernels is not None, "this needs the C kernels"
    options = lm.options(sampler="confidence", block_size=32, max_tokens=LENGTH, ignore_eos=True)
    engine = lm.engine(1)
    sequence = engine.submit(lm.request(list(range(PROMPT)), options))
    for done in range(STRETCH, LENGTH + 1, STRETCH):
        began, memory = time.perf_counter(), 0
        with kernels.library.profile() as seconds:
            while sequence.num_committed - PROMPT < done:
                cache = engine.cache.bytes_in_use
                engine.step()
                memory = max(memory, resident_bytes())
        spent = time.perf_counter() - began, seconds["attention"]
        whole, attention = (1000 * x / STRETCH for x in spent)
        print(
            f"{done:6} tokens: {whole:6.2f} ms each, {whole - attention:6.2f} without attention;"
            f" {memory / 1e6:5.0f} MB resident, {(memory - cache) / 1e6:5.0f} without the cache",
            flush=True,
        )


if __name__ == "__main__":
    main()
