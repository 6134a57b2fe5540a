"""Who sees whom. One rule gives every attention pattern, in training and in decoding."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.kernels.attention import TILE, tiled_attention, tiles_of

# (layer, query [B, T, heads, D], key, value [B, T, kv_heads, D]) -> [B, T, heads, D]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

PADDING = -1  # the `document` of a slot that holds no token


class Layout(NamedTuple):
    """Where each slot of a batch belongs. Every field is [B, T]."""

    document: Tensor
    position: Tensor  # within the document; a noisy token shares it with its clean copy
    block: Tensor  # the position at which the slot's block starts; a causal token is its own block
    clean: Tensor


def visible(query: Layout, key: Layout) -> Tensor:
    """[B, Tq, Tk]: a token sees the clean blocks before its own, and its block in its stream."""
    q = Layout(*(field[:, :, None] for field in query))
    k = Layout(*(field[:, None, :] for field in key))
    past = k.clean & (k.block < q.block)
    own_block = (k.clean == q.clean) & (k.block == q.block)
    return (k.document == q.document) & (past | own_block)


def as_bias(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """The additive [B, 1, Tq, Tk] mask that SDPA would otherwise build for each layer."""
    return torch.where(seen, 0.0, -torch.inf).to(dtype)[:, None]


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Grouped-query attention on [B, T, heads, D] tensors."""
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    group = query.shape[1] // key.shape[1]
    if query.is_cuda and group > 1:  # the CUDA kernel that takes a mask takes no grouped heads
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    out = F.scaled_dot_product_attention(query, key, value, bias, enable_gqa=not query.is_cuda)
    return out.transpose(1, 2)


def within_batch(layout: Layout, dtype: torch.dtype) -> Attend:
    """Attention among the slots of a batch, with no cache."""
    bias = as_bias(visible(layout, layout), dtype)
    tiled = bias.is_cpu and bias.shape[2] > 2 * TILE and not torch.is_autocast_enabled("cpu")
    tiles = tiles_of(bias) if tiled else None

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if tiles is None or torch.compiler.is_compiling():
            return attention(query, key, value, bias)
        return tiled_attention(query, key, value, tiles)

    return attend
