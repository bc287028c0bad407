// Streams, events and graphs. All work is done the moment that it is asked for, so nothing ever waits.
#include "stand_in.h"

// The stream that this thread is recording into a graph, if any.
static __thread bool capturing;
static __thread cudaStream_t captured_stream;

// In the relaxed mode a thread may work on other streams during its capture, and wait for them. torch 2.13
// sets up a generator's state for a graph in that way.
static __thread enum cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *other) {
    enum cudaStreamCaptureMode before = mode;
    mode = *other;
    *other = before;
    return cudaSuccess;
}

static bool is_beside_capture(cudaStream_t stream) {
    return mode == cudaStreamCaptureModeRelaxed && stream != captured_stream;
}

bool simulated_is_capturing(void) { return capturing; }

// Work that goes to another stream during a capture runs once, and is missing from the graph.
void check_capture(cudaStream_t stream) {
    if (capturing && stream != captured_stream && !is_beside_capture(stream)) ADD(capture_faults, 1);
}

cudaError_t wait_for_device(const char *what) {
    ADD(syncs, 1);
    trace("sync %s\n", what);
    if (!capturing) return cudaSuccess;
    ADD(capture_faults, 1);
    return fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t cudaDeviceSynchronize(void) { return wait_for_device("device"); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    bool was_capturing = capturing;
    if (is_beside_capture(stream)) capturing = false;
    cudaError_t error = wait_for_device("stream");
    capturing = was_capturing;
    return error;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device("event"); }

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    *stream = new_handle();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreate(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = new_handle();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }

// Everything takes equally long, so whoever times two ways of doing something keeps the first.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = 5;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode strictness) {
    capturing = true;
    captured_stream = stream;
    ADD(captures, 1);
    trace("capture begins\n");
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capturing = false;
    trace("capture ends\n");
    *graph = new_handle();
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    bool active = capturing && stream == captured_stream;
    *status = active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies, const cudaGraphEdgeData **edges,
                                     size_t *dependency_count) {
    if (id) *id = simulated_counts.captures;
    if (graph) *graph = new_handle();
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

// torch warns of a graph that has no nodes.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags) {
    *runnable = new_handle();
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
    ADD(replays, 1);
    trace("replay graph\n");
    return cudaSuccess;
}
