"""Paged attention in Triton, which reads the KV cache in place and dequantises it in registers.

`paging.py` describes the tables that the kernels read. One program takes one query tile under one
KV head through the pages of its sequence, with an online softmax. If that would leave most of a GPU
idle, a tile's keys are split among several programs, whose results are merged (Flash-Decoding).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury.kernels.paging import TREE_BITS, Paging, Tiling

# A program reads this many keys at a time, by the bytes of a value. It must divide the page size.
KEYS = {2: 32, 4: 16}
# Without `maxnreg`, ptxas spills to memory in order to save registers.
LAUNCH = {"num_warps": 8, "maxnreg": 255, "num_stages": 2}
COPIED_BYTES = 4096  # by one program of `copy_kernel`

_MIN_DOT_WIDTH = 16  # `tl.dot` takes nothing narrower.
_LOWEST = tl.constexpr(-1e30)  # This stands for -inf, whose differences would be NaN.
_TREE_BITS = tl.constexpr(TREE_BITS)


@triton.jit
def _pointer(addresses: tl.tensor, index: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Return a pointer to the pool tensor that has this `index` in `Paging.addresses`."""
    return tl.multiple_of(tl.load(addresses + index).to(tl.pointer_type(dtype)), 16)


@triton.jit
def write_kernel(
    kv: tl.tensor,  # [T, SIZE]: a token's keys, and then its values
    addresses: tl.tensor,
    slot_mapping: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,  # the next power of two
) -> None:
    """Store one token's keys and values in the full-precision pool. The grid is [T]."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_SIZE)
    slot = tl.load(slot_mapping + token)
    mask = (column < SIZE) & (slot >= 0)
    pool = _pointer(addresses, 0, kv.dtype.element_ty)
    tl.store(pool + slot * SIZE + column, tl.load(kv + token * SIZE + column, mask), mask)


@triton.jit
def copy_kernel(
    pages: tl.tensor,  # [N, SIZE] bytes
    address: tl.tensor,  # [1]: that of a pool tensor, whose pages have this size
    slots: tl.tensor,  # [N], with -1 for padding
    TO_POOL: tl.constexpr,
    SIZE: tl.constexpr,
    COPIED_BYTES: tl.constexpr,
) -> None:
    """Copy a piece of one page into a pool, or out of it. The grid is [N, pieces]."""
    index = tl.program_id(0).to(tl.int64)
    byte = tl.program_id(1) * COPIED_BYTES + tl.arange(0, COPIED_BYTES)
    slot = tl.load(slots + index)
    in_pool = tl.load(address).to(tl.pointer_type(tl.uint8)) + slot * SIZE + byte
    mask = (byte < SIZE) & (slot >= 0)
    if TO_POOL:
        tl.store(in_pool, tl.load(pages + index * SIZE + byte, mask), mask)
    else:
        tl.store(pages + index * SIZE + byte, tl.load(in_pool, mask, 0), byte < SIZE)


@triton.jit
def _from_fp8(codes: tl.tensor) -> tl.tensor:
    """Decode e4m3 by moving its bits, since an A100 has no FP8 type. See `quantised.py`."""
    wide = codes.to(tl.uint16)
    bits = ((wide & 0x7F) << 7 | (wide & 0x80) << 8).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _load_kv(
    addresses: tl.tensor,
    page: tl.tensor,  # its index in its pool
    offset: tl.tensor,  # [KEYS, 1]: the positions within the page
    column: tl.tensor,  # [1, PADDED_WIDTH]
    FORMAT: tl.constexpr,  # 0 for full precision, 1 for FP8, and 2 for int4
    DTYPE: tl.constexpr,  # of the full-precision pool
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return keys and values [KEYS, PADDED_WIDTH] of this program's KV head, dequantised.

    `engine/kv_cache/quantisation.py` defines the formats.
    """
    head, mask = tl.program_id(1), column < WIDTH
    slot, channel = page * PAGE + offset, (page * KV_HEADS + head) * WIDTH + column
    key_row = slot * 2 * KV_HEADS + head
    value_row = key_row + KV_HEADS
    if FORMAT == 0:
        pool = _pointer(addresses, 0, DTYPE)
        key = tl.load(pool + key_row * WIDTH + column, mask, 0.0)
        value = tl.load(pool + value_row * WIDTH + column, mask, 0.0)
    elif FORMAT == 1:
        # Each row has a scale, and the keys had the mean of each channel subtracted.
        codes, scales = _pointer(addresses, 1, tl.uint8), _pointer(addresses, 2, tl.float32)
        mean = tl.load(_pointer(addresses, 3, tl.bfloat16) + channel, mask, 0.0).to(tl.float32)
        key = _from_fp8(tl.load(codes + key_row * WIDTH + column, mask, 0))
        value = _from_fp8(tl.load(codes + value_row * WIDTH + column, mask, 0))
        key, value = key * tl.load(scales + key_row) + mean, value * tl.load(scales + value_row)
    else:
        # A byte holds a key's code in its high half, and a value's in its low half. Keys have a
        # range for each channel, and values have one for each token.
        row = slot * KV_HEADS + head
        nibbles = tl.load(_pointer(addresses, 4, tl.uint8) + row * WIDTH + column, mask, 0)
        key_min = tl.load(_pointer(addresses, 5, tl.float16) + channel, mask, 0.0).to(tl.float32)
        key_step = tl.load(_pointer(addresses, 6, tl.float16) + channel, mask, 0.0).to(tl.float32)
        value_min = tl.load(_pointer(addresses, 7, tl.float16) + row).to(tl.float32)
        value_step = tl.load(_pointer(addresses, 8, tl.float16) + row).to(tl.float32)
        key = key_min + (nibbles >> 4).to(tl.float32) * key_step
        value = value_min + (nibbles & 15).to(tl.float32) * value_step
    return key, value


@triton.jit(do_not_specialize=["fp8_pages"])
def attention_kernel(
    query: tl.tensor,  # [T, KV_HEADS * GROUP, WIDTH]
    out: tl.tensor,  # the same shape, or with SPLIT [T, KV_HEADS * GROUP, key splits, WIDTH]
    log_sums: tl.tensor,  # With SPLIT, each split's softmax normaliser goes here.
    addresses: tl.tensor,  # These six are fields of `Paging`, with one layer's addresses.
    visible_end: tl.tensor,
    tree_mask: tl.tensor,
    first_unquantised_page: tl.tensor,
    query_tiles: tl.tensor,
    pages: tl.tensor,
    fp8_pages: tl.int32,
    FORMATS: tl.constexpr,  # 1 if no page is quantised, and otherwise 3
    PAGE: tl.constexpr,  # the positions in a page
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the query heads that share a KV head
    WIDTH: tl.constexpr,  # of a head
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,  # whether there are several key splits
    UPCAST: tl.constexpr,  # whether to multiply in float32
) -> None:
    """Attend for one query tile. The grid is [query tiles, KV_HEADS, key splits]."""
    query_tile = query_tiles + 4 * tl.program_id(0)
    row, column = tl.load(query_tile) + tl.arange(0, ROWS), tl.arange(0, PADDED_WIDTH)[None, :]
    is_row, token = row < tl.load(query_tile + 1), row // GROUP
    head = (token * KV_HEADS + tl.program_id(1)) * GROUP + row % GROUP
    q = tl.load(query + head[:, None] * WIDTH + column, is_row[:, None] & (column < WIDTH), 0.0)
    if UPCAST:
        q = q.to(tl.float32)
    prefix_end = tl.load(visible_end + token, is_row, 0).to(tl.int32)
    branch = tl.load(tree_mask + token, is_row, 0)
    # A branch's last key is the token's own, whose bit is the highest. This is a binary search.
    highest_bit = tl.zeros((ROWS,), tl.int32)
    for step in tl.static_range(6):
        higher = highest_bit + (32 >> step)
        highest_bit = tl.where((branch >> higher.to(tl.int64)) != 0, higher, highest_bit)
    row_end = prefix_end + tl.where(branch != 0, highest_bit + 1, 0)
    quantised_end = tl.load(first_unquantised_page + token, is_row, 0).to(tl.int32) * PAGE

    # The online softmax keeps each row's greatest score, and sums that are relative to it.
    row_max, row_sum = tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    weighted_values = tl.zeros((ROWS, PADDED_WIDTH), tl.float32)
    for format in tl.static_range(FORMATS):
        # A row reads the positions [low, high) in this format. FP8 covers [0, fp8_end), int4 covers
        # [fp8_end, quantised_end), and full precision covers [quantised_end, row_end).
        if format == 0:
            low, high, block_table = quantised_end, row_end, pages + tl.load(query_tile + 3)
        else:
            fp8_end, block_table = (
                tl.minimum(quantised_end, fp8_pages * PAGE),
                pages + tl.load(query_tile + 2),
            )
            low = fp8_end * (format - 1)
            high = fp8_end if format == 1 else quantised_end
        # The loop covers the ranges of all the rows, apart from those that are empty.
        start, end = (
            tl.min(tl.where(low < high, low, 2**30), 0),
            tl.max(tl.where(low < high, high, 0), 0),
        )
        if SPLIT:
            share = tl.cdiv(tl.maximum(end - start, 0), KEYS * tl.num_programs(2)) * KEYS
            start += tl.program_id(2) * share
            end = tl.minimum(start + share, end)
        for first in range(start, end, KEYS):
            position, page = first + tl.arange(0, KEYS), tl.load(block_table + first // PAGE)
            key, value = _load_kv(
                *(addresses, page, (position % PAGE)[:, None], column),
                *(format, query.dtype.element_ty, PAGE, KV_HEADS, WIDTH),
            )
            visible = (position[None, :] >= low[:, None]) & (position[None, :] < high[:, None])
            if format == 0:
                bit = position[None, :] - prefix_end[:, None]
                shift = tl.minimum(tl.maximum(bit, 0), _TREE_BITS).to(tl.int64)
                visible &= (bit < 0) | (((branch[:, None] >> shift) & 1) != 0)
            scores = tl.dot(q, tl.trans(key.to(q.dtype)), input_precision="ieee") * WIDTH**-0.5
            scores = tl.where(visible, scores, _LOWEST)
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, rescale = (
                tl.where(visible, tl.exp(scores - new_max[:, None]), 0.0),
                tl.exp(row_max - new_max),
            )
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
            weighted_values = tl.dot(
                weights.to(q.dtype),
                value.to(q.dtype),
                weighted_values * rescale[:, None],
                input_precision="ieee",
            )
    row_sum = tl.where(row_sum > 0, row_sum, 1.0)  # Padding sees no key, and a split may see none.
    if SPLIT:
        head = head * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_sums + head, row_max + tl.log(row_sum), is_row)
    result = (weighted_values / row_sum[:, None]).to(out.dtype.element_ty)
    tl.store(out + head[:, None] * WIDTH + column, result, is_row[:, None] & (column < WIDTH))


def copy_pages(pages: Tensor, address: Tensor, slots: Tensor, to_pool: bool) -> None:
    """Copy between `pages` [N, ...] and those at `slots` [N] of the pool tensor at `address` [1].

    A slot of -1 is not written, and reads as zeros.
    """
    as_bytes = (pages.contiguous() if to_pool else pages).view(len(pages), -1).view(torch.uint8)
    size = as_bytes.shape[1]
    with torch.cuda.device_of(pages):
        copy_kernel[len(pages), triton.cdiv(size, COPIED_BYTES)](
            as_bytes, address, slots, TO_POOL=to_pool, SIZE=size, COPIED_BYTES=COPIED_BYTES
        )


def write_keys(kv: Tensor, addresses: Tensor, paging: Paging) -> None:
    """Store a pass's keys and values `kv` [T, 2 * kv_heads, D] at `paging.slot_mapping`.

    `addresses` [9] is one layer's row of `paging.addresses`.
    """
    size = kv[0].numel()
    with torch.cuda.device_of(kv):
        write_kernel[(len(kv),)](
            kv, addresses, paging.slot_mapping, SIZE=size, PADDED_SIZE=triton.next_power_of_2(size)
        )


def paged_attention(
    query: Tensor,
    addresses: Tensor,
    paging: Paging,
    kv_heads: int,
    page_size: int,
    fp8_pages: int | None,
    tiling: Tiling,
) -> Tensor:
    """Return attention's output [T, heads, D] for `query` [T, heads, D]. Padding gets zeros.

    `addresses` [9] is one layer's row of `paging.addresses`. Of a sequence's quantised pages, the
    first `fp8_pages` are FP8 and the others are int4. It is None if the cache quantises nothing.
    """
    query = query.contiguous()
    num_tokens, heads, width = query.shape
    is_split = tiling.key_splits > 1
    if is_split:
        out = query.new_zeros(num_tokens, heads, tiling.key_splits, width, dtype=torch.float32)
        log_sums = out.new_zeros(out.shape[:3])
    else:
        out = log_sums = torch.zeros_like(query)
    with torch.cuda.device_of(query):
        attention_kernel[len(paging.tiles), kv_heads, tiling.key_splits](
            query=query,
            out=out,
            log_sums=log_sums,
            addresses=addresses,
            visible_end=paging.visible_end,
            tree_mask=paging.tree_mask,
            first_unquantised_page=paging.first_unquantised_page,
            query_tiles=paging.tiles,
            pages=paging.pages,
            fp8_pages=fp8_pages or 0,
            FORMATS=1 if fp8_pages is None else 3,
            PAGE=page_size,
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            WIDTH=width,
            PADDED_WIDTH=max(triton.next_power_of_2(width), _MIN_DOT_WIDTH),
            ROWS=tiling.rows,
            KEYS=KEYS[query.element_size()],
            SPLIT=is_split,
            UPCAST=query.is_cpu,  # The interpreter's dot is wrong in bfloat16.
            **LAUNCH,
        )
    return (out * log_sums.softmax(2)[..., None]).sum(2).to(query.dtype) if is_split else out
