// Runs kernels on the host. g++ compiles a kernel's text behind `device.h`, with traps for undefined behaviour, and
// each thread of a group is a fiber.
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <string>

#include "stand_in.h"

using namespace std;

struct Program { void (*run)(void**); bool waits; void* library; };

namespace {
struct Fiber { jmp_buf resume; bool done; alignas(16) char stack[1 << 16]; } fibers[1024];
alignas(1024) char shared[228 << 10];
jmp_buf scheduler;
const Program* running;
void** arguments;
}  // namespace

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

void __syncthreads() {
    if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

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
    static unsigned started;
    for (; started < blockDim.x; started++) {
        threadIdx.x = started;
        static ucontext_t first;
        getcontext(&first);
        first.uc_stack = {fibers[threadIdx.x].stack, 0, sizeof fibers[0].stack};
        makecontext(&first, fiber, 0);
        resume(&first);
    }
    for (unsigned done = 0; done < blockDim.x;) {
        done = 0;
        for (unsigned i = 0; i < blockDim.x; i++) {
            auto& own = fibers[threadIdx.x = reversed ? blockDim.x - 1 - i : i];
            own.done = !running->waits;
            running->waits ? resume(nullptr) : running->run(arguments);
            done += own.done;
        }
        // Some threads have ended while others wait at a barrier.
        if (done % blockDim.x != 0) abort();
    }
}

void execute(const Program* program, unsigned groups, unsigned threads, unsigned shared_bytes, void** places) {
    static bool reversed = getenv("STAND_IN_REVERSED");
    running = program, arguments = places, gridDim = {groups, 1, 1}, blockDim = {threads, 1, 1};
    for (unsigned group = 0; group < groups; group++) {
        blockIdx.x = reversed ? groups - 1 - group : group;
        memset(shared, 0xff, shared_bytes);
        run_group(reversed);
    }
}

Program* compile_for_host(const char* kernel) {
    string text = kernel + string("\nextern \"C\" void entry(void** places) { call_kernel(NAME, places); }\n");
    string flags = "-O1 -w -pipe -ffp-contract=off -fno-strict-aliasing -shared -fPIC -nostdlib "
                   "-fsanitize=alignment,signed-integer-overflow,shift,integer-divide-by-zero,float-cast-overflow "
                   "-fsanitize-undefined-trap-on-error";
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
    return new Program{(void (*)(void**))dlsym(library, "entry"), text.find("SYNC();") != string::npos, library};
}

bool has_function(const Program* program, const char* name) { return dlsym(program->library, name); }
