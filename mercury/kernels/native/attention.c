// Attention that reads full-precision pages where they lie. `kernels/paging.py` has the tables.
// A vector's lanes are eight pairs of a query and a head, so no sum runs across lanes.

#include "vectors.h"

#define PAGE 64
#define ROWS 16

typedef struct {
    const float *query, *pool;
    float *out;
    const int64_t *limit, *pages;
    long heads, group, width;  // `heads` is of keys, and `width` a multiple of 4
} Pass;

INLINE void attend(const Pass *pass, const int64_t *tile, long head, const int vectors) {
    const long width = pass->width, stride = 2 * pass->heads * width;
    const long live = tile[1] - tile[0] < ROWS ? tile[1] - tile[0] : ROWS;
    __m256 query[width][2], mix[width][2], scores[PAGE][2], limit[2], top[2], total[2];
    long place[ROWS], end = 0;
    for (long lane = 0; lane < 8 * vectors; lane++) {
        long row = tile[0] + (lane < live ? lane : 0), token = row / pass->group;
        place[lane] = ((token * pass->heads + head) * pass->group + row % pass->group) * width;
        for (long d = 0; d < width; d++)
            query[d][lane / 8][lane % 8] = pass->query[place[lane] + d] / sqrtf(width);
        limit[lane / 8][lane % 8] = pass->limit[token];
        end = pass->limit[token] > end ? pass->limit[token] : end;
    }
    memset(mix, 0, sizeof mix);
    EACH(v, vectors) top[v] = _mm256_set1_ps(-1e30f), total[v] = _mm256_setzero_ps();

    for (long start = 0; start < end; start += PAGE) {
        const float *keys = pass->pool + pass->pages[tile[3] + start / PAGE] * PAGE * stride;
        const float *values = (keys += head * width) + stride / 2;
        const long count = end - start < PAGE ? end - start : PAGE;
        __m256 higher[2] = {top[0], top[vectors - 1]}, fade[2];
        for (long k = 0; k < count; k += 4) {
            __m256 sum[4][2] = {0};
            for (long d = 0; d < width; d += 16)
                EACH(i, 4) _mm_prefetch((const char *)(values + (k + i) * stride + d), _MM_HINT_T0);
            for (long d = 0; d < width; d++)
                EACH(i, 4) EACH(v, vectors) sum[i][v] += keys[(k + i) * stride + d] * query[d][v];
            EACH(i, 4) EACH(v, vectors) {
                __m256 seen = _mm256_cmp_ps(_mm256_set1_ps(start + k + i), limit[v], _CMP_LT_OQ);
                scores[k + i][v] = _mm256_blendv_ps(_mm256_set1_ps(-INFINITY), sum[i][v], seen);
                higher[v] = _mm256_max_ps(higher[v], scores[k + i][v]);
            }
        }
        EACH(v, vectors) {
            fade[v] = weight_of(top[v] - higher[v]), top[v] = higher[v], total[v] *= fade[v];
            for (long k = 0; k < count; k++) total[v] += scores[k][v] = weight_of(scores[k][v] - top[v]);
        }
        for (long d = 0; d < width; d += 4) {
            __m256 sum[4][2];
            EACH(i, 4) EACH(v, vectors) sum[i][v] = mix[d + i][v] * fade[v];
            for (long k = 0; k < count; k++)
                EACH(i, 4) EACH(v, vectors) sum[i][v] += values[k * stride + d + i] * scores[k][v];
            EACH(i, 4) EACH(v, vectors) mix[d + i][v] = sum[i][v];
        }
    }
    for (long d = 0; d < width; d++) EACH(v, vectors) mix[d][v] /= total[v];
    for (long lane = 0; lane < live; lane++)
        for (long d = 0; d < width; d++) pass->out[place[lane] + d] = mix[d][lane / 8][lane % 8];
}

// Store this pass's keys and values, and attend. `value` has `value_stride` between tokens.
void attention(const float *query, const float *key, const float *value, float *out,
               float *const *addresses, const int64_t *target, const int64_t *limit,
               const int64_t *tiles, const int64_t *pages, long tokens, long tile_count, long heads,
               long group, long width, long value_stride, long threads) {
    const long size = heads * width;
    for (long token = 0; token < tokens; token++) {
        float *slot = addresses[0] + target[token] * 2 * size;
        memcpy(slot, key + token * size, size * sizeof(float));
        memcpy(slot + size, value + token * value_stride, size * sizeof(float));
    }
    const Pass pass = {query, addresses[0], out, limit, pages, heads, group, width};
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (tile_count * heads > 1)
    for (long job = 0; job < tile_count * heads; job++) {
        const int64_t *tile = tiles + job / heads * 4;
        if (tile[1] - tile[0] > 8) attend(&pass, tile, job % heads, 2);
        else attend(&pass, tile, job % heads, 1);
    }
}
