"""The CPU sampling step against the usual sort-based one, on the same logits in the same run.

    python benchmarks/sampling_step.py

Ours also returns each row's confidence, entropy and log-normaliser, which the other does not.
"""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from mercury.kernels.sampling import SamplingParams, sample_logits

ROWS, VOCAB, TEMPERATURE, TOP_P, REPEATS = 32, 49_152, 0.7, 0.95, 30


def sort_based(logits: Tensor) -> Tensor:
    ranked, order = (logits / TEMPERATURE).softmax(1).sort(1, descending=True)
    ranked[ranked.cumsum(1) - ranked >= TOP_P] = 0
    return order.gather(1, torch.multinomial(ranked, 1))


def ours(logits: Tensor) -> Tensor:
    params = SamplingParams(
        temperature=torch.full((ROWS,), TEMPERATURE),
        top_p=torch.full((ROWS,), TOP_P),
        seed=torch.randint(2**62, (ROWS,)),
        banned=0,
    )
    return sample_logits(logits, params).token


def milliseconds(step: Callable[[Tensor], Tensor], logits: Tensor) -> float:
    fresh = logits.clone()  # as the head would leave them
    began = time.perf_counter()
    step(fresh)
    return 1000 * (time.perf_counter() - began)


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    print(f"{ROWS} x {VOCAB} logits, {torch.get_num_threads()} threads, median of {REPEATS}")
    for name, spread in (("flat", 1.0), ("typical", 3.0), ("peaked", 8.0)):
        logits = spread * torch.randn(ROWS, VOCAB)
        times = [
            [milliseconds(step, logits) for step in (sort_based, ours)] for _ in range(REPEATS)
        ]
        slow, fast = map(statistics.median, zip(*times, strict=True))
        print(f"{name:8} sort-based {slow:6.1f} ms   ours {fast:5.1f} ms   {slow / fast:5.1f}x")


if __name__ == "__main__":
    main()
