"""The bytes of the tensors that an engine really holds, for the 110M preset at 4,096 tokens.

    python benchmarks/cache_memory.py

Each row generates the last 80 tokens of a sequence of that length. Weights are random.
"""

import tempfile

import numpy as np
from workload import preset

from mercury.api import LanguageModel, load
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export
from mercury.model.transformer import Transformer

LENGTH, NEW, VOCAB, BUDGET = 4096, 80, 50_258, 8 * 10**9
ROWS = [
    ("none", "full"),
    ("none", "int4"),
    ("fp8", "adaptive"),
]


def held(lm: LanguageModel) -> tuple[int, int]:
    """Return the bytes of the weights, and of the cache at the last pass."""
    prompt = np.random.default_rng(0).integers(VOCAB - 1, size=LENGTH - NEW)
    engine = lm.engine(1)
    engine.submit(lm.request(prompt.tolist(), lm.options(max_tokens=NEW, refinement_steps=2)))
    for _ in engine.drain():
        pass
    cache = [x for pool in engine.cache.pools.values() for parts in pool.layers for x in parts]
    weights, pages = (
        sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        for tensors in (lm.model.state_dict().values(), cache)
    )
    return weights, pages


def compare(folder: str) -> None:
    config, diffusion = preset("base", VOCAB, LENGTH)
    LanguageModel(Export(CheckpointConfig(config, diffusion), Transformer(config), None)).save(
        folder
    )
    baseline = None  # the first row's cache and batch
    for storage, precision in ROWS:
        weights, cache = held(load(folder, "cpu", "bfloat16", quantize=storage, kv_cache=precision))
        batch = (BUDGET - weights) // cache
        baseline = baseline or (cache, batch)
        print(
            f"quantize={storage:5} kv_cache={precision:9} weights {weights / 1e6:.0f} MB"
            f"   cache {cache / 1e6:5.2f} MB ({cache / baseline[0]:.3f}x)"
            f"   batch in {BUDGET / 1e9:.0f} GB {batch} ({batch / baseline[1]:.2f}x)"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(scratch)
