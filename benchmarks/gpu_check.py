"""Check and time every kernel, the engine and a training step on a GPU.

    PYTHONPATH=. python benchmarks/gpu_check.py

It needs torch, triton, safetensors and transformers, and no file or network. Each row is timed with
the kernels and without, and it exits with 1 if any check fails. With TRITON_INTERPRET=1 and no GPU
it runs at a toy size, which checks the script and times nothing of interest.
"""

import dataclasses
import functools
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from mercury.api.presets import untrained
from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.diffusion.layout import Document, Row, make_batch
from mercury.diffusion.objective import Objective
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.engine.model_runner import graphs_of
from mercury.kernels import dispatch
from mercury.kernels.sampling import SamplingParams, sample_tokens
from mercury.model.config import ModelConfig

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
HALF = torch.bfloat16
SMOL = ModelConfig(49_152, 4096, 30, 576, 9, 3, 64, 1536, qk_norm=False)
SHAPE = SMOL if GPU else ModelConfig(40, 512, 1, 16, 2, 1, 16, 16)
BATCHES, PROMPT, LENGTH, BLOCK = ((1, 32), 128, 128, 32) if GPU else ((1,), 3, 2, 2)
ON_GPU_ALONE = {"block-sparse attention"} if GPU else set()
DEADLINE = time.monotonic() + 420

Work = Callable[[], Any]
# A name, the work to time, and whether its results with and without the kernels agree.
Case = tuple[str, Work, Callable[[Any, Any], bool]]


def sampling() -> Iterator[Case]:
    head = (0.1 * torch.randn(SHAPE.vocab_size, SHAPE.width)).to(DEVICE, HALF)
    for batch in BATCHES:
        hidden = torch.randn(batch * BLOCK, SHAPE.width).to(DEVICE, HALF)
        seed = torch.arange(len(hidden), device=DEVICE)
        ones = torch.ones(len(hidden), device=DEVICE)
        params = SamplingParams(0.7 * ones, 0.95 * ones, seed, least_top_p=0.95)
        work = functools.partial(sample_tokens, hidden, head, params)
        yield f"sampling step, batch {batch}", work, lambda a, b: close(a.entropy, b.entropy)


def decoding() -> Iterator[Case]:
    """An untrained model is full of near ties, so hidden states are compared and not replies."""
    lm, rng = untrained(SHAPE, DEVICE, HALF if GPU else torch.float32), np.random.default_rng(0)

    def first_states(prompts: list[list[int]], options: Any) -> torch.Tensor:
        states: list[torch.Tensor] = []
        engine = lm.engine(len(prompts), lambda _, prediction, __: states.append(prediction.hidden))
        for _ in engine.drain(lm.request(prompt, options) for prompt in prompts):
            del states[1:]
        return states[0].float()

    cases: list[Any] = [("confidence", "full", batch) for batch in BATCHES]
    cases += [("autoregressive", "full", 1), ("confidence", "adaptive", BATCHES[-1])]
    for sampler, cache, batch in cases:
        lm.cache = CacheConfig(cache)
        prompts = rng.integers(SHAPE.vocab_size - 1, size=(batch, PROMPT)).tolist()
        size = BLOCK if sampler == "confidence" else None
        options = lm.options(sampler=sampler, block_size=size, max_tokens=LENGTH, ignore_eos=True)
        name = f"{batch} x {LENGTH} tokens, {sampler}, kv_cache={cache}"
        yield name, functools.partial(first_states, prompts, options), close


def training() -> Iterator[Case]:
    model = untrained(
        dataclasses.replace(SHAPE, layers=min(SHAPE.layers, 4)), DEVICE, torch.float32
    )
    tokens = np.random.default_rng(0).integers(
        SHAPE.vocab_size - 1, size=(8, 1024) if GPU else (1, 3)
    )
    rows = [Row([Document(row, np.arange(len(row)) > 0)], [n]) for n, row in enumerate(tokens)]
    kinds: list[Any] = [("absorbing", "normalised"), ("uniform", "normalised"), ("uniform", "free")]

    def step(config: DiffusionConfig) -> torch.Tensor:
        batch = make_batch(rows, config).to(DEVICE)
        with torch.autocast(DEVICE.type, HALF, enabled=GPU):
            loss = Objective(config, SHAPE.vocab_size).loss(model.model, batch)
        return torch.autograd.grad(loss.total, model.model.embedding)[0]

    for noise, scores in kinds:
        mask = SHAPE.vocab_size - 1 if noise == "absorbing" else None
        config = DiffusionConfig(
            noise, mask, objective=ObjectiveConfig(scores=scores), block_size=BLOCK
        )
        yield (
            f"training step, {noise} noise, {scores} scores",
            functools.partial(step, config),
            close,
        )


def close(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    return bool((found - wanted).norm() <= 0.05 * wanted.norm())


def timed(work: Work, kernels: str) -> tuple[Any, float]:
    """Return the result and the least milliseconds of three runs.

    On a GPU the first run compiles, and the second records graphs.
    """
    os.environ["MERCURY_KERNELS"], times = kernels, []
    dispatch.choice.cache_clear()
    for _ in range(3 if GPU else 1):
        began, out = time.perf_counter(), work()
        if GPU:
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - began))
    return out, min(times)


def faults_of_a_pass() -> list[str]:
    """Check that a decoding pass is a replay, and that the host waits only for its result."""
    lm = untrained(dataclasses.replace(SHAPE, layers=2), DEVICE, HALF)
    timed(lambda: None, "on")
    # The engine calls its observer just before it fetches the pass's result.
    engine = lm.engine(1, lambda *_: torch.cuda.set_sync_debug_mode("default"))
    options = lm.options(sampler="confidence", refinement_steps=16)
    engine.submit(lm.request([1, 2], options))
    for _ in range(6):
        engine.step()
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        engine.step()
    count = sum("called a synchronizing" in str(one.message) for one in waits)
    faults = [f"the host waits {count} times inside a pass"] if count else []
    return faults if graphs_of(lm.model) else [*faults, "no CUDA graph was recorded"]


def main() -> int:
    print(torch.cuda.get_device_name() if GPU else "no GPU: the interpreter, at a toy size")
    faults = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for cases in (sampling, decoding, training):
            for name, work, agree in cases():
                if time.monotonic() > DEADLINE:
                    faults.append(f"{name}: left out for lack of time")
                    continue
                try:
                    (found, ours), (wanted, theirs) = timed(work, "on"), timed(work, "off")
                except Exception as error:  # one run should find every fault
                    faults.append(f"{name}: {error!r:.300}")
                    continue
                print(
                    f"{name:66}{ours:9.2f} against {theirs:9.2f} ms ({theirs / ours:.2f}x)",
                    flush=True,
                )
                if not agree(found, wanted):
                    faults.append(f"{name}: the results differ")
    faults += [str(one.message) for one in caught if "failed its check" in str(one.message)]
    if GPU:
        faults += faults_of_a_pass()
    checked = {key[0] for key, good in dispatch.VERDICTS.items() if good}
    wanted = {"paged attention", "the loss kernel", "the sampling kernel"}
    faults += [f"{name} never ran" for name in (wanted | ON_GPU_ALONE) - checked]
    print("checked:", ", ".join(sorted(checked)))
    print("\n".join(f"FAILED {fault}" for fault in faults) or "every check passed")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
