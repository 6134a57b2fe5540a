// Run a list of kernel calls on one team of threads. `library.py` writes the lists.

#include <sched.h>
#include <time.h>

#include "team.h"

#define MAX_ARGUMENTS 21
#define LOOK_AHEAD 12  // instructions
#define LINES_PER_SPIN 16
#define SPINS_BEFORE_YIELDING 2000

typedef struct {
    void (*kernel)(const void *arguments, const Thread *thread);
    long parallel;  // zero for work so small that the first thread does all of it
    long nanoseconds;  // the time that it took is added to this, if the run is timed
    long arguments[MAX_ARGUMENTS];
} Instruction;

// The entry points of the OpenMP runtime that PyTorch has loaded. Sharing its threads keeps two
// pools from spinning on the same cores, and needs no OpenMP support in the compiler.
typedef struct {
    void (*parallel)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_index)(void), (*thread_count)(void);
} OpenMP;

typedef struct {
    Instruction *instructions;
    long length, timed;
    const OpenMP *openmp;  // null on one thread
    Team team;
} Run;

// OpenMP's own barrier makes a system call each time, and a pass has hundreds of barriers.
void barrier(const Thread *thread) {
    Team *team = thread->team;
    Bytes *wanted = thread->wanted;
    const long passed = atomic_load(&team->barriers_passed);
    if (atomic_fetch_add(&team->arrived, 1) == thread->count - 1) {
        atomic_store_explicit(&team->arrived, 0, memory_order_relaxed);
        atomic_store_explicit(&team->next_job, 0, memory_order_relaxed);
        atomic_store_explicit(&team->barriers_passed, passed + 1, memory_order_release);
        return;
    }
    for (long spins = 0; atomic_load(&team->barriers_passed) == passed; spins++) {
        for (int i = 0; i < LINES_PER_SPIN && wanted->start < wanted->stop; i++) {
            (void)*(const volatile char *)wanted->start;
            wanted->start += CACHE_LINE;
        }
        if (wanted->start < wanted->stop) continue;
        // After a long wait the late thread may have no core, so it is offered this one.
        if (spins > SPINS_BEFORE_YIELDING) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static const void *next_call(const Run *run, long index) {
    for (long i = index + 1; i < MIN(index + LOOK_AHEAD, run->length); i++)
        if (run->instructions[i].kernel == run->instructions[index].kernel)
            return run->instructions[i].arguments;
    return 0;
}

static void work(void *data) {
    Run *run = data;
    Team of_one = {0};
    Bytes wanted = {0};
    Thread alone = {0, 1, &of_one}, thread = {
                                        run->openmp ? run->openmp->thread_index() : 0,
                                        run->openmp ? run->openmp->thread_count() : 1,
                                        &run->team,
                                    };
    alone.wanted = thread.wanted = &wanted;
    const int times = run->timed && thread.index == 0;
    for (long i = 0; i < run->length; i++) {
        Instruction *instruction = run->instructions + i;
        const long began = times ? now() : 0;
        if (instruction->parallel) {
            thread.next_call = next_call(run, i);
            instruction->kernel(instruction->arguments, &thread);
        } else if (thread.index == 0) {
            atomic_store_explicit(&of_one.next_job, 0, memory_order_relaxed);
            instruction->kernel(instruction->arguments, &alone);
        }
        if (instruction->parallel || (i + 1 < run->length && instruction[1].parallel))
            barrier(&thread);
        if (times) instruction->nanoseconds += now() - began;
    }
}

void run_program(Instruction *instructions, long length, const OpenMP *openmp, long threads,
                 long timed) {
    long parallel = 0;
    for (long i = 0; i < length && !parallel; i++) parallel = instructions[i].parallel;
    Run run = {instructions, length, timed, parallel && threads > 1 ? openmp : 0};
    if (run.openmp) openmp->parallel(work, &run, threads, 0);
    else work(&run);
}
