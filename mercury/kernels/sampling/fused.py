"""The sampling step in Triton. Logits live in registers, one tile at a time, and are never stored.

The tile kernel leaves seven numbers per row and tile, and the reduction merges them. Each top-p
attempt of `contract.keep_in_nucleus` runs both again, and programs whose rows are done return at
once. The host launches a fixed number of attempts and never waits. A row that outlasts them, less
than one in a million, takes the likeliest token.

Checked under Triton's interpreter and compiled for sm_80 and sm_90. It has never run on a GPU.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury.kernels.sampling import contract
from mercury.kernels.sampling.contract import MIN_TEMPERATURE, TILE, Draw, SamplingParams

DEPTH, WARPS = 64, 8  # a program multiplies [ROWS, DEPTH] by [DEPTH, TILE] at a time
ROWS = {2: 32, 4: 16}  # by the bytes of a weight: more would spill

_GOLDEN = tl.constexpr(contract.GOLDEN)
_MIX_1 = tl.constexpr(contract.MIX_1)
_MIX_2 = tl.constexpr(contract.MIX_2)
_MIN_TEMPERATURE = tl.constexpr(MIN_TEMPERATURE)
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
    temperature: tl.tensor,
    seed: tl.tensor,
    pivot_logit: tl.tensor,
    pivot_token: tl.tensor,
    pending: tl.tensor,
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
    live = tl.load(pending + row, row < rows, 0) > 0
    if tl.max(live.to(tl.int32), 0) == 0:
        return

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
    coldness = 1 / tl.maximum(tl.load(temperature + row, live, 1.0), _MIN_TEMPERATURE)
    weight = tl.where(allowed, tl.exp(shifted * coldness[:, None]), 0.0)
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


@triton.jit(do_not_specialize=["tiles", "attempt", "attempts"])
def reduce_kernel(
    sums: tl.tensor,
    tokens: tl.tensor,
    temperature: tl.tensor,
    top_p: tl.tensor,
    seed: tl.tensor,
    pivot_logit: tl.tensor,  # these three are updated
    pivot: tl.tensor,
    pending: tl.tensor,
    figures: tl.tensor,  # out [rows, 4]: those of a `Draw`, and the tempered mass
    tiles: tl.int32,
    attempt: tl.int32,
    attempts: tl.int32,
    TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if tl.load(pending + row) == 0:
        return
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

    coldness = 1 / tl.maximum(tl.load(temperature + row), _MIN_TEMPERATURE)
    weight = tl.load(sums + 3 * tiles + tile, live, 0.0) * tl.exp(gap * coldness)
    weight = weight.to(tl.float64)
    mass = tl.sum(weight, 0)
    mark = _uniform(tl.load(seed + row), 2 * attempt) * mass
    drawn = tl.min(tl.where((tl.cumsum(weight, 0) > mark) & (weight > 0), tile, TILES), 0)
    best = tl.minimum(best, tiles - 1)  # NaN logits equal no maximum
    drawn = tl.where(drawn < TILES, drawn, best)

    best, token = tl.load(tokens + best).to(tl.int64), tl.load(tokens + tiles + drawn).to(tl.int64)
    least = tl.load(top_p + row)
    if attempt == 0:
        tl.store(figures + 4 * row, 1 / total)
        tl.store(figures + 4 * row + 1, tl.log(total) - moment / total)
        tl.store(figures + 4 * row + 2, top + tl.log(total))
        tl.store(figures + 4 * row + 3, mass.to(tl.float32))
        token = tl.where(tl.load(temperature + row) >= _MIN_TEMPERATURE, token, best)
        doubtful = (least < 1) & (token != best)
    else:  # whatever ranks above a token includes the best one, so `top` scales both masses
        above = mass.to(tl.float32) / tl.load(figures + 4 * row + 3)
        outside = (above >= least) & (above > 0)
        doubtful = outside & (token != best)
        token = tl.where(outside, tl.where(attempt == attempts, best, token), tl.load(pivot + row))
    tl.debug_barrier()  # every thread has read what one now overwrites
    tl.store(pivot + row, token)
    tl.store(pivot_logit + row, tl.load(sums + 4 * tiles + drawn))
    tl.store(pending + row, doubtful.to(tl.int32))


def sample_fused(hidden: Tensor, head: Tensor, settings: SamplingParams) -> Draw:
    hidden, head = hidden.to(head.dtype).contiguous(), head.contiguous()
    temperature, top_p = (x.float().contiguous() for x in settings[:2])
    seed, banned = settings.seed.contiguous(), -1 if settings.banned is None else settings.banned
    rows, tiles, attempts = (
        len(hidden),
        triton.cdiv(len(head), TILE),
        _attempts(settings.least_top_p),
    )
    partial = top_p.new_empty(rows, 5, tiles), seed.new_empty(rows, 2, tiles, dtype=torch.int)
    height = ROWS[head.element_size()]
    figures, token = top_p.new_empty(rows, 4), torch.full_like(seed, -1)
    state = torch.full_like(top_p, -torch.inf), token, torch.ones_like(seed, dtype=torch.int)
    with torch.cuda.device_of(hidden):
        for attempt in range(attempts + 1):
            tile_kernel[triton.cdiv(rows, height), tiles](
                *(hidden, head, temperature, seed, *state, *partial),
                *(rows, len(head), banned, attempt, head.shape[1], height, TILE, DEPTH),
                UPCAST=hidden.is_cpu,  # the interpreter's bfloat16 dot is wrong
                num_warps=WARPS,
            )
            reduce_kernel[rows,](
                *(*partial, temperature, top_p, seed, *state, figures),
                *(tiles, attempt, attempts, triton.next_power_of_2(tiles)),
            )
    return Draw(token, *figures.unbind(1)[:3])


def _attempts(top_p: float) -> int:
    """Enough for all but one draw in a million: rejections are at most Poisson(-log top_p)."""
    rate = -math.log(max(top_p, 1e-5))
    count, term = 0, math.exp(-rate)
    left = float(rate > 0)
    while left > 1e-6:
        count, left = count + 1, left - term
        term *= rate / count
    return count
