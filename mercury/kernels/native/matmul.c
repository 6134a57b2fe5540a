// out [M, N] = x [M, K] @ w [N, K].T for the few rows of a decoding pass. K is a multiple of 16.
//
// A BLAS repacks the weights for every call, and waits for memory while it does. Here they are read
// once, where they lie, and the next four rows arrive while these four are multiplied. Each output
// is summed in one order whatever M is, so a token's result does not depend on its batch.

#include "vectors.h"

typedef struct {
    const char *w[4], *ahead;  // four rows, and what to fetch meanwhile
    long step, K, N, live;     // bytes to fetch in each turn; `live` of the rows are real
    __m128 scale;
} Strip;

INLINE Strip strip(const void *w, long n, long N, long K, long size, long turns) {
    Strip s = {.ahead = (const char *)w + (n + 4) * K * size, .step = 4 * K * size / turns};
    s.K = K, s.N = N, s.live = N - n < 4 ? N - n : 4;
    EACH(r, 4) s.w[r] = (const char *)w + (n + (r < s.live ? r : 0)) * K * size;
    return s;
}

INLINE void store(const Strip *s, const __m256 sum[4], __m128 scale, float *out) {
    __m256 both = _mm256_hadd_ps(_mm256_hadd_ps(sum[0], sum[1]), _mm256_hadd_ps(sum[2], sum[3]));
    __m128 four = (_mm256_castps256_ps128(both) + _mm256_extractf128_ps(both, 1)) * scale;
    if (s->live == 4) _mm_storeu_ps(out, four);
    else memcpy(out, &four, s->live * sizeof(float));
}

INLINE void float_tile(Strip *s, const float *x, float *out, const int rows) {
    __m256 sum[3][4] = {0};
    const char *ahead = s->ahead;
    for (long k = 0; k < s->K; k += 8, ahead += s->step) {
        _mm_prefetch(ahead, _MM_HINT_T1);
        if (rows == 1) _mm_prefetch(ahead + 64, _MM_HINT_T1);
        __m256 own[3];
        EACH(m, rows) own[m] = _mm256_loadu_ps(x + m * s->K + k);
        EACH(r, 4) {
            __m256 weight = _mm256_loadu_ps((const float *)s->w[r] + k);
            __asm__("" : "+x"(weight));  // one load for all rows
            EACH(m, rows) sum[m][r] = _mm256_fmadd_ps(weight, own[m], sum[m][r]);
        }
    }
    s->ahead = ahead;
    EACH(m, rows) store(s, sum[m], _mm_set1_ps(1), out + m * s->N);
}

void matmul(const float *x, const float *w, float *out, long M, long N, long K, long threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long n = 0; n < N; n += 4) {
        Strip s = strip(w, n, N, K, 4, (M + 2) / 3 * K / 8);
        long m = 0;
        for (; m + 3 <= M; m += 3) float_tile(&s, x + m * K, out + m * N + n, 3);
        if (M - m == 2) float_tile(&s, x + m * K, out + m * N + n, 2);
        if (M - m == 1) float_tile(&s, x + m * K, out + m * N + n, 1);
    }
}

INLINE void int_tile(Strip *s, const int16_t *x, const float *unit, float *out, const int rows) {
    __m256i sum[2][4] = {0};
    const char *ahead = s->ahead;
    for (long k = 0; k < s->K; k += 16, ahead += s->step) {
        _mm_prefetch(ahead, _MM_HINT_T1);
        __m256i own[2];
        EACH(m, rows) own[m] = _mm256_loadu_si256((const __m256i *)(x + m * s->K + k));
        EACH(r, 4) {
            __m256i weight = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(s->w[r] + k)));
            EACH(m, rows) {
                sum[m][r] = _mm256_add_epi32(sum[m][r], _mm256_madd_epi16(weight, own[m]));
                __asm__("" : "+x"(sum[m][r]));  // or the compiler copies each sum in every turn
            }
        }
    }
    s->ahead = ahead;
    EACH(m, rows) {
        __m256 wide[4];
        EACH(r, 4) wide[r] = _mm256_cvtepi32_ps(sum[m][r]);
        store(s, wide, s->scale * unit[m], out + m * s->N);
    }
}

// Activations have outliers that 8 bits would flatten, so they get as many as a sum has room for.
// `scratch` holds M floats and M * K 16-bit codes.
void matmul_int8(const float *x, const int8_t *w, const float *scale, float *out, float *scratch,
                 long M, long N, long K, long threads) {
    int16_t *codes = (int16_t *)(scratch + (M + 15) / 16 * 16);
    const float most = fminf(32767, floorf(2.1e9f / (128 * (K / 8))));
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (long m = 0; m < M; m++) {
            const float *row = x + m * K;
            uint32_t bits = 0x0d000000;  // of the largest magnitude, among which a NaN ranks first
            for (long k = 0; k < K; k++) {
                uint32_t own;
                memcpy(&own, row + k, 4);
                bits = (own & 0x7fffffff) > bits ? own & 0x7fffffff : bits;
            }
            float top;
            memcpy(&top, &bits, 4);
            scratch[m] = top / most;
            for (long k = 0; k < K; k++) codes[m * K + k] = (int32_t)rintf(row[k] * (most / top));
        }
#pragma omp for schedule(static)
        for (long n = 0; n < N; n += 4) {
            Strip s = strip(w, n, N, K, 1, (M + 1) / 2 * K / 16);
            memcpy(&s.scale, scale + n, s.live * sizeof(float));
            long m = 0;
            for (; m + 2 <= M; m += 2) int_tile(&s, codes + m * K, scratch + m, out + m * N + n, 2);
            if (m < M) int_tile(&s, codes + m * K, scratch + m, out + m * N + n, 1);
        }
    }
}
