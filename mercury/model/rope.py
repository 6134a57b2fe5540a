"""Rotary position embeddings (RoPE), with linear, Llama 3 and YaRN scaling.

Of the D rotated dimensions of a head, dimension i is paired with dimension i + D / 2. At position
p, pair i is rotated by the angle

    p * frequency_i,    where frequency_i = base ** (-2 i / D) before any scaling.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mercury.kernels import dispatch
from mercury.model.config import ModelConfig, RopeScaling, RopeSpec

# It takes queries or keys [B, T, heads, head_width], and encodes their positions.
_Encode = Callable[[Tensor], Tensor]


class Rotate(NamedTuple):
    """What RoPE does to the queries and to the keys of one pass."""

    query: _Encode
    key: _Encode


def rotation(positions: Tensor, spec: RopeSpec, dtype: torch.dtype) -> Rotate:
    """Return the rotation for `positions` [B, T]. Angles are float32, whatever `dtype` is."""
    rotate, scaling = _rotation(positions, spec, dtype), spec.scaling
    if scaling is None or not scaling.query_growth:
        return Rotate(rotate, rotate)
    contexts_passed = (positions // scaling.original_context)[..., None, None]
    gain = (1 + scaling.query_growth * contexts_passed.float().log1p()).to(dtype)
    return Rotate(lambda query: rotate(query) * gain, rotate)


def _rotation(positions: Tensor, spec: RopeSpec, dtype: torch.dtype) -> _Encode:
    pair_frequencies = _frequencies(spec, positions.device)
    factor = 1.0 if spec.scaling is None else spec.scaling.attention_factor
    if dtype == torch.float32 and (kernels := dispatch.c_kernels_for(pair_frequencies)):
        table = kernels.rope_table(positions.long(), pair_frequencies, factor)
        return functools.partial(kernels.rotate, table=table)

    angles = positions[..., None, None] * pair_frequencies
    cos = (factor * angles.cos()).to(dtype)
    sin = (factor * angles.sin()).to(dtype)
    cos = torch.cat([cos, cos], -1)
    signed_sin = torch.cat([-sin, sin], -1)
    width = spec.rotated_width

    def rotate(x: Tensor) -> Tensor:
        # Rolling by half the width brings each dimension's partner to its place.
        return torch.addcmul(x * cos, x.roll(width // 2, -1), signed_sin)

    def rotate_leading_part(x: Tensor) -> Tensor:
        return torch.cat([rotate(x[..., :width]), x[..., width:]], -1)

    return rotate if width == spec.head_width else rotate_leading_part


def precompute_frequencies(config: ModelConfig, device: torch.device) -> None:
    """Compute every layer's frequencies now, so that a recorded pass does not hold that work."""
    for spec in config.rope_specs:
        _frequencies(spec, device)


@functools.cache
def _frequencies(spec: RopeSpec, device: torch.device) -> Tensor:
    """Return [rotated_width / 2]: the angle by which each pair turns at each position."""
    pairs = torch.arange(spec.rotated_width // 2, device="cpu")
    unscaled = 1 / spec.base ** (2 * pairs / spec.rotated_width)
    if spec.turning_pairs is not None:
        unscaled[spec.turning_pairs :] = 0
    scaling = spec.scaling
    if scaling is None:
        return unscaled.to(device)
    # A ramp of 0 divides a pair's frequency by the factor, and a ramp of 1 leaves it unchanged.
    if scaling.kind == "llama3":
        ramp = _llama3_ramp(unscaled, scaling)
    elif scaling.kind == "yarn":
        ramp = _yarn_ramp(pairs, spec, scaling)
    else:
        ramp = torch.zeros_like(unscaled)
    return torch.lerp(unscaled / scaling.factor, unscaled, ramp.clamp(0, 1)).to(device)


def _llama3_ramp(unscaled: Tensor, scaling: RopeScaling) -> Tensor:
    """Return a ramp that is linear in how often a pair turns within the original context."""
    turns = scaling.original_context / (2 * math.pi) * unscaled
    return (turns - scaling.beta_slow) / (scaling.beta_fast - scaling.beta_slow)


def _yarn_ramp(pairs: Tensor, spec: RopeSpec, scaling: RopeScaling) -> Tensor:
    """Return a ramp that is linear in a pair's index."""

    def pair_that_turns(times: float) -> float:
        turns_of_first_pair = scaling.original_context / (2 * math.pi)
        return spec.rotated_width / 2 * math.log(turns_of_first_pair / times, spec.base)

    last_fast_pair = max(math.floor(pair_that_turns(scaling.beta_fast)), 0)
    first_slow_pair = min(math.ceil(pair_that_turns(scaling.beta_slow)), spec.rotated_width - 1)
    # If the two coincide, the ramp is a step.
    ramp_length = first_slow_pair - last_fast_pair or 1e-3
    return 1 - (pairs - last_fast_pair) / ramp_length
