"""AdamW, with Muon (Jordan et al., 2024) for the matrices inside the layers.

The exponential moving average (EMA) of the weights is part of the optimizer's state. Everything
here but Muon's orthogonalisation then works element by element, and so on whatever shard of a
parameter a device holds.

PyTorch's own Muon would be a second optimizer, takes no sharded or stacked weights, and works in
bfloat16, which most CPUs multiply several times slower than float32.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mercury.model.projection import Projection
from mercury.model.transformer import Transformer
from mercury.training.config import OptimizerConfig

EMA = "ema"  # This is the moving average's key in a parameter's state.
_EMA_WARMUP = 9
_ADAM_EPS = 1e-8
_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
MAX_BATCH_VALUES = 2**25  # Muon takes so many values at once, unless one matrix has more.

# As in PyTorch, with the keys "names", "peak_lr", and for the layers' matrices "muon" and "decay".
ParamGroup = dict[str, Any]
# For each key of the optimizer's state, this device's shard for each parameter of a group.
_States = dict[str, list[Tensor]]


def parameter_groups(model: Transformer, config: OptimizerConfig) -> list[ParamGroup]:
    """Group the names of the trained parameters: the matrices inside the layers, and the rest.

    Call this before the model is sharded, since the default learning rate depends on its size.
    """
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    matrices = {f"{name}.weight" for name, x in model.named_modules() if isinstance(x, Projection)}
    num_parameters = sum(parameter.numel() for parameter in trained.values())
    groups: list[ParamGroup] = [
        {
            "names": [name for name in trained if name in matrices],
            "peak_lr": config.peak_matrix_lr(num_parameters),
            "muon": config.name == "muon",
            "decay": config.weight_decay,
        },
        {
            "names": [name for name in trained if name not in matrices],
            "peak_lr": config.peak_lr(num_parameters),
        },
    ]
    return [group for group in groups if group["names"]]


def learning_rate_factor(step: int, max_steps: float, config: OptimizerConfig) -> float:
    """Warmup-stable-decay: return the factor on the learning rate at `step`, which counts from 0.

    Both ramps are linear, and the second would reach zero just after the last step.
    """
    if max_steps == math.inf:
        return min((step + 1) / (config.warmup_steps + 1), 1.0)
    warmup = (step + 1) / (min(config.warmup_steps, max_steps // 4) + 1)
    decay = (max_steps - step) / max(config.decay_share * max_steps, 1)
    return min(warmup, 1.0, decay)


def local_shard(tensor: Tensor) -> Tensor:
    """Return this device's shard of a `DTensor`, or a plain tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def orthogonalise(directions: list[Tensor]) -> None:
    """Turn whole matrices, or stacks of them, into Muon's updates in place."""
    by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
    for direction in directions:
        by_shape[direction.shape[-2:]].extend(direction if direction.ndim == 3 else [direction])
    for (rows, columns), matrices in by_shape.items():
        scale = max(1, rows / columns) ** 0.5
        size = max(MAX_BATCH_VALUES // (rows * columns), 1)
        for first in range(0, len(matrices), size):
            batch = matrices[first : first + size]
            torch._foreach_copy_(batch, _newton_schulz(torch.stack(batch)).unbind())
            torch._foreach_mul_(batch, scale)


def _newton_schulz(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` [N, rows, columns] close to 1.

    Each step is X <- a X + (b G + c G G) X, where G = X X^T.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.mT if is_tall else x


class MuonAdamW(torch.optim.Optimizer):
    """Updates each group by Muon or by AdamW, and keeps an EMA of the weights.

    It does not count steps, because ZeRO takes one step in several calls. Call `prepare` before
    each. A strategy that shards the matrices passes its own way to `orthogonalise` them.
    """

    def __init__(
        self,
        groups: list[ParamGroup],
        config: OptimizerConfig,
        orthogonalise: Callable[[list[Tensor]], None] = orthogonalise,
    ) -> None:
        super().__init__(groups, {"lr": 0.0, "muon": False, "decay": 0.0})
        self.config = config
        self._orthogonalise = orthogonalise
        self._steps_taken = 0

    def prepare(self, steps_taken: int, lr_factor: float) -> None:
        """Set the next step's number and its learning rates."""
        self._steps_taken = steps_taken
        for group in self.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor

    @property
    def ema_decay(self) -> float:
        """This step's decay. It starts low, or the EMA would be mostly the initial weights."""
        return min(self.config.ema_decay, self._steps_taken / (self._steps_taken + _EMA_WARMUP))

    def state_keys(self, group: ParamGroup) -> list[str]:
        """Return the names of the tensors that are kept for each parameter of `group`."""
        moments = ["momentum"] if group["muon"] else ["exp_avg", "exp_avg_sq"]
        return [*moments, EMA] if self.config.ema_decay else moments

    def init_state(self, parameter: Tensor, group: ParamGroup) -> None:
        """Allocate the state now, so that a checkpoint can be restored into it before any step."""
        for key in self.state_keys(group):
            initial = parameter.detach().clone() if key == EMA else torch.zeros_like(parameter)
            self.state[parameter][key] = initial

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            weights = [local_shard(parameter) for parameter in parameters]
            grads = [parameter.grad for parameter in parameters]
            states = {
                key: [local_shard(self.state[parameter][key]) for parameter in parameters]
                for key in self.state_keys(group)
            }
            if group["muon"]:
                self._muon(weights, grads, states, group)
            else:
                self._adamw(weights, grads, states, group)
            if EMA in states:
                torch._foreach_lerp_(states[EMA], weights, 1 - self.ema_decay)

    def _muon(
        self, weights: list[Tensor], grads: list[Tensor], states: _States, group: ParamGroup
    ) -> None:
        """Step along the orthogonalised Nesterov momentum, which overwrites the gradients."""
        directions = [local_shard(grad) for grad in grads]
        torch._foreach_lerp_(states["momentum"], directions, 1 - _MUON_MOMENTUM)
        torch._foreach_lerp_(directions, states["momentum"], _MUON_MOMENTUM)
        self._orthogonalise(grads)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["decay"])
        torch._foreach_add_(weights, directions, alpha=-group["lr"])

    def _adamw(
        self, weights: list[Tensor], grads: list[Tensor], states: _States, group: ParamGroup
    ) -> None:
        step = torch.full((), self._steps_taken + 1.0, device=weights[0].device)
        torch._fused_adamw_(
            weights,
            [local_shard(grad).contiguous() for grad in grads],
            states["exp_avg"],
            states["exp_avg_sq"],
            [],
            [step] * len(weights),
            lr=group["lr"],
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            weight_decay=group["decay"],
            eps=_ADAM_EPS,
            amsgrad=False,
            maximize=False,
        )
