"""Time the engine on a fixed workload, which says nothing of the quality of the replies.

The prompts are random tokens, every reply runs to its full length, and diffusion takes the same
number of passes for every block. So a preset with random weights is as fast as a trained model.
"""

import contextlib
import dataclasses
import itertools
import logging
import re
import resource
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch

from mercury.api import LanguageModel
from mercury.api.loading import LoadOptions
from mercury.api.presets import (
    default_diffusion,
    preset_config,
    refuse_preset_with_checkpoint,
    untrained,
)
from mercury.diffusion.config import DiffusionConfig
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.engine.options import BUILT_IN_OPTIONS, PLAIN_SAMPLING, Options, TopP
from mercury.errors import MercuryError
from mercury.evaluation import questions
from mercury.evaluation.costs import cost_metrics
from mercury.evaluation.executors import machine_of
from mercury.evaluation.questions import KeyedPrompt, RowKey
from mercury.evaluation.report.tables import (
    COST_COLUMNS,
    SPEED_COLUMNS,
    ColumnSpec,
    Table,
    metric_columns,
)
from mercury.model.devices import choose_device, choose_dtype
from mercury.model.peak import decoding_peak
from mercury.schema import Count, NonNegative, Range, given

logger = logging.getLogger(__name__)

Mode = Literal["diffusion", "verified", "autoregressive"]

_PRESET_VOCAB_SIZE = 49_152
_GPU_WARM_UP_RUNS = 2  # The first compiles the kernels, and the second records the CUDA graphs.
_COLUMNS = {
    "mode": ColumnSpec("decoding"),
    "batch_size": ColumnSpec("batch", "{}"),
    "length": ColumnSpec("tokens", "{}"),
    **SPEED_COLUMNS,
    "speed_up": ColumnSpec("speed-up", "{:.2f}x"),
    **COST_COLUMNS,
    "fraction_of_peak": ColumnSpec("of peak", "{:.0%}"),
    "memory": ColumnSpec("peak memory (GB)", "{:.2f}"),
}


@dataclasses.dataclass(frozen=True)
class BenchConfig(LoadOptions):
    """The settings of `mercury bench`: a checkpoint or a preset, and the workloads to time."""

    checkpoint: str | None = None
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    vocab_size: Annotated[int, Range(2)] | None = None
    modes: tuple[Mode, ...] | None = None
    batch_sizes: tuple[Count, ...] = (1,)
    lengths: tuple[Count, ...] = (128,)
    prompt_length: Count = 128
    block_size: Count = 32
    # These take the engine's defaults and not a checkpoint's, so that all models do the same work.
    refinement_steps: Count = BUILT_IN_OPTIONS["refinement_steps"].default
    temperature: NonNegative = BUILT_IN_OPTIONS["temperature"].default
    top_p: TopP = BUILT_IN_OPTIONS["top_p"].default
    format: Literal["markdown", "csv", "latex"] = "markdown"

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_preset_with_checkpoint(self.checkpoint, self.model, self.vocab_size)
        if not self.checkpoint and self.mask_token_id is not None:
            raise MercuryError("mask_token_id is for a checkpoint; a preset has its own")
        for name in ("draft_model", "attention"):
            if not self.checkpoint and getattr(self, name):
                raise MercuryError(f"{name} is for a checkpoint, and not for a preset")
        for name in ("modes", "batch_sizes", "lengths"):
            if getattr(self, name) == ():
                raise MercuryError(f"{name} must not be empty")

    def load_model(self) -> LanguageModel:
        """Return the checkpoint, or the preset with random weights."""
        longest = self.prompt_length + max(self.lengths)
        if self.checkpoint:
            lm = self.load(self.checkpoint)
        else:
            vocab_size = self.vocab_size or _PRESET_VOCAB_SIZE
            shape = self.applied_to(preset_config(self.model, vocab_size, longest))
            cache = CacheConfig(**given({"kv_cache": self.kv_cache, "kv_budget": self.kv_budget}))
            device = choose_device(self.device)
            lm = untrained(shape, device, choose_dtype(self.dtype, device), cache)
            self.log_device()
        context = lm.config.model.context_length
        if longest > context:
            raise MercuryError(
                f"prompt_length and lengths come to {longest} tokens, and the context is {context}"
            )
        return lm

    def options(self, lm: LanguageModel, mode: Mode, length: int) -> Options:
        """Return the decoding options that give a reply of exactly `length` tokens in `mode`."""
        chosen: dict[str, Any] = {
            **PLAIN_SAMPLING,
            "sampler": mode,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "seed": 0,
            "max_tokens": length,
            "ignore_eos": True,
            "revision": 0,
        }
        if mode == "diffusion":
            # Unlike `threshold`, these two samplers always use all of their steps.
            diffusion = lm.config.diffusion
            chosen["sampler"] = "confidence" if diffusion.noise == "absorbing" else "analytic"
            chosen["refinement_steps"] = self.refinement_steps
            if not _reply_is_one_block(diffusion):
                chosen["block_size"] = self.block_size
        return lm.options(**chosen)


def speed_table(config: BenchConfig) -> Table:
    """Time every combination of batch size, length and mode, and return a row for each."""
    lm = config.load_model()
    # A model that cannot denoise is timed in diffusion all the same, under another config.
    denoising = lm if lm.config.diffusion.denoises else _as_diffusion_model(lm)
    modes = config.modes or _supported_modes(denoising.config.diffusion)
    models = {mode: denoising if mode == "diffusion" else lm for mode in modes}
    # Resolve all the options first, so that a bad one is refused before anything is timed.
    workloads = {
        (mode, length): config.options(models[mode], mode, length)
        for length in config.lengths
        for mode in modes
    }
    int8 = lm.config.model.quantize == "int8"
    peak_flops = decoding_peak(lm.model.device, lm.model.dtype, int8)

    rows = {}
    for batch_size, (mode, length) in itertools.product(config.batch_sizes, workloads):
        logger.info("%s, batch %d, %d tokens", mode, batch_size, length)
        row = measure(models[mode], workloads[mode, length], batch_size, config.prompt_length)
        row |= {"mode": mode, "batch_size": batch_size, "length": length}
        row["fraction_of_peak"] = row["flops_per_token"] * row["tokens_per_second"] / peak_flops
        rows[mode, batch_size, length] = row
    for row in rows.values():
        baseline = rows.get(("autoregressive", row["batch_size"], row["length"]))
        if baseline is not None:
            row["speed_up"] = row["tokens_per_second"] / baseline["tokens_per_second"]

    unit = "reply" if _reply_is_one_block(lm.config.diffusion) else "block"
    notes = [
        f"{machine_of(lm.model.device)}; the peak is the fastest large matrix product for"
        f" {config.chosen_dtype()}{' with int8 weights' if int8 else ''},"
        f" {peak_flops / 1e9:,.0f} GFLOP/s. Prompts are {config.prompt_length} random tokens, and"
        f" diffusion takes {config.refinement_steps} passes a {unit}. This measures the engine, and"
        " no quality."
    ]
    if "verified" in modes:
        notes.append(
            "Verified's tokens per pass on random prompts mean nothing; see task=spec_bench."
        )
    return Table(metric_columns(list(rows.values()), _COLUMNS), notes)


def measure(
    lm: LanguageModel, options: Options, batch_size: int, prompt_length: int
) -> dict[str, Any]:
    """Time one batch of random prompts that arrive together, after a warm-up.

    Return the metrics of `cost_metrics`, and the peak `memory` in GB.
    """
    rng = np.random.default_rng(0)
    token_ids = rng.integers(lm.config.model.vocab_size, size=(batch_size, prompt_length))
    prompts = [KeyedPrompt(RowKey(index, 0), ids) for index, ids in enumerate(token_ids.tolist())]

    def run_batch() -> list[dict[str, Any]]:
        groups = questions.generate_rows(options, batch_size, lm, prompts)
        return list(itertools.chain.from_iterable(groups))

    device = lm.model.device
    lm.warm_up(options)
    if device.type == "cuda":
        for _ in range(_GPU_WARM_UP_RUNS):
            run_batch()
    _reset_peak_memory(device)
    rows = run_batch()
    return cost_metrics(rows) | {"memory": _peak_memory_bytes(device) / 1e9}


def _as_diffusion_model(lm: LanguageModel) -> LanguageModel:
    """Return a model that shares the weights of `lm`, and that decodes in every mode."""
    return LanguageModel(lm.export(diffusion=default_diffusion(lm.config.model)), lm.cache)


def _supported_modes(diffusion: DiffusionConfig) -> tuple[Mode, ...]:
    modes: list[Mode] = []
    if diffusion.denoises:
        modes.append("diffusion")
    if diffusion.predicts_next_token:
        modes += ["verified", "autoregressive"]
    return tuple(modes)


def _reply_is_one_block(diffusion: DiffusionConfig) -> bool:
    """Return whether the model refines a whole reply at once, and cannot cut it into blocks."""
    return diffusion.noise == "uniform" and diffusion.objective.whole_sequence


def _reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    # On Linux, writing 5 to this file resets the peak resident size. Elsewhere the peak stays
    # that of the whole process so far.
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _peak_memory_bytes(device: torch.device) -> int:
    """Return the peak memory of the tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError):
        # Linux gives the peak resident size in KiB, on a line such as "VmHWM:   1234 kB".
        match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        if match:
            return 1024 * int(match[1])
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
