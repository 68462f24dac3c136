// The CUDA driver. A device's addresses are not the host's, belong to one context, and end at a guard page.
#include <sys/mman.h>

#include <chrono>
#include <map>

#include "stand_in.h"

using namespace std;

struct Kernel { Program* program; Context* context; unsigned most_shared; };
struct Event { Context* context; bool is_recorded; chrono::steady_clock::time_point time; };

namespace {
constexpr size_t PAGE = 4096;
struct Block { size_t size; Context* context; };

Context contexts[2];
// Never destroyed, since other threads may still run while the process ends.
auto& blocks = *new map<uintptr_t, Block>;

size_t memory() { return size_t(is_dry ? 80 : 6) << 30; }
size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

int architecture() {
    const char* number = getenv("STAND_IN_ARCHITECTURE");
    return number ? atoi(number) : 90;
}

// What a group can have on an H100 or a B200, on an A100, on other cards since, and on older ones.
int shared_bytes() {
    int card = architecture();
    return (card == 90 || card == 100 ? 227 : card == 80 ? 163 : card > 80 ? 99 : 64) << 10;
}

uintptr_t map_block(size_t size) {
    static uintptr_t next_dry = PAGE;
    size_t pages = whole_pages(size);
    if (is_dry) return (next_dry += pages + PAGE) - pages;
    char* start = (char*)mmap(nullptr, pages + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mprotect(start + pages, PAGE, PROT_NONE);
    // What nobody has written reads as NaN, or as -1.
    memset(start, 0xff, min(pages, size_t(1) << 20));
    return (uintptr_t)(start + pages - size) / 16 * 16;
}
}  // namespace

bool owns(uintptr_t at, size_t len) {
    auto next = blocks.upper_bound(at);
    if (next == blocks.begin()) return false;
    auto& [start, block] = *--next;
    return block.context == current && at + len <= start + block.size;
}

extern "C" {
int cuModuleLoadData(Kernel** module, const char* text) {
    if (!current) return INVALID_CONTEXT;
    record_text(text);
    *module = new Kernel{is_dry ? nullptr : compile_for_host(text), current, 48 << 10};
    return is_dry || (*module)->program ? OK : INVALID_IMAGE;
}

int cuModuleGetFunction(Kernel** kernel, Kernel* module, const char* name) {
    *kernel = module;
    return is_dry || has_function(module->program, name) ? OK : INVALID_VALUE;
}

// The only attribute is the most dynamic shared memory.
int cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
    ALONE;
    if (attribute != 8 || value < 0 || value > shared_bytes()) return INVALID_VALUE;
    return kernel->most_shared = value, OK;
}

int cuLaunchKernel(Kernel* kernel, unsigned groups, unsigned gy, unsigned gz, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, void* stream, void** arguments, void**) {
    ALONE;
    if (kernel->context != current) return INVALID_CONTEXT;
    if (!is_our_stream(stream)) return INVALID_HANDLE;
    if (groups == 0 || groups >> 31 || threads == 0 || threads > 1024 || gy * gz * ty * tz != 1) return INVALID_VALUE;
    if (shared > kernel->most_shared) return INVALID_VALUE;
    if (!is_dry) execute(kernel->program, groups, threads, shared, arguments);
    return OK;
}

int cuMemAlloc_v2(uintptr_t* block, size_t size) {
    ALONE;
    if (!current) return INVALID_CONTEXT;
    if (size == 0) return INVALID_VALUE;
    if (size > memory() - current->used) return OUT_OF_MEMORY;
    *block = map_block(size) | MARK;
    blocks[*block] = {size, current};
    current->used += size;
    return OK;
}

int cuMemFree_v2(uintptr_t block) {
    ALONE;
    if (!owns(block, 1)) abort();
    size_t size = blocks.at(block).size;
    if (!is_dry) munmap(on_host(block / PAGE * PAGE), whole_pages(size) + PAGE);
    current->used -= size;
    blocks.erase(block);
    return OK;
}

int cuMemcpyHtoDAsync_v2(uintptr_t to, const void* from, size_t len, void* stream) {
    ALONE;
    if (!is_our_stream(stream)) return INVALID_HANDLE;
    if (!owns(to, len)) return INVALID_VALUE;
    if (!is_dry) memcpy(on_host(to), from, len);
    return OK;
}

int cuMemcpyDtoHAsync_v2(void* to, uintptr_t from, size_t len, void* stream) {
    ALONE;
    if (!is_our_stream(stream)) return INVALID_HANDLE;
    if (!owns(from, len)) return INVALID_VALUE;
    is_dry ? memset(to, 0, len) : memcpy(to, on_host(from), len);
    return OK;
}

int cuStreamCreate(void** stream, unsigned) {
    ALONE;
    if (!current) return INVALID_CONTEXT;
    return current->stream ? INVALID_VALUE : (*stream = current->stream = &current->stream, OK);
}

int cuStreamSynchronize(void* stream) { return is_our_stream(stream) ? OK : INVALID_HANDLE; }

// Work is done by the time that it is queued, so the host's clock is the device's.
int cuEventCreate(Event** event, unsigned) { return current ? (*event = new Event{current, false, {}}, OK) : INVALID_CONTEXT; }
int cuEventDestroy_v2(Event* event) { return delete event, OK; }
int cuEventSynchronize(Event* event) { return event->context == current ? OK : INVALID_HANDLE; }

int cuEventRecord(Event* event, void* stream) {
    if (event->context != current || !is_our_stream(stream)) return INVALID_HANDLE;
    return event->is_recorded = true, event->time = chrono::steady_clock::now(), OK;
}

int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    if (!start->is_recorded || !end->is_recorded) return INVALID_HANDLE;
    return *milliseconds = is_dry ? 0 : chrono::duration<float, milli>(end->time - start->time).count(), OK;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
    switch (attribute) {
        case 16: return *value = 132, OK;  // Multiprocessors.
        case 75: return *value = architecture() / 10, OK;
        case 76: return *value = architecture() % 10, OK;
        case 97: return *value = shared_bytes(), OK;
        default: return INVALID_VALUE;
    }
}

// Outside a dry run it claims twice the memory that it gives, as a card does that another program is using.
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = is_dry ? memory() : 2 * memory(), OK; }

// The real NVRTC asks any driver that it finds for its private functions.
int cuGetExportTable(const void** table, const void*) { return *table = nullptr, INVALID_VALUE; }
int cuDriverGetVersion(int* version) { return *version = 13000, OK; }
int cuInit(unsigned) { return OK; }
int cuDeviceGetCount(int* count) { return *count = getenv("STAND_IN_EMPTY") ? 0 : 2, OK; }
int cuDeviceGet(int* device, int index) { return *device = index, index < 2 ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "stand-in"), OK; }
int cuDevicePrimaryCtxRetain(Context** context, int device) { return *context = &contexts[device], OK; }
int cuCtxSetCurrent(Context* context) { return current = context, OK; }
}
