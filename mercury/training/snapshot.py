"""A run's tensors as one process would hold them. Every rank must call; rank 0 gets the result."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from mercury.training.module import DiffusionModule
from mercury.training.optimizer import AVERAGE

Weights = dict[str, Tensor]


def final_weights(module: DiffusionModule) -> Weights:
    """What is validated: the moving average, if there is one."""
    key = AVERAGE if module.config.optimizer.ema_decay else None
    parameters = module.model.named_parameters()
    found = {name: _gather(module, x, key if x.requires_grad else None) for name, x in parameters}
    return found | module.buffer_averages


def save_tensors(module: DiffusionModule, checkpoint: dict[str, Any]) -> None:
    """Frozen weights are left out: the run stores them once."""
    state: Weights = dict(module.named_buffers())
    moments: dict[str, Weights] = {}
    for name, parameter, keys in _trained(module):
        state[f"model.{name}"] = _gather(module, parameter, None)
        moments[name] = {key: _gather(module, parameter, key) for key in keys}
        if AVERAGE in keys:
            state[f"ema.{name}"] = moments[name].pop(AVERAGE)
    state |= {f"ema.{name}": average for name, average in module.buffer_averages.items()}
    checkpoint.update(state_dict=state, optimizer_states=[moments])


def restore_tensors(module: DiffusionModule, checkpoint: Mapping[str, Any]) -> None:
    """All but the model's own weights, which it had before it was shared out."""
    state, (moments,) = checkpoint["state_dict"], checkpoint["optimizer_states"]
    for name, parameter, keys in _trained(module):
        for key in keys:
            whole = state[f"ema.{name}"] if key == AVERAGE else moments[name][key]
            module.holding.scatter(parameter, key, whole)
    for name, buffer in module.named_buffers():
        buffer.copy_(state[name])
    for name, average in module.buffer_averages.items():
        average.copy_(state[f"ema.{name}"])


def _trained(module: DiffusionModule) -> Iterator[tuple[str, nn.Parameter, list[str]]]:
    optimizer = module.holding.optimizer
    for own, group in zip(module.groups, optimizer.param_groups, strict=True):
        for name in own["names"]:
            yield name, module.model.get_parameter(name), optimizer.state_keys(group)


def _gather(module: DiffusionModule, parameter: Tensor, key: str | None) -> Tensor:
    """What was sharded may not fit a device, so it goes to the host a tensor at a time."""
    whole = module.holding.gather(parameter, key)
    if not module.holding.shards:
        return whole
    return whole.cpu() if module.trainer.is_global_zero else whole.new_empty(0)
