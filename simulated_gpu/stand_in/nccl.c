// NCCL. A communicator takes device memory outside torch's allocator, and a collective reaches nobody.
#include "stand_in.h"

// nccl.h would include these headers of narrow types, which need yet another wheel. It uses none of them in C.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#define MOST_COMMUNICATORS 1024

// When each was made. `Communicator` in library.py has the same fields in the same order.
struct ncclComm {
    long ranks, matmuls_before, free_bytes_before;
} simulated_communicators[MOST_COMMUNICATORS];

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *communicator, int ranks, ncclUniqueId id, int rank) {
    struct ncclComm made = {ranks, simulated_counts.matmuls, free_device_bytes()};
    // NCCL cannot make torch's allocator give back what it has cached.
    if (!take_device_memory(simulated.communicator_bytes)) return ncclUnhandledCudaError;
    ADD(nccl_bytes, simulated.communicator_bytes);
    *communicator = &simulated_communicators[(ADD(communicators, 1) - 1) % MOST_COMMUNICATORS];
    **communicator = made;
    trace("communicator of %d ranks\n", ranks);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *communicator, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    return ncclCommInitRank(communicator, ranks, id, rank);
}

// torch splits a group's communicator off the default group's, if that was bound to a device.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *communicator, ncclConfig_t *config) {
    *communicator = NULL;
    if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    return ncclCommInitRank(communicator, parent->ranks, (ncclUniqueId){0}, key);
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
    ADD(nccl_bytes, -simulated.communicator_bytes);
    ADD(device_bytes, -simulated.communicator_bytes);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) { return ncclCommDestroy(communicator); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *error) {
    *error = ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t communicator, int *ranks) {
    *ranks = communicator->ranks;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t communicator, int *rank) {
    *rank = 0;
    return ncclSuccess;
}

static size_t size_of(ncclDataType_t type) {
    switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclFloat16: case ncclBfloat16: return 2;
    default: return 1;
    }
}

// With values there is one rank, for which every collective is a copy.
static ncclResult_t collective(const char *name, const void *sent, void *received, size_t count,
                               ncclDataType_t type) {
    ADD(collectives, 1);
    trace("collective %s of %zu bytes\n", name, count * size_of(type));
    if (simulated.values) memmove(received, sent, count * size_of(type));
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *sent, void *received, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
    return collective("all-reduce", sent, received, count, type);
}

ncclResult_t ncclReduceScatter(const void *sent, void *received, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
    return collective("reduce-scatter", sent, received, count, type);
}

ncclResult_t ncclAllGather(const void *sent, void *received, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
    return collective("all-gather", sent, received, count, type);
}

ncclResult_t ncclAlltoAll(const void *sent, void *received, size_t count, ncclDataType_t type,
                          ncclComm_t communicator, cudaStream_t stream) {
    return collective("all-to-all", sent, received, count, type);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t communicator,
                       cudaStream_t stream) {
    return collective("broadcast", buffer, buffer, count, type);
}
