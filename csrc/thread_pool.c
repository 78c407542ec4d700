/* A work-stealing thread pool. In each phase, each thread has a queue of consecutive tasks, so that
 * it reads weights as one stream. It takes tasks from the front of its own queue, and then from the
 * back of the others. The calling thread also runs tasks, and returns when all are done, even if
 * some workers never woke. It claims what is left of one phase before it starts the next, so a task
 * that waits for an earlier phase cannot wait for ever.
 *
 * No part of a region costs one thread a cache miss for every other thread. The caller publishes
 * only the task counts, from which each thread computes every queue's range. Threads form groups,
 * which count their finished tasks and mark themselves empty, so only a group's last task touches
 * the counter that all share, and a thief skips an empty group with one read. */
#define _GNU_SOURCE
#include "thread_pool.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#define GROUP_THREADS 16
#define MAX_CLAIMS 0xffff /* in a phase with more tasks than this, a claim takes several */
/* Attention takes up to 500 KiB, and ThreadSanitizer most of a megabyte. A stack of less than 2 MiB
 * never takes a huge page. */
#define WORKER_STACK_BYTES (1792 << 10)

/* A thread first spins for long enough to bridge two operations. It then offers its core to other
 * threads, for long enough to bridge two steps, since waking many sleepers takes longer than the
 * gap itself. The last worker sleeps instead, which leaves an idle core for the gateway. */
#define SPIN_NANOSECONDS 60000
#define YIELD_NANOSECONDS 2000000
#define NAP_NANOSECONDS 50000 /* nothing wakes a task that waits, so it sleeps in naps */

#define PREFETCH_BYTES (128 << 10) /* the most that a waiting task loads into the L2 cache */
#define PREFETCH_STEP_BYTES 512

/* A counter that threads can wait on. */
typedef struct {
    _Alignas(128) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Event;

/* A busy server's counters wrap around within days. They start just short of that, so that every
 * process, and so every test, goes through it. */
#define EVENT_INITIALIZER {-256u, 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

/* The value of `started` is the present region's number. `finished` counts finished phases. */
static Event started = EVENT_INITIALIZER, finished = EVENT_INITIALIZER;

/* Each word holds a region's number (32 bits), and then how many claims that region has made from
 * the back and from the front (16 bits each). A word with an earlier number is a full queue. */
static struct {
    _Alignas(128) _Atomic uint64_t claimed[MAX_PHASES];
} queues[MAX_THREADS];

static struct {
    _Alignas(128) atomic_int num_done[MAX_PHASES]; /* the last task to finish resets this */
    /* One more than the last region with nothing left to claim, so that 0 stands for no region. */
    _Alignas(128) _Atomic uint64_t emptied[MAX_PHASES];
} groups[MAX_THREADS / GROUP_THREADS];

/* Regions use the two entries in turn, so that the counts which a late worker reads are intact if
 * the region's number has not changed. It may follow `phases` only while it holds an unfinished
 * task, since that keeps the caller from returning. */
static struct {
    _Alignas(128) atomic_int num_claims[MAX_PHASES];
    const Phase *phases;
    _Alignas(128) atomic_int num_done[MAX_PHASES];
} regions[2];

static pthread_mutex_t caller_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_t workers[MAX_THREADS];
static unsigned last_region_before_resize;
static atomic_int thread_count = 1;
static atomic_bool closing, profiling;
static _Thread_local bool is_in_region;
static PoolProfile profile; /* `caller_mutex` guards it */
static _Atomic int64_t task_nanoseconds;

static int64_t now_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

typedef struct {
    bool may_yield;
    unsigned spins;
    int64_t start;
} Backoff;

/* Passes a moment. Returns false once the thread has waited so long that it should sleep. */
static bool back_off(Backoff *backoff) {
    if (backoff->spins++ < 64) return cpu_relax(), true;
    int64_t now = now_nanoseconds();
    if (!backoff->start) backoff->start = now;
    if (now - backoff->start < SPIN_NANOSECONDS) backoff->spins = 0;
    else if (backoff->may_yield && now - backoff->start < YIELD_NANOSECONDS) sched_yield();
    else return false;
    return true;
}

static void notify(Event *event) {
    event->value++;
    if (event->sleepers) {
        /* Taking the mutex orders this call after a sleeper's last check of the value. */
        pthread_mutex_lock(&event->mutex);
        pthread_mutex_unlock(&event->mutex);
        pthread_cond_broadcast(&event->changed);
    }
}

static void wait_for_change(Event *event, unsigned seen, bool may_yield) {
    for (Backoff backoff = {may_yield}; event->value == seen;) {
        if (back_off(&backoff)) continue;
        pthread_mutex_lock(&event->mutex);
        event->sleepers++;
        while (event->value == seen) pthread_cond_wait(&event->changed, &event->mutex);
        event->sleepers--;
        pthread_mutex_unlock(&event->mutex);
    }
}

void pool_wait(const atomic_int *counter, int target, const char *next_read) {
    if (*counter >= target) return;
    int64_t start = profiling ? now_nanoseconds() : 0;
    for (int at = 0; next_read && at < PREFETCH_BYTES && *counter < target;)
        do __builtin_prefetch((const char *)((uintptr_t)next_read + at), 0, 2);
        while ((at += 64) % PREFETCH_STEP_BYTES);
    for (Backoff backoff = {thread_count > 2}; *counter < target;)
        if (!back_off(&backoff)) nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
    if (start) task_nanoseconds -= now_nanoseconds() - start;
}

/* A thread's own copy of what it needs to find the claims of one phase. */
typedef struct {
    unsigned region;
    int phase, num_claims, threads;
} Work;

/* Rounding up gives the caller the first task, and spreads a few tasks evenly over the threads. */
static int first_claim(const Work *work, int queue) {
    if (queue >= work->threads) return work->num_claims;
    return (queue * work->num_claims + work->threads - 1) / work->threads;
}

/* Returns a claim from the range of a queue, or -1 if it has none left. */
static int claim(const Work *work, int queue, int first, int end, bool from_front) {
    _Atomic uint64_t *claimed = &queues[queue].claimed[work->phase];
    for (uint64_t seen = *claimed;;) {
        uint64_t word = seen;
        if (word >> 32 != work->region) {
            if (started.value != work->region) return -1;
            word = (uint64_t)work->region << 32;
        }
        int front = first + (uint16_t)word, back = end - (uint16_t)(word >> 16);
        if (front >= back) return -1;
        if (atomic_compare_exchange_weak(claimed, &seen, word + (from_front ? 1 : 1 << 16)))
            return from_front ? front : back - 1;
    }
}

static int count_tasks_per_claim(const Phase *phase) { return (phase->count - 1) / MAX_CLAIMS + 1; }

/* Runs what can be claimed from one queue, and returns the number of claims. */
static int drain_queue(const Work *work, int queue, bool is_own) {
    int first = first_claim(work, queue), end = first_claim(work, queue + 1), num_done = 0;
    int next = first < end ? claim(work, queue, first, end, is_own) : -1;
    if (next < 0) return 0;
    const Phase *phase = regions[work->region % 2].phases + work->phase;
    int step = count_tasks_per_claim(phase);
    int64_t start = profiling ? now_nanoseconds() : 0;
    if (phase->waits_for_previous)
        pool_wait(&regions[work->region % 2].num_done[work->phase - 1],
                  regions[work->region % 2].num_claims[work->phase - 1],
                  phase->find_first_read ? phase->find_first_read(phase->context, next * step) : 0);
    for (; next >= 0; next = claim(work, queue, first, end, is_own), num_done++)
        for (int task = next * step; task < phase->count && task - next * step < step; task++)
            phase->function(phase->context, task);
    if (start) task_nanoseconds += now_nanoseconds() - start;
    return num_done;
}

static void drain_group(const Work *work, int group, int thread) {
    int phase = work->phase, first = group * GROUP_THREADS, num_done = 0;
    int size = first_claim(work, first + GROUP_THREADS) - first_claim(work, first);
    uint64_t mark = (uint64_t)work->region + 1;
    if (!size || groups[group].emptied[phase] == mark) return;
    for (int i = 0; i < GROUP_THREADS; i++) {
        int queue = first + (thread + i) % GROUP_THREADS;
        if (queue < work->threads) num_done += drain_queue(work, queue, queue == thread);
    }
    if (work->threads > GROUP_THREADS && groups[group].emptied[phase] != mark)
        groups[group].emptied[phase] = mark;
    if (!num_done || (groups[group].num_done[phase] += num_done) < size) return;
    atomic_store_explicit(&groups[group].num_done[phase], 0, memory_order_relaxed);
    if ((regions[work->region % 2].num_done[phase] += size) == work->num_claims) notify(&finished);
}

static void take_part(unsigned region, int thread) {
    int num_claims[MAX_PHASES], threads = thread_count;
    int num_groups = (threads + GROUP_THREADS - 1) / GROUP_THREADS;
    for (int p = 0; p < MAX_PHASES; p++) num_claims[p] = regions[region % 2].num_claims[p];
    for (int p = 0; p < MAX_PHASES && started.value == region; p++) {
        Work work = {region, p, num_claims[p], threads};
        /* With fewer tasks than threads, the threads that have none would only get in the way. */
        if (first_claim(&work, thread) == first_claim(&work, thread + 1)) continue;
        for (int i = 0; i < num_groups; i++)
            drain_group(&work, (thread / GROUP_THREADS + i) % num_groups, thread);
    }
}

static void *worker_main(void *argument) {
    int thread = (int)(intptr_t)argument;
    is_in_region = true;
    for (unsigned region = last_region_before_resize;;) {
        wait_for_change(&started, region, thread < thread_count - 1);
        region = started.value;
        if (closing) return NULL;
        take_part(region, thread);
    }
}

void pool_run_phases(const Phase *phases, int num_phases) {
    if (is_in_region || thread_count == 1) {
        for (const Phase *phase = phases; phase < phases + num_phases; phase++)
            for (int task = 0; task < phase->count; task++) phase->function(phase->context, task);
        return;
    }
    pthread_mutex_lock(&caller_mutex);
    int64_t start = profiling ? now_nanoseconds() : 0;
    unsigned region = started.value + 1, all_finished = finished.value;
    regions[region % 2].phases = phases;
    for (int p = 0; p < MAX_PHASES; p++) {
        int count = p < num_phases ? phases[p].count : 0;
        int num_claims = count ? (count - 1) / count_tasks_per_claim(phases + p) + 1 : 0;
        atomic_store_explicit(&regions[region % 2].num_done[p], 0, memory_order_relaxed);
        atomic_store_explicit(&regions[region % 2].num_claims[p], num_claims, memory_order_release);
        all_finished += count > 0;
        if (start && count && phases[p].waits_for_previous)
            profile.waiting_phases += phases[p - 1].count > 1;
    }
    notify(&started);
    is_in_region = true;
    take_part(region, 0);
    is_in_region = false;
    for (unsigned seen; (seen = finished.value) != all_finished;)
        wait_for_change(&finished, seen, thread_count > 2);
    if (start) profile.regions++, profile.region_nanoseconds += now_nanoseconds() - start;
    pthread_mutex_unlock(&caller_mutex);
}

void pool_run(TaskFunction function, const void *context, int count) {
    if (count == 1) function(context, 0);
    else if (count > 1) pool_run_phases(&(Phase){function, context, count}, 1);
}

int pool_threads(void) { return thread_count; }

PoolProfile pool_profile(bool enable) {
    pthread_mutex_lock(&caller_mutex);
    PoolProfile totals = profile;
    totals.task_nanoseconds = atomic_exchange(&task_nanoseconds, 0);
    profile = (PoolProfile){0};
    profiling = enable;
    pthread_mutex_unlock(&caller_mutex);
    return totals;
}

int pool_bind(int thread, const void *mask, size_t mask_bytes) {
    int error = EINVAL;
#ifdef __linux__
    pthread_mutex_lock(&caller_mutex);
    if (thread > 0 && thread < thread_count)
        error = pthread_setaffinity_np(workers[thread], mask_bytes, mask);
    pthread_mutex_unlock(&caller_mutex);
#endif
    return error;
}

int pool_resize(int threads) {
    pthread_mutex_lock(&caller_mutex);
    closing = true;
    notify(&started);
    for (int thread = 1; thread < thread_count; thread++) pthread_join(workers[thread], NULL);
    closing = false;
    last_region_before_resize = started.value;

    /* Workers inherit a mask that blocks every signal, so that signals go to Python's threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
    int error = 0;
    intptr_t count = 1;
    while (count < threads &&
           !(error = pthread_create(&workers[count], &attributes, worker_main, (void *)count)))
        count++;
    thread_count = (int)count;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_mutex_unlock(&caller_mutex);
    return error;
}
