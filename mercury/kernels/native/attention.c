// Attention that reads full-precision pages where they lie. `kernels/paging.py` has the tables.
//
// A row is a query with one of the heads that share a head of keys. A page's keys are transposed
// into panels once for many rows, and scores and values are then products as in `panels.h`.
//
// Each page gives a row a partial softmax of its own, and those are merged from the first page to
// the last. So the result has the same bits however the rows are grouped, and also when the pages
// are shared out among the threads, as they are in a pass with few rows.

#include "panels.h"
#include "team.h"

#define PAGE 64
#define MAX_JOB_ROWS 128

typedef struct {
    long start, stop;  // rows
    long quantised_pages, pages;  // where those are listed; this kernel reads the second kind
} Sequence;

typedef struct {
    const float *query, *key, *value;  // [tokens, heads * group or heads, width]
    float *out;
    void *const *pool;  // the address of this layer's pages, [slots, PAGE, 2 * heads, width]
    const int64_t *target, *limit, *pages;
    const Sequence *sequences;
    float *partials;
    long partials_size, tokens, sequence_count, heads, group, width, value_stride, pool_dtype;
} Attention;

// A partial softmax is stored as the weighted sum of its values [padded_width], its greatest score,
// and its total weight. The weights are relative to that score.
INLINE long padded_width(const Attention *a) { return CEIL_DIV(a->width, PANEL) * PANEL; }
INLINE long partial_size(const Attention *a) { return padded_width(a) + LANES; }

static void write_cache(const Attention *a, const Thread *thread) {
    const long size = a->heads * a->width;
    FOR_SHARE(token, a->tokens, thread)
        for (long part = 0; part < 2 && a->target[token] >= 0; part++) {  // keys, then values
            const float *from = part ? a->value + token * a->value_stride : a->key + token * size;
            const long place = (2 * a->target[token] + part) * size;
            for (long i = 0; i < size; i += LANES) {
                const Floats values = load_first(from + i, size - i);
                if (a->pool_dtype == FLOAT32)
                    store_first((float *)*a->pool + place + i, values, size - i);
                else store_halves((uint16_t *)*a->pool + place + i, to_bfloat16(values), size - i);
            }
        }
}

// Where a row's query and result lie.
INLINE long place_of(const Attention *a, long row, long head) {
    return ((row / a->group * a->heads + head) * a->group + row % a->group) * a->width;
}

// The number of positions that any of `rows` sees.
static long reach_of(const Attention *a, Range rows) {
    long reach = 0;
    for (long token = rows.start / a->group; token * a->group < rows.stop; token++)
        reach = MAX(reach, a->limit[token]);
    return reach;
}

// Some rows of one sequence, under some heads of keys.
typedef struct {
    const int64_t *pages;
    Range rows, heads;
    long reach, limit[MAX_JOB_ROWS];
    float *queries;  // [heads, rows, padded_width], scaled
    // One head of the current page. Its keys are panels, [PAGE / PANEL, width, PANEL]. Its values
    // are [PAGE, value_stride], and lie in the pool itself or in `value_copy`.
    float *keys, *value_copy;
    const float *values;
    long value_stride;
    Prefetch ahead;  // through the next page
} Job;

static void start_job(const Attention *a, Job *job, const Sequence *sequence, Range rows,
                      Range heads) {
    job->pages = a->pages + sequence->pages, job->rows = rows, job->heads = heads;
    job->reach = reach_of(a, rows);
    const float scale = 1 / sqrtf(a->width);
    float *scaled = job->queries;
    for (long m = 0; m < length_of(rows); m++)
        job->limit[m] = a->limit[(rows.start + m) / a->group];
    for (long head = heads.start; head < heads.stop; head++)
        for (long row = rows.start; row < rows.stop; row++, scaled += padded_width(a)) {
            const float *query = a->query + place_of(a, row, head);
            for (long d = 0; d < a->width; d += LANES)
                store(scaled + d, load_first(query + d, a->width - d) * scale);
        }
}

INLINE long head_bytes(const Attention *a) { return a->width * (a->pool_dtype == FLOAT32 ? 4 : 2); }

INLINE const char *keys_of(const Attention *a, const Job *job, long page, long head) {
    return (const char *)*a->pool + (job->pages[page] * PAGE * 2 * a->heads + head) * head_bytes(a);
}

// Bring these heads of a page into the cache. Memory is several times faster when it is read in
// order than one head at a time.
static void fetch_page(const Attention *a, Job *job, long page, Range heads) {
    const long bytes = length_of(heads) * head_bytes(a), stride = a->heads * head_bytes(a);
    const volatile char *part = keys_of(a, job, page, heads.start);
    for (long i = 2 * MIN(PAGE, job->reach - page * PAGE); i--; part += stride)
        for (long byte = 0; byte < bytes; byte += CACHE_LINE) (void)part[byte];

    // If the job reads whole pages, the next one arrives during the products with this one.
    const int has_next = (page + 1) * PAGE < job->reach && bytes == stride;
    // The products' loops run PAGE * `loops` times for each head, and each time prefetch one step.
    const long loops = CEIL_DIV(length_of(job->rows), TILE_ROWS) * 2 * padded_width(a) / PANEL;
    job->ahead.address = keys_of(a, job, page + has_next, 0);
    job->ahead.step = has_next ? 2 * head_bytes(a) / loops : 0;
}

// Make one head of a page the job's current keys and values.
INLINE void read_head_as(const Attention *a, Job *job, long page, long head, const int dtype) {
    const long width = a->width, padded = padded_width(a), stride = 2 * a->heads * width;
    const long count = MIN(PAGE, job->reach - page * PAGE);
    const void *keys = keys_of(a, job, page, head),
               *values = keys_of(a, job, page, a->heads + head);
    float *copy = job->value_copy;
    if (dtype != FLOAT32)
        for (long k = 0; k < count; k++)
            for (long d = 0; d < width; d += LANES)
                store(copy + k * padded + d, load_as_float(keys, dtype, k * stride + d, width - d));
    const float *rows = dtype == FLOAT32 ? keys : copy;
    const long row_stride = dtype == FLOAT32 ? stride : padded;
    for (long k = 0; k < count; k += PANEL)
        make_panel(rows + k * row_stride, MIN(PANEL, count - k), width, row_stride,
                   (Floats *)(job->keys + k * width));

    // Values that several tiles read are copied, since the pool's stride makes poor use of the
    // cache.
    const int in_place = dtype == FLOAT32 && width == padded && length_of(job->rows) <= TILE_ROWS;
    job->values = in_place ? values : copy, job->value_stride = in_place ? stride : padded;
    for (long k = 0; k < count && !in_place; k++)
        for (long d = 0; d < padded; d += LANES)
            store(copy + k * padded + d, load_as_float(values, dtype, k * stride + d, width - d));
}

static void read_head(const Attention *a, Job *job, long page, long head) {
    if (a->pool_dtype == FLOAT32) read_head_as(a, job, page, head, FLOAT32);
    else read_head_as(a, job, page, head, BFLOAT16);
}

// out [rows, PANEL] = x [rows, words] @ panel [words, PANEL].
typedef struct {
    const float *x, *panel;
    float *out;
    long x_stride, panel_stride, out_stride, words;
} SmallProduct;

INLINE void small_product(SmallProduct p, const int rows, Prefetch *next) {
    Floats sums[TILE_ROWS][2];
    Prefetch ahead = *next;
    UNROLLED(m, rows) sums[m][0] = sums[m][1] = (Floats){0};
    float32_tile(sums, p.x, p.x_stride, rows, p.panel, p.panel_stride, p.words, &ahead);
    UNROLLED(m, rows)
        UNROLLED(half, 2) store(p.out + m * p.out_stride + half * LANES, sums[m][half]);
    *next = ahead;
}

// The partial softmaxes of a tile of rows over the current keys. Row m sees `visible[m]` of them,
// and `count` is the most that any sees.
INLINE void attend_tile(const Attention *a, Job *job, const float *queries, const int *visible,
                        long count, const int rows, float *partials) {
    const long width = padded_width(a), size = partial_size(a);
    _Alignas(Floats) float scores[TILE_ROWS][PAGE];
    for (long k = 0; k < count; k += PANEL) {
        const SmallProduct product = {
            queries, job->keys + k * a->width, scores[0] + k, width, PANEL, PAGE, a->width};
        small_product(product, rows, &job->ahead);
    }
    for (long m = 0; m < rows; m++) {
        Floats own[PAGE / LANES], highest = broadcast(-1e30f), total = {0};
        UNROLLED(i, PAGE / LANES) {
            own[i] = where(LANE_INDICES + i * LANES < visible[m], load(scores[m] + i * LANES),
                           broadcast(-INFINITY));
            highest = maximum(own[i], highest);
        }
        const float top = max_of_lanes(highest);
        UNROLLED(i, PAGE / LANES) {
            const Floats weight = softmax_weight(own[i] - top);
            store(scores[m] + i * LANES, weight), total += weight;
        }
        partials[m * size + width] = top, partials[m * size + width + 1] = sum_of_lanes(total);
    }
    for (long d = 0; d < width; d += PANEL) {
        const SmallProduct product = {
            scores[0], job->values + d, partials + d, PAGE, job->value_stride, size, count};
        small_product(product, rows, &job->ahead);
    }
}

// Write the partials [rows] of the job's rows under one head of a page. Those of rows that see
// nothing of the page mean nothing.
static void attend(const Attention *a, Job *job, long page, long head, float *partials) {
    const long all = length_of(job->rows), tiles = CEIL_DIV(all, TILE_ROWS);
    read_head(a, job, page, head);
    for (long i = 0; i < tiles; i++) {
        const long first = all * i / tiles, rows = all * (i + 1) / tiles - first;
        const float *queries =
            job->queries + ((head - job->heads.start) * all + first) * padded_width(a);
        int visible[TILE_ROWS], count = 0;
        for (long m = 0; m < rows; m++) {
            visible[m] = MIN(PAGE, job->limit[first + m] - page * PAGE);
            count = MAX(count, visible[m]);
        }
#define ATTEND(n) \
    attend_tile(a, job, queries, visible, count, n, partials + first * partial_size(a))
        if (count) WITH_CONSTANT_ROWS(ATTEND, rows)
    }
}

// Add the `partial` softmax over a page to the `state`, which covers the pages before it.
static void merge(const Attention *a, float *state, const float *partial, long page) {
    const long width = padded_width(a);
    if (page == 0) {
        for (long d = 0; d < width; d += LANES) store(state + d, load(partial + d));
        state[width] = partial[width], state[width + 1] = partial[width + 1];
        return;
    }
    const float gap = partial[width] - state[width];
    const Floats decay = softmax_weight(broadcast(-fabsf(gap)));
    const float *higher = gap > 0 ? partial : state, *lower = gap > 0 ? state : partial;
    for (long d = 0; d < width; d += LANES)
        store(state + d, load(higher + d) + decay * load(lower + d));
    state[width + 1] = higher[width + 1] + decay[0] * lower[width + 1];
    state[width] = higher[width];
}

static void finish_row(const Attention *a, const float *state, long row, long head) {
    float *out = a->out + place_of(a, row, head);
    for (long d = 0; d < a->width; d += LANES)
        store_first(out + d, load(state + d) / state[padded_width(a) + 1], a->width - d);
}

// Take the job's rows through all of their pages.
static void run_job(const Attention *a, Job *job) {
    const long size = partial_size(a), rows = length_of(job->rows);
    _Alignas(Floats) float states[length_of(job->heads)][rows][size], partials[rows][size];
    for (long page = 0; page * PAGE < job->reach; page++) {
        fetch_page(a, job, page, job->heads);
        for (long i = 0; i < length_of(job->heads); i++) {
            attend(a, job, page, job->heads.start + i, partials[0]);
            for (long m = 0; m < rows; m++)
                if (job->limit[m] > page * PAGE) merge(a, states[i][m], partials[m], page);
        }
    }
    for (long i = 0; i < length_of(job->heads); i++)
        for (long m = 0; m < rows; m++)
            finish_row(a, states[i][m], job->rows.start + m, job->heads.start + i);
}

// Cut the sequences into jobs, which the threads claim. A job has as many rows as it may, since
// they share the reading of a page, and then as many heads.
static void attend_by_rows(const Attention *a, Job *job, long all_rows, const Thread *thread) {
    const long even_share =
        CEIL_DIV(all_rows * a->heads, thread->count > 1 ? 2 * thread->count : 1);
    const long job_size = MIN(MAX_JOB_ROWS, MAX(even_share, TILE_ROWS));
    long number = 0, claimed = claim_job(thread);
    for (long i = 0; i < a->sequence_count && a->sequences[i].stop; i++) {
        const Sequence *sequence = a->sequences + i;
        const long rows = sequence->stop - sequence->start, row_parts = CEIL_DIV(rows, job_size);
        const long head_parts = CEIL_DIV(a->heads, MAX(job_size / rows, 1));
        for (long part = row_parts * head_parts; part--;) {  // the last rows see the most keys
            if (number++ != claimed) continue;
            const Range own = part_of(rows, part / head_parts, row_parts);
            const Range placed = {sequence->start + own.start, sequence->start + own.stop};
            start_job(a, job, sequence, placed, part_of(a->heads, part % head_parts, head_parts));
            run_job(a, job);
            claimed = claim_job(thread);
        }
    }
}

// A part is one head of one page. This is how many of them hold about the first `keys` of all the
// heads' keys, given that the last page may be short.
static long parts_before(const Job *job, long keys, long heads) {
    const long full = (job->reach - 1) / PAGE * heads, last = (job->reach - 1) % PAGE + 1;
    return keys <= full * PAGE ? (keys + PAGE / 2) / PAGE
                               : full + (keys - full * PAGE + last / 2) / last;
}

// The threads share out one sequence's pages, and then merge the partials [pages, heads, rows].
static void attend_by_pages(const Attention *a, Job *job, long rows, const Thread *thread) {
    const long size = partial_size(a), heads = a->heads;
    start_job(a, job, a->sequences, (Range){0, rows}, (Range){0, heads});
    const Range keys = share_of(job->reach * heads, thread);
    const Range share = {parts_before(job, keys.start, heads), parts_before(job, keys.stop, heads)};
    for (long index = share.start; index < share.stop; index++) {
        const long page = index / heads, head = index % heads;
        if (head == 0 || index == share.start)
            fetch_page(a, job, page, (Range){head, MIN(heads, share.stop - page * heads)});
        attend(a, job, page, head, a->partials + index * rows * size);
    }
    barrier(thread);
    _Alignas(Floats) float state[size];
    FOR_SHARE(index, heads * rows, thread) {
        for (long page = 0; page * PAGE < job->limit[index % rows]; page++)
            merge(a, state, a->partials + (page * heads * rows + index) * size, page);
        finish_row(a, state, index % rows, index / rows);
    }
}

// Store this pass's keys and values, and attend. Tokens that no sequence has get zeros.
void attention(const Attention *a, const Thread *thread) {
    long all_rows = 0;
    for (long i = 0; i < a->sequence_count; i++) all_rows = MAX(all_rows, a->sequences[i].stop);
    const long row_size = a->heads * a->width;
    FOR_SHARE(row, a->tokens * a->group - all_rows, thread)
        memset(a->out + (all_rows + row) * row_size, 0, 4 * row_size);
    write_cache(a, thread);
    barrier(thread);

    const long width = padded_width(a);
    _Alignas(Floats) float queries[MAX_JOB_ROWS * width], keys[PAGE * width], values[PAGE * width];
    Job job = {.queries = queries, .keys = keys, .value_copy = values};
    const int one_sequence = a->sequences->stop == all_rows;
    const long partials = a->heads * all_rows * CEIL_DIV(reach_of(a, (Range){0, all_rows}), PAGE);
    const int fits =
        all_rows * a->heads <= MAX_JOB_ROWS && partials * partial_size(a) <= a->partials_size;
    if (thread->count > 1 && one_sequence && fits) attend_by_pages(a, &job, all_rows, thread);
    else attend_by_rows(a, &job, all_rows, thread);
}
