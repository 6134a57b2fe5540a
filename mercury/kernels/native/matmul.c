// out = x @ weight.T for float32, bfloat16 and int8 weights, and lookups of a weight's rows.
//
// A packed weight is stored as the panels of `panels.h`, in the bytes that its rows had. Rows that
// do not fill a last panel stay as they are. A weight that is not packed is transposed a panel at a
// time as it is used, which is slower and gives the same bits.

#include <stdlib.h>

#include "panels.h"
#include "team.h"

// 512 products of an int8 and an int16 cannot overflow 32 bits.
#define INT8_WORDS_PER_SUM 128
// This much can stay in a core's cache: a chunk of activations, or weights that are prefetched.
#define CACHE_BYTES (512 * 1024)

const long panel_rows = PANEL;

typedef struct {
    void *values;  // [experts, outputs, words]
    const float *scale;  // [experts, outputs], for int8
    long dtype, packed, outputs, words;
} Weight;

// `prepare_activations` puts each row of activations into the form that the matmul reads:
// - For float32 weights, the row is used as it is, and needs no preparing.
// - For bfloat16, it is rounded to bfloat16. It is stored as float32, unless the processor has a
//   bfloat16 dot product.
// - For int8, it becomes int16 codes, in the order 0, 2, 1, 3 within every four, and then their
//   float32 scale.
typedef struct {
    const float *x;
    uint32_t *out;
    long dtype, rows, inputs, out_stride;
} Prepare;

#define SWAP_MIDDLE(i, n) ((i) % 4 == 1 ? (i) + 1 : (i) % 4 == 2 ? (i) - 1 : (i))

// Activations have outliers, beside which 8 bits would round the other values away. So they get 16.
static void quantise_row(const float *x, uint32_t *out, long inputs) {
    Floats largest = broadcast(1e-30f), nan_flag = {0};
    for (long k = 0; k < inputs; k += LANES) {
        const Floats values = load_first(x + k, inputs - k);
        largest = maximum((Floats)((Words)values & 0x7fffffff), largest);
        nan_flag += values * 0;  // This becomes NaN if any value is not finite.
    }
    const float top = max_of_lanes(largest), scale = top / 32767 + sum_of_lanes(nan_flag);
    for (long k = 0; k < inputs; k += LANES) {
        const Floats codes = load_first(x + k, inputs - k) * (32767 / top) + ROUNDING_OFFSET;
        store_halves((uint16_t *)out + k, (Words)SHUFFLE(codes, codes, SWAP_MIDDLE, 0), inputs - k);
    }
    memcpy(out + inputs / 2, &scale, sizeof scale);
}

static void round_row(const float *x, uint32_t *out, long inputs) {
    for (long k = 0; k < inputs; k += LANES) {
        const Words rounded = to_bfloat16(load_first(x + k, inputs - k));
#ifdef __AVX512BF16__
        store_halves((uint16_t *)out + k, rounded, inputs - k);
#else
        store_first(out + k, (Floats)(rounded << 16), inputs - k);
#endif
    }
}

void prepare_activations(const Prepare *a, const Thread *thread) {
    FOR_SHARE(row, a->rows, thread) {
        const float *x = a->x + row * a->inputs;
        if (a->dtype == INT8) quantise_row(x, a->out + row * a->out_stride, a->inputs);
        else round_row(x, a->out + row * a->out_stride, a->inputs);
    }
}

// Compute one matmul tile against a bfloat16 panel, each of whose words holds two inputs.
INLINE void bfloat16_tile(Floats sums[][2], const uint32_t *x, long x_stride, const int rows,
                          const uint32_t *panel, long words, Prefetch *ahead) {
    for (long k = 0; k < words; k++, panel += PANEL) {
        prefetch_next(ahead);
        const Words left = (Words)load(panel), right = (Words)load(panel + LANES);
#ifdef __AVX512BF16__
        UNROLLED(m, rows) {
            const __m512bh pair = (__m512bh)_mm512_set1_epi32(x[m * x_stride + k]);
            sums[m][0] = _mm512_dpbf16_ps(sums[m][0], (__m512bh)left, pair);
            sums[m][1] = _mm512_dpbf16_ps(sums[m][1], (__m512bh)right, pair);
        }
#else
        UNROLLED(odd, 2) {
            const Floats a = (Floats)(odd ? left & 0xffff0000 : left << 16);
            const Floats b = (Floats)(odd ? right & 0xffff0000 : right << 16);
            UNROLLED(m, rows) {
                const Floats value = broadcast(((const float *)x)[m * x_stride + 2 * k + odd]);
                sums[m][0] += a * value, sums[m][1] += b * value;
            }
        }
#endif
    }
}

// Return sum + w[odd] * codes[0] + w[2 + odd] * codes[1] in each lane, where `w` is the lane's four
// int8 weights and `codes` is a pair of int16 activations.
INLINE Ints add_int8_pairs(Ints sum, Words w, const int odd, uint32_t codes) {
#if defined(__AVX512F__)
    const __m512i pairs = _mm512_srai_epi16(odd ? (__m512i)w : _mm512_slli_epi16((__m512i)w, 8), 8);
#if defined(__AVX512VNNI__)
    sum = (Ints)_mm512_dpwssd_epi32((__m512i)sum, pairs, _mm512_set1_epi32(codes));
#else
    sum += (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi32(codes));
#endif
    __asm__("" : "+v"(sum));  // Without this, GCC copies every sum in each iteration.
    return sum;
#elif defined(__AVX2__)
    const __m256i pairs = _mm256_srai_epi16(odd ? (__m256i)w : _mm256_slli_epi16((__m256i)w, 8), 8);
    sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi32(codes));
    __asm__("" : "+x"(sum));
    return sum;
#else
    const Ints first = (Ints)(w << (24 - 8 * odd)) >> 24, second = (Ints)(w << (8 - 8 * odd)) >> 24;
    return sum + first * (int32_t)(int16_t)codes + second * ((int32_t)codes >> 16);
#endif
}

// Compute one matmul tile against an int8 panel. The sums are exact integers, so every instruction
// set gives the same result.
INLINE void int8_tile(Floats sums[][2], const uint32_t *x, long x_stride, const int rows,
                      const uint32_t *panel, long words, Prefetch *ahead) {
    for (long start = 0; start < words; start += INT8_WORDS_PER_SUM) {
        Ints exact[TILE_ROWS][2];
        UNROLLED(m, rows) exact[m][0] = exact[m][1] = (Ints){0};
        for (long k = start; k < MIN(start + INT8_WORDS_PER_SUM, words); k++, panel += PANEL) {
            prefetch_next(ahead);
            UNROLLED(odd, 2)
                UNROLLED(m, rows)
                    UNROLLED(half, 2) {
                        const Words w = (Words)load(panel + half * LANES);
                        exact[m][half] =
                            add_int8_pairs(exact[m][half], w, odd, x[m * x_stride + 2 * k + odd]);
                    }
        }
        UNROLLED(m, rows)
            UNROLLED(half, 2) sums[m][half] += __builtin_convertvector(exact[m][half], Floats);
    }
}

// The operands of one matmul tile: some rows of activations, and one panel.
typedef struct {
    const uint32_t *x, *panel;
    const float *scale;
    float *out;
    long x_stride, out_stride, words;
    Prefetch ahead;
} MatmulTile;

INLINE void multiply_tile(MatmulTile *t, const int dtype, const int rows) {
    Floats sums[TILE_ROWS][2];
    Prefetch ahead = t->ahead;
    UNROLLED(m, rows) sums[m][0] = sums[m][1] = (Floats){0};
    if (dtype == FLOAT32)
        float32_tile(sums, (const float *)t->x, t->x_stride, rows, t->panel, PANEL, t->words,
                     &ahead);
    if (dtype == BFLOAT16) bfloat16_tile(sums, t->x, t->x_stride, rows, t->panel, t->words, &ahead);
    if (dtype == INT8) {
        int8_tile(sums, t->x, t->x_stride, rows, t->panel, t->words, &ahead);
        UNROLLED(half, 2) {
            const Floats scale = load(t->scale + half * LANES);
            UNROLLED(m, rows)
                sums[m][half] *= scale * ((const float *)t->x)[m * t->x_stride + 2 * t->words];
        }
    }
    UNROLLED(m, rows)
        UNROLLED(half, 2) store(t->out + m * t->out_stride + half * LANES, sums[m][half]);
    t->ahead = ahead;
}

static void multiply(MatmulTile *tile, long dtype, long rows) {
#define AS_FLOAT32(n) multiply_tile(tile, FLOAT32, n)
#define AS_BFLOAT16(n) multiply_tile(tile, BFLOAT16, n)
#define AS_INT8(n) multiply_tile(tile, INT8, n)
    if (dtype == FLOAT32) WITH_CONSTANT_ROWS(AS_FLOAT32, rows)
    if (dtype == BFLOAT16) WITH_CONSTANT_ROWS(AS_BFLOAT16, rows)
    if (dtype == INT8) WITH_CONSTANT_ROWS(AS_INT8, rows)
}

typedef struct {
    const uint32_t *x;  // prepared activations, `x_stride` words apart
    float *out;
    const int64_t *counts;  // how many rows each expert has, in order; null for one matrix
    long rows, real_rows;  // rows from `real_rows` on are padding, and their result is zero
    long x_stride, experts;
    Weight weight;
} Product;

INLINE const uint32_t *panel_at(const Weight *w, long expert, long index) {
    return (const uint32_t *)w->values + (expert * w->outputs + index * PANEL) * w->words;
}

// Multiply the rows `chunk` of the activations by panel `index` of one expert's matrix, while the
// `next` panel is prefetched.
static void multiply_panel(const Product *a, long expert, long index, Range chunk, const void *next,
                           Floats *scratch) {
    const Weight *w = &a->weight;
    const long first = expert * w->outputs + index * PANEL;
    const long outputs = MIN(PANEL, w->outputs - index * PANEL), rows = length_of(chunk);
    const long tiles = CEIL_DIV(rows, TILE_ROWS);
    const uint32_t *stored = panel_at(w, expert, index);
    MatmulTile tile = {.panel = stored, .x_stride = a->x_stride, .words = w->words};
    tile.ahead = (Prefetch){next, CEIL_DIV(4 * PANEL, tiles)};
    // For one row of floats, the processor's prefetcher is faster than explicit prefetching.
    if (rows == 1 && w->packed && w->dtype != INT8)
        tile.ahead = (Prefetch){(const char *)stored, 0};
    if (!w->packed || outputs < PANEL) {
        make_panel(stored, outputs, w->words, w->words, scratch);
        tile.panel = (const uint32_t *)scratch;
    }
    // A tile always has PANEL outputs, so a last panel that has fewer goes through padded copies.
    float scale[PANEL] = {0}, ragged[TILE_ROWS][PANEL];
    if (w->scale) tile.scale = w->scale + first;
    if (w->scale && outputs < PANEL) tile.scale = memcpy(scale, tile.scale, 4 * outputs);
    tile.out_stride = outputs == PANEL ? w->outputs : PANEL;
    for (long i = 0; i < tiles; i++) {
        const Range tile_rows = part_of(rows, i, tiles);
        const long start = chunk.start + tile_rows.start;
        float *out = a->out + start * w->outputs + index * PANEL;
        tile.x = a->x + start * a->x_stride, tile.out = outputs == PANEL ? out : ragged[0];
        multiply(&tile, w->dtype, length_of(tile_rows));
        for (long m = 0; outputs < PANEL && m < length_of(tile_rows); m++)
            memcpy(out + m * w->outputs, ragged[m], 4 * outputs);
    }
}

static Floats *new_panel(const Weight *w) {
    Floats *panel = aligned_alloc(sizeof(Floats), 4 * PANEL * w->words);
    if (!panel) abort();
    return panel;
}

INLINE Range panels_of(const Weight *w, const Thread *thread) {
    return share_of(CEIL_DIV(w->outputs, PANEL), thread);
}

// Return the start of this thread's share of the next matmul's weight, or nothing if it is unknown.
static Bytes next_share(const Thread *thread) {
    const Product *next = thread->next_call;
    if (!next || next->counts) return (Bytes){0};
    const Weight *w = &next->weight;
    const Range share = panels_of(w, thread);
    const long rows = MIN(share.stop * PANEL, w->outputs) - share.start * PANEL;
    const char *start = (const char *)panel_at(w, 0, share.start);
    return (Bytes){start, start + MIN(4 * rows * w->words, CACHE_BYTES)};
}

// out = x @ weight.T. The threads split the panels, and each takes the rows a chunk at a time.
void product(const Product *a, const Thread *thread) {
    const Weight *w = &a->weight;
    const long chunk_rows = MAX(CACHE_BYTES / 4 / a->x_stride / TILE_ROWS, 8) * TILE_ROWS;
    Floats *scratch = w->packed && w->outputs % PANEL == 0 ? 0 : new_panel(w);
    const Bytes upcoming = next_share(thread);
    *thread->upcoming = upcoming;
    Thread rotated = *thread;
    for (long expert = 0, start = 0; expert < a->experts; expert++) {
        const long rows = a->counts ? a->counts[expert] : a->real_rows;
        const long chunks = CEIL_DIV(rows, chunk_rows);
        for (long i = 0; i < chunks; i++) {
            const Range part = part_of(rows, i, chunks), share = panels_of(w, &rotated);
            const Range chunk = {start + part.start, start + part.stop};
            for (long index = share.start; index < share.stop; index++) {
                const int is_last = index + 1 == share.stop && upcoming.start;
                const void *next =
                    is_last ? (const void *)upcoming.start : panel_at(w, expert, index + 1);
                multiply_panel(a, expert, index, chunk, next, scratch);
            }
        }
        // A small expert may have fewer panels than there are threads, so the shares rotate.
        if (rows) rotated.index = (rotated.index + 1) % rotated.count;
        start += rows;
    }
    FOR_SHARE(row, a->rows - a->real_rows, thread)
        memset(a->out + (a->real_rows + row) * w->outputs, 0, 4 * w->outputs);
    free(scratch);
}

typedef struct {
    long experts;
    Weight weight;
} Pack;

// Turn a weight into panels, in place.
void pack(const Pack *a, const Thread *thread) {
    const Weight *w = &a->weight;
    const long panels = w->outputs / PANEL;
    Floats *scratch = new_panel(w);
    FOR_SHARE(job, a->experts * panels, thread) {
        const long first = job / panels * w->outputs + job % panels * PANEL;
        uint32_t *stored = (uint32_t *)w->values + first * w->words;
        make_panel(stored, PANEL, w->words, w->words, scratch);
        memcpy(stored, scratch, 4 * PANEL * w->words);
    }
    free(scratch);
}

typedef struct {
    const int64_t *ids;
    float *out;
    long rows;
    Weight weight;
} Lookup;

// Write the weight's rows at `ids` as float32. An id that is out of range gives NaN.
void lookup(const Lookup *a, const Thread *thread) {
    const Weight *w = &a->weight;
    const long per_word = w->dtype == FLOAT32 ? 1 : w->dtype == BFLOAT16 ? 2 : 4;
    FOR_SHARE(row, a->rows, thread) {
        const long id = a->ids[row];
        float *out = a->out + row * w->words * per_word;
        if (id < 0 || id >= w->outputs) {
            for (long k = 0; k < w->words * per_word; k++) out[k] = NAN;
            continue;
        }
        const long height = w->packed && id < w->outputs / PANEL * PANEL ? PANEL : 1;
        const uint32_t *words =
            (const uint32_t *)w->values + (id - id % height) * w->words + id % height;
        for (long k = 0; k < w->words; k++, out += per_word) {
            const uint32_t word = words[k * height], halves[2] = {word << 16, word & 0xffff0000};
            if (w->dtype == FLOAT32) memcpy(out, &word, 4);
            else if (w->dtype == BFLOAT16) memcpy(out, halves, 8);
            else
                UNROLLED(i, 4) out[i] = (int8_t)(word >> 8 * i) * w->scale[id];
        }
    }
}
