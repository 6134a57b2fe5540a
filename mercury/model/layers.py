"""The parts of one transformer layer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mercury.kernels.norm import rms_norm
from mercury.model.attention import Attend
from mercury.model.config import ModelConfig
from mercury.model.moe import MixtureOfExperts, Route
from mercury.model.projection import MLP, Projection
from mercury.model.rope import Rotate


class Norm(nn.Module):
    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps, self.centres = config.norm_eps, config.norm == "layer"

    def forward(self, x: Tensor) -> Tensor:
        if self.centres:
            return F.layer_norm(x, self.weight.shape, self.weight.to(x.dtype), eps=self.eps)
        return rms_norm(x, self.weight, self.eps)


class SelfAttention(nn.Module):
    """Projects, normalises and rotates. Who sees whom, and any cache, is `attend`'s business."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.heads = [config.heads, config.kv_heads, config.kv_heads]
        fused, inner = sum(self.heads) * config.head_width, config.heads * config.head_width
        self.qkv = Projection(config, config.width, fused, bias=config.qkv_bias)
        self.out = Projection(config, inner, config.width, bias=config.out_bias)
        self.query_norm, self.key_norm = (
            Norm(config, config.head_width) if config.qk_norm else nn.Identity() for _ in range(2)
        )

    def forward(self, x: Tensor, rope: Rotate, attend: Attend, noisy: Tensor | None) -> Tensor:
        fused = self.qkv(x, None, noisy).unflatten(-1, (sum(self.heads), -1))
        query, key, value = fused.split(self.heads, -2)
        query, key = rope(self.query_norm(query)), rope(self.key_norm(key))
        return self.out(attend(self.index, query, key, value).flatten(-2), None, noisy)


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
    """A shift, a scale and perhaps a gate, from the time. Starts as a no-op."""

    def __init__(self, config: ModelConfig, gated: bool = True) -> None:
        super().__init__()
        start = torch.zeros((2 + gated) * config.width)
        start[2 * config.width :] = 1
        self.weight = nn.Parameter(torch.zeros(len(start), config.time_width))
        self.bias = nn.Parameter(start)

    def forward(self, time: Tensor, x: Tensor) -> list[Tensor]:
        """`x` shifted and scaled, and any gate."""
        shift, scale, *gate = F.linear(time, self.weight, self.bias).split(x.shape[-1], -1)
        return [torch.addcmul(shift, x, 1 + scale), *gate]


class Branch(nn.Module):
    """x + body(norm(x)), modulated by the time where the model takes one."""

    def __init__(self, config: ModelConfig, body: nn.Module) -> None:
        super().__init__()
        self.norm = Norm(config, config.width)
        self.modulation = Modulation(config) if config.time_conditioning else None
        self.body = body

    def forward(self, x: Tensor, time: Tensor | None, *context: object) -> Tensor:
        if self.modulation is None:
            return x + self.body(self.norm(x), *context)
        inner, gate = self.modulation(time, self.norm(x))
        return x + gate * self.body(inner, *context)


def selected(x: Tensor, select: Tensor) -> Tensor:
    return x.flatten(0, 1).index_select(0, select)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.attention = Branch(config, SelfAttention(config, index))
        moe = config.moe if config.moe and index >= config.moe.dense_layers else None
        self.routed = moe is not None
        mlp = MixtureOfExperts(config, moe) if moe else MLP(config, config.mlp_width)
        self.mlp = Branch(config, mlp)

    def compile_branches(self) -> None:
        """Experts stay eager: their grouped product compiles in bfloat16 alone."""
        for branch in (self.attention,) if self.routed else (self.attention, self.mlp):
            branch.compile(dynamic=True)

    def forward(
        self,
        x: Tensor,
        time: Tensor | None,
        rope: Rotate,
        attend: Attend,
        noisy: Tensor | None,
        select: Tensor | None,
    ) -> tuple[Tensor, Route | None]:
        x = self.attention(x, time, rope, attend, noisy)
        if select is not None:
            x = selected(x, select)
            time, noisy = (None if one is None else selected(one, select) for one in (time, noisy))
        routes: list[Route] = []
        x = self.mlp(x, time, routes.append if self.routed else None, noisy)
        return x, routes[0]._replace(slots=select) if routes else None
