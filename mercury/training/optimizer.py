"""AdamW, with Muon (Jordan et al., 2024) for the matrices inside the layers.

The moving average of the weights is part of its state. Everything here but Muon's orthogonalising
is then element by element, and works on whatever share of a parameter a device holds.

PyTorch's own Muon would be a second optimizer, takes no sharded or stacked weights, and works in
bfloat16, which most CPUs multiply several times slower than float32.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mercury.model.projection import Projection
from mercury.model.transformer import Transformer
from mercury.training.config import OptimizerConfig

AVERAGE = "average"
_MOMENTUM = 0.95
_EPS = 1e-8

Group = dict[str, Any]


def parameter_groups(model: Transformer, config: OptimizerConfig) -> list[Group]:
    """Of the model as one process holds it, since the default rate depends on its size."""
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    inner = {f"{name}.weight" for name, m in model.named_modules() if isinstance(m, Projection)}
    lr, inner_lr = config.rates(sum(model.get_parameter(name).numel() for name in trained))
    matrices = {"peak_lr": inner_lr, "muon": config.name == "muon", "decay": config.weight_decay}
    groups: list[Group] = [
        {"names": [name for name in trained if name in inner], **matrices},
        {"names": [name for name in trained if name not in inner], "peak_lr": lr},
    ]
    return [group for group in groups if group["names"]]


def learning_rate_factor(step: int, max_steps: int, config: OptimizerConfig) -> float:
    """Up in a line, level, then down in a line to reach zero just after the last step."""
    warmup = (step + 1) / (min(config.warmup_steps, max_steps // 4) + 1)
    decay = (max_steps - step) / max(config.decay_share * max_steps, 1)
    return min(warmup, 1.0, decay)


def local(tensor: Tensor) -> Tensor:
    """This device's share of a tensor that may be sharded."""
    return getattr(tensor, "_local_tensor", tensor)


class MuonAdamW(torch.optim.Optimizer):
    """It counts no steps: `prepare` says which comes next, since ZeRO takes one in many calls."""

    def __init__(self, groups: list[Group], config: OptimizerConfig) -> None:
        super().__init__(groups, {"lr": 0.0, "muon": False, "decay": 0.0})
        self.config, self._taken = config, 0
        self.orthogonalise: Callable[[list[Tensor]], None] = orthogonalise

    def prepare(self, taken: int, factor: float) -> None:
        self._taken = taken
        for group in self.param_groups:
            group["lr"] = group["peak_lr"] * factor

    @property
    def average_decay(self) -> float:
        """A short memory at first, or the average would be mostly the random start."""
        return min(self.config.ema_decay, self._taken / (self._taken + 9))

    def state_keys(self, group: Group) -> list[str]:
        moments = ["momentum"] if group["muon"] else ["exp_avg", "exp_avg_sq"]
        return moments + [AVERAGE] * bool(self.config.ema_decay)

    def start_state(self, parameter: Tensor, group: Group) -> None:
        for key in self.state_keys(group):
            start = parameter.detach().clone() if key == AVERAGE else torch.zeros_like(parameter)
            self.state[parameter][key] = start

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (parameters := [one for one in group["params"] if one.grad is not None]):
                continue
            weights, grads = list(map(local, parameters)), [one.grad for one in parameters]
            state = {
                key: [local(self.state[one][key]) for one in parameters]
                for key in self.state_keys(group)
            }
            (self._muon if group["muon"] else self._adamw)(weights, grads, state, group)
            if AVERAGE in state:
                torch._foreach_lerp_(state[AVERAGE], weights, 1 - self.average_decay)

    def _muon(self, weights: list[Tensor], grads: list[Tensor], state: Group, group: Group) -> None:
        directions = list(map(local, grads))  # the gradients are overwritten
        torch._foreach_lerp_(state["momentum"], directions, 1 - _MOMENTUM)
        torch._foreach_lerp_(directions, state["momentum"], _MOMENTUM)
        self.orthogonalise(grads)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["decay"])
        torch._foreach_add_(weights, directions, alpha=-group["lr"])

    def _adamw(
        self, weights: list[Tensor], grads: list[Tensor], state: Group, group: Group
    ) -> None:
        step = torch.full((), self._taken + 1.0, device=weights[0].device)
        torch._fused_adamw_(
            weights,
            [local(grad).contiguous() for grad in grads],
            state["exp_avg"],
            state["exp_avg_sq"],
            [],
            [step] * len(weights),
            lr=group["lr"],
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            weight_decay=group["decay"],
            eps=_EPS,
            amsgrad=False,
            maximize=False,
        )


def orthogonalise(directions: list[Tensor]) -> None:
    """Turn whole matrices into Muon's updates, in place."""
    batches = defaultdict(list)
    for index, direction in enumerate(directions):  # a layer's experts are a batch already
        batches[direction.shape if direction.ndim == 2 else index].append(direction)
    for batch in batches.values():
        stack = torch.stack(batch)
        updates = _newton_schulz(stack.flatten(0, -3)).unflatten(0, stack.shape[:-2])
        size = max(1, stack.shape[-2] / stack.shape[-1]) ** 0.5
        for direction, update in zip(batch, updates, strict=True):
            direction.copy_(update).mul_(size)


def _newton_schulz(matrices: Tensor) -> Tensor:
    """Move the singular values of each of [N, rows, columns] close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x.mT if tall else x
