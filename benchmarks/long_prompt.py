"""Attention for a long prompt, against PyTorch's causal attention on tensors of the same shapes.

    python benchmarks/long_prompt.py [--checkpoint HUB_ID] [--tokens 8000]

Ours is the time inside the attention kernel while the engine reads the prompt in float32.
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from workload import SMOL, load_in, machine

from mercury.kernels import dispatch


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default=SMOL)
    parser.add_argument("--tokens", type=int, default=8000)
    arguments = parser.parse_args()
    lm, kernels = load_in(arguments.checkpoint, "float32"), dispatch.c_kernels()
    assert kernels is not None, "this needs the C kernels"
    config, turns = lm.config.model, []
    query, key, value = (
        torch.randn(1, heads, arguments.tokens, config.head_width)
        for heads in (config.heads, config.kv_heads, config.kv_heads)
    )
    for _ in range(3):
        began = time.perf_counter()
        with kernels.library.profile() as seconds:
            lm.generate(torch.randint(config.vocab_size, [arguments.tokens]).tolist(), max_tokens=1)
        read = time.perf_counter()
        for _ in range(config.layers):
            F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        turns.append((read - began, seconds["attention"], time.perf_counter() - read))
    whole, ours, theirs = map(statistics.median, zip(*turns, strict=True))
    print(f"{arguments.tokens} tokens on {machine()}: the prompt takes {whole:.1f} s")
    print(f"attention {ours:.1f} s, PyTorch's {theirs:.1f} s ({ours / theirs:.2f}x the time)")


if __name__ == "__main__":
    main()
