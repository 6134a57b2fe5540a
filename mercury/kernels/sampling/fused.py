"""The sampling step in Triton, fused with the output head so that logits are never stored.

`tile_kernel` computes the logits of one vocab tile in registers, draws a token inside that tile,
and stores seven numbers for each row. `reduce_kernel` merges a row's vocab tiles, and draws one.

Top-p follows `contract.keep_in_nucleus`. Each attempt runs both kernels again, over the tokens that
rank above the row's current token (its pivot), and a program whose rows are all done returns at
once. The host launches a fixed number of attempts, so that it never waits for the GPU. A row that
needs more, which is less than one in a million, takes the likeliest token.

For each row and vocab tile, with `shifted = logits - max(logits)` over that tile, the kernels share

    tile_stats [rows, 5, vocab tiles]    0  max(logits)
                                         1  sum(exp(shifted))
                                         2  sum(exp(shifted) * shifted)
                                         3  sum(exp(shifted / temperature)), the tile's mass
                                         4  the logit of the token drawn inside the tile
    tile_tokens [rows, 2, vocab tiles]   0  the likeliest token
                                         1  the token drawn inside the tile
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury.kernels.sampling import contract
from mercury.kernels.sampling.contract import MIN_TEMPERATURE, VOCAB_TILE, Draw, SamplingParams

# A program multiplies [rows, DEPTH] by [DEPTH, VOCAB_TILE] at a time. Its number of rows depends on
# the bytes in one of the head's values. With more rows, registers would spill.
DEPTH = 64
ROWS = {2: 32, 4: 16}
WARPS = 8

_NO_TOKEN = -1
_MAX_FAILURE_PROBABILITY = 1e-6  # A row runs out of top-p attempts at most this often.

# A kernel may read a global only if it is a constexpr.
_GOLDEN_GAMMA = tl.constexpr(contract.GOLDEN_GAMMA)
_MIX_1 = tl.constexpr(contract.MIX_1)
_MIX_2 = tl.constexpr(contract.MIX_2)
_MIN_TEMPERATURE = tl.constexpr(MIN_TEMPERATURE)
_LOWEST = tl.constexpr(-1e30)  # This stands for -inf, whose differences would be NaN.


@triton.jit
def _uniform(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Return the same number as `contract.uniform`. The last factor is 2**-53."""
    z = seed.to(tl.uint64, bitcast=True) + (counter + 1).to(tl.uint64) * _GOLDEN_GAMMA
    z = (z ^ (z >> 30)) * _MIX_1
    z = (z ^ (z >> 27)) * _MIX_2
    return ((z ^ (z >> 31)) >> 11).to(tl.float64) * 1.1102230246251565e-16


@triton.jit(do_not_specialize=["num_rows", "attempt"])
def tile_kernel(
    hidden: tl.tensor,  # [rows, WIDTH]
    head: tl.tensor,  # [vocab_size, WIDTH]
    temperature: tl.tensor,  # This and the next four are [rows].
    seed: tl.tensor,
    pivot_logit: tl.tensor,
    pivot_token: tl.tensor,
    pending: tl.tensor,  # whether a row needs this attempt
    tile_stats: tl.tensor,  # written
    tile_tokens: tl.tensor,  # written
    num_rows: tl.int32,
    vocab_size: tl.int32,
    banned: tl.int32,
    attempt: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    VOCAB_TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    UPCAST: tl.constexpr,  # whether to multiply in float32
) -> None:
    """Summarise one vocab tile for `ROWS` rows. The grid is [groups of rows, vocab tiles]."""
    vocab_tile, num_tiles = tl.program_id(1), tl.num_programs(1)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    token = vocab_tile * VOCAB_TILE + tl.arange(0, VOCAB_TILE)
    active = tl.load(pending + row, row < num_rows, 0) > 0
    if tl.max(active.to(tl.int32), 0) == 0:
        return

    logits = tl.zeros((ROWS, VOCAB_TILE), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        k = start + tl.arange(0, DEPTH)
        x_pointers = hidden + row[:, None] * WIDTH + k[None, :]
        w_pointers = head + token[None, :].to(tl.int64) * WIDTH + k[:, None]
        x = tl.load(x_pointers, active[:, None] & (k[None, :] < WIDTH), 0.0)
        w = tl.load(w_pointers, (token[None, :] < vocab_size) & (k[:, None] < WIDTH), 0.0)
        if UPCAST:
            x, w = x.to(tl.float32), w.to(tl.float32)
        logits = tl.dot(x, w, logits, input_precision="ieee")

    # Only the tokens that rank above the pivot count. In attempt 0, its logit is -inf.
    threshold = tl.load(pivot_logit + row, active, 0.0)[:, None]
    pivot = tl.load(pivot_token + row, active, 0)[:, None]
    ids = token[None, :]
    ranks_above = (logits > threshold) | ((logits == threshold) & (ids < pivot))
    allowed = ranks_above & (ids != pivot) & (ids != banned) & (ids < vocab_size)
    logits = tl.where(allowed, logits, _LOWEST)

    max_logit = tl.max(logits, 1)
    best = tl.min(tl.where(logits == max_logit[:, None], ids, vocab_size), 1)
    shifted = tl.where(allowed, logits - max_logit[:, None], 0.0)
    exps = tl.where(allowed, tl.exp(shifted), 0.0)
    inverse_temperature = 1 / tl.maximum(tl.load(temperature + row, active, 1.0), _MIN_TEMPERATURE)
    weight = tl.where(allowed, tl.exp(shifted * inverse_temperature[:, None]), 0.0)
    mass = tl.sum(weight, 1)
    # The drawn token is the first at which the running sum of the weights passes `cutoff`.
    cutoff = _uniform(tl.load(seed + row, active, 0), 2 * attempt + 1).to(tl.float32) * mass
    passed = (tl.cumsum(weight, 1) > cutoff[:, None]) & (weight > 0)
    drawn = tl.min(tl.where(passed, ids, vocab_size), 1)
    drawn = tl.where(drawn < vocab_size, drawn, best)  # Rounding can put `cutoff` past the end.

    out = tile_stats + row * 5 * num_tiles + vocab_tile
    tl.store(out, max_logit, active)
    tl.store(out + num_tiles, tl.sum(exps, 1), active)
    tl.store(out + 2 * num_tiles, tl.sum(exps * shifted, 1), active)
    tl.store(out + 3 * num_tiles, mass, active)
    tl.store(out + 4 * num_tiles, tl.sum(tl.where(ids == drawn[:, None], logits, 0.0), 1), active)
    tl.store(tile_tokens + row * 2 * num_tiles + vocab_tile, best, active)
    tl.store(tile_tokens + (row * 2 + 1) * num_tiles + vocab_tile, drawn, active)


@triton.jit(do_not_specialize=["num_tiles", "attempt", "last_attempt"])
def reduce_kernel(
    tile_stats: tl.tensor,
    tile_tokens: tl.tensor,
    temperature: tl.tensor,  # This and the next five are [rows].
    top_p: tl.tensor,
    seed: tl.tensor,
    pivot_logit: tl.tensor,  # updated
    pivot_token: tl.tensor,  # updated, and in the end the result
    pending: tl.tensor,  # updated
    row_stats: tl.tensor,  # [rows, 4]: confidence, entropy, log normaliser and total mass
    num_tiles: tl.int32,
    attempt: tl.int32,
    last_attempt: tl.int32,
    PADDED_TILES: tl.constexpr,  # the next power of two
) -> None:
    """Merge one row's vocab tiles, draw a token, and test its pivot. The grid is [rows]."""
    row = tl.program_id(0).to(tl.int64)
    if tl.load(pending + row) == 0:
        return
    vocab_tile = tl.arange(0, PADDED_TILES)
    is_tile = vocab_tile < num_tiles
    tile_stats, tile_tokens = tile_stats + row * 5 * num_tiles, tile_tokens + row * 2 * num_tiles

    # Each tile's sums are relative to its own maximum, and `gap` moves them to the row's.
    tile_max = tl.load(tile_stats + vocab_tile, is_tile, _LOWEST)
    max_logit = tl.max(tile_max, 0)
    best = tl.min(tl.where(tile_max == max_logit, vocab_tile, PADDED_TILES), 0)
    gap = tl.maximum(tile_max - max_logit, -1e20)
    tile_exp_sum = tl.load(tile_stats + num_tiles + vocab_tile, is_tile, 0.0)
    exp_sum = tl.sum(tl.exp(gap) * tile_exp_sum, 0)
    moment = tl.load(tile_stats + 2 * num_tiles + vocab_tile, is_tile, 0.0) + gap * tile_exp_sum
    moment = tl.sum(tl.exp(gap) * moment, 0)

    inverse_temperature = 1 / tl.maximum(tl.load(temperature + row), _MIN_TEMPERATURE)
    weight = tl.load(tile_stats + 3 * num_tiles + vocab_tile, is_tile, 0.0) * tl.exp(
        gap * inverse_temperature
    )
    weight = weight.to(tl.float64)
    mass = tl.sum(weight, 0)
    cutoff = _uniform(tl.load(seed + row), 2 * attempt) * mass
    drawn_tile = tl.min(
        tl.where((tl.cumsum(weight, 0) > cutoff) & (weight > 0), vocab_tile, PADDED_TILES), 0
    )
    best = tl.minimum(best, num_tiles - 1)  # If the logits are NaN, no tile equals the maximum.
    drawn_tile = tl.where(drawn_tile < PADDED_TILES, drawn_tile, best)

    # So far `best` was the vocab tile of the likeliest token. From here on it is that token.
    best, token = (
        tl.load(tile_tokens + best).to(tl.int64),
        tl.load(tile_tokens + num_tiles + drawn_tile).to(tl.int64),
    )
    row_top_p = tl.load(top_p + row)
    if attempt == 0:
        tl.store(row_stats + 4 * row, 1 / exp_sum)
        tl.store(row_stats + 4 * row + 1, tl.log(exp_sum) - moment / exp_sum)
        tl.store(row_stats + 4 * row + 2, max_logit + tl.log(exp_sum))
        tl.store(row_stats + 4 * row + 3, mass.to(tl.float32))
        token = tl.where(tl.load(temperature + row) >= _MIN_TEMPERATURE, token, best)
        still_pending = (row_top_p < 1) & (token != best)
    else:
        # The tokens above a pivot include the likeliest, so both masses have the same scale.
        mass_above = mass.to(tl.float32) / tl.load(row_stats + 4 * row + 3)
        rejected = (mass_above >= row_top_p) & (mass_above > 0)
        still_pending = rejected & (token != best)
        token = tl.where(
            rejected, tl.where(attempt == last_attempt, best, token), tl.load(pivot_token + row)
        )
    tl.debug_barrier()  # Every thread must finish reading before one starts to write.
    tl.store(pivot_token + row, token)
    tl.store(pivot_logit + row, tl.load(tile_stats + 4 * num_tiles + drawn_tile))
    tl.store(pending + row, still_pending.to(tl.int32))


def sample_fused(hidden: Tensor, head: Tensor, params: SamplingParams) -> Draw:
    """Draw a token for each row of `hidden` [N, width], from the logits `hidden @ head.T`."""
    hidden = hidden.to(head.dtype).contiguous()
    head = head.contiguous()
    temperature = params.temperature.float().contiguous()
    top_p = params.top_p.float().contiguous()
    seed = params.seed.contiguous()
    num_rows = len(hidden)
    vocab_size, width = head.shape
    num_tiles = triton.cdiv(vocab_size, VOCAB_TILE)
    rows_per_program = ROWS[head.element_size()]
    last_attempt = _top_p_attempts(params.least_top_p)

    tile_stats = top_p.new_empty(num_rows, 5, num_tiles)
    tile_tokens = seed.new_empty(num_rows, 2, num_tiles, dtype=torch.int32)
    row_stats = top_p.new_empty(num_rows, 4)
    pivot_token = torch.full_like(seed, _NO_TOKEN)
    pivot_logit = torch.full_like(top_p, -torch.inf)
    pending = torch.ones_like(seed, dtype=torch.int32)
    with torch.cuda.device_of(hidden):
        for attempt in range(last_attempt + 1):
            tile_kernel[triton.cdiv(num_rows, rows_per_program), num_tiles](
                hidden=hidden,
                head=head,
                temperature=temperature,
                seed=seed,
                pivot_logit=pivot_logit,
                pivot_token=pivot_token,
                pending=pending,
                tile_stats=tile_stats,
                tile_tokens=tile_tokens,
                num_rows=num_rows,
                vocab_size=vocab_size,
                banned=_NO_TOKEN if params.banned is None else params.banned,
                attempt=attempt,
                WIDTH=width,
                ROWS=rows_per_program,
                VOCAB_TILE=VOCAB_TILE,
                DEPTH=DEPTH,
                UPCAST=hidden.is_cpu,  # The interpreter's dot is wrong in bfloat16.
                num_warps=WARPS,
            )
            reduce_kernel[(num_rows,)](
                tile_stats=tile_stats,
                tile_tokens=tile_tokens,
                temperature=temperature,
                top_p=top_p,
                seed=seed,
                pivot_logit=pivot_logit,
                pivot_token=pivot_token,
                pending=pending,
                row_stats=row_stats,
                num_tiles=num_tiles,
                attempt=attempt,
                last_attempt=last_attempt,
                PADDED_TILES=triton.next_power_of_2(num_tiles),
            )
    confidence, entropy, log_normaliser, _ = row_stats.unbind(1)
    return Draw(
        token=pivot_token, confidence=confidence, entropy=entropy, log_normaliser=log_normaliser
    )


def _top_p_attempts(top_p: float) -> int:
    """Return how many attempts must follow the first draw, for nearly every row to finish.

    The number of rejections is at most a Poisson variable whose mean is -log(top_p).
    """
    if top_p >= 1:
        return 0
    mean = -math.log(max(top_p, 1e-5))
    attempts = 0
    probability = math.exp(-mean)  # P(rejections == attempts)
    tail = 1.0  # P(rejections >= attempts)
    while tail > _MAX_FAILURE_PROBABILITY:
        tail -= probability
        attempts += 1
        probability *= mean / attempts
    return attempts
