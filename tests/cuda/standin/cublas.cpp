// The one product that dspark asks of cuBLAS, written plainly.
#include <cstring>

#include "standin.h"

enum { OK, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum { F32 = 0, BF16 = 14, COMPUTE_F32 = 68 };

struct Handle {
    Stream* stream;
    char* workspace;
};

static float read(const void* data, int type, long at) {
    if (type == F32) return ((const float*)data)[at];
    uint32_t bits = ((const uint16_t*)data)[at] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

EXPORT int cublasCreate_v2(Handle** handle) { return *handle = new Handle{}, OK; }
// As in cuBLAS, this forgets the workspace.
EXPORT int cublasSetStream_v2(Handle* handle, Stream* stream) { return *handle = {stream, nullptr}, OK; }
EXPORT int cublasSetWorkspace_v2(Handle* handle, char* workspace, size_t) { return handle->workspace = workspace, OK; }

EXPORT int cublasGemmEx(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k, const float* alpha, const void* a,
                        int a_type, int lda, const void* b, int b_type, int ldb, const float* beta, float* c, int c_type, int ldc,
                        int compute, int) {
    if (transpose_a != 1 || transpose_b != 0 || c_type != F32 || compute != COMPUTE_F32) return NOT_SUPPORTED;
    if (a_type != b_type || (a_type != F32 && a_type != BF16)) return NOT_SUPPORTED;
    if (lda < k || ldb < k || ldc < m || !handle->workspace) return INVALID_VALUE;
    auto multiply = [=, alpha = *alpha, beta = *beta, workspace = handle->workspace] {
        *workspace = 0;
        for (long column = 0; column < n; column++) {
            for (long row = 0; row < m; row++) {
                float sum = 0, &out = c[column * ldc + row];
                for (long inner = 0; inner < k; inner++) sum += read(a, a_type, row * lda + inner) * read(b, b_type, column * ldb + inner);
                out = alpha * sum + (beta == 0 ? 0 : beta * out);
            }
        }
    };
    return standin_enqueue(handle->stream, "launches", multiply) ? EXECUTION_FAILED : OK;
}
