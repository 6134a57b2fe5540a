"""FlexAttention, with a block mask that is never dense, and tiles that fit a GPU's registers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from mercury.kernels.dispatch import compute_capability

_TILE = 128  # The mask is sparse in tiles of this many queries by this many keys.
_MAX_PAIRS_AT_ONCE = 2**26
_MIN_RECOMPILE_LIMIT = 32


def block_mask(
    mask_mod: Callable[..., Tensor], mask_of: Callable[[slice], Tensor], rows: int, length: int
) -> BlockMask:
    """Return what `create_block_mask` would, which takes 9 bytes for each query and key at once.

    `mask_of(queries)` returns the mask [rows, those queries, length].
    """
    step = _TILE * max(_MAX_PAIRS_AT_ONCE // (rows * length * _TILE), 1)
    has_some, has_all = [], []
    for first in range(0, length, step):
        mask = mask_of(slice(first, first + step))
        mask = F.pad(mask, (0, -length % _TILE, 0, -mask.shape[1] % _TILE))
        tiles = mask.unflatten(2, (-1, _TILE)).unflatten(1, (-1, _TILE))
        has_some.append(tiles.any(4).any(2))
        has_all.append(tiles.all(4).all(2))
    is_full = torch.cat(has_all, 1)
    return BlockMask.from_kv_blocks(
        *_counts_and_indices(torch.cat(has_some, 1) & ~is_full),
        *_counts_and_indices(is_full),
        BLOCK_SIZE=_TILE,
        mask_mod=mask_mod,
        seq_lengths=(length, length),
    )


def _counts_and_indices(is_listed: Tensor) -> tuple[Tensor, Tensor]:
    """Turn [rows, query tiles, key tiles] into each query tile's list, the same for all heads."""
    listed = is_listed[:, None].int()
    indices = listed.argsort(dim=-1, descending=True, stable=True)
    return listed.sum(-1, dtype=torch.int32), indices.int()


def attention(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
    """Attend with `query` [rows, heads, length, head_width]. The keys may have fewer heads."""
    options = _kernel_options(query)
    function = _function_for(query.device.type)
    return function(query, key, value, block_mask=mask, enable_gqa=True, kernel_options=options)


def _kernel_options(query: Tensor) -> dict[str, int]:
    """Return the forward pass's tiles. With PyTorch's own, our mask spills the registers."""
    if query.dtype == torch.float32:
        queries, keys = 32, 16 if _is_hopper(query.device) else 32
    else:
        queries, keys = 128, 64 if query.shape[-1] <= 64 or _is_hopper(query.device) else 32
    return {"fwd_BLOCK_M": queries, "fwd_BLOCK_N": keys, "fwd_num_warps": 8}


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and compute_capability(device) == (9, 0)


@functools.cache
def _function_for(device_type: str) -> Callable[..., Any]:
    if device_type != "cuda":
        return flex_attention
    # Training and validating each compile a few graphs. Past the limit, attention would be dense.
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MIN_RECOMPILE_LIMIT)
    return torch.compile(flex_attention, dynamic=True)
