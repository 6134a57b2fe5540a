"""Who sees whom. One rule gives every attention pattern, in training and in decoding."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from mercury.kernels.attention import TILE, tiled_attention, tiles_of
from mercury.kernels.dispatch import require_close, trusted
from mercury.model.config import ModelConfig

# (layer, query [B, T, heads, D], key, value [B, T, kv_heads, D]) -> [B, T, heads, D]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

PADDING = -1  # the `document` of a slot that holds no token
_WORTH_SKIPPING = 512  # slots in a row


class Layout(NamedTuple):
    """Where each slot of a batch belongs. Every field is [B, T]."""

    document: Tensor
    position: Tensor  # within the document; a noisy token shares it with its clean copy
    block_start: Tensor  # the first position of its block; a causal token is a block of its own
    is_clean: Tensor


def visible(query: Layout, key: Layout) -> Tensor:
    """[B, Tq, Tk]."""
    return sees(Layout(*(x[:, :, None] for x in query)), Layout(*(x[:, None, :] for x in key)))


def sees(q: Layout, k: Layout) -> Tensor:
    """A token sees the clean blocks before its own, and its block in its stream."""
    past = k.is_clean & (k.block_start < q.block_start)
    own_block = (k.is_clean == q.is_clean) & (k.block_start == q.block_start)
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


def block_sparse(layout: Layout, dtype: torch.dtype) -> Attend:
    """FlexAttention, which skips the tiles that the rule hides. It has never run on a GPU."""

    def rule(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees(*(Layout(*(x[row, slot] for x in layout)) for slot in (query, key)))

    (rows, length), device = layout.is_clean.shape, layout.is_clean.device
    mask, flex = create_block_mask(rule, rows, None, length, length, device), _flex(device.type)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own = (x.transpose(1, 2).to(dtype) for x in (query, key, value))
        return flex(*own, block_mask=mask, enable_gqa=True).transpose(1, 2)

    return attend


@functools.cache
def _flex(kind: str) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True) if kind == "cuda" else flex_attention


def _check(layout: Layout, dtype: torch.dtype, config: ModelConfig) -> None:
    """With the model's own heads, since each shape is compiled apart."""
    layout = Layout(*(field[:2, :1024].clone() for field in layout))
    heads, generator = [config.heads, *[config.kv_heads] * 2], torch.Generator().manual_seed(0)
    x = torch.randn(*layout.is_clean.shape, sum(heads), config.head_width, generator=generator)
    x = x.to(layout.is_clean.device, dtype).requires_grad_()
    query, key, value = x.split(heads, 2)
    ours = block_sparse(layout, dtype)(0, query, key, value)
    theirs = attention(query, key, value, as_bias(visible(layout, layout), dtype))
    require_close(ours, theirs, dtype)
    found, wanted = (torch.autograd.grad(out.square().sum(), x)[0] for out in (ours, theirs))
    require_close(found, wanted, dtype)


def within_batch(layout: Layout, dtype: torch.dtype, config: ModelConfig | None = None) -> Attend:
    """Attention among the slots of a batch, with no cache."""
    device, long = layout.is_clean.device, layout.is_clean.shape[1] >= _WORTH_SKIPPING
    if config and long and device.type == "cuda" and torch.is_grad_enabled():
        own = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else dtype
        variant = own, config.heads, config.kv_heads, config.head_width
        if trusted("block-sparse attention", device, variant, lambda: _check(layout, own, config)):
            return block_sparse(layout, own)
    bias = as_bias(visible(layout, layout), dtype)
    tiled = bias.is_cpu and bias.shape[2] > 2 * TILE and not torch.is_autocast_enabled("cpu")
    tiles = tiles_of(bias) if tiled else None

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if tiles is None or torch.compiler.is_compiling():
            return attention(query, key, value, bias)
        return tiled_attention(query, key, value, tiles)

    return attend
