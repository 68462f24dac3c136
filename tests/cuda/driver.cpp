// A stand-in for libcuda, libnvrtc and libcublas, with two devices. `scripts/test_devices.sh` builds it.
//
// The real NVRTC compiles each kernel, and g++ compiles the same text to run it, with traps for undefined behaviour.
// A device's addresses are not the host's, belong to one context, and end at a guard page.
// STAND_IN_REVERSED=1 runs the groups and their threads from last to first.
#include <dlfcn.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

using namespace std;

namespace {
enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT };
// It claims twice the memory that it gives, as a card does that another program is using.
constexpr size_t MEMORY = size_t(6) << 30, PAGE = 4096;
constexpr uintptr_t MARK = uintptr_t(1) << 62;
constexpr unsigned THREADS = 256;

struct Context { size_t used; } contexts[2];
struct Kernel { void (*run)(void**); bool waits; Context* context; void* library; };
struct Block { size_t size; Context* context; };
struct Fiber { jmp_buf resume; bool done; alignas(16) char stack[1 << 16]; } fibers[THREADS];

recursive_mutex one_at_a_time;
#define ALONE lock_guard<recursive_mutex> alone(one_at_a_time)
thread_local Context* current;
// Never destroyed, since other threads may still run while the process ends.
auto& blocks = *new map<uintptr_t, Block>;
auto& texts = *new map<void*, string>;
jmp_buf scheduler;
Kernel* running;
void** arguments;

template <class F> F* real(F*, const char* name) { return (F*)dlsym(dlopen(NVRTC, RTLD_NOW), name); }

bool owns(uintptr_t at, size_t len) {
    auto next = blocks.upper_bound(at);
    if (next == blocks.begin()) return false;
    auto& [start, block] = *--next;
    return block.context == current && at + len <= start + block.size;
}

// The dtypes of cuBLAS: f32, f64, f16 and bf16.
size_t size_of(int type) { return type == 0 ? 4 : type == 1 ? 8 : 2; }

double load(int type, const char* at) {
    if (type == 14) return __builtin_bit_cast(float, uint32_t(*(uint16_t*)at) << 16);
    return type == 0 ? *(float*)at : type == 1 ? *(double*)at : (double)*(_Float16*)at;
}

void store(int type, char* at, double value) {
    uint32_t bits = __builtin_bit_cast(uint32_t, (float)value);
    if (type == 0) *(float*)at = value;
    if (type == 1) *(double*)at = value;
    if (type == 2) *(_Float16*)at = (float)value;
    if (type == 14) *(uint16_t*)at = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
}  // namespace

extern "C" {
struct Dim { unsigned x, y, z; } threadIdx, blockIdx, gridDim;

void* host_address(const void* on_device) {
    static const void* checked[256];
    auto& known = checked[(uintptr_t)on_device / PAGE % 256];
    if (on_device && (known != on_device || threadIdx.x == 0) && !owns((uintptr_t)on_device, 1)) abort();
    known = on_device;
    return (void*)((uintptr_t)on_device & ~MARK);
}

void __syncthreads() {
    if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

static void fiber() {
    for (;;) {
        fibers[threadIdx.x].done = true;
        __syncthreads();
        running->run(arguments);
    }
}

static void resume(ucontext_t* first) {
    if (_setjmp(scheduler)) return;
    if (first) setcontext(first);
    _longjmp(fibers[threadIdx.x].resume, 1);
}

static void run_group(bool reversed) {
    static bool started;
    for (threadIdx.x = 0; !started && threadIdx.x < THREADS; threadIdx.x++) {
        static ucontext_t first;
        getcontext(&first);
        first.uc_stack = {fibers[threadIdx.x].stack, 0, sizeof fibers[0].stack};
        makecontext(&first, fiber, 0);
        resume(&first);
    }
    started = true;
    for (unsigned done = 0; done < THREADS;) {
        done = 0;
        for (unsigned i = 0; i < THREADS; i++) {
            auto& own = fibers[threadIdx.x = reversed ? THREADS - 1 - i : i];
            own.done = !running->waits;
            running->waits ? resume(nullptr) : running->run(arguments);
            done += own.done;
        }
        // Some threads have ended while others wait at a barrier.
        if (done % THREADS != 0) abort();
    }
}

int cuLaunchKernel(Kernel* kernel, unsigned groups, unsigned gy, unsigned gz, unsigned threads, unsigned ty, unsigned tz,
                   unsigned, void*, void** places, void**) {
    ALONE;
    if (kernel->context != current) return INVALID_CONTEXT;
    if (groups == 0 || groups >> 31 || threads != THREADS || gy * gz * ty * tz != 1) return INVALID_VALUE;
    static bool reversed = getenv("STAND_IN_REVERSED");
    running = kernel, arguments = places, gridDim = {groups, 1, 1};
    for (unsigned group = 0; group < groups; group++) {
        blockIdx.x = reversed ? groups - 1 - group : group;
        run_group(reversed);
    }
    return OK;
}

int nvrtcCreateProgram(void** program, const char* text, const char* name, int count, char** headers, char** names) {
    ALONE;
    int outcome = real(nvrtcCreateProgram, __func__)(program, text, name, count, headers, names);
    texts[*program] = text;
    return outcome;
}

// The binary is the text, once the real one is known to exist.
int nvrtcGetCUBINSize(void* program, size_t* size) {
    ALONE;
    int outcome = real(nvrtcGetCUBINSize, __func__)(program, size);
    if (*size == 0) return INVALID_VALUE;
    *size = texts[program].size() + 1;
    return outcome;
}

int nvrtcGetCUBIN(void* program, char* binary) {
    ALONE;
    strcpy(binary, texts[program].c_str());
    return OK;
}

int cuModuleLoadData(Kernel** module, const char* binary) {
    if (!current) return INVALID_CONTEXT;
    string text = binary, path = FOLDER "/kernels/" + to_string(hash<string>()(text)), own = path + to_string(gettid());
    if (access(path.c_str(), F_OK)) {
        FILE* compiler = popen(("g++ -O1 -w -pipe -ffp-contract=off -fno-strict-aliasing -shared -fPIC -nostdlib "
                                "-fsanitize=alignment,signed-integer-overflow,shift,integer-divide-by-zero,float-cast-overflow "
                                "-fsanitize-undefined-trap-on-error -include " FOLDER "/device.h -xc++ - -L" FOLDER
                                " -lcuda -lm -o " + own).c_str(), "w");
        fprintf(compiler, "%s\nextern \"C\" void entry(void** places) { call_kernel(NAME, places); }", binary);
        if (pclose(compiler) || rename(own.c_str(), path.c_str())) return INVALID_IMAGE;
    }
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) return INVALID_IMAGE;
    *module = new Kernel{(void (*)(void**))dlsym(library, "entry"), text.find("SYNC();") != string::npos, current, library};
    return OK;
}

int cuModuleGetFunction(Kernel** kernel, Kernel* module, const char* name) {
    *kernel = module;
    return dlsym(module->library, name) ? OK : INVALID_VALUE;
}

int cuMemAlloc_v2(uintptr_t* block, size_t size) {
    ALONE;
    if (!current) return INVALID_CONTEXT;
    if (size == 0) return INVALID_VALUE;
    if (size > MEMORY - current->used) return OUT_OF_MEMORY;
    size_t pages = (size + PAGE - 1) / PAGE * PAGE;
    char* start = (char*)mmap(nullptr, pages + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mprotect(start + pages, PAGE, PROT_NONE);
    // What nobody has written reads as NaN, or as -1.
    memset(start, 0xff, min(pages, size_t(1) << 20));
    *block = (uintptr_t)(start + pages - size) / 16 * 16 | MARK;
    blocks[*block] = {size, current};
    current->used += size;
    return OK;
}

int cuMemFree_v2(uintptr_t block) {
    ALONE;
    if (!owns(block, 1)) abort();
    size_t size = blocks.at(block).size;
    munmap((void*)((block & ~MARK) / PAGE * PAGE), (size + PAGE - 1) / PAGE * PAGE + PAGE);
    current->used -= size;
    blocks.erase(block);
    return OK;
}

int cuMemcpyHtoDAsync_v2(uintptr_t to, const void* from, size_t len, void*) {
    ALONE;
    return owns(to, len) && memcpy((void*)(to & ~MARK), from, len) ? OK : INVALID_VALUE;
}

int cuMemcpyDtoHAsync_v2(void* to, uintptr_t from, size_t len, void*) {
    ALONE;
    return owns(from, len) && memcpy(to, (void*)(from & ~MARK), len) ? OK : INVALID_VALUE;
}

int cuInit(unsigned) { return OK; }
int cuDeviceGetCount(int* count) { return *count = getenv("STAND_IN_EMPTY") ? 0 : 2, OK; }
int cuDeviceGet(int* device, int index) { return *device = index, index < 2 ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "stand-in"), OK; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = 2 * MEMORY, OK; }
// The compute capability is 9.0.
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : 0, OK; }
int cuDevicePrimaryCtxRetain(Context** context, int device) { return *context = &contexts[device], OK; }
int cuCtxSetCurrent(Context* context) { return current = context, OK; }
int cuStreamSynchronize(void*) { return current ? OK : INVALID_CONTEXT; }

int cublasCreate_v2(Context** handle) { return *handle = current, current ? 0 : 1; }
int cublasSetMathMode(Context*, int) { return 0; }

// By columns, with the checks that cuBLAS documents.
int cublasGemmStridedBatchedEx(Context* handle, int turn_a, int turn_b, int m, int n, int k, const char* alpha,
                               uintptr_t a, int a_type, int lda, long long a_apart, uintptr_t b, int b_type, int ldb,
                               long long b_apart, const char* beta, uintptr_t c, int type, int ldc, long long c_apart,
                               int batch, int compute, int) {
    ALONE;
    size_t size = size_of(type);
    auto fits = [&](uintptr_t at, int rows, int columns, int leading, long long apart) {
        return leading >= rows && owns(at, ((batch - 1) * apart + (columns - 1ll) * leading + rows) * size);
    };
    if (handle != current || a_type != type || b_type != type || !(compute == (type == 1 ? 70 : 68) || (type == 0 && compute == 77)) ||
        !fits(a, turn_a ? k : m, turn_a ? m : k, lda, a_apart) || !fits(b, turn_b ? n : k, turn_b ? k : n, ldb, b_apart) ||
        !fits(c, m, n, ldc, c_apart))
        return 7;
    double times = load(type == 1, alpha), kept = load(type == 1, beta);
    for (long long which = 0; which < batch; which++) {
        auto lines = [&](uintptr_t x, int count, long long apart, long long line, long long step) {
            vector<double> all(size_t(count) * k);
            for (size_t i = 0; i < all.size(); i++) {
                all[i] = load(type, (char*)(x & ~MARK) + (which * apart + i / k * line + i % k * step) * size);
            }
            return all;
        };
        auto rows = lines(a, m, a_apart, turn_a ? lda : 1, turn_a ? 1 : lda);
        auto columns = lines(b, n, b_apart, turn_b ? 1 : ldb, turn_b ? ldb : 1);
        for (long long j = 0; j < n; j++) {
            for (long long i = 0; i < m; i++) {
                double sum = 0;
                for (int p = 0; p < k; p++) sum += rows[i * k + p] * columns[j * k + p];
                char* out = (char*)(c & ~MARK) + (which * c_apart + j * ldc + i) * size;
                store(type, out, times * sum + (kept == 0 ? 0 : kept * load(type, out)));
            }
        }
    }
    return 0;
}
}
