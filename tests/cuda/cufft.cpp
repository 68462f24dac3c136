// cuFFT, for contiguous rows. It refuses what the real one refuses or leaves undefined, and spoils what that may spoil.
#include <complex>
#include <map>
#include <vector>

#include "stand_in.h"

using namespace std;

namespace {
constexpr int INVALID_PLAN = 1, INVALID_TYPE = 3, BAD_VALUE = 4, INVALID_SIZE = 8, NO_WORKSPACE = 13;
enum { C2C = 0x29, R2C, C2R = 0x2c, DOUBLE = 0x40 };

struct Plan {
    Context* context;
    bool allocates = true;
    int type = 0;
    size_t len = 0, rows = 0, workspace = 0;
    uintptr_t area = 0;
    void* stream = nullptr;
};
auto& plans = *new map<int, Plan>;
int made;

Plan* find(int id) { return plans.count(id) && plans[id].context == current ? &plans[id] : nullptr; }
int refuse(const char* why) { return fprintf(stderr, "the stand-in's cuFFT refuses %s\n", why), BAD_VALUE; }

// By the smallest factor of the length.
vector<complex<double>> transformed(const vector<complex<double>>& x, int direction) {
    size_t len = x.size(), factor = 2;
    if (len == 1) return x;
    while (len % factor) factor++;
    vector<complex<double>> result(len), part(len / factor), turns(len);
    for (size_t k = 0; k < len; k++) {
        turns[k] = polar(1.0, direction * 2 * M_PI * k / len);
        // A butterfly takes a quarter turn exactly, so what cancels there gives a true zero.
        if (4 * k % len == 0) turns[k] = {round(turns[k].real()), round(turns[k].imag())};
    }
    for (size_t first = 0; first < factor; first++) {
        for (size_t i = 0; i < part.size(); i++) part[i] = x[first + i * factor];
        auto inner = transformed(part, direction);
        for (size_t k = 0; k < len; k++) result[k] += k * first % len ? inner[k % part.size()] * turns[k * first % len] : inner[k % part.size()];
    }
    return result;
}

template <class F>
int execute(int id, int form, uintptr_t from, uintptr_t to, int direction) {
    ALONE;
    Plan* plan = find(id);
    if (!plan || plan->type != (form | (sizeof(F) == 8 ? DOUBLE : 0))) return INVALID_PLAN;
    size_t len = plan->len, bins = len / 2 + 1;
    size_t in = form == C2C ? 2 * len : form == R2C ? len : 2 * bins, out = form == C2C ? 2 * len : form == R2C ? 2 * bins : len;
    if (!is_our_stream(plan->stream)) return refuse("another stream");
    if (abs(direction) != 1) return refuse("a direction");
    if ((from | to) % (2 * sizeof(F))) return refuse("rows that are not aligned for complex numbers");
    if (from == to && form != C2C) return refuse("real rows in place, which need padding");
    if (!owns(from, plan->rows * in * sizeof(F)) || !owns(to, plan->rows * out * sizeof(F))) return refuse("rows outside a block");
    if (plan->workspace && !owns(plan->area, plan->workspace)) return NO_WORKSPACE;
    if (is_dry) return OK;
    if (plan->workspace) memset(on_host(plan->area), 0xff, plan->workspace);
    for (size_t row = 0; row < plan->rows; row++) {
        F *source = (F*)on_host(from) + row * in, *target = (F*)on_host(to) + row * out;
        vector<complex<double>> x(len);
        for (size_t i = 0; i < len; i++) {
            size_t at = form == C2R && i >= bins ? len - i : i;
            x[i] = form == R2C ? complex<double>(source[i]) : complex<double>(source[2 * at], at == i ? source[2 * at + 1] : -source[2 * at + 1]);
        }
        if (form == C2R && (x[0].imag() != 0 || (len % 2 == 0 && x[len / 2].imag() != 0))) return refuse("a spectrum of no real signal");
        if (form == C2R) memset(source, 0xff, in * sizeof(F));
        x = transformed(x, direction);
        for (size_t i = 0; i < out; i++) target[i] = form == C2R ? x[i].real() : i % 2 ? x[i / 2].imag() : x[i / 2].real();
    }
    return OK;
}
}  // namespace

extern "C" {
int cufftGetProperty(int property, int* value) { return *value = property == 0 ? 12 : 0, OK; }

int cufftCreate(int* id) {
    ALONE;
    if (!current) return BAD_VALUE;
    if (plans.size() > 200) return refuse("so many plans, which hold memory");
    return plans[*id = ++made] = {current}, OK;
}

int cufftDestroy(int id) {
    ALONE;
    return find(id) ? (plans.erase(id), OK) : (abort(), INVALID_PLAN);
}

int cufftSetAutoAllocation(int id, int allocates) {
    ALONE;
    return find(id) && !find(id)->type ? (find(id)->allocates = allocates, OK) : INVALID_PLAN;
}

int cufftMakePlanMany64(int id, int rank, long long* len, long long* in_sizes, long long, long long, long long* out_sizes, long long,
                        long long, int type, long long rows, size_t* workspace) {
    ALONE;
    Plan* plan = find(id);
    int form = type & ~DOUBLE;
    if (!plan || plan->type) return INVALID_PLAN;
    if (form != C2C && form != R2C && form != C2R) return INVALID_TYPE;
    if (rank != 1 || in_sizes || out_sizes || plan->allocates) return refuse("what is not modelled");
    if (*len < 1 || rows < 1) return INVALID_SIZE;
    plan->type = type, plan->len = *len, plan->rows = rows;
    return *workspace = plan->workspace = *len & (*len - 1) ? *len * rows * 8 : 0, OK;
}

int cufftSetStream(int id, void* stream) {
    ALONE;
    return find(id) ? (find(id)->stream = stream, OK) : INVALID_PLAN;
}

int cufftSetWorkArea(int id, uintptr_t area) {
    ALONE;
    return !find(id) ? INVALID_PLAN : !area ? refuse("no work area") : (find(id)->area = area, OK);
}

int cufftExecC2C(int id, uintptr_t from, uintptr_t to, int direction) { return execute<float>(id, C2C, from, to, direction); }
int cufftExecZ2Z(int id, uintptr_t from, uintptr_t to, int direction) { return execute<double>(id, C2C, from, to, direction); }
int cufftExecR2C(int id, uintptr_t from, uintptr_t to) { return execute<float>(id, R2C, from, to, -1); }
int cufftExecD2Z(int id, uintptr_t from, uintptr_t to) { return execute<double>(id, R2C, from, to, -1); }
int cufftExecC2R(int id, uintptr_t from, uintptr_t to) { return execute<float>(id, C2R, from, to, 1); }
int cufftExecZ2D(int id, uintptr_t from, uintptr_t to) { return execute<double>(id, C2R, from, to, 1); }
}
