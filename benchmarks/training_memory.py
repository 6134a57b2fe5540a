"""The peak memory of a training step, with and without the chunked loss and checkpointing.

    python benchmarks/training_memory.py

The 110M preset in float32 on 4 rows of 512 tokens. The peak is of what PyTorch allocates during the
step, so it has the gradients in it and not the weights.
"""

import time

import torch
from workload import peak_bytes, preset, random_batch

from mercury.diffusion.objective import Objective
from mercury.kernels.head_loss import CHUNK_LOGITS
from mercury.model.transformer import Transformer

ROWS, LENGTH, VOCAB = 4, 512, 50_258


def main() -> None:
    config, diffusion = preset("base", VOCAB, LENGTH)
    model, batch = Transformer(config), random_batch(diffusion, ROWS, LENGTH)
    chunk = CHUNK_LOGITS["cpu"]
    baseline = None  # the first row's peak and time
    for name, logits, checkpointing in (
        ("whole logits", 2**62, False),
        ("chunked loss", chunk, False),
        ("and checkpointing", chunk, True),
    ):
        CHUNK_LOGITS["cpu"], model.gradient_checkpointing = logits, checkpointing
        model.zero_grad()
        began = time.perf_counter()
        peak = peak_bytes(lambda: Objective(diffusion, VOCAB).loss(model, batch).total.backward())
        seconds = time.perf_counter() - began
        baseline = baseline or (peak, seconds)
        print(
            f"{name:18} {peak / 1e9:.2f} GB ({peak / baseline[0]:.2f}x)"
            f"   {seconds:.1f} s ({seconds / baseline[1]:.2f}x)"
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
