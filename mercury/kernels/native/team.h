// The threads that run a program together. Every kernel is called by each of them as
// `kernel(arguments, thread)`, and does that thread's share of the work.

#pragma once

#include <stdatomic.h>

#include "vectors.h"

typedef struct {
    _Alignas(128) atomic_long arrived;
    _Alignas(128) atomic_long barriers_passed;
    _Alignas(128) atomic_long next_job;
} Team;

typedef struct {
    const char *start, *stop;
} Bytes;

typedef struct {
    long index, count;  // this thread's number, and the size of its team
    Team *team;
    // The arguments of the next call of the same kernel in the program, or null. A kernel may use
    // them to prefetch.
    const void *next_call;
    // Memory that this thread will need soon, and reads into its cache while it waits at a barrier.
    Bytes *upcoming;
} Thread;

typedef struct {
    long start, stop;
} Range;

INLINE long length_of(Range range) { return range.stop - range.start; }

// Wait for every thread of the team. This also restarts `claim_job` from zero.
void barrier(const Thread *thread);

// Cut `count` items into `parts` nearly equal ranges, and return the one at `index`.
INLINE Range part_of(long count, long index, long parts) {
    return (Range){count * index / parts, count * (index + 1) / parts};
}

// Return this thread's range of `count` items, for items that all cost the same.
INLINE Range share_of(long count, const Thread *thread) {
    return part_of(count, thread->index, thread->count);
}

// Loop `i` over this thread's range of `count` items.
#define FOR_SHARE(i, count, thread) \
    for (long i = share_of(count, thread).start, stop_ = share_of(count, thread).stop; i < stop_; \
         i++)

// Take the next job that no thread has taken, and return its index. This suits jobs whose costs
// differ.
INLINE long claim_job(const Thread *thread) {
    return atomic_fetch_add_explicit(&thread->team->next_job, 1, memory_order_relaxed);
}
