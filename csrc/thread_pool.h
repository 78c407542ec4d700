/* One persistent pool of threads for the whole process. */
#ifndef BERTH_THREAD_POOL_H
#define BERTH_THREAD_POOL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_THREADS 512
#define MAX_PHASES 5

typedef void (*TaskFunction)(const void *context, int task);

/* One part of a parallel region: tasks 0 to count - 1, which run in any order and on any thread. */
typedef struct {
    TaskFunction function;
    const void *context;
    int count;
    /* Whether its tasks must wait for all of the previous phase. Otherwise they may start at once,
     * and each calls `pool_wait` for what it needs of earlier phases. */
    bool waits_for_previous;
    /* Returns where a task starts to read, so that a waiting thread can prefetch. May be NULL. */
    const char *(*find_first_read)(const void *context, int task);
} Phase;

/* Sets the number of threads, the caller included. Returns 0 or an errno value. */
int pool_resize(int threads);

/* Confines a worker, from 1 up, to the CPUs in a Linux bit mask. Returns 0 or an errno value. */
int pool_bind(int thread, const void *mask, size_t mask_bytes);

/* Runs phases as one parallel region, and returns when all tasks are done. If a task of another
 * region calls this, the phases run in order on that task's thread. */
void pool_run_phases(const Phase *phases, int num_phases);

/* Runs a region of one phase. A single task is a plain call, and so may use the pool itself. */
void pool_run(TaskFunction function, const void *context, int count);

/* Waits, within a task, until tasks of earlier phases have raised a counter to `target`. Meanwhile
 * it prefetches from `next_read` on, unless that is NULL. */
void pool_wait(const atomic_int *counter, int target, const char *next_read);

int pool_threads(void);

typedef struct {
    int64_t regions;            /* each ends with a barrier */
    int64_t waiting_phases;     /* barriers within regions, after a phase of several tasks */
    int64_t region_nanoseconds; /* the caller's time in regions */
    int64_t task_nanoseconds;   /* all threads' time in those regions' tasks, less their waits */
} PoolProfile;

/* Returns the totals since the last call, and turns their collection on or off. */
PoolProfile pool_profile(bool enable);

#endif
