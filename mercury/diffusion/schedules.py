"""Noise schedules: the total noise sigma(t), from t = 0 (data) to t = 1 (noise).

A token escapes all noise up to time t with probability exp(-sigma(t)). Give these float64 times:
near t = 1 the rate divides by a difference of nearly equal numbers.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mercury.errors import MercuryError
from mercury.schema import Checked, Positive, Range, build_named

MIN_TIME = 1e-3  # the loss weight diverges at t = 0, so training and sampling both stop here


class Step(NamedTuple):
    """One step back in time."""

    sigma: Tensor
    sigma_next: Tensor
    linear_drop: Tensor  # sigma - sigma_next to first order, which is what an Euler step uses


class Schedule(Checked, ABC):
    name: ClassVar[str]

    @abstractmethod
    def sigma(self, t: Tensor) -> Tensor: ...

    @abstractmethod
    def rate(self, t: Tensor) -> Tensor:
        """d sigma / dt."""

    def step(self, t: Tensor, dt: Tensor) -> Step:
        return Step(self.sigma(t), self.sigma(t - dt), self.rate(t) * dt)

    def span(self) -> tuple[float, float]:
        """The least and the greatest sigma that a model meets."""
        low, high = self.sigma(torch.tensor([MIN_TIME, 1.0], dtype=torch.float64)).tolist()
        return low, high


@dataclass(frozen=True)
class LogLinear(Schedule):
    """A token is hit with probability (1 - eps) t."""

    name = "loglinear"
    eps: Annotated[float, Range(0, 1, "()")] = 1e-3

    def sigma(self, t: Tensor) -> Tensor:
        return -torch.log1p(-(1 - self.eps) * t)

    def rate(self, t: Tensor) -> Tensor:
        return (1 - self.eps) / (1 - (1 - self.eps) * t)


@dataclass(frozen=True)
class Cosine(Schedule):
    """A token escapes with probability eps + (1 - eps) cos(pi t / 2)."""

    name = "cosine"
    eps: Annotated[float, Range(0, 1, "()")] = 1e-3

    def sigma(self, t: Tensor) -> Tensor:
        return -torch.log(self.eps + (1 - self.eps) * torch.cos(t * math.pi / 2))

    def rate(self, t: Tensor) -> Tensor:
        return (1 - self.eps) * math.pi / 2 * torch.sin(t * math.pi / 2) * self.sigma(t).exp()


@dataclass(frozen=True)
class Geometric(Schedule):
    """sigma_min^(1 - t) sigma_max^t."""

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


SCHEDULES: dict[str, type[Schedule]] = {cls.name: cls for cls in (LogLinear, Cosine, Geometric)}


def schedule_from_dict(values: Mapping[str, Any]) -> Schedule:
    return build_named("schedule", SCHEDULES, values)


def schedule_to_dict(schedule: Schedule) -> dict[str, Any]:
    return {"name": schedule.name, **asdict(schedule)}  # type: ignore[call-overload]
