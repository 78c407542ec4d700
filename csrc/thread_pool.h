/* One persistent pool of threads for the whole process. */
#ifndef BERTH_THREAD_POOL_H
#define BERTH_THREAD_POOL_H

#define MAX_THREADS 512

typedef void (*TaskFunction)(const void *context, int task);

/* Sets the number of threads, the caller included. Returns 0 or an errno value. */
int pool_resize(int threads);

/* Runs tasks 0 to count - 1, in any order and on any thread, and returns when all are done. */
void pool_run(TaskFunction function, const void *context, int count);

int pool_threads(void);

#endif
