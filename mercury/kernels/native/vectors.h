// SIMD vectors, as wide as the build's instruction set allows, through the compiler's vector types.
// Nothing here names an instruction, so the same source builds for x86, Arm and others.

#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
// A loop that is unrolled completely, so that the arrays which it indexes can live in registers.
#ifdef __clang__
#define UNROLLED(i, n) _Pragma("clang loop unroll(full)") for (int i = 0; i < (n); i++)
#else
#define UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define CACHE_LINE 64

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

// How a tensor's values are stored. `operations.py` has the same numbers.
enum { FLOAT32, BFLOAT16, INT8 };

// SHUFFLE(a, b, index, n) is the vector whose lane i is lane index(i, n) of a and b end to end.
#define FOUR_LANES(f, n, i) f(i, n), f(i + 1, n), f(i + 2, n), f(i + 3, n)
#if LANES == 16
#define ALL_LANES(f, n) \
    FOUR_LANES(f, n, 0), FOUR_LANES(f, n, 4), FOUR_LANES(f, n, 8), FOUR_LANES(f, n, 12)
#elif LANES == 8
#define ALL_LANES(f, n) FOUR_LANES(f, n, 0), FOUR_LANES(f, n, 4)
#else
#define ALL_LANES(f, n) FOUR_LANES(f, n, 0)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, index, n) __builtin_shufflevector(a, b, ALL_LANES(index, n))
#else
#define SHUFFLE(a, b, index, n) __builtin_shuffle(a, b, (Ints){ALL_LANES(index, n)})
#endif
#define LANE_PLUS(i, n) ((i) + (n))
#define LANE_XOR(i, n) (((i) ^ (n)) % LANES)
#define LANE_INDICES ((Ints){ALL_LANES(LANE_PLUS, 0)})

INLINE Floats broadcast(float x) { return x - (Floats){0}; }

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

// Load the first `count` lanes, and put zeros after them. So the end of a row that does not fill a
// vector goes through the same arithmetic as the rest of the row.
INLINE Floats load_first(const void *from, long count) {
    if (count >= LANES) return load(from);
    Floats x = {0};
    if (count > 0) memcpy(&x, from, 4 * count);
    return x;
}

INLINE void store_first(void *to, Floats x, long count) {
    if (count >= LANES) return store(to, x);
    const Floats copy = x;
    if (count > 0) memcpy(to, &copy, 4 * count);
}

// Store the low 16 bits of each of the first `count` lanes.
INLINE void store_halves(uint16_t *to, Words x, long count) {
    const Halves halves = __builtin_convertvector(x, Halves);
    if (count >= LANES) memcpy(to, &halves, sizeof halves);
    else memcpy(to, &halves, 2 * count);
}

// Round to the nearest bfloat16, with ties to even. Its bits are the low half of each lane.
INLINE Words to_bfloat16(Floats x) {
    const Words bits = (Words)x, is_nan = (Words)(x != x);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16 | (is_nan & 0x7fc0);
}

// This is `load_first` from element `index` of a float32 or bfloat16 array.
INLINE Floats load_as_float(const void *array, long dtype, long index, long count) {
    if (dtype == FLOAT32) return load_first((const float *)array + index, count);
    Halves halves = {0};
    if (count >= LANES) memcpy(&halves, (const uint16_t *)array + index, sizeof halves);
    else if (count > 0) memcpy(&halves, (const uint16_t *)array + index, 2 * count);
    return (Floats)(__builtin_convertvector(halves, Words) << 16);
}

INLINE Floats where(Ints condition, Floats yes, Floats no) {
    return (Floats)((condition & (Ints)yes) | (~condition & (Ints)no));
}

// These give `b` if either is NaN.
INLINE Floats maximum(Floats a, Floats b) { return where(a > b, a, b); }
INLINE Floats minimum(Floats a, Floats b) { return where(a < b, a, b); }

INLINE float sum_of_lanes(Floats x) {
    if (LANES > 8) x += SHUFFLE(x, x, LANE_XOR, 8);
    if (LANES > 4) x += SHUFFLE(x, x, LANE_XOR, 4);
    x += SHUFFLE(x, x, LANE_XOR, 2);
    return x[0] + x[1];
}

INLINE float max_of_lanes(Floats x) {
    if (LANES > 8) x = maximum(x, SHUFFLE(x, x, LANE_XOR, 8));
    if (LANES > 4) x = maximum(x, SHUFFLE(x, x, LANE_XOR, 4));
    x = maximum(x, SHUFFLE(x, x, LANE_XOR, 2));
    return MAX(x[0], x[1]);
}

// Adding this rounds a small float to an integer, which is then the low bits of the sum.
#define ROUNDING_OFFSET 0x1.8p23f
// The exponential of anything lower counts as zero.
#define EXP_FLOOR -80.0f

// Return exp(x) for |x| <= -EXP_FLOOR. With x = n ln 2 + r, it is 2^n times a Taylor series in r.
INLINE Floats bounded_exp(Floats x) {
    const Floats rounded = x * 1.44269504f + ROUNDING_OFFSET, n = rounded - ROUNDING_OFFSET;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
    const Floats p = (((r * (1 / 720.f) + 1 / 120.f) * r + 1 / 24.f) * r + 1 / 6.f) * r + 0.5f;
    return (Floats)((Words)((p * r + 1) * r + 1) + ((Words)rounded << 23));
}

// Return exp(x) for x <= 0. It is exactly zero from EXP_FLOOR down, and NaN for NaN.
INLINE Floats softmax_weight(Floats x) {
    return where(x > EXP_FLOOR, bounded_exp(x), (Floats)(x != x));
}
