"""Masked attention on a CPU that skips the keys which the mask hides, with its backward pass.

With a clean and a noisy stream, only about a quarter of the attention matrix is visible. So the
queries are cut into query tiles, and each tile attends only to the keys that one of its queries
sees. The backward pass gathers those keys again, so that no copy of them is kept.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# With fewer queries than this, PyTorch's kernel works in smaller and slower pieces.
QUERY_TILE = 192


class QueryTile(NamedTuple):
    """Consecutive queries, the keys that any of them sees, and the mask between the two."""

    queries: slice
    keys: Tensor  # [num_keys] indices
    bias: Tensor  # [B, 1, num_queries, num_keys]


def tiles_of(bias: Tensor) -> list[QueryTile]:
    """Cut an additive mask [B, 1, Tq, Tk] into query tiles. It is zero where a key is visible."""
    tiles = []
    for index, tile_bias in enumerate(bias.split(QUERY_TILE, 2)):
        queries = slice(index * QUERY_TILE, (index + 1) * QUERY_TILE)
        keys = (tile_bias.amax((0, 1, 2)) == 0).nonzero()[:, 0]
        tiles.append(QueryTile(queries, keys, tile_bias[..., keys]))
    return tiles


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, tiles: list[QueryTile]) -> Tensor:
    """Return attention's output [B, T, heads, D]. `key` and `value` are [B, T, kv_heads, D]."""
    # `value` is a view of the fused QKV projection. Saving a copy lets that whole tensor be freed.
    return _TiledAttention.apply(query, key, value.contiguous(), tiles)


def _tile_inputs(tile: QueryTile, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Return one tile's query, key and value as [B, heads, T, D], which PyTorch's kernel takes."""
    inputs = (
        query[:, tile.queries],
        key.index_select(1, tile.keys),
        value.index_select(1, tile.keys),
    )
    return [x.transpose(1, 2) for x in inputs]


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[QueryTile]
    ) -> Tensor:
        out = query.new_empty(query.shape)
        ctx.tiles = tiles
        ctx.logsumexps = []
        for tile in tiles:
            tile_out, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *_tile_inputs(tile, query, key, value), attn_mask=tile.bias
            )
            out[:, tile.queries] = tile_out.transpose(1, 2)
            ctx.logsumexps.append(logsumexp)
        ctx.save_for_backward(query, key, value, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, out = ctx.saved_tensors
        grad_query = torch.zeros_like(query)
        grad_key = torch.zeros_like(key)
        grad_value = torch.zeros_like(value)
        for tile, logsumexp in zip(ctx.tiles, ctx.logsumexps, strict=True):
            grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad_out[:, tile.queries].transpose(1, 2),
                *_tile_inputs(tile, query, key, value),
                out=out[:, tile.queries].transpose(1, 2),
                logsumexp=logsumexp,
                dropout_p=0.0,
                is_causal=False,
                attn_mask=tile.bias,
            )
            tile_grad_query, tile_grad_key, tile_grad_value = (x.transpose(1, 2) for x in grads)
            grad_query[:, tile.queries] = tile_grad_query
            grad_key.index_add_(1, tile.keys, tile_grad_key)
            grad_value.index_add_(1, tile.keys, tile_grad_value)
        return grad_query, grad_key, grad_value, None
