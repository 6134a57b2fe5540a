"""What the benchmarks share: a preset with random weights, and random text to train it on."""

import itertools
from collections.abc import Callable
from typing import Any

import hydra
import numpy as np
from omegaconf import OmegaConf
from torch.profiler import ProfilerActivity, profile

from mercury.cli.launch import CONF
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.streams import Batch, Document, Row, make_batch
from mercury.model.config import ModelConfig
from mercury.schema import build, given


def preset(name: str, vocab: int, context: int, *edits: str) -> tuple[ModelConfig, DiffusionConfig]:
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        shape: Any = OmegaConf.to_container(hydra.compose("info", [f"model={name}", *edits]).model)
    config = build(ModelConfig, {**given(shape), "vocab_size": vocab, "context_length": context})
    return config, DiffusionConfig(mask_token_id=vocab - 1)


def random_batch(diffusion: DiffusionConfig, rows: int, length: int) -> Batch:
    tokens = np.random.default_rng(0).integers(diffusion.mask_token_id or 1, size=(rows, length))
    documents = [Document(row, np.arange(length) > 0, ends=False) for row in tokens]
    return make_batch([Row([one], [seed]) for seed, one in enumerate(documents)], diffusion)


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that PyTorch holds during `work`, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
