// Run a list of kernel calls on one team of threads. `library.py` writes the lists.

#include <sched.h>
#include <time.h>

#include "team.h"

#define MAX_ARGUMENTS 21
#define LOOK_AHEAD 12  // How many instructions `next_call` searches.
#define LINES_PER_SPIN 16  // How many cache lines a waiting thread fetches between two polls.
#define SPINS_BEFORE_YIELDING 2000

// One kernel call. `library.py` has the same layout.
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
    Bytes *upcoming = thread->upcoming;
    const long passed = atomic_load(&team->barriers_passed);
    if (atomic_fetch_add(&team->arrived, 1) == thread->count - 1) {
        atomic_store_explicit(&team->arrived, 0, memory_order_relaxed);
        atomic_store_explicit(&team->next_job, 0, memory_order_relaxed);
        atomic_store_explicit(&team->barriers_passed, passed + 1, memory_order_release);
        return;
    }
    for (long spins = 0; atomic_load(&team->barriers_passed) == passed; spins++) {
        for (int i = 0; i < LINES_PER_SPIN && upcoming->start < upcoming->stop; i++) {
            (void)*(const volatile char *)upcoming->start;
            upcoming->start += CACHE_LINE;
        }
        if (upcoming->start < upcoming->stop) continue;
        // After a long wait the late thread may have no core, so it is offered this one.
        if (spins > SPINS_BEFORE_YIELDING) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}

// Return the time in nanoseconds.
static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

// Return the arguments of the next call to the same kernel as instruction `index`, or null.
static const void *next_call(const Run *run, long index) {
    for (long i = index + 1; i < MIN(index + LOOK_AHEAD, run->length); i++)
        if (run->instructions[i].kernel == run->instructions[index].kernel)
            return run->instructions[i].arguments;
    return 0;
}

// Every thread of the team runs this. A serial instruction runs on the first thread alone, so a
// barrier is needed only before and after a parallel one.
static void work(void *data) {
    Run *run = data;
    Team team_of_one = {0};
    Bytes upcoming = {0};
    Thread serial = {0, 1, &team_of_one};
    Thread thread = {
        run->openmp ? run->openmp->thread_index() : 0,
        run->openmp ? run->openmp->thread_count() : 1,
        &run->team,
    };
    serial.upcoming = thread.upcoming = &upcoming;
    const int keeps_time = run->timed && thread.index == 0;
    for (long i = 0; i < run->length; i++) {
        Instruction *instruction = run->instructions + i;
        const long began = keeps_time ? now() : 0;
        if (instruction->parallel) {
            thread.next_call = next_call(run, i);
            instruction->kernel(instruction->arguments, &thread);
        } else if (thread.index == 0) {
            atomic_store_explicit(&team_of_one.next_job, 0, memory_order_relaxed);
            instruction->kernel(instruction->arguments, &serial);
        }
        if (instruction->parallel || (i + 1 < run->length && instruction[1].parallel))
            barrier(&thread);
        if (keeps_time) instruction->nanoseconds += now() - began;
    }
}

// This is the library's entry point. It starts a team only if some instruction is parallel.
void run_program(Instruction *instructions, long length, const OpenMP *openmp, long threads,
                 long timed) {
    long parallel = 0;
    for (long i = 0; i < length && !parallel; i++) parallel = instructions[i].parallel;
    Run run = {instructions, length, timed, parallel && threads > 1 ? openmp : 0};
    if (run.openmp) openmp->parallel(work, &run, threads, 0);
    else work(&run);
}
