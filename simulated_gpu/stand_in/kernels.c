// Kernel launches: torch's own through the runtime, and Triton's through the driver.
// Each is checked against the card's limits, counted, and then dropped.
#include "stand_in.h"

#include <stdio.h>

#define NAME_SLOTS (1 << 18) // torch has some tens of thousands of kernels

// A hash table from the host function that launches a kernel to the kernel's mangled name.
static struct entry {
    const void *function;
    const char *name;
} names[NAME_SLOTS];

static struct entry *entry_for(const void *function) {
    size_t slot = ((uintptr_t)function >> 4) * 2654435761u % NAME_SLOTS;
    while (names[slot].function && names[slot].function != function) slot = (slot + 1) % NAME_SLOTS;
    return &names[slot];
}

void count_launch(cudaStream_t stream) {
    ADD(launches, 1);
    if (simulated.values && !host_computes() && ADD(uncomputed_launches, 1) == 1)
        fputs("simulated GPU: a kernel was launched whose results nobody computes. Values may be wrong\n", stderr);
    check_capture(stream);
}

static bool card_can_run(dim3 grid, dim3 block, size_t shared_bytes) {
    bool grid_fits = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535;
    return grid_fits && block.x * block.y * block.z <= 1024 && shared_bytes <= simulated.shared_bytes_per_block;
}

// The runtime. Code from nvcc calls the functions that start with two underscores, which no header declares.

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFunction(void **binary, const void *function, char *on_device, const char *name) {
    *entry_for(function) = (struct entry){function, name};
}

// What stands between <<< and >>>.
static __thread cudaLaunchConfig_t pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    pushed = (cudaLaunchConfig_t){grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    *grid = pushed.gridDim;
    *block = pushed.blockDim;
    *shared_bytes = pushed.dynamicSmemBytes;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    const char *name = entry_for(function)->name;
    if (!name) name = "unnamed";
    // Grouped matmuls and float8's row-wise ones are CUTLASS kernels, in cutlass::gemm::kernel.
    bool is_matmul = strstr(name, "4gemm6kernel");
    count_launch(stream);
    ADD(matmuls, is_matmul);
    trace("%s %.300s\n", is_matmul ? "matmul" : "kernel", name);
    return card_can_run(grid, block, shared_bytes) ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                               cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *function, void **arguments) {
    return cudaLaunchKernel(function, how->gridDim, how->blockDim, arguments, how->dynamicSmemBytes, how->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    // The wheels have no code for compute capability 8.9, whose cards run that of 8.6.
    int version = simulated.major * 10 + (simulated.minor == 9 ? 6 : simulated.minor);
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads,
                                                                   size_t shared_bytes, unsigned flags) {
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function, int threads,
                                                          size_t shared_bytes) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared_bytes, 0);
}

// The driver. The handle of a function is its name.

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    *module = new_handle();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return cuModuleLoad(module, NULL); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)strdup(name);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                        void **arguments, void **extra) {
    const char *name = (const char *)function;
    bool is_triton = strncmp(name, "triton", 6) == 0; // the others are those that torch compiles with NVRTC
    count_launch(stream);
    ADD(triton_launches, is_triton);
    trace("kernel %.300s\n", name);
    bool fits = card_can_run((dim3){grid_x, grid_y, grid_z}, (dim3){block_x, block_y, block_z}, shared_bytes);
    return fits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *how, CUfunction function, void **arguments, void **extra) {
    return cuLaunchKernel(function, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX, how->blockDimY,
                          how->blockDimZ, how->sharedMemBytes, how->hStream, arguments, extra);
}
