"""The memory that rank 0 of `experiment=mercury` holds, with the other 63 ranks faked.

    python benchmarks/one_rank_of_many.py                  # builds its share, and takes no step
    python benchmarks/one_rank_of_many.py --layers 6       # also takes a step, on short rows

PyTorch's fake process group sends nothing, so the step's numbers mean nothing, and its allocations
are real. Live bytes are those that glibc's allocator has handed out.
"""

import argparse
import ctypes
import gc
import os
from typing import Any
from unittest import mock

import bare_training
import lightning
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from workload import resident_bytes

from mercury.cli.launch import Job, launch
from mercury.cli.train import run_config
from mercury.training import optimizer
from mercury.training.start import planned_model
from mercury.training.strategies.fsdp import FSDP

RANKS = 64
GPT2_TOKENS = 50_257


class MallocInfo(ctypes.Structure):
    _fields_ = [("counters", ctypes.c_size_t * 10)]


def live_bytes() -> int:
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    counters = mallinfo2().counters
    return counters[4] + counters[7]  # in mappings of their own, and on the heap


class Gauge(lightning.Callback):
    """Prints the live bytes at each stage of the first step."""

    def __init__(self, parameters: int, outside_layers: int, takes_step: bool) -> None:
        self._parameters, self._outside, self._takes_step = parameters, outside_layers, takes_step
        self._before = live_bytes()

    def report(self, stage: str, gathered: int = 0) -> None:
        live = live_bytes() - self._before
        line = f"{stage:28}{live / 1e9:6.2f} GB, {live / self._parameters:.3f} for each parameter"
        if gathered:
            line += f"; {(live - gathered) / self._parameters:.3f} without the embedding's gather"
        print(line, flush=True)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.report("built")
        if not self._takes_step:
            raise SystemExit

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        self.report("at the loss", 2 * 4 * self._outside)  # It is whole, and so is its gradient.

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        self.report("with the gradients")

    def on_train_batch_end(self, *_: Any) -> None:
        self.report("after the step")


def measure(job: Job, takes_step: bool) -> None:
    config = run_config(job)
    model = planned_model(config).model
    parameters, in_layers = (sum(x.numel() for x in y.parameters()) for y in (model, model.layers))
    print(f"{parameters:,} parameters in {len(model.layers)} layers")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", NODE_RANK="0", LOCAL_RANK="0")
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    gauge = Gauge(parameters, parameters - in_layers, takes_step)
    try:
        with (
            mock.patch.object(FSDP, "values_of_all_ranks", lambda _, value: [value]),
            # Muon's five iterations allocate alike, and each takes minutes on a CPU.
            mock.patch.object(optimizer, "_NEWTON_SCHULZ_STEPS", 1),
        ):
            bare_training.fit(config, [gauge])
    finally:
        print(f"the process peaked at {resident_bytes('VmHWM') / 1e9:.2f} GB resident")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int)
    layers = parser.parse_args().layers
    torch.set_flush_denormal(True)  # What the other ranks "send" is uninitialised memory.
    options = ["experiment=mercury", "device=cpu", "trainer.precision=bf16-mixed"]
    options += ["data.tokenizer=null", f"data.vocab_size={GPT2_TOKENS}", "trainer.max_steps=1"]
    if layers:
        options += [f"model.layers={layers}", "data.max_length=64", f"data.batch_size={RANKS}"]
    launch("train", options, lambda job: measure(job, takes_step=bool(layers)))


if __name__ == "__main__":
    main()
