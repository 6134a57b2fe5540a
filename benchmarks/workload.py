"""What the benchmarks share: their models, random text to train on, and gauges of memory."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
import numpy as np
import torch
from omegaconf import OmegaConf
from torch.profiler import ProfilerActivity, profile

import mercury
from mercury.api import LanguageModel
from mercury.cli.generated_configs import generated_configs
from mercury.cli.launch import CONF
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import Batch, Document, Row, make_batch
from mercury.evaluation.executors import machine_of
from mercury.kernels import dispatch
from mercury.model.config import ModelConfig
from mercury.schema import build, given

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_in(checkpoint: str, precision: str) -> LanguageModel:
    """Load a checkpoint in `precision`, which is float32, bfloat16 or int8."""
    if precision == "int8":
        return mercury.load(checkpoint, quantize="int8")
    return mercury.load(checkpoint, dtype=precision)


def machine() -> str:
    kernels = dispatch.c_kernels()
    build = kernels.library.instruction_set if kernels else "no"
    return f"{machine_of(torch.device('cpu'))}, {build} kernels"


def resident_bytes(field: str = "VmRSS") -> int:
    """Return this process's memory on Linux: VmRSS is the present amount, and VmHWM the peak."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def preset(name: str, vocab: int, context: int, *edits: str) -> tuple[ModelConfig, DiffusionConfig]:
    with generated_configs("info"), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        shape: Any = OmegaConf.to_container(hydra.compose("info", [f"model={name}", *edits]).model)
    config = build(ModelConfig, {**given(shape), "vocab_size": vocab, "context_length": context})
    return config, DiffusionConfig(mask_token_id=vocab - 1)


def random_batch(diffusion: DiffusionConfig, rows: int, length: int) -> Batch:
    tokens = np.random.default_rng(0).integers(diffusion.mask_token_id or 1, size=(rows, length))
    documents = [Document(row, np.arange(length) > 0, ends=False) for row in tokens]
    return make_batch([Row([one], [seed]) for seed, one in enumerate(documents)], diffusion)


def peak_bytes(work: Callable[[], object]) -> int:
    """Return the most that PyTorch holds during `work`, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
