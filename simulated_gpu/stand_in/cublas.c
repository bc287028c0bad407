// cuBLAS and cuBLASLt. Each matmul counts as one launch, and its sizes go into the trace.
//
// These functions declare only the leading parameters that they read, so cuBLAS's headers are not included.
// Each returns a cublasStatus_t, where 0 is success.
#include "stand_in.h"

// A handle of cuBLAS remembers its stream. torch has one for each thread, and sets the stream before each call.
static __thread cudaStream_t current_stream;

// cuBLAS is column-major, so its m x n result is torch's [n, m].
static int matmul(long m, long n, long k, cudaStream_t stream) {
    count_launch(stream);
    ADD(matmuls, 1);
    trace("matmul %ld x %ld x %ld\n", n, k, m);
    return 0;
}

#define CREATES_A_HANDLE(name) \
    int name(void **handle) { \
        *handle = new_handle(); \
        return 0; \
    }

CREATES_A_HANDLE(cublasCreate_v2)
CREATES_A_HANDLE(cublasLtCreate)
CREATES_A_HANDLE(cublasLtMatmulDescCreate)
CREATES_A_HANDLE(cublasLtMatmulPreferenceCreate)

int cublasSetStream_v2(void *handle, cudaStream_t stream) {
    current_stream = stream;
    return 0;
}

#define MATMUL(name) \
    int name(void *handle, int transpose_a, int transpose_b, int m, int n, int k) { \
        return matmul(m, n, k, current_stream); \
    }

MATMUL(cublasGemmEx)
MATMUL(cublasGemmStridedBatchedEx)
MATMUL(cublasSgemm_v2)
MATMUL(cublasSgemmEx)
MATMUL(cublasSgemmStridedBatched)
MATMUL(cublasDgemm_v2)
MATMUL(cublasDgemmStridedBatched)

struct layout {
    long rows, columns;
};

int cublasLtMatrixLayoutCreate(struct layout **layout, int dtype, uint64_t rows, uint64_t columns) {
    *layout = malloc(sizeof **layout);
    **layout = (struct layout){rows, columns};
    return 0;
}

int cublasLtMatrixLayoutDestroy(struct layout *layout) {
    free(layout);
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *algorithms, int *found) {
    *found = 1;
    return 0;
}

// D = alpha * A B + beta * C
int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, struct layout *a_layout, void *b,
                   struct layout *b_layout, void *beta, void *c, struct layout *c_layout, void *d,
                   struct layout *d_layout, void *algorithm, void *workspace, size_t workspace_bytes,
                   cudaStream_t stream) {
    long inner = a_layout->rows * a_layout->columns / d_layout->rows; // whether or not A is transposed
    return matmul(d_layout->rows, d_layout->columns, inner, stream);
}
