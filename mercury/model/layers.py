"""The parts of one transformer layer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mercury.kernels.norm import rms_norm
from mercury.model.attention import Attend
from mercury.model.config import ModelConfig
from mercury.model.experts import MixtureOfExperts, Route
from mercury.model.projection import GatedMLP, Projection

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, each [B, T, 1, head_width]


def rotation(position: Tensor, config: ModelConfig, dtype: torch.dtype) -> Rotation:
    """RoPE, pairing the first half of a head with the second. Angles are taken in float32."""
    exponent = torch.arange(0, config.head_width, 2, device=position.device) / config.head_width
    angle = position[..., None, None] * config.rope_base**-exponent
    cos, sin = angle.cos().to(dtype), angle.sin().to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _rotate(x: Tensor, rope: Rotation) -> Tensor:
    return torch.addcmul(x * rope[0], x.roll(x.shape[-1] // 2, -1), rope[1])


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class SelfAttention(nn.Module):
    """Projects, normalises and rotates. Who sees whom, and any cache, is `attend`'s business."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.heads = [config.heads, config.kv_heads, config.kv_heads]
        self.qkv = Projection(config, config.width, sum(self.heads) * config.head_width)
        self.out = Projection(config, config.heads * config.head_width, config.width)
        self.query_norm, self.key_norm = (
            RMSNorm(config.head_width, config.norm_eps) if config.qk_norm else nn.Identity()
            for _ in range(2)
        )

    def forward(self, x: Tensor, rope: Rotation, attend: Attend) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, -2)
        query, key = _rotate(self.query_norm(query), rope), _rotate(self.key_norm(key), rope)
        return self.out(attend(self.index, query, key, value).flatten(-2))


class TimeEmbedding(nn.Module):
    """From each token's noise level sigma to the vector that modulates the layers."""

    FREQUENCIES = 128

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(2 * self.FREQUENCIES, width)
        self.second = nn.Linear(width, width)

    def forward(self, sigma: Tensor) -> Tensor:
        steps = torch.arange(self.FREQUENCIES, device=sigma.device) / self.FREQUENCIES
        angle = sigma.float()[..., None] * torch.exp(-math.log(10_000) * steps)
        features = torch.cat([angle.cos(), angle.sin()], -1).to(self.first.weight.dtype)
        return F.silu(self.second(F.silu(self.first(features))))


class Modulation(nn.Module):
    """A shift, a scale and a gate for one residual branch, from the time. Starts as a no-op."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3 * config.width, config.time_width))
        self.bias = nn.Parameter(torch.zeros(3 * config.width))

    def forward(self, time: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The branch's input, and the factor for its output."""
        shift, scale, gate = F.linear(time, self.weight, self.bias).chunk(3, -1)
        return torch.addcmul(shift, x, 1 + scale), 1 + gate


class Branch(nn.Module):
    """x + body(norm(x)), modulated by the time where the model takes one."""

    def __init__(self, config: ModelConfig, body: nn.Module) -> None:
        super().__init__()
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.modulation = Modulation(config) if config.time_conditioning else None
        self.body = body

    def forward(self, x: Tensor, time: Tensor | None, *context: object) -> Tensor:
        if self.modulation is None:
            return x + self.body(self.norm(x), *context)
        inner, gate = self.modulation(time, self.norm(x))
        return x + gate * self.body(inner, *context)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.attention = Branch(config, SelfAttention(config, index))
        moe = config.moe if config.moe and index >= config.moe.dense_layers else None
        self.routed = moe is not None
        mlp = MixtureOfExperts(config, moe) if moe else GatedMLP(config, config.mlp_width)
        self.mlp = Branch(config, mlp)

    def forward(
        self, x: Tensor, time: Tensor | None, rope: Rotation, attend: Attend, select: Tensor | None
    ) -> tuple[Tensor, list[Route]]:
        x = self.attention(x, time, rope, attend)
        if select is not None:
            x = x.flatten(0, 1).index_select(0, select)
            time = None if time is None else time.flatten(0, 1).index_select(0, select)
        routes: list[Route] = []
        x = self.mlp(x, time, routes) if self.routed else self.mlp(x, time)
        return x, [route._replace(slots=select) for route in routes]
