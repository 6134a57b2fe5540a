"""The engine's speed: random prompts, replies of a fixed length, and fixed passes for a block."""

import contextlib
import dataclasses
import itertools
import re
import resource
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch

from mercury.api import LanguageModel, load
from mercury.api.loading import LoadOptions
from mercury.api.presets import any_diffusion, preset_shape, refuse_both, untrained
from mercury.diffusion.config import DiffusionConfig
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.engine.options import Options
from mercury.errors import MercuryError
from mercury.evaluation import questions
from mercury.evaluation.hosts import machine_of
from mercury.evaluation.report.tables import COST, SPEED, Column, Table
from mercury.model.devices import choose_device, choose_dtype, measured_peak
from mercury.schema import Count, NonNegative, Range, given

Mode = Literal["diffusion", "verified", "autoregressive"]

_PRESET_VOCAB_SIZE = 49_152
_COLUMNS = {
    "mode": ("decoding", None),
    "batch": ("batch", "{}"),
    "length": ("tokens", "{}"),
    **SPEED,
    "speed_up": ("speed-up", "{:.2f}x"),
    **COST,
    "share": ("of peak", "{:.0%}"),
    "memory": ("peak memory (GB)", "{:.2f}"),
}


@dataclasses.dataclass(frozen=True)
class BenchConfig(LoadOptions):
    checkpoint: str | None = None
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    vocab_size: Annotated[int, Range(2)] | None = None
    modes: tuple[Mode, ...] | None = None
    batch_sizes: tuple[Count, ...] = (1,)
    lengths: tuple[Count, ...] = (128,)
    prompt_length: Count = 128
    block_size: Count = 32
    refinement_steps: Count = 4
    temperature: NonNegative = 0.7
    top_p: Annotated[float, Range(0, 1, "(]")] = 0.95
    format: Literal["markdown", "csv", "latex"] = "markdown"

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_both(self.checkpoint, self.model, self.vocab_size)
        if not self.checkpoint and self.mask_token_id is not None:
            raise MercuryError("mask_token_id is for a checkpoint; a preset has its own")
        for name in ("modes", "batch_sizes", "lengths"):
            if getattr(self, name) == ():
                raise MercuryError(f"{name} must not be empty")

    def subject(self) -> LanguageModel:
        longest = self.prompt_length + max(self.lengths)
        if self.checkpoint:
            lm = load(self.checkpoint, **self.load_options())
        else:
            vocab_size = self.vocab_size or _PRESET_VOCAB_SIZE
            shape = self.applied_to(preset_shape(self.model, vocab_size, longest))
            cache = CacheConfig(**given({"kv_cache": self.kv_cache, "kv_budget": self.kv_budget}))
            lm = untrained(shape, choose_device(self.device), choose_dtype(self.dtype), cache)
        if longest > (context := lm.config.model.context_length):
            raise MercuryError(
                f"prompt_length and lengths come to {longest} tokens, and the context is {context}"
            )
        return lm

    def options(self, lm: LanguageModel, mode: Mode, length: int) -> Options:
        chosen: dict[str, Any] = {"temperature": self.temperature, "top_p": self.top_p, "seed": 0}
        chosen |= {"sampler": mode, "max_tokens": length, "ignore_eos": True, "revision": 0}
        if mode == "diffusion":
            masks = lm.config.diffusion.noise == "absorbing"
            chosen |= {"sampler": "confidence" if masks else "analytic"}
            chosen |= {"refinement_steps": self.refinement_steps}
            if not _one_block(lm.config.diffusion):
                chosen |= {"block_size": self.block_size}
        return lm.options(**chosen)


def speed_table(config: BenchConfig) -> Table:
    lm, notes = config.subject(), list[str]()
    if not config.checkpoint or not lm.config.diffusion.denoises:
        notes.append("The noisy stream is untrained, so verified's tokens per pass mean nothing.")
        lm.config = dataclasses.replace(lm.config, diffusion=any_diffusion(lm.config.model))
    diffusion, model = lm.config.diffusion, lm.model
    has = diffusion.denoises, diffusion.can_verify, diffusion.predicts_next_token
    every: tuple[Mode, ...] = "diffusion", "verified", "autoregressive"
    modes = config.modes or tuple(itertools.compress(every, has))
    plan = {(m, n): config.options(lm, m, n) for n in config.lengths for m in modes}
    peak, rows = measured_peak(model.device, model.dtype), {}
    for batch, (mode, length) in itertools.product(config.batch_sizes, plan):
        print(f"{mode}, batch {batch}, {length} tokens", file=sys.stderr)
        row = measure(lm, plan[mode, length], batch, config.prompt_length)
        share = row["flops_per_token"] * row["tokens_per_second"] / peak
        rows[mode, batch, length] = row | dict(mode=mode, batch=batch, length=length, share=share)  # noqa: C408
    for (_, batch, length), row in rows.items():
        if base := rows.get(("autoregressive", batch, length)):
            row["speed_up"] = row["tokens_per_second"] / base["tokens_per_second"]
    columns = [
        Column(heading, [row.get(name) for row in rows.values()], style)
        for name, (heading, style) in _COLUMNS.items()
    ]
    unit = "reply" if _one_block(diffusion) else "block"
    context = (
        f"{machine_of(model.device)}; the peak is a large {config.dtype} product,"
        f" {peak / 1e9:,.0f} GFLOP/s. Prompts are {config.prompt_length} random tokens, and"
        f" diffusion takes {config.refinement_steps} passes a {unit}. This measures the engine, and"
        " no quality."
    )
    return Table(columns, [context, *notes * ("verified" in modes)])


def _one_block(diffusion: DiffusionConfig) -> bool:
    return diffusion.noise == "uniform" and diffusion.objective.whole_sequence


def measure(lm: LanguageModel, options: Options, batch: int, prompt_length: int) -> dict[str, Any]:
    """One batch of requests that arrive together, after a short one that is not timed."""
    ids = np.random.default_rng(0).integers(lm.config.model.vocab_size, size=(batch, prompt_length))
    asks = [questions.Ask((index, 0), prompt) for index, prompt in enumerate(ids.tolist())]
    replies, device = questions.warmed_replies(options, batch, lm, asks), lm.model.device
    for _ in range(2 * (device.type == "cuda")):  # to compile kernels, and then to record graphs
        list(questions.replies(options, batch, lm, asks))
    _forget_peak(device)
    figures = questions.cost_figures(list(itertools.chain.from_iterable(replies)))
    return figures | {"memory": _peak_bytes(device) / 1e9}


def _forget_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with contextlib.suppress(OSError):  # but for Linux, the peak is that of the process so far
        Path("/proc/self/clear_refs").write_text("5")


def _peak_bytes(device: torch.device) -> int:
    """Of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
