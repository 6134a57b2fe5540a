"""A training step on 4,096 tokens with 128 experts against 8 of the same size, the optimizer aside.

python benchmarks/experts.py [PRESET] [model.moe.expert_width=256 ...]
"""

import statistics
import sys
import time
from collections.abc import Callable

from workload import preset, random_batch

from mercury.diffusion.objective import Objective
from mercury.model.transformer import Transformer
from mercury.training.config import balance_for
from mercury.training.routing import Balancer

ROWS, LENGTH, VOCAB, REPEATS = 16, 256, 2049, 9


def timed_step(experts: int) -> Callable[[], float]:
    name, *edits = sys.argv[1:] or ["moe_tiny"]
    config, diffusion = preset(name, VOCAB, LENGTH, *edits, f"model.moe.experts={experts}")
    model, batch = Transformer(config), random_batch(diffusion, ROWS, LENGTH)
    balancer = Balancer(config, balance_for(config.moe, {}))

    def step() -> float:
        began = time.perf_counter()
        model.zero_grad()
        Objective(diffusion, VOCAB).loss(model, batch, balancer).total.sum().backward()
        return time.perf_counter() - began

    return step


def main() -> None:
    steps = timed_step(8), timed_step(128)
    times = [[step() for step in steps] for _ in range(REPEATS)]
    few, many = map(statistics.median, zip(*times, strict=True))
    print(f"8 experts {few:.3f} s   128 experts {many:.3f} s   {many / few:.2f}x")


if __name__ == "__main__":
    main()
