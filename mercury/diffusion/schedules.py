"""Noise schedules: the total noise sigma(t), from t = 0 (data) to t = 1 (noise).

A token escapes all noise up to time t with probability exp(-sigma(t)). Give these float64 times:
near t = 1 the rate divides by a difference of nearly equal numbers.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from mercury.errors import MercuryError
from mercury.registry import Registered, Registry, register_class
from mercury.schema import Positive, Range, build_named

MIN_TIME = 1e-3  # The loss's weight diverges at t = 0, so training and sampling stop here.


class Step(NamedTuple):
    """The noise levels of one step back in time, from `sigma` to the lower `sigma_next`."""

    sigma: Tensor
    sigma_next: Tensor
    linear_drop: Tensor  # sigma - sigma_next to first order, which is what an Euler step uses


SCHEDULES = Registry[type["Schedule"]]("schedule")


class Schedule(Registered):
    """The base of a noise schedule, which `schedule=NAME` chooses."""

    registry = SCHEDULES

    @abstractmethod
    def sigma(self, t: Tensor) -> Tensor:
        """Return the total noise at each time `t`. It must be positive and rise with `t`."""

    def rate(self, t: Tensor) -> Tensor:
        """Return d sigma / dt, by autograd unless a subclass has a formula."""
        with torch.inference_mode(False), torch.enable_grad():
            t = t.detach().clone().requires_grad_()
            return torch.autograd.grad(self.sigma(t).sum(), t)[0]

    def step(self, t: Tensor, dt: Tensor) -> Step:
        """Return the step from `t` back to `t - dt`."""
        return Step(self.sigma(t), self.sigma(t - dt), self.rate(t) * dt)

    def span(self) -> tuple[float, float]:
        """Return the least and the greatest sigma that a model meets."""
        low, high = self.sigma(torch.tensor([MIN_TIME, 1.0], dtype=torch.float64)).tolist()
        return low, high


@register_class
@dataclass(frozen=True)
class LogLinear(Schedule):
    """A token is hit with probability (1 - eps) t."""

    name = "loglinear"
    eps: Annotated[float, Range(0, 1, "()")] = 1e-3

    def sigma(self, t: Tensor) -> Tensor:
        return -torch.log1p(-(1 - self.eps) * t)

    def rate(self, t: Tensor) -> Tensor:
        return (1 - self.eps) / (1 - (1 - self.eps) * t)


@register_class
@dataclass(frozen=True)
class Cosine(Schedule):
    """A token escapes with probability eps + (1 - eps) cos(pi t / 2)."""

    name = "cosine"
    eps: Annotated[float, Range(0, 1, "()")] = 1e-3

    def sigma(self, t: Tensor) -> Tensor:
        return -torch.log(self.eps + (1 - self.eps) * torch.cos(t * math.pi / 2))

    def rate(self, t: Tensor) -> Tensor:
        return (1 - self.eps) * math.pi / 2 * torch.sin(t * math.pi / 2) * self.sigma(t).exp()


@register_class
@dataclass(frozen=True)
class Geometric(Schedule):
    """The noise level is sigma_min^(1 - t) sigma_max^t, as in SEDD with uniform noise."""

    name = "geometric"
    sigma_min: Positive = 1e-4
    sigma_max: Positive = 20.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sigma_min >= self.sigma_max:
            raise MercuryError("schedule.sigma_min must be below schedule.sigma_max")

    def sigma(self, t: Tensor) -> Tensor:
        return self.sigma_min ** (1 - t) * self.sigma_max**t

    def rate(self, t: Tensor) -> Tensor:
        return self.sigma(t) * math.log(self.sigma_max / self.sigma_min)


def schedule_from_dict(values: Mapping[str, Any]) -> Schedule:
    """Make the schedule that `values["name"]` names, with the other values as its options."""
    schedule = build_named("schedule", SCHEDULES, values)
    sigma = schedule.sigma(torch.linspace(MIN_TIME, 1, 64, dtype=torch.float64, device="cpu"))
    if not (sigma.isfinite().all() and sigma[0] > 0 and (sigma.diff() > 0).all()):
        raise MercuryError(
            f"schedule={schedule.name} needs a sigma that is finite and rises from 0"
        )
    return schedule


def schedule_to_dict(schedule: Schedule) -> dict[str, Any]:
    return {"name": schedule.name, **asdict(schedule)}  # type: ignore[call-overload]
