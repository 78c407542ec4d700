/* Each thread owns a lane of consecutive tasks, so it reads weights as one stream. It takes
 * from the front of its own lane and then from the back of the others. The caller waits for
 * tasks, not threads: a worker that is asleep or descheduled just finds nothing left. */
#include "pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* Long enough to bridge two operations, short enough to leave the core to the gateway. */
#define SPIN_NANOSECONDS 60000
#define WORKER_STACK_BYTES (1 << 20)

/* A counter that threads can wait on. */
typedef struct {
    _Alignas(128) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Signal;

#define SIGNAL_INITIALIZER {0, 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static struct {
    _Alignas(128) _Atomic uint64_t range; /* next task in the low half, end in the high */
} lanes[MAX_THREADS];

/* Read only while holding an unfinished task, which keeps the caller from replacing it. */
static struct {
    _Alignas(128) TaskFunction function;
    const void *context;
    atomic_int unfinished;
} job;

static Signal started = SIGNAL_INITIALIZER, finished = SIGNAL_INITIALIZER;
static pthread_mutex_t one_caller = PTHREAD_MUTEX_INITIALIZER;
static pthread_t workers[MAX_THREADS];
static atomic_int thread_count = 1;
static atomic_bool closing;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void raise_signal(Signal *signal) {
    signal->value++;
    if (signal->sleepers) {
        /* Passing through the mutex orders us after a sleeper's last look at the value. */
        pthread_mutex_lock(&signal->mutex);
        pthread_mutex_unlock(&signal->mutex);
        pthread_cond_broadcast(&signal->changed);
    }
}

static void await_signal(Signal *signal, unsigned seen) {
    int64_t deadline = 0;
    for (unsigned spins = 1; signal->value == seen; spins++) {
        relax();
        if (spins % 64) continue;
        if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
        if (nanoseconds() < deadline) continue;
        pthread_mutex_lock(&signal->mutex);
        signal->sleepers++;
        while (signal->value == seen) pthread_cond_wait(&signal->changed, &signal->mutex);
        signal->sleepers--;
        pthread_mutex_unlock(&signal->mutex);
    }
}

/* Returns a task, or -1 when the lane is empty. */
static int claim(int lane, bool from_front) {
    uint64_t range = lanes[lane].range;
    for (;;) {
        uint32_t next = (uint32_t)range, end = (uint32_t)(range >> 32);
        if (next >= end) return -1;
        uint64_t rest = from_front ? range + 1 : range - ((uint64_t)1 << 32);
        if (atomic_compare_exchange_weak(&lanes[lane].range, &range, rest))
            return (int)(from_front ? next : end - 1);
    }
}

static void drain(int own_lane) {
    int threads = thread_count, done = 0;
    for (int offset = 0; offset < threads; offset++) {
        int lane = (own_lane + offset) % threads;
        for (int task; (task = claim(lane, offset == 0)) >= 0; done++)
            job.function(job.context, task);
    }
    if (done && atomic_fetch_sub(&job.unfinished, done) == done) raise_signal(&finished);
}

static void *work(void *lane) {
    for (;;) {
        unsigned seen = started.value;
        if (closing) return NULL;
        drain((int)(intptr_t)lane);
        await_signal(&started, seen);
    }
}

void pool_run(TaskFunction function, const void *context, int count) {
    if (count <= 1 || thread_count == 1) {
        for (int task = 0; task < count; task++) function(context, task);
        return;
    }
    pthread_mutex_lock(&one_caller);
    unsigned seen = finished.value;
    job.function = function;
    job.context = context;
    job.unfinished = count;
    for (uint64_t lane = 0, threads = (uint64_t)thread_count; lane < threads; lane++) {
        uint64_t next = lane * count / threads, end = (lane + 1) * count / threads;
        atomic_store_explicit(&lanes[lane].range, end << 32 | next, memory_order_release);
    }
    raise_signal(&started);
    drain(0);
    await_signal(&finished, seen);
    pthread_mutex_unlock(&one_caller);
}

int pool_threads(void) { return thread_count; }

int pool_resize(int threads) {
    pthread_mutex_lock(&one_caller);
    closing = true;
    raise_signal(&started);
    for (; thread_count > 1; thread_count--) pthread_join(workers[thread_count - 1], NULL);
    closing = false;

    /* Workers inherit a full mask, so the process's signals go to Python's threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
    int error = 0;
    for (intptr_t lane = 1; lane < threads && !error; lane++) {
        error = pthread_create(&workers[lane], &attributes, work, (void *)lane);
        if (!error) thread_count++;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_mutex_unlock(&one_caller);
    return error;
}
