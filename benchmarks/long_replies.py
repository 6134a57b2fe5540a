"""How memory and the time for a token grow during one reply of 10,240 tokens.

    python benchmarks/long_replies.py [PRESET]

Each row is for the 1,024 tokens up to it. Attention's share is the time inside its kernel.
"""

import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from workload import preset

from mercury.api.presets import untrained
from mercury.kernels import native

STRETCH, LENGTH, PROMPT = 1024, 10_240, 128


def resident() -> int:
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    shape, _ = preset(sys.argv[1] if sys.argv[1:] else "smol", 49_152, PROMPT + LENGTH)
    lm, real, spent = (
        untrained(shape, torch.device("cpu"), torch.float32),
        native.paged_attention,
        [0.0],
    )

    def timed(paging: Any) -> Any:
        def attend(*arguments: Any) -> torch.Tensor:
            began, out = time.perf_counter(), real(paging)(*arguments)
            spent[0] += time.perf_counter() - began
            return out

        return attend

    native.paged_attention = timed
    options = lm.options(sampler="confidence", block_size=32, max_tokens=LENGTH, ignore_eos=True)
    engine = lm.engine(1)
    reply = engine.submit(lm.request(list(range(PROMPT)), options))
    for done in range(STRETCH, LENGTH + 1, STRETCH):
        began, spent[0], memory = time.perf_counter(), 0.0, 0
        while reply.settled - PROMPT < done:
            cache = engine.cache.bytes_in_use
            engine.step()
            memory = max(memory, resident())
        whole, attention = (1000 * x / STRETCH for x in (time.perf_counter() - began, spent[0]))
        print(
            f"{done:6} tokens: {whole:6.2f} ms each, {whole - attention:6.2f} without attention;"
            f" {memory / 1e6:5.0f} MB resident, {(memory - cache) / 1e6:5.0f} without the cache",
            flush=True,
        )


if __name__ == "__main__":
    main()
