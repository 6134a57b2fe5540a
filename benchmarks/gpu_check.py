"""Check and time every kernel, the engine and the trainer on a GPU.

    PYTHONPATH=. python benchmarks/gpu_check.py [GROUP ...] [--report FILE]

It needs torch, triton, lightning, safetensors and transformers, and no file or network. Each row is
timed with the kernels and without. A case that fails does not stop the others, each line goes to
the report at once, and the exit status is 1 if any check has failed. With TRITON_INTERPRET=1 and no
GPU it runs at a toy size, which checks the script and times nothing of interest.
"""

import argparse
import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mercury.api import LanguageModel
from mercury.api.presets import untrained
from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.diffusion.layout import Document, Row, make_batch
from mercury.diffusion.objective import Objective
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.engine.model_runner import graphs_of
from mercury.kernels import dispatch
from mercury.kernels.sampling import SamplingParams, sample_tokens
from mercury.model.config import ModelConfig, MoEConfig
from mercury.schema import ByteSize, build

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
FULL_SIZE = GPU and not os.environ.get("TRITON_INTERPRET")
HALF = torch.bfloat16
BATCHES: tuple[int, ...]
if FULL_SIZE:
    SHAPE = ModelConfig(49_152, 16_384, 30, 576, 9, 3, 64, 1536, qk_norm=False)  # SmolLM2-135M
    LARGE = ModelConfig(128_256, 16_384, 32, 4096, 32, 8, 128, 14_336, qk_norm=False)  # Llama 3 8B
    BATCHES, PROMPT, LONG_PROMPT, LENGTH, BLOCK, ROW = (1, 32), 128, 8192, 128, 32, 1024
else:
    SHAPE = LARGE = ModelConfig(300, 512, 1, 16, 2, 1, 16, 16)
    BATCHES, PROMPT, LONG_PROMPT, LENGTH, BLOCK, ROW = (1,), 3, 5, 2, 2, 4
WIDE_HEADS = dataclasses.replace(LARGE, layers=min(LARGE.layers, 2), vocab_size=SHAPE.vocab_size)
EXPERTS = dataclasses.replace(WIDE_HEADS, moe=MoEConfig(16, expert_width=SHAPE.mlp_width))
KERNELS = {"paged attention", "the loss kernel", "the sampling kernel"}
KERNELS |= {"block-sparse attention"} if FULL_SIZE else set()
DEADLINE = time.monotonic() + 480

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


def first_states(lm: LanguageModel, batch: int, prompt: int, **options: Any) -> torch.Tensor:
    """Decode, and return the first pass's hidden states. Random weights give many near ties."""
    prompts = np.random.default_rng(0).integers(SHAPE.vocab_size - 1, size=(batch, prompt))
    chosen = lm.options(max_tokens=LENGTH, ignore_eos=True, **options)
    states: list[torch.Tensor] = []
    engine = lm.engine(batch, lambda _, prediction, __: states.append(prediction.hidden))
    for _ in engine.drain(lm.request(ids, chosen) for ids in prompts.tolist()):
        del states[1:]
    return states[0].float()


def decoding_case(name: str, lm: LanguageModel, batch: int, prompt: int, sampler: str) -> Case:
    size = BLOCK if sampler == "confidence" else None
    work = functools.partial(first_states, lm, batch, prompt, sampler=sampler, block_size=size)
    return f"{name}, {batch} x ({prompt} + {LENGTH}) tokens, {sampler}", work, close


def decoding() -> Iterator[Case]:
    lm = untrained(SHAPE, DEVICE, HALF if GPU else torch.float32)
    for batch in BATCHES:
        yield decoding_case("head 64", lm, batch, PROMPT, "confidence")
    yield decoding_case("head 64", lm, 1, PROMPT, "autoregressive")
    lm.cache = CacheConfig("adaptive")
    yield decoding_case("kv_cache=adaptive", lm, BATCHES[-1], PROMPT, "confidence")


def variants() -> Iterator[Case]:
    """Cover head size 128, long contexts, float32, FP8 and experts, on few layers."""
    half = HALF if GPU else torch.float32
    yield decoding_case(
        "head 128", untrained(WIDE_HEADS, DEVICE, half), 1, LONG_PROMPT, "autoregressive"
    )
    models = {
        "float32": (WIDE_HEADS, torch.float32),
        "FP8": (dataclasses.replace(WIDE_HEADS, quantize="fp8"), half),
        "experts": (EXPERTS, half),
        "experts in FP8": (dataclasses.replace(EXPERTS, quantize="fp8"), half),
    }
    for name, (shape, dtype) in models.items():
        yield decoding_case(
            name, untrained(shape, DEVICE, dtype), BATCHES[-1], PROMPT, "confidence"
        )


def swapping() -> Iterator[Case]:
    """Two replies outgrow a budget of three pages, and must be those that no budget gives."""
    lm = untrained(WIDE_HEADS, DEVICE, torch.float32)
    page_bytes = lm.engine(1).cache.full.page_bytes

    def replies() -> list[Any]:
        found = []
        for budget in (ByteSize(3 * page_bytes), None):
            lm.cache = CacheConfig(kv_budget=budget)
            options: Any = {"sampler": "autoregressive", "temperature": 0, "ignore_eos": True}
            found.append(
                [x.token_ids for x in lm.generate([[1] * 63, [2] * 63], max_tokens=4, **options)]
            )
        return found

    yield "swapping", replies, lambda ours, _: ours[0] == ours[1]


def training() -> Iterator[Case]:
    model = untrained(
        dataclasses.replace(SHAPE, layers=min(SHAPE.layers, 4)), DEVICE, torch.float32
    )
    tokens = np.random.default_rng(0).integers(
        SHAPE.vocab_size - 1, size=(8 if FULL_SIZE else 1, ROW)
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


def trainer() -> Iterator[Case]:
    """Take Lightning's steps with Muon. FSDP on one device still starts NCCL."""
    import bare_training

    def last_loss(shape: ModelConfig, strategy: str) -> torch.Tensor:
        names = "layers", "width", "heads", "kv_heads", "head_width", "mlp_width", "moe"
        settings = {
            "model": {name: dataclasses.asdict(shape)[name] for name in names},
            "data": {"path": "none", "vocab_size": shape.vocab_size, "max_length": ROW},
            "trainer": {"max_steps": 8 if FULL_SIZE else 1, "strategy": strategy},
        }
        settings["data"]["batch_size"] = 8 if FULL_SIZE else 1
        with tempfile.TemporaryDirectory() as run_dir:
            values = {**settings, "optimizer": {}, "run_dir": run_dir}
            metrics = bare_training.fit(build(bare_training.RunConfig, values)).metrics
        print(f"    {metrics['tokens_per_second']:,.0f} tokens a second, MFU {metrics['mfu']:.1%}")
        return torch.tensor(metrics["loss"])

    yield "trainer, head 128", functools.partial(last_loss, WIDE_HEADS, "ddp"), close
    yield "trainer=fsdp, experts", functools.partial(last_loss, EXPERTS, "fsdp"), close


def against_transformers(report: "Report") -> None:
    """Time an 8B shape with random weights, in bfloat16, with the prompt's time included."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=LARGE.vocab_size,
        hidden_size=LARGE.width,
        intermediate_size=LARGE.mlp_width,
        num_hidden_layers=LARGE.layers,
        num_attention_heads=LARGE.heads,
        num_key_value_heads=LARGE.kv_heads,
        head_dim=LARGE.head_width,
        eos_token_id=None,
    )
    lm = untrained(LARGE, DEVICE, HALF if GPU else torch.float32)
    with DEVICE:
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=lm.model.dtype)
    for batch in BATCHES:
        ids = torch.ones(batch, PROMPT, dtype=torch.long, device=DEVICE)
        generate = functools.partial(peer.generate, ids, max_new_tokens=LENGTH, do_sample=False)
        _, theirs = timed(functools.partial(generate, attention_mask=ids), "on")
        for sampler in ("autoregressive", "confidence"):
            name, work, _ = decoding_case("8B against transformers", lm, batch, PROMPT, sampler)
            report.compare(name, timed(work, "on")[1], theirs)


def close(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    return bool((found - wanted).norm() <= 0.05 * wanted.norm())


def timed(work: Work, kernels: str) -> tuple[Any, float]:
    """Return the result and the least milliseconds of three runs.

    On a GPU the first run compiles, and the second records graphs.
    """
    os.environ["MERCURY_KERNELS"], times = kernels, []
    dispatch.choice.cache_clear()
    for _ in range(3 if FULL_SIZE else 1):
        began, out = time.perf_counter(), work()
        if GPU:
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - began))
    return out, min(times)


def one_pass(report: "Report") -> None:
    """Check that a decoding pass is a replay, and that the host waits only for its result."""
    if not GPU:
        return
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
    if count := sum("called a synchronizing" in str(one.message) for one in waits):
        report.fail(f"the host waits {count} times inside a pass")
    if not graphs_of(lm.model):
        report.fail("no CUDA graph was recorded")


class Report:
    """Prints each line at once, and appends it to a file, so that not even a crash loses it."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.num_faults = 0

    def say(self, line: str) -> None:
        print(line, flush=True)
        if self._path is not None:
            with self._path.open("a") as file:
                print(line, file=file)

    def compare(self, name: str, ours: float, theirs: float) -> None:
        self.say(f"{name:72}{ours:9.2f} against {theirs:9.2f} ms ({theirs / ours:.2f}x)")

    def fail(self, fault: str) -> None:
        self.num_faults += 1
        self.say(f"FAILED {fault}")

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Record an exception, or a kernel that fails its own check, and go on."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                yield
            except Exception as error:  # One run should find every fault.
                self.fail(f"{name}: {error!r:.300}")
        for warning in caught:
            if "failed its check" in str(warning.message):
                self.fail(f"{name}: {warning.message}")


def with_and_without_kernels(cases: Callable[[], Iterator[Case]], report: Report) -> None:
    for name, work, agree in cases():
        if time.monotonic() > DEADLINE:
            report.fail(f"{name}: left out for lack of time")
            continue
        with report.attempt(name):
            (found, ours), (wanted, theirs) = timed(work, "on"), timed(work, "off")
            report.compare(name, ours, theirs)
            if not agree(found, wanted):
                report.fail(f"{name}: the results differ")


GROUPS: dict[str, Callable[[Report], None]] = {
    "one_pass": one_pass,
    **{
        cases.__name__: functools.partial(with_and_without_kernels, cases)
        for cases in (sampling, decoding, training, variants, swapping, trainer)
    },
    "transformers": against_transformers,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"by default, all of {', '.join(GROUPS)}")
    parser.add_argument("--report", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"there is no group {min(unknown)}")
    report = Report(arguments.report)
    report.say(torch.cuda.get_device_name() if GPU else "no GPU: the interpreter, at a toy size")
    for name in arguments.groups or GROUPS:
        if time.monotonic() > DEADLINE:
            report.fail(f"{name}: left out for lack of time; name it in another run")
            continue
        with report.attempt(name):
            GROUPS[name](report)
    checked = {key[0] for key, good in dispatch.VERDICTS.items() if good}
    for name in () if arguments.groups else KERNELS - checked:
        report.fail(f"{name} never ran")
    report.say(f"checked: {', '.join(sorted(checked))}")
    report.say(f"{report.num_faults} faults" if report.num_faults else "every check passed")
    return bool(report.num_faults)


if __name__ == "__main__":
    sys.exit(main())
