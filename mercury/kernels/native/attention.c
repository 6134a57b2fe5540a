// Paged attention that reads full-precision pages in place. `kernels/paging.py` has the tables.
//
// "Head" here means a KV head, and `group` query heads share each. A row is a query row: one token
// under one of those query heads. A page's keys are transposed into panels once for many rows, and
// the scores and the weighted values are then matmul tiles, as in `panels.h`.
//
// Each page gives each row a separate partial softmax, and those are merged from the first page to
// the last. So the result has the same bits however the rows are grouped, and also when the pages
// are shared out among the threads, as they are in a pass with few rows.
//
// A token on a branch of a draft tree attends to a copy of the page in which the keys of its path
// stand where they would if the path were accepted. So its result has the same bits as it has in
// autoregressive decoding.

#include <limits.h>

#include "panels.h"
#include "team.h"

#define PAGE 64
#define MAX_JOB_ROWS 128

// One row of `Paging.tiles`. For this kernel, a query tile is a whole sequence.
typedef struct {
    long start, stop;  // its query rows
    long quantised_pages, pages;  // offsets of its block tables; only the second is used here
} Sequence;

typedef struct {
    const float *query, *key, *value;  // [tokens, heads, width]; the query has heads * group
    float *out;
    void *const *pool;  // the address of this layer's pages, [pages, PAGE, 2 * heads, width]
    const int64_t *slot_mapping, *visible_end, *tree_mask, *pages;
    const Sequence *sequences;
    float *partials;
    long partials_size, tokens, sequence_count, heads, group, width, value_stride, pool_dtype;
} Attention;

// A partial softmax is stored as the weighted sum of its values [padded_width], its greatest score,
// and its total weight. The weights are relative to that score.
INLINE long padded_width(const Attention *a) { return CEIL_DIV(a->width, PANEL) * PANEL; }
INLINE long partial_size(const Attention *a) { return padded_width(a) + LANES; }

// Store each token's keys and values at its slot in the pool.
void write_cache(const Attention *a, const Thread *thread) {
    const long size = a->heads * a->width;
    FOR_SHARE(token, a->tokens, thread)
        for (long part = 0; part < 2 && a->slot_mapping[token] >= 0; part++) {  // keys, then values
            const float *from = part ? a->value + token * a->value_stride : a->key + token * size;
            const long offset = (2 * a->slot_mapping[token] + part) * size;
            for (long i = 0; i < size; i += LANES) {
                const Floats values = load_first(from + i, size - i);
                if (a->pool_dtype == FLOAT32)
                    store_first((float *)*a->pool + offset + i, values, size - i);
                else store_halves((uint16_t *)*a->pool + offset + i, to_bfloat16(values), size - i);
            }
        }
}

// Return the offset of a row in `query` and in `out`.
INLINE long offset_of(const Attention *a, long row, long head) {
    return ((row / a->group * a->heads + head) * a->group + row % a->group) * a->width;
}

// Return the number of keys that a token sees.
INLINE long num_seen(const Attention *a, long token) {
    return a->visible_end[token] + __builtin_popcountll(a->tree_mask[token]);
}

// Return the greatest number of keys that one of `rows` sees.
static long num_keys_of(const Attention *a, Range rows) {
    long num_keys = 0;
    for (long token = rows.start / a->group; token * a->group < rows.stop; token++)
        num_keys = MAX(num_keys, num_seen(a, token));
    return num_keys;
}

// A job is a unit of work for one thread: some rows of one sequence, under some heads.
typedef struct {
    const int64_t *pages;
    Range rows, heads;
    long num_keys, visible_end[MAX_JOB_ROWS];  // the keys seen by any of the rows, and by each
    long tree_start;  // no branch differs from the cache before this position
    float *queries;  // [heads, rows, padded_width], divided by sqrt(width)
    // One head of the current page. Its keys are panels, [PAGE / PANEL, width, PANEL]. Its values
    // are [PAGE, value_stride], and lie in the pool itself or in `value_copy`.
    float *keys, *value_copy;
    const float *values;
    long value_stride;
    Prefetch ahead;  // This walks through the next page.
} Job;

static void start_job(const Attention *a, Job *job, const Sequence *sequence, Range rows,
                      Range heads) {
    job->pages = a->pages + sequence->pages, job->rows = rows, job->heads = heads;
    job->num_keys = num_keys_of(a, rows);
    const float scale = 1 / sqrtf(a->width);
    float *scaled = job->queries;
    job->tree_start = LONG_MAX;
    for (long m = 0; m < length_of(rows); m++) {
        const long token = (rows.start + m) / a->group;
        job->visible_end[m] = num_seen(a, token);
        if (a->tree_mask[token]) job->tree_start = MIN(job->tree_start, a->visible_end[token]);
    }
    for (long head = heads.start; head < heads.stop; head++)
        for (long row = rows.start; row < rows.stop; row++, scaled += padded_width(a)) {
            const float *query = a->query + offset_of(a, row, head);
            for (long d = 0; d < a->width; d += LANES)
                store(scaled + d, load_first(query + d, a->width - d) * scale);
        }
}

INLINE long head_bytes(const Attention *a) { return a->width * (a->pool_dtype == FLOAT32 ? 4 : 2); }

INLINE const char *keys_of(const Attention *a, const Job *job, long page, long head) {
    return (const char *)*a->pool + (job->pages[page] * PAGE * 2 * a->heads + head) * head_bytes(a);
}

// Bring these heads of a page into the processor's cache. Memory is several times faster when it is
// read in order than when it is read one head at a time.
static void fetch_page(const Attention *a, Job *job, long page, Range heads) {
    const long bytes = length_of(heads) * head_bytes(a), stride = a->heads * head_bytes(a);
    const volatile char *part = keys_of(a, job, page, heads.start);
    for (long i = 2 * MIN(PAGE, job->num_keys - page * PAGE); i--; part += stride)
        for (long byte = 0; byte < bytes; byte += CACHE_LINE) (void)part[byte];

    // If the job reads whole pages, the next one is prefetched during the matmuls with this one.
    // That stops at its last key. The system may not have mapped the rest yet, and on some
    // processors each prefetch of such an address waits for a walk of the page tables.
    const long next_keys = bytes == stride ? MIN(PAGE, job->num_keys - (page + 1) * PAGE) : 0;
    // The matmuls' loops run PAGE * `loops` times for each head, and each time prefetch one step.
    const long loops = CEIL_DIV(length_of(job->rows), TILE_ROWS) * 2 * padded_width(a) / PANEL;
    job->ahead.address = keys_of(a, job, page + (next_keys > 0), 0);
    job->ahead.step = 2 * head_bytes(a) * MAX(next_keys, 0) / (PAGE * loops);
}

// Make one head of a page the job's current keys and values.
INLINE void read_head_as(const Attention *a, Job *job, long page, long head, const int dtype) {
    const long width = a->width, padded = padded_width(a), stride = 2 * a->heads * width;
    const long count = MIN(PAGE, job->num_keys - page * PAGE);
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

    // Values that several matmul tiles read are copied, since the pool's stride makes poor use of
    // the processor's cache. So are those that a branch will overwrite.
    const int in_place = dtype == FLOAT32 && width == padded && length_of(job->rows) <= TILE_ROWS &&
                         job->tree_start >= (page + 1) * PAGE;
    job->values = in_place ? values : copy, job->value_stride = in_place ? stride : padded;
    for (long k = 0; k < count && !in_place; k++)
        for (long d = 0; d < padded; d += LANES)
            store(copy + k * padded + d, load_as_float(values, dtype, k * stride + d, width - d));
}

static void read_head(const Attention *a, Job *job, long page, long head) {
    if (a->pool_dtype == FLOAT32) read_head_as(a, job, page, head, FLOAT32);
    else read_head_as(a, job, page, head, BFLOAT16);
}

// Put the key and the value that are stored at position `from` at offset `to` of the job's page.
static void copy_key(const Attention *a, Job *job, long head, long from, long to) {
    const long width = a->width, row = from % PAGE * 2 * a->heads * width;
    const void *key = keys_of(a, job, from / PAGE, head),
               *value = keys_of(a, job, from / PAGE, a->heads + head);
    float *column = job->keys + to / PANEL * PANEL * width + to % PANEL;
    for (long d = 0; d < width; d += LANES) {
        const Floats part = load_as_float(key, a->pool_dtype, row + d, width - d);
        for (long i = 0; i < MIN(LANES, width - d); i++) column[(d + i) * PANEL] = part[i];
        store(job->value_copy + to * padded_width(a) + d,
              load_as_float(value, a->pool_dtype, row + d, width - d));
    }
}

// Write the keys of a token's branch into the job's copy of a page. With `undo`, restore the page.
static void place_branch(const Attention *a, Job *job, long page, long head, long token, int undo) {
    long position = a->visible_end[token];
    for (uint64_t bits = a->tree_mask[token]; bits; bits &= bits - 1, position++) {
        const long stored_at = a->visible_end[token] + __builtin_ctzll(bits);
        if (position / PAGE == page)
            copy_key(a, job, head, undo ? position : stored_at, position % PAGE);
    }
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

// Write the partial softmaxes of one matmul tile's rows over the current keys. Row m sees
// `visible[m]` of the keys, and `count` is the most that any row sees.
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
        Floats masked[PAGE / LANES], highest = broadcast(-1e30f), total = {0};
        UNROLLED(i, PAGE / LANES) {
            masked[i] = where(LANE_INDICES + i * LANES < visible[m], load(scores[m] + i * LANES),
                           broadcast(-INFINITY));
            highest = maximum(masked[i], highest);
        }
        const float max_score = max_of_lanes(highest);
        UNROLLED(i, PAGE / LANES) {
            const Floats weight = softmax_weight(masked[i] - max_score);
            store(scores[m] + i * LANES, weight), total += weight;
        }
        partials[m * size + width] = max_score;
        partials[m * size + width + 1] = sum_of_lanes(total);
    }
    for (long d = 0; d < width; d += PANEL) {
        const SmallProduct product = {
            scores[0], job->values + d, partials + d, PAGE, job->value_stride, size, count};
        small_product(product, rows, &job->ahead);
    }
}

// Write a partial softmax over the current keys for each of `some` of the job's rows.
static void attend_rows(const Attention *a, Job *job, long page, long head, Range some,
                        float *partials) {
    const long all = length_of(job->rows), tiles = CEIL_DIV(length_of(some), TILE_ROWS);
    for (long i = 0; i < tiles; i++) {
        const Range tile = part_of(length_of(some), i, tiles);
        const long first = some.start + tile.start, rows = length_of(tile);
        const float *queries =
            job->queries + ((head - job->heads.start) * all + first) * padded_width(a);
        int visible[TILE_ROWS], count = 0;
        for (long m = 0; m < rows; m++) {
            visible[m] = MIN(PAGE, job->visible_end[first + m] - page * PAGE);
            count = MAX(count, visible[m]);
        }
#define ATTEND(n) \
    attend_tile(a, job, queries, visible, count, n, partials + first * partial_size(a))
        if (count) WITH_CONSTANT_ROWS(ATTEND, rows)
    }
}

// Write a partial softmax for each of the job's rows, over one head of one page. For a row that
// sees nothing of the page, it is meaningless and must not be merged.
static void attend(const Attention *a, Job *job, long page, long head, float *partials) {
    const long all = length_of(job->rows), page_end = (page + 1) * PAGE;
    read_head(a, job, page, head);
    long done = 0;
    for (long m = 0; m < all && job->tree_start < page_end;) {
        const long token = (job->rows.start + m) / a->group;
        const Range own = {m, MIN(all, (token + 1) * a->group - job->rows.start)};
        m = own.stop;
        if (!a->tree_mask[token] || a->visible_end[token] >= page_end) continue;
        attend_rows(a, job, page, head, (Range){done, own.start}, partials);
        place_branch(a, job, page, head, token, 0);
        attend_rows(a, job, page, head, own, partials);
        place_branch(a, job, page, head, token, 1);
        done = own.stop;
    }
    attend_rows(a, job, page, head, (Range){done, all}, partials);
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

// Write a row's result: the weighted sum of its values, divided by its total weight.
static void finish_row(const Attention *a, const float *state, long row, long head) {
    float *out = a->out + offset_of(a, row, head);
    for (long d = 0; d < a->width; d += LANES)
        store_first(out + d, load(state + d) / state[padded_width(a) + 1], a->width - d);
}

// Take the job's rows through all of their pages.
static void run_job(const Attention *a, Job *job) {
    const long size = partial_size(a), rows = length_of(job->rows);
    _Alignas(Floats) float states[length_of(job->heads)][rows][size], partials[rows][size];
    for (long page = 0; page * PAGE < job->num_keys; page++) {
        fetch_page(a, job, page, job->heads);
        for (long i = 0; i < length_of(job->heads); i++) {
            attend(a, job, page, job->heads.start + i, partials[0]);
            for (long m = 0; m < rows; m++)
                if (job->visible_end[m] > page * PAGE) merge(a, states[i][m], partials[m], page);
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
            const Range local = part_of(rows, part / head_parts, row_parts);
            const Range job_rows = {sequence->start + local.start, sequence->start + local.stop};
            start_job(a, job, sequence, job_rows, part_of(a->heads, part % head_parts, head_parts));
            run_job(a, job);
            claimed = claim_job(thread);
        }
    }
}

// A part is one head of one page, and the parts are ordered by page. Return how many parts it takes
// to hold about `keys` keys, given that those of the last page may be short.
static long parts_before(const Job *job, long keys, long heads) {
    const long full = (job->num_keys - 1) / PAGE * heads, last = (job->num_keys - 1) % PAGE + 1;
    return keys <= full * PAGE ? (keys + PAGE / 2) / PAGE
                               : full + (keys - full * PAGE + last / 2) / last;
}

// Split one sequence's pages among the threads, and then merge the partial softmaxes
// [pages, heads, rows]. This keeps every thread busy when there are few rows.
static void attend_by_pages(const Attention *a, Job *job, long rows, const Thread *thread) {
    const long size = partial_size(a), heads = a->heads;
    start_job(a, job, a->sequences, (Range){0, rows}, (Range){0, heads});
    const Range keys = share_of(job->num_keys * heads, thread);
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
        for (long page = 0; page * PAGE < job->visible_end[index % rows]; page++)
            merge(a, state, a->partials + (page * heads * rows + index) * size, page);
        finish_row(a, state, index % rows, index / rows);
    }
}

// Store this pass's keys and values, and attend. Padding tokens get zeros.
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
    const long partials =
        a->heads * all_rows * CEIL_DIV(num_keys_of(a, (Range){0, all_rows}), PAGE);
    const int fits =
        all_rows * a->heads <= MAX_JOB_ROWS && partials * partial_size(a) <= a->partials_size;
    if (thread->count > 1 && one_sequence && fits) attend_by_pages(a, &job, all_rows, thread);
    else attend_by_rows(a, &job, all_rows, thread);
}
