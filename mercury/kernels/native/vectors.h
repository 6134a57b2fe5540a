#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, n) _Pragma("GCC unroll 4") for (int i = 0; i < (n); i++)
#define FLOOR -80.0f  // whose exponential counts as nothing

// For x within FLOOR of zero: 2^n times Taylor's series in what is left, to a float's precision.
INLINE __m256 exp_of(__m256 x) {
    __m256 n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 r = x - n * 0.693359375f + n * 2.12194440e-4f;
    __m256 p = (((r * (1 / 720.f) + 1 / 120.f) * r + 1 / 24.f) * r + 1 / 6.f) * r + 0.5f;
    __m256i power = _mm256_slli_epi32(_mm256_cvtps_epi32(n + 127), 23);
    return ((p * r + 1) * r + 1) * _mm256_castsi256_ps(power);
}

// For x up to zero, and exactly zero below FLOOR.
INLINE __m256 weight_of(__m256 x) {
    const __m256 floor = _mm256_set1_ps(FLOOR);
    return _mm256_andnot_ps(_mm256_cmp_ps(x, floor, _CMP_LE_OQ), exp_of(_mm256_max_ps(floor, x)));
}
