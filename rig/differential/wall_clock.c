/* Shifts the wall clock of one process by the seconds in the file that WALL_CLOCK_SHIFT names: one native int64.
 *
 * The file is mapped, so a write to it takes effect at once. The machine's clock and the monotonic one are untouched,
 * and so is that of a llama-server that inherits this library from `milepost run`.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t *shift;

__attribute__((constructor)) static void map_shift(void) {
    const char *path = getenv("WALL_CLOCK_SHIFT");
    if (!path || !strcmp(program_invocation_short_name, "llama-server")) return;
    const int file = open(path, O_RDONLY);
    void *mapped = mmap(NULL, sizeof *shift, PROT_READ, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) abort();
    shift = mapped;
    close(file);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    static int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    const int result = real(clock, now);
    if (shift && clock == CLOCK_REALTIME) now->tv_sec += *shift;
    return result;
}
