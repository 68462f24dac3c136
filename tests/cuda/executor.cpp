// Runs kernels on the host. g++ compiles a kernel's text behind `device.h`, with traps for undefined behaviour, and
// each thread of a group is a fiber.
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "stand_in.h"

using namespace std;

struct Program { void (*run)(void**); bool waits; void* library; };

namespace {
enum Stop { AT_WARP_BARRIER, AT_GROUP_BARRIER, AT_END };
struct Fiber { jmp_buf resume; Stop stop; alignas(16) char stack[1 << 16]; } fibers[1024];
alignas(1024) char shared[228 << 10];
size_t shared_in_use;
const bool reversed = getenv("STAND_IN_REVERSED");
jmp_buf scheduler;
const Program* running;
void** arguments;
}  // namespace

static void pause(Stop);

extern "C" {
struct Dim { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

void* host_address(const void* on_device) {
    static const void* checked[256];
    auto& known = checked[(uintptr_t)on_device / 4096 % 256];
    if (on_device && (known != on_device || threadIdx.x == 0) && !owns((uintptr_t)on_device, 1)) abort();
    known = on_device;
    return on_host((uintptr_t)on_device);
}

// A struct's words that are a device's addresses become the host's. Any other pointer faults when it is used.
void host_addresses(void* fields, size_t bytes) {
    for (auto* word = (uintptr_t*)fields; bytes >= 8; word++, bytes -= 8) {
        if (*word >> 47 == MARK >> 47 && owns(*word, 0)) *word &= ~MARK;
    }
}

char* shared_memory() { return shared; }

void __syncwarp() { pause(AT_WARP_BARRIER); }
void __syncthreads() { pause(AT_GROUP_BARRIER); }
}

unsigned thread_index() { return threadIdx.x; }
size_t shared_size() { return shared_in_use; }

static void pause(Stop stop) {
    fibers[threadIdx.x].stop = stop;
    if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

static void fiber() {
    for (;;) pause(AT_END), running->run(arguments);
}

// Runs a thread to its next stop. With a `first` context, that only sets its fiber up.
static Stop resume(unsigned thread, ucontext_t* first = nullptr) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return fibers[threadIdx.x].stop;
    if (first) setcontext(first);
    _longjmp(fibers[threadIdx.x].resume, 1);
}

// Runs each of `count` threads or warps to its next stop, which must be the same for all.
template <class Run> static Stop run_all(unsigned count, Run run) {
    Stop stop = run(reversed ? count - 1 : 0);
    for (unsigned i = 1; i < count; i++)
        if (run(reversed ? count - 1 - i : i) != stop) fputs("a kernel's threads are at different barriers\n", stderr), abort();
    return stop;
}

// A warp runs alone until it reaches the group's barrier, so warps drift as far apart as a missing barrier lets them.
static Stop run_warp(unsigned warp) {
    auto run_lane = [&](unsigned lane) {
        if (running->waits) return resume(32 * warp + lane);
        threadIdx.x = 32 * warp + lane;
        return running->run(arguments), AT_END;
    };
    Stop stop;
    do stop = run_all(min(32u, blockDim.x - 32 * warp), run_lane);
    while (stop == AT_WARP_BARRIER);
    return stop;
}

static void start_fibers(unsigned count) {
    for (static unsigned started; started < count; started++) {
        static ucontext_t first;
        getcontext(&first);
        first.uc_stack = {fibers[started].stack, 0, sizeof fibers[0].stack};
        makecontext(&first, fiber, 0);
        resume(started, &first);
    }
}

void execute(const Program* program, unsigned groups, unsigned threads, unsigned shared_bytes, void** places) {
    start_fibers(threads);
    shared_in_use = shared_bytes;
    running = program, arguments = places, gridDim = {groups, 1, 1}, blockDim = {threads, 1, 1};
    for (unsigned group = 0; group < groups; group++) {
        blockIdx.x = reversed ? groups - 1 - group : group;
        memset(shared, 0xff, shared_bytes);
        while (run_all((threads + 31) / 32, run_warp) != AT_END) {}
    }
}

Program* compile_for_host(const char* kernel) {
    string text = kernel + string("\nextern \"C\" void entry(void** places) { call_kernel(NAME, places); }\n");
    string flags = "-O1 -w -pipe -ffp-contract=off -fno-strict-aliasing -shared -fPIC -nostdlib "
                   "-fsanitize=alignment,signed-integer-overflow,shift,integer-divide-by-zero,float-cast-overflow "
                   "-fsanitize-undefined-trap-on-error";
    // The header goes into the text, so that the kernel's name in the cache depends on it.
    const string include = "#include \"ptx.h\"";
    size_t included = text.find(include);
    if (included != string::npos) {
        ifstream header(getenv("STAND_IN") + string("/ptx.h"));
        text.replace(included, include.size(), string(istreambuf_iterator<char>(header), {}));
    }
    string path = getenv("STAND_IN_KERNELS") + ("/" + to_string(hash<string>()(flags + text))), own = path + "." + to_string(gettid());
    if (access(path.c_str(), F_OK)) {
        string command = "g++ " + flags + " -include \"$STAND_IN/device.h\" -xc++ - -L\"$STAND_IN\" -lcuda -lm "
                         "-o \"$STAND_IN_KERNELS\"" + own.substr(own.rfind('/'));
        FILE* compiler = popen(command.c_str(), "w");
        fputs(text.c_str(), compiler);
        if (pclose(compiler) || rename(own.c_str(), path.c_str())) return nullptr;
    }
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) return nullptr;
    bool waits = included != string::npos || text.find("SYNC();") != string::npos;
    return new Program{(void (*)(void**))dlsym(library, "entry"), waits, library};
}

void record_text(const char* text) {
    if (const char* folder = getenv("STAND_IN_TEXTS")) ofstream(folder + ("/" + to_string(hash<string>()(text)))) << text;
}

bool has_function(const Program* program, const char* name) { return dlsym(program->library, name); }
