"""Rotary positions, pairing the first half of the rotated dimensions with the second."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from mercury.kernels import native
from mercury.model.config import ModelConfig, RopeScaling

Rotate = Callable[[Tensor], Tensor]  # on [B, T, heads, head_width]


def rotation(position: Tensor, config: ModelConfig, dtype: torch.dtype) -> Rotate:
    """For `position` [B, T]. Angles are taken in float32."""
    width, scaling = config.rope_width or config.head_width, config.rope_scaling
    frequency = frequencies(config, position.device)
    gain = 1.0 if scaling is None else scaling.attention_factor
    if dtype == torch.float32 and (kernels := native.kernels_for(frequency)):
        table = kernels.rope_table(position.long(), frequency, gain)
        return functools.partial(kernels.rotate, table=table)
    angle = position[..., None, None] * frequency
    cos, sin = (gain * angle.cos()).to(dtype), (gain * angle.sin()).to(dtype)
    cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def rotate(x: Tensor) -> Tensor:
        return torch.addcmul(x * cos, x.roll(width // 2, -1), sin)

    if width == config.head_width:
        return rotate
    return lambda x: torch.cat([rotate(x[..., :width]), x[..., width:]], -1)


def frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    """[pairs]: the angle by which each pair turns at each position. It is computed once."""
    width = config.rope_width or config.head_width
    return _frequencies(width, config.rope_base, config.rope_scaling, device)


@functools.cache
def _frequencies(
    width: int, base: float, scaling: RopeScaling | None, device: torch.device
) -> Tensor:
    pair = torch.arange(width // 2, device="cpu")
    frequency = 1 / base ** (2 * pair / width)
    if scaling is None:
        return frequency.to(device)
    # A pair that turns often within the original context keeps its speed. A slow one is slowed by
    # `factor`. Between the two, Llama 3 blends by the count of turns and YaRN by the pair's index.
    turns = scaling.original_context / (2 * math.pi)
    kept = torch.zeros_like(frequency)
    if scaling.kind == "llama3":
        kept = (turns * frequency - scaling.beta_slow) / (scaling.beta_fast - scaling.beta_slow)
    elif scaling.kind == "yarn":
        fast, slow = (
            width / 2 * math.log(turns / count, base)
            for count in (scaling.beta_fast, scaling.beta_slow)
        )
        fast, slow = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
        kept = 1 - (pair - fast) / (slow - fast or 1e-3)
    return torch.lerp(frequency / scaling.factor, frequency, kept.clamp(0, 1)).to(device)
