"""The tensors of a run's state, by the names that they have in a checkpoint of any layout."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from mercury.checkpoint.training_checkpoint import (
    EMA_PREFIX,
    MODEL_PREFIX,
    TrainingCheckpoint,
    moment_name,
)
from mercury.training.module import DiffusionModule
from mercury.training.optimizer import EMA


class Entry(NamedTuple):
    """One stored tensor. A strategy's methods take its `tensor` and its `key`."""

    name: str
    tensor: Tensor  # a buffer or a parameter
    key: str | None = None  # If it is set, the entry is this part of the parameter's state.


def state_entries(module: DiffusionModule) -> Iterator[Entry]:
    """Yield all that training changes, in the same order on every rank."""
    for name, buffer in module.named_buffers():
        yield Entry(name, buffer)
    optimizer = module.strategy.optimizer
    for named, group in zip(module.groups, optimizer.param_groups, strict=True):
        for name in named["names"]:
            parameter = module.model.get_parameter(name)
            yield Entry(MODEL_PREFIX + name, parameter)
            for key in optimizer.state_keys(group):
                yield Entry(
                    EMA_PREFIX + name if key == EMA else moment_name(name, key), parameter, key
                )
    for name, ema in module.buffer_ema.items():
        yield Entry(EMA_PREFIX + name, ema)


def frozen_entries(module: DiffusionModule) -> list[Entry]:
    """Return the weights that training does not change, which are stored only once."""
    return [Entry(name, x) for name, x in module.model.named_parameters() if not x.requires_grad]


def restore_state(
    module: DiffusionModule, saved: TrainingCheckpoint, counters: dict[str, Any]
) -> None:
    """Restore all but the model, which started with its saved weights.

    `counters` is Lightning's copy of the checkpoint, from which it is about to restore its loops.
    """
    for name, tensor, key in state_entries(module):
        if not name.startswith(MODEL_PREFIX):
            module.strategy.restore(tensor, key, functools.partial(saved.tensors.read, name))
    module.skipped_steps = counters["skipped_steps"]
    _recount_micro_batches(counters, module.trainer.accumulate_grad_batches)


def _recount_micro_batches(checkpoint: dict[str, Any], accumulation: int) -> None:
    """Rewrite Lightning's counts of micro-batches, as if the run had always had `accumulation`.

    Lightning steps when its count is a multiple of the accumulation, which a resume may change.
    """
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    for counts in (progress["total"], progress["current"]):
        shift = checkpoint["global_step"] * accumulation - counts["ready"]
        for name in counts:
            counts[name] += shift
