"""Masked attention on CPU that skips what the mask hides.

Two streams see about a quarter of their square. Each tile of queries therefore meets only the keys
that one of them sees. Those are gathered again for the gradient, so no copy is kept.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

TILE = 192  # PyTorch's kernel works in smaller, slower pieces below this


class Tile(NamedTuple):
    queries: slice
    keys: Tensor  # indices
    bias: Tensor  # [B, 1, queries, keys]


def tiles_of(bias: Tensor) -> list[Tile]:
    """From an additive mask [B, 1, Tq, Tk]."""
    tiles = []
    for index, rows in enumerate(bias.split(TILE, 2)):
        keys = (rows.amax((0, 1, 2)) == 0).nonzero()[:, 0]
        tiles.append(Tile(slice(index * TILE, (index + 1) * TILE), keys, rows[..., keys]))
    return tiles


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile]) -> Tensor:
    """On [B, T, heads, D] tensors. The copy of `value` frees the projection that it is cut from."""
    return _Tiled.apply(query, key, value.contiguous(), tiles)


def _heads_first(*tensors: Tensor) -> Iterator[Tensor]:
    return (x.transpose(1, 2) for x in tensors)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile]) -> Tensor:
        out, ctx.tiles, ctx.normalisers = query.new_empty(query.shape), tiles, []
        for queries, keys, bias in tiles:
            own = query[:, queries], key.index_select(1, keys), value.index_select(1, keys)
            part, normaliser = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *_heads_first(*own), attn_mask=bias
            )
            out[:, queries] = part.transpose(1, 2)
            ctx.normalisers.append(normaliser)
        ctx.save_for_backward(query, key, value, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, out = ctx.saved_tensors
        of_query, of_key, of_value = map(torch.zeros_like, (query, key, value))
        for (queries, keys, bias), normaliser in zip(ctx.tiles, ctx.normalisers, strict=True):
            own = query[:, queries], key.index_select(1, keys), value.index_select(1, keys)
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *_heads_first(grad[:, queries], *own, out[:, queries]),
                *(normaliser, 0.0, False),
                attn_mask=bias,
            )
            of_query[:, queries], for_keys, for_values = _heads_first(*parts)
            of_key.index_add_(1, keys, for_keys)
            of_value.index_add_(1, keys, for_values)
        return of_query, of_key, of_value, None
