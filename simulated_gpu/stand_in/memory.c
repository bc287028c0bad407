// Device memory and pinned memory, and the copies between them.
//
// Both are address space of the host, which takes up no memory until it is written. Without values
// nothing writes to the device's, so a card of 80 GiB fits in a small machine.
#include "stand_in.h"

#include <pthread.h>
#include <sys/mman.h>

#define MOST_BLOCKS 65536
#define GRANULARITY (2 * MIB)

struct block {
    char *start;
    size_t bytes;
    enum cudaMemoryType type;
};

static struct block blocks[MOST_BLOCKS];
static int block_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

long free_device_bytes(void) {
    return simulated.memory_bytes - simulated.context_bytes - simulated_counts.device_bytes;
}

// False if the card has not that much left.
bool take_device_memory(long bytes) {
    if (bytes > free_device_bytes()) return false;
    long held = ADD(device_bytes, bytes);
    if (held > simulated_counts.peak_device_bytes) simulated_counts.peak_device_bytes = held;
    ADD(mallocs, 1);
    return true;
}

static void *map(size_t bytes, enum cudaMemoryType type) {
    // The extra byte gives an empty block an address too.
    char *start = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    pthread_mutex_lock(&lock);
    if (start == MAP_FAILED || block_count == MOST_BLOCKS) abort();
    blocks[block_count++] = (struct block){start, bytes, type};
    pthread_mutex_unlock(&lock);
    return start;
}

// Returns the size of the block that started there.
static long unmap(void *start) {
    long bytes = 0;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < block_count; i++) {
        if (blocks[i].start != start) continue;
        bytes = blocks[i].bytes;
        munmap(start, bytes + 1);
        blocks[i] = blocks[--block_count];
        break;
    }
    pthread_mutex_unlock(&lock);
    return bytes;
}

// Device memory, pinned memory (cudaMemoryTypeHost), or neither.
static enum cudaMemoryType type_at(const char *address) {
    enum cudaMemoryType type = cudaMemoryTypeUnregistered;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < block_count; i++)
        if (address >= blocks[i].start && address < blocks[i].start + blocks[i].bytes) type = blocks[i].type;
    pthread_mutex_unlock(&lock);
    return type;
}

cudaError_t cudaMalloc(void **start, size_t bytes) {
    if (!take_device_memory(bytes)) return fail(cudaErrorMemoryAllocation);
    *start = map(bytes, cudaMemoryTypeDevice);
    return cudaSuccess;
}

cudaError_t cudaFree(void *start) {
    ADD(device_bytes, -unmap(start));
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **start, size_t bytes, unsigned flags) {
    ADD(pinned_bytes, bytes);
    *start = map(bytes, cudaMemoryTypeHost);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *start) {
    ADD(pinned_bytes, -unmap(start));
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
    *on_device = on_host;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = free_device_bytes();
    *total = simulated.memory_bytes;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    *attributes = (struct cudaPointerAttributes){.type = type_at(address)};
    return cudaSuccess;
}

// Triton's launcher asks for each tensor's address on the device.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    if (type_at((char *)address) == cudaMemoryTypeUnregistered) return CUDA_ERROR_INVALID_VALUE;
    if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = address;
    return CUDA_SUCCESS;
}

// Expandable segments: address space is reserved first, and the card's memory is taken piece by piece.

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    *bytes = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr wish,
                             unsigned long long flags) {
    *start = (CUdeviceptr)map(bytes, cudaMemoryTypeDevice);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
    unmap((void *)start);
    return CUDA_SUCCESS;
}

// The handle of a piece is its size.
CUresult cuMemCreate(CUmemGenericAllocationHandle *piece, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    *piece = bytes;
    return take_device_memory(bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle piece) {
    ADD(device_bytes, -(long)piece);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
    madvise((void *)start, bytes, MADV_DONTNEED);
    return CUDA_SUCCESS;
}

// Copies.

// Whether this library must move the bytes itself.
static bool moves_values(void) { return simulated.values && !host_computes() && !simulated_is_capturing(); }

// Without values, a number reads as 0 and a single bool as true, so that checks of results pass.
static void make_up_values(void *destination, size_t bytes) {
    // Large pinned buffers, such as a checkpoint's, are zero already. Writing would make them take up memory.
    if (bytes > MIB && type_at(destination) == cudaMemoryTypeHost) return;
    memset(destination, bytes == 1, bytes);
}

cudaError_t cudaMemcpyAsync(void *destination, const void *source, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    bool to_host = kind == cudaMemcpyDeviceToHost, from_host = kind == cudaMemcpyHostToDevice;
    ADD(copies, 1);
    trace("copy %zu bytes %s\n", bytes, to_host ? "to the host" : from_host ? "from the host" : "on the device");
    check_capture(stream);
    if (simulated_is_capturing() && from_host && type_at(source) != cudaMemoryTypeHost)
        ADD(capture_faults, 1); // a replay would read host memory that has been freed
    if (moves_values()) memmove(destination, source, bytes);
    // With values too, an operator that reads a result of its own kernels finds that none has run.
    if (to_host && !moves_values()) make_up_values(destination, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *destination, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
    cudaMemcpyAsync(destination, source, bytes, kind, NULL);
    return wait_for_device("copy");
}

cudaError_t cudaMemsetAsync(void *destination, int value, size_t bytes, cudaStream_t stream) {
    ADD(memsets, 1);
    trace("memset %zu bytes\n", bytes);
    check_capture(stream);
    if (moves_values()) memset(destination, value, bytes);
    return cudaSuccess;
}
