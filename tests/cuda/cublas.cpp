// cuBLAS.
#include <vector>

#include "stand_in.h"

using namespace std;

struct Handle { Context* context; void* stream; };

extern "C" {
int cublasCreate_v2(void** handle) { return *handle = new Handle{current, nullptr}, current ? 0 : 1; }
int cublasSetMathMode(void*, int) { return 0; }
int cublasSetStream_v2(Handle* handle, void* stream) { return handle->stream = stream, 0; }

// By columns, with the checks that cuBLAS documents.
int cublasGemmStridedBatchedEx(Handle* handle, int turn_a, int turn_b, int m, int n, int k, const char* alpha,
                               uintptr_t a, int a_type, int lda, long long a_apart, uintptr_t b, int b_type, int ldb,
                               long long b_apart, const char* beta, uintptr_t c, int type, int ldc, long long c_apart,
                               int batch, int compute, int) {
    ALONE;
    size_t size = size_of(type);
    auto fits = [&](uintptr_t at, int rows, int columns, int leading, long long apart) {
        return leading >= rows && owns(at, ((batch - 1) * apart + (columns - 1ll) * leading + rows) * size);
    };
    if (handle->context != current || !is_our_stream(handle->stream) ||
        a_type != type || b_type != type || !(compute == (type == 1 ? 70 : 68) || (type == 0 && compute == 77)) ||
        !fits(a, turn_a ? k : m, turn_a ? m : k, lda, a_apart) || !fits(b, turn_b ? n : k, turn_b ? k : n, ldb, b_apart) ||
        !fits(c, m, n, ldc, c_apart))
        return 7;
    if (is_dry) return 0;
    double times = load(type == 1, alpha), kept = load(type == 1, beta);
    for (long long which = 0; which < batch; which++) {
        auto lines = [&](uintptr_t x, int count, long long apart, long long line, long long step) {
            vector<double> all(size_t(count) * k);
            for (size_t i = 0; i < all.size(); i++) {
                all[i] = load(type, on_host(x) + (which * apart + i / k * line + i % k * step) * size);
            }
            return all;
        };
        auto rows = lines(a, m, a_apart, turn_a ? lda : 1, turn_a ? 1 : lda);
        auto columns = lines(b, n, b_apart, turn_b ? 1 : ldb, turn_b ? ldb : 1);
        for (long long j = 0; j < n; j++) {
            for (long long i = 0; i < m; i++) {
                double sum = 0;
                for (int p = 0; p < k; p++) sum += rows[i * k + p] * columns[j * k + p];
                char* out = on_host(c) + (which * c_apart + j * ldc + i) * size;
                store(type, out, times * sum + (kept == 0 ? 0 : kept * load(type, out)));
            }
        }
    }
    return 0;
}
}
