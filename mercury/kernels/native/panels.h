// The innermost loop of every matmul, and the packed layout of the weights that it reads.
//
// A matrix [outputs, inputs] is seen as 32-bit words, each of which holds one float32, two
// bfloat16 or four int8 inputs. A panel is PANEL consecutive rows of it, transposed: word k of all
// of its rows, then word k + 1. Each lane of a vector therefore sums one output from its first
// input to its last, in an order that does not depend on how many rows of activations there are.
//
// A matmul tile is up to TILE_ROWS rows of activations times one panel. Its sums, two vectors for
// each row, stay in registers. "Tile" alone, in these C sources, is a matmul tile.

#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "vectors.h"

#define PANEL (2 * LANES)
#if LANES == 16 || defined(__aarch64__)  // 32 vector registers
#define TILE_ROWS 8
#else
#define TILE_ROWS 6
#endif

// Call `function(rows)` with `rows` as a compile-time constant, so that the sums stay in registers.
#define CASE_ROWS(function, n) \
    case n: \
        if (n <= TILE_ROWS) function(MIN(n, TILE_ROWS)); \
        break;
#define WITH_CONSTANT_ROWS(function, rows) \
    switch (rows) { \
        CASE_ROWS(function, 1) \
        CASE_ROWS(function, 2) \
        CASE_ROWS(function, 3) \
        CASE_ROWS(function, 4) \
        CASE_ROWS(function, 5) \
        CASE_ROWS(function, 6) \
        CASE_ROWS(function, 7) \
        CASE_ROWS(function, 8) \
    }

// Memory to prefetch into the L2 cache during a loop. Each iteration advances by `step` bytes.
typedef struct {
    const char *address;
    long step;
} Prefetch;

// One round of a transposition: bit `n` of a row's index changes places with bit `n` of a lane's.
#define LOW_BLOCKS(i, n) ((i) & (n) ? ((i) - (n)) % LANES + LANES : (i))
#define HIGH_BLOCKS(i, n) ((i) & (n) ? (i) + LANES : ((i) + (n)) % LANES)
#define SWAP_BLOCKS(rows, n) \
    UNROLLED(i, LANES) \
        if (n < LANES && !(i & n)) { \
            const Floats a = rows[i], b = rows[(i + n) % LANES]; \
            rows[i] = SHUFFLE(a, b, LOW_BLOCKS, n); \
            rows[(i + n) % LANES] = SHUFFLE(a, b, HIGH_BLOCKS, n); \
        }

// Transpose a matrix [rows, words] into a panel. If it has fewer than PANEL rows, zeros follow.
static void make_panel(const void *matrix, long rows, long words, long stride, Floats *panel) {
    for (long k = 0; k < words; k += LANES)
        for (long half = 0; half < 2; half++) {
            const uint32_t *corner = (const uint32_t *)matrix + half * LANES * stride + k;
            const long height = rows - half * LANES, width = words - k;
            Floats square[LANES], ragged[LANES];
            if (height >= LANES && width >= LANES) {
                UNROLLED(i, LANES) square[i] = load(corner + i * stride);
            } else {
                for (long i = 0; i < LANES; i++)
                    ragged[i] = load_first(corner + i * stride, i < height ? width : 0);
                UNROLLED(i, LANES) square[i] = ragged[i];
            }
            SWAP_BLOCKS(square, 8)
            SWAP_BLOCKS(square, 4)
            SWAP_BLOCKS(square, 2)
            SWAP_BLOCKS(square, 1)
            UNROLLED(i, LANES)
                if (i < width) panel[2 * (k + i) + half] = square[i];
        }
}

INLINE void prefetch_next(Prefetch *ahead) {
    UNROLLED(line, CEIL_DIV(4 * PANEL, CACHE_LINE))
        __builtin_prefetch(ahead->address + line * CACHE_LINE, 0, 2);
    ahead->address += ahead->step;
}

// Compute one matmul tile in float32: sums[m] += x[m] @ panel. The panel has `words` inputs, which
// are `panel_stride` floats apart.
INLINE void float32_tile(Floats sums[][2], const float *x, long x_stride, const int rows,
                         const void *panel, long panel_stride, long words, Prefetch *ahead) {
    const float *weights = panel;
    for (long k = 0; k < words; k++, weights += panel_stride) {
        prefetch_next(ahead);
        const Floats left = load(weights), right = load(weights + LANES);
        UNROLLED(m, rows) {
            const Floats value = broadcast(x[m * x_stride + k]);
            sums[m][0] += left * value, sums[m][1] += right * value;
        }
    }
}
