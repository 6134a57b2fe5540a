"""Peak resident memory in loading a checkpoint and in decoding with it. Linux only.

    python benchmarks/load_memory.py [--checkpoint HUB_ID] [--precision int8]

The interpreter's share is what the process holds with its libraries imported, the tokenizer read
and the kernels loaded. The rest, less the KV cache, is set against the stored weights.
"""

import argparse
from pathlib import Path
from unittest import mock

import limits
import numpy as np
import torch
from workload import SMOL, load_in, resident_bytes

import mercury
from mercury.kernels import dispatch
from mercury.text.tokenizer import Tokenizer

# The batch, and the tokens of each prompt and of each reply.
JOBS = (1, 128, 128), (1, 2000, 16), (32, 128, 128)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default=SMOL)
    parser.add_argument("--precision", choices=list(limits.WEIGHT_DTYPES), default="int8")
    arguments = parser.parse_args()
    tokenizer = mercury.load(arguments.checkpoint, device=torch.device("meta")).tokenizer
    dispatch.c_kernels()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    interpreter = resident_bytes()
    with mock.patch.object(Tokenizer, "load", return_value=tokenizer):  # or there would be two
        lm = load_in(arguments.checkpoint, arguments.precision)
    weights = sum(tensor.nbytes for tensor in lm.model.state_dict().values())
    print(f"interpreter {interpreter / 1e6:.0f} MB, weights {weights / 1e6:.0f} MB")

    def report(job: str, cache: int) -> None:
        rest = resident_bytes("VmHWM") - interpreter - cache
        print(f"{job:32}cache {cache / 1e6:4.0f} MB, the rest {rest / weights:.2f}x the weights")

    report("loading", 0)
    cache = 0
    for batch, prompt, length in JOBS:
        engine, options = lm.engine(batch), lm.options(max_tokens=length, ignore_eos=True)
        for ids in np.random.randint(lm.config.model.vocab_size, size=(batch, prompt)).tolist():
            engine.submit(lm.request(ids, options))
        for _ in engine.drain():
            cache = max(cache, engine.cache.bytes_in_use)
        report(f"batch {batch}, {prompt} + {length} tokens", cache)


if __name__ == "__main__":
    main()
