"""AdamW, with Muon (Jordan et al., 2024) for the matrices inside the layers.

PyTorch's own Muon would be a second optimizer to schedule and save, and it works in bfloat16, which
most CPUs multiply several times slower than float32.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mercury.model.projection import Projection
from mercury.model.transformer import Transformer
from mercury.training.config import OptimizerConfig

_MOMENTUM = 0.95


def make_optimizer(model: Transformer, config: OptimizerConfig) -> torch.optim.Optimizer:
    matrices = [module.weight for module in model.modules() if isinstance(module, Projection)]
    inner = set(map(id, matrices))
    others = [parameter for parameter in model.parameters() if id(parameter) not in inner]
    lr, inner_lr = config.rates(sum(parameter.numel() for parameter in model.parameters()))
    groups: list[dict[str, Any]] = [
        {"params": matrices, "lr": inner_lr, "muon": config.name == "muon"},
        {"params": others, "lr": lr, "muon": False, "weight_decay": 0.0},
    ]
    return MuonAdamW(
        [{**group, "peak_lr": group["lr"]} for group in groups],
        betas=(config.betas[0], config.betas[1]),
        weight_decay=config.weight_decay,
        fused=True,
    )


def learning_rate_factor(step: int, max_steps: int, config: OptimizerConfig) -> float:
    """Up in a line, level, then down in a line to reach zero just after the last step."""
    warmup = (step + 1) / (min(config.warmup_steps, max_steps // 4) + 1)
    decay = (max_steps - step) / max(config.decay_share * max_steps, 1)
    return min(warmup, 1.0, decay)


class MuonAdamW(torch.optim.AdamW):
    """Groups marked `muon` take Muon's step, and AdamW then finds them without gradients."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            if group["muon"]:
                self._muon_step(group)
        super().step()
        return loss

    @torch.no_grad()
    def _muon_step(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if not state:  # AdamW expects every state to have a step
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
            state["momentum"].lerp_(parameter.grad, 1 - _MOMENTUM)
            nesterov = parameter.grad.lerp(state["momentum"], _MOMENTUM)
            parameter.grad = None
            if parameter.ndim == 3:  # a layer's experts are a batch already
                self._move([(parameter, nesterov)], group)
            else:
                by_shape[parameter.shape].append((parameter, nesterov))
        for matrices in by_shape.values():
            self._move(matrices, group)

    @staticmethod
    def _move(pairs: list[tuple[Tensor, Tensor]], group: dict[str, Any]) -> None:
        """Step parameters of one shape, each along its direction made orthogonal."""
        directions = torch.stack([direction for _, direction in pairs])
        updates = orthogonalise(directions.flatten(0, -3)).unflatten(0, directions.shape[:-2])
        size = group["lr"] * max(1, updates.shape[-2] / updates.shape[-1]) ** 0.5
        for (parameter, _), update in zip(pairs, updates, strict=True):
            parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=size)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Move the singular values of each of [N, rows, columns] close to 1, by Newton-Schulz."""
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
