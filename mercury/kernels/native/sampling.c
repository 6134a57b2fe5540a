// The sampling step on stored logits, a row at a time, so that the row stays in the core's cache.
// It follows `sampling/contract.py`: one seed gives the token that every other back end draws.

#include "vectors.h"

#define TILE 128

INLINE float sum_of(__m256 x) { return x[0] + x[1] + x[2] + x[3] + x[4] + x[5] + x[6] + x[7]; }

static double uniform(uint64_t seed, uint64_t counter) {
    uint64_t z = seed + (counter + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return ((z ^ z >> 31) >> 11) * 0x1p-53;
}

static long invert(const float *weights, long count, double chance, double *total) {
    double passed = *total = 0;
    for (long i = 0; i < count; i++) *total += weights[i];
    for (long i = 0; i < count; i++)
        if ((passed += weights[i]) > chance * *total) return i;
    return 0;
}

static long draw(const float *weights, const float *masses, long tiles, uint64_t seed, long attempt,
                 double *total) {
    double inside;
    long tile = invert(masses, tiles, uniform(seed, 2 * attempt), total);
    return tile * TILE + invert(weights + tile * TILE, TILE, uniform(seed, 2 * attempt + 1), &inside);
}

// Zero the weight of `pivot` and of all that rank below it. Ties rank by id.
static void keep_above(float *weights, float *masses, long tiles, long pivot) {
    float level = weights[pivot], just_below = nextafterf(level, 0);
    for (long i = pivot; i < (pivot / TILE + 1) * TILE; i++) weights[i] *= weights[i] > level;
    for (long tile = 0; tile < tiles; tile++) {
        if (masses[tile] < just_below) {
            masses[tile] = 0;
            continue;
        }
        __m256 bar = _mm256_set1_ps(tile <= pivot / TILE ? just_below : level), mass = {0};
        for (float *at = weights + tile * TILE; at < weights + (tile + 1) * TILE; at += 8) {
            __m256 own = _mm256_loadu_ps(at);
            own = _mm256_and_ps(own, _mm256_cmp_ps(own, bar, _CMP_GT_OQ));
            _mm256_storeu_ps(at, own), mass += own;
        }
        masses[tile] = sum_of(mass);
    }
}

// `logits` [rows, tiles * TILE] are overwritten. `figures` [3, rows] are those of a `Draw`.
void sample(float *logits, const float *temperature, const float *top_p, const uint64_t *seed,
            int64_t *tokens, float *figures, long rows, long tiles, long threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (rows * tiles > 256)
    for (long row = 0; row < rows; row++) {
        float *own = logits + row * tiles * TILE, masses[tiles], top = -INFINITY;
        long best = 0;
        for (long tile = 0; tile < tiles; tile++) {
            __m256 most = _mm256_set1_ps(top);
            for (long i = 0; i < TILE; i += 8)
                most = _mm256_max_ps(_mm256_loadu_ps(own + tile * TILE + i), most);
            if (_mm256_movemask_ps(_mm256_cmp_ps(most, _mm256_set1_ps(top), _CMP_GT_OQ)))
                for (long i = tile * TILE; i < (tile + 1) * TILE; i++)
                    if (own[i] > top) top = own[best = i];
        }
        const int sampled = temperature[row] >= 1e-6f;
        const float coldness = sampled ? 1 / temperature[row] : 1;
        const __m256 floor = _mm256_set1_ps(FLOOR);
        double total = 0, moment = 0;
        for (long tile = 0; tile < tiles; tile++) {
            __m256 raws = {0}, moments = {0}, mass = {0};
            for (float *at = own + tile * TILE; at < own + (tile + 1) * TILE; at += 8) {
                __m256 gap = _mm256_loadu_ps(at) - top, shifted = _mm256_max_ps(floor, gap);
                __m256 raw = exp_of(shifted);
                raws += raw, moments += raw * shifted;
                if (!sampled) continue;
                __m256 weight = weight_of(gap * coldness);
                _mm256_storeu_ps(at, weight), mass += weight;
            }
            total += sum_of(raws), moment += sum_of(moments), masses[tile] = sum_of(mass);
        }
        figures[row] = 1 / total;
        figures[rows + row] = log(total) - moment / total;
        figures[2 * rows + row] = top + log(total);

        double all, above;
        long token = sampled ? draw(own, masses, tiles, seed[row], 0, &all) : best;
        for (long attempt = 1; token != best && top_p[row] < 1; attempt++) {
            keep_above(own, masses, tiles, token);
            long candidate = draw(own, masses, tiles, seed[row], attempt, &above);
            if (!(above > 0 && above / all >= top_p[row])) break;
            token = candidate;
        }
        tokens[row] = token;
    }
}
