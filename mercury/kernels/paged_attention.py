"""Attention in Triton that reads the paged cache where it lies, and unpacks it in registers.

A program walks all of its sequence's pages: a long context at batch 1 leaves most of a GPU idle.

Checked under Triton's interpreter and compiled for sm_80 and sm_90. It has never run on a GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury.kernels.paging import ROWS, Paging

KEYS = 32  # at a time
LAUNCH = {"num_warps": 8, "maxnreg": 255}  # left to itself, ptxas spills to save registers
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _at(addresses: tl.tensor, index: tl.constexpr, kind: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(addresses + index).to(tl.pointer_type(kind)), 16)


@triton.jit
def write_kernel(
    fed: tl.tensor, addresses: tl.tensor, target: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    slot = tl.load(target + token)
    live = (column < SIZE) & (slot >= 0)
    pool = _at(addresses, 0, fed.dtype.element_ty)
    tl.store(pool + slot * SIZE + column, tl.load(fed + token * SIZE + column, live), live)


@triton.jit
def _from_fp8(codes: tl.tensor) -> tl.tensor:
    """By bits, since an A100 has no such type. See `quantised.dequantised`."""
    wide = codes.to(tl.uint16)
    bits = ((wide & 0x7F) << 7 | (wide & 0x80) << 8).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _read(
    addresses: tl.tensor,
    slot: tl.tensor,
    within: tl.tensor,  # [KEYS, 1]
    column: tl.tensor,  # [1, SPAN]
    FORMAT: tl.constexpr,  # 0 is full precision, 1 is FP8, and 2 is int4
    KIND: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Keys and values, as `cache/formats.py` lays them out."""
    head, real = tl.program_id(1), column < WIDTH
    token, channel = slot * PAGE + within, (slot * HEADS + head) * WIDTH + column
    key_row = token * 2 * HEADS + head
    value_row = key_row + HEADS
    if FORMAT == 0:
        pool = _at(addresses, 0, KIND)
        key = tl.load(pool + key_row * WIDTH + column, real, 0.0)
        value = tl.load(pool + value_row * WIDTH + column, real, 0.0)
    elif FORMAT == 1:
        codes, scales = _at(addresses, 1, tl.uint8), _at(addresses, 2, tl.float32)
        mean = tl.load(_at(addresses, 3, tl.bfloat16) + channel, real, 0.0).to(tl.float32)
        key = _from_fp8(tl.load(codes + key_row * WIDTH + column, real, 0))
        value = _from_fp8(tl.load(codes + value_row * WIDTH + column, real, 0))
        key, value = key * tl.load(scales + key_row) + mean, value * tl.load(scales + value_row)
    else:
        row = token * HEADS + head
        both = tl.load(_at(addresses, 4, tl.uint8) + row * WIDTH + column, real, 0)
        key_least = tl.load(_at(addresses, 5, tl.float16) + channel, real, 0.0).to(tl.float32)
        key_step = tl.load(_at(addresses, 6, tl.float16) + channel, real, 0.0).to(tl.float32)
        value_least = tl.load(_at(addresses, 7, tl.float16) + row).to(tl.float32)
        value_step = tl.load(_at(addresses, 8, tl.float16) + row).to(tl.float32)
        key = key_least + (both >> 4).to(tl.float32) * key_step
        value = value_least + (both & 15).to(tl.float32) * value_step
    return key, value


@triton.jit(do_not_specialize=["fp8_pages"])
def attention_kernel(
    query: tl.tensor,
    out: tl.tensor,
    addresses: tl.tensor,
    limits: tl.tensor,
    boundaries: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    fp8_pages: tl.int32,
    FORMATS: tl.constexpr,  # 1 if nothing is packed, and else 3
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,  # of keys
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    UPCAST: tl.constexpr,
) -> None:
    tile = tiles + 4 * tl.program_id(0)
    row, column = tl.load(tile) + tl.arange(0, ROWS), tl.arange(0, SPAN)[None, :]
    live, token = row < tl.load(tile + 1), row // GROUP
    place = ((token * HEADS + tl.program_id(1)) * GROUP + row % GROUP)[:, None] * WIDTH + column
    q = tl.load(query + place, live[:, None] & (column < WIDTH), 0.0)
    if UPCAST:
        q = q.to(tl.float32)
    limit = tl.load(limits + token, live, 0).to(tl.int32)
    boundary = tl.load(boundaries + token, live, 0).to(tl.int32) * PAGE

    top, total = tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    mix = tl.zeros((ROWS, SPAN), tl.float32)
    for format in tl.static_range(FORMATS):
        if format == 0:
            low, high, listed = boundary, limit, pages + tl.load(tile + 3)
        else:
            split, listed = tl.minimum(boundary, fp8_pages * PAGE), pages + tl.load(tile + 2)
            low = split * (format - 1)
            high = split if format == 1 else boundary
        start, end = (
            tl.min(tl.where(low < high, low, 2**30), 0),
            tl.max(tl.where(low < high, high, 0), 0),
        )
        while start < end:
            position, slot = start + tl.arange(0, KEYS), tl.load(listed + start // PAGE)
            key, value = _read(
                *(addresses, slot, (position % PAGE)[:, None], column),
                *(format, query.dtype.element_ty, PAGE, HEADS, WIDTH),
            )
            seen = (position[None, :] >= low[:, None]) & (position[None, :] < high[:, None])
            scores = tl.dot(q, tl.trans(key.to(q.dtype)), input_precision="ieee") * WIDTH**-0.5
            scores = tl.where(seen, scores, _LOWEST)
            higher = tl.maximum(top, tl.max(scores, 1))
            weights, fade = (
                tl.where(seen, tl.exp(scores - higher[:, None]), 0.0),
                tl.exp(top - higher),
            )
            top, total = higher, total * fade + tl.sum(weights, 1)
            mix = tl.dot(
                weights.to(q.dtype), value.to(q.dtype), mix * fade[:, None], input_precision="ieee"
            )
            start += KEYS
    mix = mix / tl.where(live, total, 1.0)[:, None]
    tl.store(out + place, mix.to(out.dtype.element_ty), live[:, None] & (column < WIDTH))


def write_keys(fed: Tensor, addresses: Tensor, paging: Paging) -> None:
    """Store `fed` [T, 2 * kv_heads, D]."""
    size = fed[0].numel()
    with torch.cuda.device_of(fed):
        write_kernel[len(fed),](
            fed, addresses, paging.slot_mapping, size, triton.next_power_of_2(size)
        )


def paged_attention(
    query: Tensor,
    addresses: Tensor,
    paging: Paging,
    kv_heads: int,
    page: int,
    fp8_pages: int | None,
) -> Tensor:
    """For `query` [T, heads, D]. Packed pages below `fp8_pages` are FP8, and later ones int4."""
    query, (_, heads, width) = query.contiguous(), query.shape
    out = torch.zeros_like(query)
    with torch.cuda.device_of(query):
        attention_kernel[len(paging.tiles), kv_heads](
            *(query, out, addresses, *paging[1:5], fp8_pages or 0, 1 if fp8_pages is None else 3),
            *(page, kv_heads, heads // kv_heads, width, max(triton.next_power_of_2(width), 16)),
            *(ROWS, KEYS),
            UPCAST=query.is_cpu,  # the interpreter's bfloat16 dot is wrong
            **LAUNCH,
        )
    return out
