// The settings, the running totals, the trace and the last error.
#include "stand_in.h"

#include <stdarg.h>
#include <stdio.h>

struct settings simulated;
struct counts simulated_counts;

static FILE *trace_file;
static __thread cudaError_t last_error;
static __thread bool computing;

static long number(const char *variable) {
    const char *text = getenv(variable);
    return text ? atol(text) : 0;
}

__attribute__((constructor)) static void read_settings(void) {
    const char *name = getenv("SIMULATED_GPU_NAME");
    simulated = (struct settings){
        .name = strdup(name ? name : ""),
        .major = number("SIMULATED_GPU_MAJOR"),
        .minor = number("SIMULATED_GPU_MINOR"),
        .multiprocessors = number("SIMULATED_GPU_MULTIPROCESSORS"),
        .threads_per_multiprocessor = number("SIMULATED_GPU_THREADS_PER_MULTIPROCESSOR"),
        .shared_bytes_per_block = number("SIMULATED_GPU_SHARED_BYTES_PER_BLOCK"),
        .memory_bytes = number("SIMULATED_GPU_MEMORY_MIB") * MIB,
        .context_bytes = number("SIMULATED_GPU_CONTEXT_MIB") * MIB,
        .communicator_bytes = number("SIMULATED_GPU_COMMUNICATOR_MIB") * MIB,
        .driver_version = number("SIMULATED_GPU_DRIVER_VERSION"),
        .values = number("SIMULATED_GPU_VALUES"),
    };
}

// From now on, write a line to `path` for each thing that the device is asked to do. NULL stops that.
void simulated_trace_to(const char *path) {
    FILE *previous = trace_file;
    trace_file = path ? fopen(path, "w") : NULL;
    if (previous) fclose(previous);
}

void trace(const char *format, ...) {
    if (!trace_file) return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(trace_file, format, arguments);
    va_end(arguments);
}

// While this is set, Python works out the results of whatever this thread launches: see values.py.
void simulated_set_host_computes(bool on) { computing = on; }

bool host_computes(void) { return computing; }

// A stream, an event or the like. Nothing is behind it, but no two are equal.
void *new_handle(void) {
    static long last = 4096;
    return (void *)__sync_add_and_fetch(&last, 16);
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}
