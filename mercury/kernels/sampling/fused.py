"""The sampling step in Triton. Logits live in registers, one tile at a time, and are never stored.

The tile kernel leaves seven numbers per row and tile, and the reduction merges them. Each top-p
attempt runs both again on the rows that need it, over the tokens ranked above the last draw.

Checked under Triton's interpreter and compiled for sm_80 and sm_90. It has never run on a GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury.kernels.sampling import contract
from mercury.kernels.sampling.contract import MIN_TEMPERATURE, TILE, Draw, Settings, keep_in_nucleus

ROWS, DEPTH, WARPS = 16, 64, 8  # a program multiplies [ROWS, DEPTH] by [DEPTH, TILE] at a time

_GOLDEN = tl.constexpr(contract.GOLDEN)
_MIX_1 = tl.constexpr(contract.MIX_1)
_MIX_2 = tl.constexpr(contract.MIX_2)
_LOWEST = tl.constexpr(-1e30)  # stands for -inf, whose differences are NaN


@triton.jit
def _uniform(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """`contract.uniform`."""
    z = seed.to(tl.uint64, bitcast=True) + (counter + 1).to(tl.uint64) * _GOLDEN
    z = (z ^ z >> 30) * _MIX_1
    z = (z ^ z >> 27) * _MIX_2
    return ((z ^ z >> 31) >> 11).to(tl.float64) * 1.1102230246251565e-16


@triton.jit(do_not_specialize=["rows", "attempt"])
def tile_kernel(
    hidden: tl.tensor,
    head: tl.tensor,
    coldness: tl.tensor,  # 1 / temperature
    seed: tl.tensor,
    pivot_logit: tl.tensor,
    pivot_token: tl.tensor,
    sums: tl.tensor,  # out [rows, 5, tiles]
    tokens: tl.tensor,  # out [rows, 2, tiles]
    rows: tl.int32,
    vocab: tl.int32,
    banned: tl.int32,
    attempt: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    UPCAST: tl.constexpr,
) -> None:
    tile, tiles = tl.program_id(1), tl.num_programs(1)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    token = tile * TILE + tl.arange(0, TILE)
    live = row < rows

    logits = tl.zeros((ROWS, TILE), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = hidden + row[:, None] * WIDTH + k[None, :]
        right = head + token[None, :].to(tl.int64) * WIDTH + k[:, None]
        x = tl.load(left, live[:, None] & (k[None, :] < WIDTH), 0.0)
        w = tl.load(right, (token[None, :] < vocab) & (k[:, None] < WIDTH), 0.0)
        if UPCAST:
            x, w = x.to(tl.float32), w.to(tl.float32)
        logits = tl.dot(x, w, logits, input_precision="ieee")

    level = tl.load(pivot_logit + row, live, 0.0)[:, None]
    pivot = tl.load(pivot_token + row, live, 0)[:, None]
    ids = token[None, :]
    above = (logits > level) | ((logits == level) & (ids < pivot))
    allowed = above & (ids != pivot) & (ids != banned) & (ids < vocab)
    logits = tl.where(allowed, logits, _LOWEST)

    top = tl.max(logits, 1)
    best = tl.min(tl.where(logits == top[:, None], ids, vocab), 1)
    shifted = tl.where(allowed, logits - top[:, None], 0.0)
    raw = tl.where(allowed, tl.exp(shifted), 0.0)
    weight = tl.where(allowed, tl.exp(shifted * tl.load(coldness + row, live, 1.0)[:, None]), 0.0)
    mass = tl.sum(weight, 1)
    mark = _uniform(tl.load(seed + row, live, 0), 2 * attempt + 1).to(tl.float32) * mass
    passed = (tl.cumsum(weight, 1) > mark[:, None]) & (weight > 0)
    drawn = tl.min(tl.where(passed, ids, vocab), 1)
    drawn = tl.where(drawn < vocab, drawn, best)  # rounding can leave the mark past the end

    out = sums + row * 5 * tiles + tile
    tl.store(out, top, live)
    tl.store(out + tiles, tl.sum(raw, 1), live)
    tl.store(out + 2 * tiles, tl.sum(raw * shifted, 1), live)
    tl.store(out + 3 * tiles, mass, live)
    tl.store(out + 4 * tiles, tl.sum(tl.where(ids == drawn[:, None], logits, 0.0), 1), live)
    tl.store(tokens + row * 2 * tiles + tile, best, live)
    tl.store(tokens + (row * 2 + 1) * tiles + tile, drawn, live)


@triton.jit(do_not_specialize=["tiles", "attempt"])
def reduce_kernel(
    sums: tl.tensor,
    tokens: tl.tensor,
    coldness: tl.tensor,
    seed: tl.tensor,
    row_sums: tl.tensor,  # out [rows, 5]
    row_tokens: tl.tensor,  # out [rows, 2]
    tiles: tl.int32,
    attempt: tl.int32,
    TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, TILES)
    live = tile < tiles
    sums, tokens = sums + row * 5 * tiles, tokens + row * 2 * tiles

    tile_top = tl.load(sums + tile, live, _LOWEST)
    top = tl.max(tile_top, 0)
    best = tl.min(tl.where(tile_top == top, tile, TILES), 0)
    gap = tl.maximum(tile_top - top, -1e20)
    tile_total = tl.load(sums + tiles + tile, live, 0.0)
    total = tl.sum(tl.exp(gap) * tile_total, 0)
    moment = tl.load(sums + 2 * tiles + tile, live, 0.0) + gap * tile_total
    moment = tl.sum(tl.exp(gap) * moment, 0)

    weight = tl.load(sums + 3 * tiles + tile, live, 0.0) * tl.exp(gap * tl.load(coldness + row))
    weight = weight.to(tl.float64)
    mass = tl.sum(weight, 0)
    mark = _uniform(tl.load(seed + row), 2 * attempt) * mass
    drawn = tl.min(tl.where((tl.cumsum(weight, 0) > mark) & (weight > 0), tile, TILES), 0)
    best = tl.minimum(best, tiles - 1)  # NaN logits equal no maximum
    drawn = tl.where(drawn < TILES, drawn, best)

    tl.store(row_sums + row * 5, top)
    tl.store(row_sums + row * 5 + 1, total)
    tl.store(row_sums + row * 5 + 2, moment)
    tl.store(row_sums + row * 5 + 3, mass.to(tl.float32))
    tl.store(row_sums + row * 5 + 4, tl.load(sums + 4 * tiles + drawn))
    tl.store(row_tokens + row * 2, tl.load(tokens + best).to(tl.int64))
    tl.store(row_tokens + row * 2 + 1, tl.load(tokens + tiles + drawn).to(tl.int64))


def sample_fused(hidden: Tensor, head: Tensor, settings: Settings) -> Draw:
    hidden, head = hidden.to(head.dtype).contiguous(), head.contiguous()
    coldness = settings.temperature.float().clamp(min=MIN_TEMPERATURE).reciprocal()
    banned = -1 if settings.banned is None else settings.banned
    tiles = triton.cdiv(len(head), TILE)

    def sweep(rows: Tensor | slice, level: Tensor, pivot: Tensor, attempt: int) -> list[Tensor]:
        count = len(pivot)
        per_row = coldness[rows], settings.seed[rows].contiguous()
        partial = (
            level.new_empty(count, 5, tiles),
            pivot.new_empty(count, 2, tiles, dtype=torch.int),
        )
        sums, tokens = level.new_empty(count, 5), pivot.new_empty(count, 2)
        tile_kernel[triton.cdiv(count, ROWS), tiles](
            *(hidden[rows], head, *per_row, level, pivot, *partial),
            *(count, len(head), banned, attempt, head.shape[1], ROWS, TILE, DEPTH),
            UPCAST=hidden.is_cpu,  # the interpreter's bfloat16 dot is wrong
            num_warps=WARPS,
        )
        reduce_kernel[count,](
            *partial, *per_row, sums, tokens, tiles, attempt, triton.next_power_of_2(tiles)
        )
        return [*sums.unbind(1), *tokens.unbind(1)]

    with torch.cuda.device_of(hidden):
        no_pivot = torch.full_like(coldness, -torch.inf), torch.full_like(settings.seed, -1)
        top, total, moment, mass, logit, best, token = sweep(slice(None), *no_pivot, 0)

        def redraw(rows: Tensor, pivot: Tensor, attempt: int) -> tuple[Tensor, Tensor]:
            # Whatever ranks above a token includes the best one, so `top` scales both masses.
            *_, mass_above, logit[rows], _, candidate = sweep(rows, logit[rows], pivot, attempt)
            return candidate, mass_above / mass[rows]

        token = torch.where(settings.temperature >= MIN_TEMPERATURE, token, best)
        token = keep_in_nucleus(token, best, settings.top_p, redraw)
    return Draw(token, total.reciprocal(), total.log() - moment / total, top + total.log())
