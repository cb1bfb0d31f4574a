/* Makes what a llama-server records about itself exact enough to judge by. It changes nothing that the server does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

#include "ggml.h"

void ggml_log_internal(enum ggml_log_level level, const char *format, ...);

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* --log-prompts-dir names each file after this time, so no two of the threads that take requests may get the same. */
int64_t ggml_time_ms(void) {
    static _Atomic int64_t latest;
    if (gettid() == getpid()) return seconds() * 1000;
    for (;; usleep(200)) {
        int64_t before = latest;
        const int64_t now = seconds() * 1000;
        if (now > before && atomic_compare_exchange_weak(&latest, &before, now)) return now;
    }
}

/* The log counts from its own start. These lines tie it to the monotonic clock, and show when the engine computed. */
int32_t llama_process(void *context, int type, void *batch) {
    int32_t (*real)(void *, int, void *) = dlsym(RTLD_NEXT, "llama_process");
    const double began = seconds();
    const int32_t result = real(context, type, batch);
    ggml_log_internal(GGML_LOG_LEVEL_WARN, "tap: batch from %.3f to %.3f\n", began, seconds());
    return result;
}
