"""Gather a run's state as one process would hold it, and scatter it back to the ranks.

So every strategy writes the same checkpoint, and can resume any other's. Every rank must call these
functions, because they communicate. Only rank 0's result is complete.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from mercury.training.checkpointing.folder import EMA_PREFIX, MODEL_PREFIX
from mercury.training.module import DiffusionModule
from mercury.training.optimizer import EMA

Weights = dict[str, Tensor]


def gather_ema_weights(module: DiffusionModule) -> Weights:
    """Return the model's state dict as it would be exported: the EMA, wherever there is one."""
    weights = {}
    for name, parameter in module.model.named_parameters():
        has_ema = module.config.optimizer.ema_decay and parameter.requires_grad
        weights[name] = _gather(module, parameter, EMA if has_ema else None)
    return weights | module.buffer_ema


def save_state(module: DiffusionModule, checkpoint: dict[str, Any]) -> None:
    """Add the run's state to `checkpoint`. Frozen weights are left out, and stored once apart."""
    state: Weights = dict(module.named_buffers())
    moments: dict[str, Weights] = {}
    for name, parameter, keys in _trained_parameters(module):
        state[MODEL_PREFIX + name] = _gather(module, parameter, None)
        moments[name] = {key: _gather(module, parameter, key) for key in keys}
        if EMA in keys:
            state[EMA_PREFIX + name] = moments[name].pop(EMA)
    for name, ema in module.buffer_ema.items():
        state[EMA_PREFIX + name] = ema
    checkpoint["state_dict"] = state
    checkpoint["optimizer_states"] = [moments]
    checkpoint["skipped_steps"] = module.skipped_steps


def restore_state(module: DiffusionModule, checkpoint: dict[str, Any]) -> None:
    """Restore all but the model's parameters, which rank 0 loaded before they were sharded."""
    state = checkpoint["state_dict"]
    (moments,) = checkpoint["optimizer_states"]
    for name, parameter, keys in _trained_parameters(module):
        for key in keys:
            whole = state[EMA_PREFIX + name] if key == EMA else moments[name][key]
            module.strategy.scatter(parameter, key, whole)
    for name, buffer in module.named_buffers():
        buffer.copy_(state[name])
    for name, ema in module.buffer_ema.items():
        ema.copy_(state[EMA_PREFIX + name])
    module.skipped_steps = checkpoint["skipped_steps"]
    _recount_micro_batches(checkpoint, module.trainer.accumulate_grad_batches)


def _recount_micro_batches(checkpoint: dict[str, Any], accumulation: int) -> None:
    """Rewrite Lightning's counts of micro-batches, as if the run had always had `accumulation`.

    Lightning steps when its count is a multiple of the accumulation, which a resume may change.
    """
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    for counts in (progress["total"], progress["current"]):
        shift = checkpoint["global_step"] * accumulation - counts["ready"]
        for name in counts:
            counts[name] += shift


def _trained_parameters(module: DiffusionModule) -> Iterator[tuple[str, nn.Parameter, list[str]]]:
    """Yield each trained parameter's name, the parameter, and the keys of its optimizer state."""
    optimizer = module.strategy.optimizer
    for named, group in zip(module.groups, optimizer.param_groups, strict=True):
        for name in named["names"]:
            yield name, module.model.get_parameter(name), optimizer.state_keys(group)


def _gather(module: DiffusionModule, parameter: Tensor, key: str | None) -> Tensor:
    whole = module.strategy.gather(parameter, key)
    if not module.strategy.is_sharded:
        return whole
    # What was sharded may not fit one device, so it goes to rank 0's host a tensor at a time.
    return whole.cpu() if module.trainer.is_global_zero else whole.new_empty(0)
