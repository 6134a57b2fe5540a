// What lies between a layer's products. PyTorch takes several operations for each, and on the few
// rows of a decoding pass their overhead is most of their cost.

#include "vectors.h"

void rms_norm(const float *x, const float *weight, float *out, long rows, long width, double eps) {
    for (long row = 0; row < rows; row++, x += width, out += width) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (long i = 0; i < width; i++) squares += x[i] * x[i];
        float scale = 1 / sqrtf(squares / width + (float)eps);
        for (long i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
    }
}

// `x` is [tokens, heads, width] with `stride` between tokens. `cos` and `sin` are [tokens, width].
void rotate(const float *x, const float *cos, const float *sin, float *restrict out, long tokens,
            long heads, long width, long stride) {
    for (long token = 0, half = width / 2; token < tokens; token++, cos += width, sin += width)
        for (long head = 0; head < heads; head++, out += width) {
            const float *own = x + token * stride + head * width;
            for (long i = 0; i < half; i++) {
                out[i] = own[i] * cos[i] + own[half + i] * sin[i];
                out[half + i] = own[half + i] * cos[half + i] + own[i] * sin[half + i];
            }
        }
}

// A row of `x` is a gate and then as many values. `width` is a multiple of 8.
void swiglu(const float *x, float *out, long rows, long width, long threads) {
#pragma omp parallel for num_threads(threads) schedule(static) if (rows * width > 16384)
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < width; i += 8) {
            __m256 gate = _mm256_loadu_ps(x + 2 * row * width + i), floor = _mm256_set1_ps(FLOOR);
            __m256 odds = exp_of(_mm256_min_ps(_mm256_max_ps(-gate, floor), -floor));
            __m256 value = _mm256_loadu_ps(x + (2 * row + 1) * width + i);
            _mm256_storeu_ps(out + row * width + i, gate / (1 + odds) * value);
        }
}
