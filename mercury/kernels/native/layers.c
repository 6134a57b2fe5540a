// The operations between a layer's matmuls: RMSNorm, RoPE, SwiGLU and addition. Activations are
// float32, with a row for each token.

#include "team.h"

typedef struct {
    const float *x;
    const void *weight;
    float *out;
    long weight_dtype, tokens, heads, width, token_stride;  // x is [tokens, heads, width]
    double eps;
} Norm;

// out = x / sqrt(mean(x^2) + eps) * weight, over each head.
void rms_norm(const Norm *a, const Thread *thread) {
    const long width = a->width;
    FOR_SHARE(row, a->tokens * a->heads, thread) {
        const float *x = a->x + row / a->heads * a->token_stride + row % a->heads * width;
        Floats squares = {0};
        for (long i = 0; i < width; i += LANES) {
            const Floats values = load_first(x + i, width - i);
            squares += values * values;
        }
        const float scale = 1 / sqrtf(sum_of_lanes(squares) / width + (float)a->eps);
        for (long i = 0; i < width; i += LANES) {
            const Floats weight = load_as_float(a->weight, a->weight_dtype, i, width - i);
            store_first(a->out + row * width + i, load_first(x + i, width - i) * scale * weight,
                        width - i);
        }
    }
}

typedef struct {
    const int64_t *position;
    const float *frequency;
    float *out;
    long tokens, pairs;
    double gain;
} Angles;

// Write RoPE's table [tokens, 2, pairs]: `gain` times the cosine and the sine of each pair's angle.
void rope_table(const Angles *a, const Thread *thread) {
    FOR_SHARE(token, a->tokens, thread)
        for (long i = 0; i < a->pairs; i++) {
            const float angle = a->position[token] * a->frequency[i];
            a->out[2 * token * a->pairs + i] = (float)a->gain * cosf(angle);
            a->out[(2 * token + 1) * a->pairs + i] = (float)a->gain * sinf(angle);
        }
}

typedef struct {
    const float *x, *table;
    float *out;
    long tokens, heads, width, token_stride, pairs;  // x is [tokens, heads, width]
} Rotation;

// Apply RoPE. Dimension i is paired with i + pairs, and those from 2 * pairs on are not rotated.
void rotate(const Rotation *a, const Thread *thread) {
    const long pairs = a->pairs, width = a->width;
    FOR_SHARE(token, a->tokens, thread)
        for (long head = 0; head < a->heads; head++) {
            const float *x = a->x + token * a->token_stride + head * width;
            const float *table = a->table + 2 * token * pairs;
            float *out = a->out + (token * a->heads + head) * width;
            for (long i = 0, left = pairs; left > 0; i += LANES, left -= LANES) {
                const Floats cos = load_first(table + i, left),
                             sin = load_first(table + pairs + i, left);
                const Floats first = load_first(x + i, left),
                             second = load_first(x + pairs + i, left);
                store_first(out + i, first * cos - second * sin, left);
                store_first(out + pairs + i, second * cos + first * sin, left);
            }
            if (width > 2 * pairs) memcpy(out + 2 * pairs, x + 2 * pairs, 4 * (width - 2 * pairs));
        }
}

typedef struct {
    const float *x;  // a row is `width` gates and then as many values
    float *out;
    long rows, width;
} Gate;

// out = silu(gate) * value, where silu(gate) = gate / (1 + exp(-gate)).
void swiglu(const Gate *a, const Thread *thread) {
    const long width = a->width;
    const Floats floor = broadcast(EXP_FLOOR);
    FOR_SHARE(row, a->rows, thread)
        for (long i = 0; i < width; i += LANES) {
            const Floats gate = load_first(a->x + 2 * row * width + i, width - i);
            const Floats value = load_first(a->x + (2 * row + 1) * width + i, width - i);
            const Floats exp_minus_gate = bounded_exp(minimum(maximum(-gate, floor), -floor));
            store_first(a->out + row * width + i, gate / (1 + exp_minus_gate) * value, width - i);
        }
}

typedef struct {
    const float *x;
    const void *y;
    float *out;
    long y_dtype, rows, width, y_stride;  // with a stride of zero, one row is added to every row
} Sum;

// out = x + y.
void add(const Sum *a, const Thread *thread) {
    const long width = a->width;
    FOR_SHARE(row, a->rows, thread)
        for (long i = 0; i < width; i += LANES) {
            const Floats y = load_as_float(a->y, a->y_dtype, row * a->y_stride + i, width - i);
            store_first(a->out + row * width + i, load_first(a->x + row * width + i, width - i) + y,
                        width - i);
        }
}
