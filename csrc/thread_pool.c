/* A work-stealing thread pool. Each thread has a queue of consecutive tasks, so that it reads
 * weights as one stream. It takes tasks from the front of its own queue, and then from the back
 * of the others. The calling thread also runs tasks, and returns when all are done, even if some
 * workers never woke. Such a worker later finds the queues empty. */
#include "thread_pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* How long a thread spins before it sleeps: long enough to bridge two operations, and short
 * enough to leave the core to the gateway between steps. */
#define SPIN_NANOSECONDS 60000
#define WORKER_STACK_BYTES (1 << 20)

/* A counter that threads can wait on. */
typedef struct {
    _Alignas(128) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Event;

#define EVENT_INITIALIZER {0, 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static struct {
    _Alignas(128) _Atomic uint64_t range; /* low half: the next task; high half: the end */
} queues[MAX_THREADS];

/* A worker may read this only while it holds an unfinished task, since that keeps the caller
 * from starting the next job. */
static struct {
    _Alignas(128) TaskFunction function;
    const void *context;
    atomic_int unfinished;
} job;

static Event started = EVENT_INITIALIZER, finished = EVENT_INITIALIZER;
static pthread_mutex_t caller_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_t workers[MAX_THREADS];
static atomic_int thread_count = 1;
static atomic_bool closing;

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

static void notify(Event *event) {
    event->value++;
    if (event->sleepers) {
        /* Taking the mutex orders this call after a sleeper's last check of the value. */
        pthread_mutex_lock(&event->mutex);
        pthread_mutex_unlock(&event->mutex);
        pthread_cond_broadcast(&event->changed);
    }
}

static void wait_for_change(Event *event, unsigned seen) {
    int64_t deadline = 0;
    for (unsigned spins = 1; event->value == seen; spins++) {
        cpu_relax();
        if (spins % 64) continue;
        if (!deadline) deadline = now_nanoseconds() + SPIN_NANOSECONDS;
        if (now_nanoseconds() < deadline) continue;
        pthread_mutex_lock(&event->mutex);
        event->sleepers++;
        while (event->value == seen) pthread_cond_wait(&event->changed, &event->mutex);
        event->sleepers--;
        pthread_mutex_unlock(&event->mutex);
    }
}

/* Returns a task, or -1 if the queue is empty. */
static int claim_task(int queue, bool from_front) {
    uint64_t range = queues[queue].range;
    for (;;) {
        uint32_t next = (uint32_t)range, end = (uint32_t)(range >> 32);
        if (next >= end) return -1;
        uint64_t rest = from_front ? range + 1 : range - ((uint64_t)1 << 32);
        if (atomic_compare_exchange_weak(&queues[queue].range, &range, rest))
            return (int)(from_front ? next : end - 1);
    }
}

static void run_tasks(int own_queue) {
    int threads = thread_count, done = 0;
    for (int offset = 0; offset < threads; offset++) {
        int queue = (own_queue + offset) % threads;
        for (int task; (task = claim_task(queue, offset == 0)) >= 0; done++)
            job.function(job.context, task);
    }
    if (done && atomic_fetch_sub(&job.unfinished, done) == done) notify(&finished);
}

static void *worker_main(void *queue) {
    for (;;) {
        unsigned seen = started.value;
        if (closing) return NULL;
        run_tasks((int)(intptr_t)queue);
        wait_for_change(&started, seen);
    }
}

void pool_run(TaskFunction function, const void *context, int count) {
    if (count <= 1 || thread_count == 1) {
        for (int task = 0; task < count; task++) function(context, task);
        return;
    }
    pthread_mutex_lock(&caller_mutex);
    unsigned seen = finished.value;
    job.function = function;
    job.context = context;
    job.unfinished = count;
    for (uint64_t queue = 0, threads = (uint64_t)thread_count; queue < threads; queue++) {
        uint64_t next = queue * count / threads, end = (queue + 1) * count / threads;
        atomic_store_explicit(&queues[queue].range, end << 32 | next, memory_order_release);
    }
    notify(&started);
    run_tasks(0);
    wait_for_change(&finished, seen);
    pthread_mutex_unlock(&caller_mutex);
}

int pool_threads(void) { return thread_count; }

int pool_resize(int threads) {
    pthread_mutex_lock(&caller_mutex);
    closing = true;
    notify(&started);
    for (; thread_count > 1; thread_count--) pthread_join(workers[thread_count - 1], NULL);
    closing = false;

    /* Workers inherit a mask that blocks every signal, so that signals go to Python's threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
    int error = 0;
    for (intptr_t queue = 1; queue < threads && !error; queue++) {
        error = pthread_create(&workers[queue], &attributes, worker_main, (void *)queue);
        if (!error) thread_count++;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_mutex_unlock(&caller_mutex);
    return error;
}
