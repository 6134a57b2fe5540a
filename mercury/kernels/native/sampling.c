// The sampling step on stored logits, a row at a time, so that the row stays in the core's cache.
// It follows `sampling/contract.py`: one seed gives the token that every other back end draws.

#include "team.h"

#define TILE 128
#define MIN_TEMPERATURE 1e-6f

static double uniform(uint64_t seed, uint64_t counter) {
    uint64_t z = seed + (counter + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return ((z ^ z >> 31) >> 11) * 0x1p-53;
}

// The index at which the running sum of `weights` passes `fraction` of their `total`.
static long invert(const float *weights, long count, double fraction, double *total) {
    double passed = *total = 0;
    for (long i = 0; i < count; i++) *total += weights[i];
    for (long i = 0; i < count; i++)
        if ((passed += weights[i]) > fraction * *total) return i;
    return 0;
}

static long draw(const float *weights, const float *masses, long tiles, uint64_t seed, long attempt,
                 double *total) {
    double inside;
    long tile = invert(masses, tiles, uniform(seed, 2 * attempt), total);
    return tile * TILE +
           invert(weights + tile * TILE, TILE, uniform(seed, 2 * attempt + 1), &inside);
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
        const float bar = tile <= pivot / TILE ? just_below : level;
        Floats mass = {0};
        for (float *at = weights + tile * TILE; at < weights + (tile + 1) * TILE; at += LANES) {
            const Floats kept = where(load(at) > bar, load(at), (Floats){0});
            store(at, kept), mass += kept;
        }
        masses[tile] = sum_of_lanes(mass);
    }
}

// The first of the greatest logits.
static long best_token(const float *logits, long tiles) {
    float top = -INFINITY;
    long best = 0;
    for (long tile = 0; tile < tiles; tile++) {
        Floats most = broadcast(-INFINITY);
        UNROLLED(i, TILE / LANES) most = maximum(load(logits + tile * TILE + i * LANES), most);
        if (max_of_lanes(most) > top) top = max_of_lanes(most), best = tile * TILE;
    }
    for (long i = best; i < best + TILE; i++)
        if (logits[i] == top) return i;
    return best;
}

typedef struct {
    float *logits;  // [rows, tiles * TILE], which are overwritten
    const float *temperature, *top_p;
    const uint64_t *seed;
    int64_t *token;
    float *confidence, *entropy, *log_normaliser;
    long rows, tiles, banned;  // a token that has no probability, or -1
} Sampling;

static void sample_row(const Sampling *a, long row) {
    const long tiles = a->tiles;
    float *logits = a->logits + row * tiles * TILE, masses[tiles];
    if (a->banned >= 0) logits[a->banned] = -INFINITY;
    const long best = best_token(logits, tiles);
    const int sampled = a->temperature[row] >= MIN_TEMPERATURE;
    const float top = logits[best], inverse_temperature = sampled ? 1 / a->temperature[row] : 1;
    double total = 0, moment = 0;
    for (long tile = 0; tile < tiles; tile++) {
        Floats raws = {0}, moments = {0}, mass = {0};
        for (float *at = logits + tile * TILE; at < logits + (tile + 1) * TILE; at += LANES) {
            const Floats gap = load(at) - top, shifted = maximum(broadcast(EXP_FLOOR), gap);
            const Floats raw = where(gap == gap, bounded_exp(shifted), gap);
            raws += raw, moments += raw * shifted;
            if (!sampled) continue;
            const Floats weight = softmax_weight(gap * inverse_temperature);
            store(at, weight), mass += weight;
        }
        total += sum_of_lanes(raws), moment += sum_of_lanes(moments);
        if (sampled) masses[tile] = sum_of_lanes(mass);
    }
    a->confidence[row] = 1 / total;
    a->entropy[row] = log(total) - moment / total;
    a->log_normaliser[row] = top + log(total);

    double all = 0, above;
    long token = sampled ? draw(logits, masses, tiles, a->seed[row], 0, &all) : best;
    for (long attempt = 1; token != best && a->top_p[row] < 1; attempt++) {
        keep_above(logits, masses, tiles, token);
        long candidate = draw(logits, masses, tiles, a->seed[row], attempt, &above);
        if (!(above > 0 && above / all >= a->top_p[row])) break;
        token = candidate;
    }
    a->token[row] = token;
}

void sample(const Sampling *a, const Thread *thread) {
    for (long row; (row = claim_job(thread)) < a->rows;) sample_row(a, row);
}
