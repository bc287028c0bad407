// What the card and its driver say about themselves, through the runtime, the driver's API and NVML.
#include "stand_in.h"

#include <dlfcn.h>
#include <stdio.h>

#define THE_CONTEXT ((CUcontext)16)

// The runtime and the driver number their attributes alike.
static int attribute(int which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return simulated.major;
    case cudaDevAttrComputeCapabilityMinor: return simulated.minor;
    case cudaDevAttrMultiProcessorCount: return simulated.multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return simulated.threads_per_multiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return simulated.shared_bytes_per_block;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: // from Ampere on, the system keeps 1 KiB of it
        return simulated.shared_bytes_per_block + (simulated.major >= 8 ? 1024 : 0);
    // The same on every card.
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 * 1024;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCooperativeLaunch:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    // An H100's. They only steer heuristics.
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 * MIB;
    default: return 0;
    }
}

// The runtime.

cudaError_t cudaGetDeviceCount(int *count) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = 0;
    if (simulated.driver_version / 1000 < CUDART_VERSION / 1000) return fail(cudaErrorInsufficientDriver);
    if (visible && (visible[0] == '\0' || visible[0] == '-')) return fail(cudaErrorNoDevice);
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = 0;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : fail(cudaErrorInvalidDevice); }

cudaError_t cudaDriverGetVersion(int *version) {
    *version = simulated.driver_version;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    *value = attribute(which);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .totalGlobalMem = simulated.memory_bytes,
        .major = simulated.major,
        .minor = simulated.minor,
        .multiProcessorCount = simulated.multiprocessors,
        .maxThreadsPerMultiProcessor = simulated.threads_per_multiprocessor,
        .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
        .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
        .warpSize = attribute(cudaDevAttrWarpSize),
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
        .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
        .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
        .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
        .unifiedAddressing = 1,
    };
    for (int axis = 0; axis < 3; axis++) {
        properties->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
        properties->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
    }
    snprintf(properties->name, sizeof properties->name, "%s", simulated.name);
    return cudaSuccess;
}

// The driver. torch looks some of its functions up by name.

static int succeed(void) { return 0; }

static void *driver_function(const char *name) {
    void *function = dlsym(RTLD_DEFAULT, name);
    return function ? function : (void *)succeed;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    *function = driver_function(name);
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    *function = driver_function(name);
    if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "invalid argument";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = simulated.driver_version;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int number) {
    *device = 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = attribute(which);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return cuCtxGetCurrent(context); }

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = THE_CONTEXT;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return cuDeviceGet(device, 0); }

// NVML, which sees the card however old the driver is. The wheels have no header for it.

int nvmlInit(void) { return 0; }

int nvmlInit_v2(void) { return 0; }

int nvmlShutdown(void) { return 0; }

int nvmlDeviceGetCount_v2(int *count) { return cuDeviceGetCount(count); }

int nvmlSystemGetCudaDriverVersion(int *version) { return cuDriverGetVersion(version); }

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cuDriverGetVersion(version); }

// torch asks these for its message when memory runs out, and insists that they exist.

int nvmlDeviceGetHandleByPciBusId_v2(void) { return 0; }

int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return 0; }

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return 0; }

int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes) {
    *count = 0;
    return 0;
}
