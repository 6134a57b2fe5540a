// The sampling step on stored logits, a row at a time, so that the row stays in the core's cache.
// It follows `sampling/contract.py`: one seed gives the token that every other back end draws.
//
// A token's weight is its probability after temperature, relative to that of the likeliest token.
// A vocab tile's mass is the sum of its tokens' weights.

#include "team.h"

#define VOCAB_TILE 128
#define MIN_TEMPERATURE 1e-6f

// Return the same number as `contract.uniform`, from SplitMix64.
static double uniform(uint64_t seed, uint64_t counter) {
    uint64_t z = seed + (counter + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return ((z ^ z >> 31) >> 11) * 0x1p-53;
}

// Return the index at which the running sum of `weights` passes `fraction` of their total, and
// write that total to `total`.
static long inverse_cdf(const float *weights, long count, double fraction, double *total) {
    double passed = *total = 0;
    for (long i = 0; i < count; i++) *total += weights[i];
    for (long i = 0; i < count; i++)
        if ((passed += weights[i]) > fraction * *total) return i;
    return 0;
}

// Draw a vocab tile by its mass, and then a token inside it. `total` gets the sum of the masses.
static long draw(const float *weights, const float *masses, long vocab_tiles, uint64_t seed,
                 long attempt, double *total) {
    double inside;
    long t = inverse_cdf(masses, vocab_tiles, uniform(seed, 2 * attempt), total);
    return t * VOCAB_TILE +
           inverse_cdf(weights + t * VOCAB_TILE, VOCAB_TILE, uniform(seed, 2 * attempt + 1),
                       &inside);
}

// Zero the weight of `pivot` and of every token that ranks below it. The lower id wins a tie.
static void keep_above(float *weights, float *masses, long vocab_tiles, long pivot) {
    float pivot_weight = weights[pivot], just_below = nextafterf(pivot_weight, 0);
    for (long i = pivot; i < (pivot / VOCAB_TILE + 1) * VOCAB_TILE; i++)
        weights[i] *= weights[i] > pivot_weight;
    for (long t = 0; t < vocab_tiles; t++) {
        if (masses[t] < just_below) {
            masses[t] = 0;
            continue;
        }
        const float threshold = t <= pivot / VOCAB_TILE ? just_below : pivot_weight;
        Floats mass = {0};
        for (float *at = weights + t * VOCAB_TILE; at < weights + (t + 1) * VOCAB_TILE;
             at += LANES) {
            const Floats kept = where(load(at) > threshold, load(at), (Floats){0});
            store(at, kept), mass += kept;
        }
        masses[t] = sum_of_lanes(mass);
    }
}

// Return the token with the greatest logit. The lower id wins a tie.
static long best_token(const float *logits, long vocab_tiles) {
    float max_logit = -INFINITY;
    long best = 0;
    for (long t = 0; t < vocab_tiles; t++) {
        Floats lane_max = broadcast(-INFINITY);
        UNROLLED(i, VOCAB_TILE / LANES)
            lane_max = maximum(load(logits + t * VOCAB_TILE + i * LANES), lane_max);
        if (max_of_lanes(lane_max) > max_logit)
            max_logit = max_of_lanes(lane_max), best = t * VOCAB_TILE;
    }
    for (long i = best; i < best + VOCAB_TILE; i++)
        if (logits[i] == max_logit) return i;
    return best;
}

typedef struct {
    float *logits;  // [rows, vocab_tiles * VOCAB_TILE], overwritten with the weights
    const float *temperature, *top_p;
    const uint64_t *seed;
    int64_t *token;
    float *confidence, *entropy, *log_normaliser;
    long rows, vocab_tiles, banned;  // `banned` is a token that gets no probability, or -1
} Sampling;

static void sample_row(const Sampling *a, long row) {
    const long vocab_tiles = a->vocab_tiles;
    float *logits = a->logits + row * vocab_tiles * VOCAB_TILE, masses[vocab_tiles];
    if (a->banned >= 0) logits[a->banned] = -INFINITY;
    const long best = best_token(logits, vocab_tiles);
    const int sampled = a->temperature[row] >= MIN_TEMPERATURE;
    const float max_logit = logits[best];
    const float inverse_temperature = sampled ? 1 / a->temperature[row] : 1;
    double total = 0, moment = 0;
    for (long t = 0; t < vocab_tiles; t++) {
        Floats exp_sums = {0}, moments = {0}, mass = {0};
        for (float *at = logits + t * VOCAB_TILE; at < logits + (t + 1) * VOCAB_TILE; at += LANES) {
            const Floats gap = load(at) - max_logit, shifted = maximum(broadcast(EXP_FLOOR), gap);
            const Floats exps = where(gap == gap, bounded_exp(shifted), gap);
            exp_sums += exps, moments += exps * shifted;
            if (!sampled) continue;
            const Floats weight = softmax_weight(gap * inverse_temperature);
            store(at, weight), mass += weight;
        }
        total += sum_of_lanes(exp_sums), moment += sum_of_lanes(moments);
        if (sampled) masses[t] = sum_of_lanes(mass);
    }
    a->confidence[row] = 1 / total;
    a->entropy[row] = log(total) - moment / total;
    a->log_normaliser[row] = max_logit + log(total);

    // Top-p by rejection: see `keep_in_nucleus` in `sampling/contract.py`.
    double total_mass = 0, mass_above;
    long token = sampled ? draw(logits, masses, vocab_tiles, a->seed[row], 0, &total_mass) : best;
    for (long attempt = 1; token != best && a->top_p[row] < 1; attempt++) {
        keep_above(logits, masses, vocab_tiles, token);
        long candidate = draw(logits, masses, vocab_tiles, a->seed[row], attempt, &mass_above);
        if (!(mass_above > 0 && mass_above / total_mass >= a->top_p[row])) break;
        token = candidate;
    }
    a->token[row] = token;
}

void sample(const Sampling *a, const Thread *thread) {
    for (long row; (row = claim_job(thread)) < a->rows;) sample_row(a, row);
}
