// The CUDA driver. A device's addresses are not the host's, belong to one context, and end at a guard page.
//
// Work is done as it is queued, but counts as unfinished until the host has waited for it or has asked a few times. A copy
// on another stream that would have raced with it ends the process.
#include <sys/mman.h>

#include <chrono>
#include <map>
#include <string>

#include "stand_in.h"

using namespace std;

constexpr int NOT_PERMITTED = 800;

struct Kernel { Program* program; Context* context; unsigned most_shared; bool waits_first; };
struct Attribute { int id; alignas(8) int value; char rest[60]; };
struct LaunchConfig { unsigned groups, gy, gz, threads, ty, tz, shared; void* stream; Attribute* attributes; unsigned count; };
struct Event { Context* context; bool is_recorded; chrono::steady_clock::time_point time; uint64_t after, due, collectives; bool is_foreign; };

namespace {
constexpr size_t PAGE = 4096;
// The last work that used it, of its own device and of the other.
struct Block { size_t size; Context* context; uint64_t used_by, written_by_peer; };

Context contexts[2];
// Work is numbered in its queue. `awaited` is how far the other device's queue has come before this one goes on.
// `followed` is how far this one has come before the stream for collectives goes on.
struct Queue { uint64_t queued, finished, awaited, queries, last_kernel, followed; bool has_copy_stream; } queues[2];
// The default stream is another library's. It must take turns with ours: `awaited` is how far it has come before ours goes
// on, and `followed` is how far ours has come before it goes on.
struct Foreign { uint64_t queued, awaited, followed; } foreigns[2];

// Never destroyed, since other threads may still run while the process ends.
auto& blocks = *new map<uintptr_t, Block>;
auto& pinned = *new map<const char*, size_t>;

size_t memory() { return size_t(is_dry ? 80 : 6) << 30; }
size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
int architecture() {
    static const int claimed = setting("STAND_IN_ARCHITECTURE", 90);
    return claimed;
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

Queue& queue() { return queues[current - contexts]; }
bool is_copy_stream(const void* stream) { return current && stream == &queue().has_copy_stream; }
bool is_collective_stream(const void* stream) { return current && stream == &queue().followed; }
void fail(const char* why) { fprintf(stderr, "the stand-in found that %s\n", why), abort(); }

Foreign& foreign() { return foreigns[current - contexts]; }
bool is_foreign_stream(const void* stream) { return current && stream == (void*)1; }
void check_foreign_work() {
    if (foreign().queued > foreign().awaited) fail("our work races with another library's");
}

void wait_for(uint64_t work) {
    if (work > queue().finished && getenv("STAND_IN_NO_WAITS")) fail("the host waits for queued work");
    bool is_for_kernels = queue().finished < queue().last_kernel && queue().finished < work;
    if (is_for_kernels && getenv("STAND_IN_SAYS_WAITS")) fputs("the host waits for kernels\n", stderr);
    queue().finished = max(queue().finished, work);
}

Block* block_of(Context* context, uintptr_t at, size_t len) {
    auto next = blocks.upper_bound(at);
    if (next == blocks.begin()) return nullptr;
    auto& [start, block] = *--next;
    return block.context == context && at + len <= start + block.size ? &block : nullptr;
}

bool is_pinned(const void* at, size_t len) {
    auto next = pinned.upper_bound((const char*)at);
    return next != pinned.begin() && (--next, (const char*)at + len <= next->first + next->second);
}

// Whether the kernel's first statement is the wait for the one before it. If so it is removed, since g++ knows no PTX.
bool take_wait(string& text) {
    const string wait = R"(asm volatile("griddepcontrol.wait;" ::: "memory");)";
    size_t body = text.find('{', text.rfind("KERNEL(")) + 1;
    return text.compare(body, wait.size(), wait) == 0 && (text.erase(body, wait.size()), true);
}

int check_copy(uintptr_t on_device, const void* on_host, size_t len, void* stream) {
    if (is_copy_stream(stream)) {
        Block* block = block_of(current, on_device, len);
        if (block && block->used_by > queue().finished) fail("a copy on another stream races with queued work");
        return block ? OK : INVALID_VALUE;
    }
    if (is_foreign_stream(stream)) {
        if (queue().queued > max(foreign().followed, queue().finished)) fail("another library's work races with ours");
        return foreign().queued++, block_of(current, on_device, len) ? OK : INVALID_VALUE;
    }
    if (!is_our_stream(stream)) return INVALID_HANDLE;
    check_foreign_work();
    // Only this much of pageable memory is sure to join the queue.
    if (len > 64 << 10 && !is_pinned(on_host, len)) wait_for(queue().queued);
    return owns(on_device, len) ? OK : INVALID_VALUE;
}
}  // namespace

bool follows_all_work(const void* stream) { return is_collective_stream(stream) && queue().followed == queue().queued; }
int current_card() { return current - contexts; }

bool owns(uintptr_t at, size_t len) {
    Block* block = block_of(current, at, len);
    if (!block) return false;
    if (block->written_by_peer > queue().awaited) fail("a block is used before the other device has written it");
    return block->used_by = ++queue().queued, true;
}

extern "C" {
int cuModuleLoadData(Kernel** module, const char* text) {
    if (!current) return INVALID_CONTEXT;
    if (getenv("STAND_IN_NO_IMAGES")) return INVALID_IMAGE;
    record_text(text);
    string own = text;
    bool waits_first = take_wait(own) && !getenv("STAND_IN_HASTY_KERNELS");
    *module = new Kernel{is_dry ? nullptr : compile_for_host(own.c_str()), current, 48 << 10, waits_first};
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

// The only attribute is programmatic dependent launch, which lets a kernel start before the one before it has ended.
int cuLaunchKernelEx(const LaunchConfig* config, Kernel* kernel, void** arguments, void**) {
    auto [groups, gy, gz, threads, ty, tz, shared, stream, attributes, count] = *config;
    if (count > 1 || (count && (attributes->id != 6 || attributes->value != 1 || architecture() < 90))) return INVALID_VALUE;
    if (count && !kernel->waits_first) return NOT_PERMITTED;
    ALONE;
    if (kernel->context != current) return INVALID_CONTEXT;
    if (!is_our_stream(stream)) return INVALID_HANDLE;
    if (groups == 0 || groups >> 31 || threads == 0 || threads > 1024 || gy * gz * ty * tz != 1) return INVALID_VALUE;
    if (shared > kernel->most_shared) return INVALID_VALUE;
    check_foreign_work();
    queue().last_kernel = ++queue().queued;
    if (!is_dry) execute(kernel->program, groups, threads, shared, arguments);
    return OK;
}

int cuMemAlloc_v2(uintptr_t* block, size_t size) {
    ALONE;
    if (!current) return INVALID_CONTEXT;
    if (size == 0) return INVALID_VALUE;
    if (size > memory() - current->used) return OUT_OF_MEMORY;
    *block = map_block(size) | MARK;
    blocks[*block] = {size, current, 0, 0};
    current->used += size;
    return OK;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    ALONE;
    return current ? (*free = memory() - current->used, *total = memory(), OK) : INVALID_CONTEXT;
}

int cuMemFree_v2(uintptr_t block) {
    ALONE;
    if (!block_of(current, block, 1)) abort();
    size_t size = blocks.at(block).size;
    if (!is_dry) munmap(on_host(block / PAGE * PAGE), whole_pages(size) + PAGE);
    current->used -= size;
    blocks.erase(block);
    return OK;
}

int cuMemcpyHtoDAsync_v2(uintptr_t to, const void* from, size_t len, void* stream) {
    ALONE;
    if (int status = check_copy(to, from, len, stream)) return status;
    if (!is_dry) memcpy(on_host(to), from, len);
    return OK;
}

int cuMemcpyDtoHAsync_v2(void* to, uintptr_t from, size_t len, void* stream) {
    ALONE;
    if (int status = check_copy(from, to, len, stream)) return status;
    is_dry ? memset(to, 0, len) : memcpy(to, on_host(from), len);
    return OK;
}

int cuMemcpyPeerAsync(uintptr_t to, Context* peer, uintptr_t from, Context* own, size_t len, void* stream) {
    ALONE;
    Block* target = block_of(peer, to, len);
    if (own != current || peer == own || !is_our_stream(stream) || !target || !owns(from, len)) return INVALID_VALUE;
    if (target->used_by > max(queue().awaited, queues[peer - contexts].finished)) fail("a copy to the other device races with its work");
    target->written_by_peer = queue().queued;
    if (!is_dry) memcpy(on_host(to), on_host(from), len);
    return OK;
}

int cuCtxEnablePeerAccess(Context* peer, unsigned) { return current && peer != current ? OK : INVALID_CONTEXT; }

int cuMemHostAlloc(char** block, size_t size, unsigned) {
    ALONE;
    if (getenv("STAND_IN_NO_PINNING")) return OUT_OF_MEMORY;
    return pinned[*block = new char[size]] = size, OK;
}

// The first is for kernels, and the second for copies.
int cuStreamCreate(void** stream, unsigned) {
    ALONE;
    if (!current) return INVALID_CONTEXT;
    if (!current->stream || queue().has_copy_stream) return queue().has_copy_stream = false, *stream = current->stream = &current->stream, OK;
    return queue().has_copy_stream = true, *stream = &queue().has_copy_stream, OK;
}

int cuStreamCreateWithPriority(void** stream, unsigned, int) { return current ? (*stream = &queue().followed, OK) : INVALID_CONTEXT; }

int cuStreamSynchronize(void* stream) {
    ALONE;
    if (is_collective_stream(stream)) return finish_collectives(collectives_started()), OK;
    if (is_our_stream(stream)) return wait_for(queue().queued), OK;
    return is_copy_stream(stream) ? OK : INVALID_HANDLE;
}

int cuStreamQuery(void* stream) {
    ALONE;
    return !is_our_stream(stream) ? INVALID_HANDLE : queue().finished < queue().queued ? NOT_READY : OK;
}

// Kernels and collectives wait for each other, as do we and another library, and kernels wait for the other device.
int cuStreamWaitEvent(void* stream, Event* event, unsigned) {
    ALONE;
    if (is_our_stream(stream) && event->is_foreign && event->context == current) return foreign().awaited = event->after, OK;
    if (is_foreign_stream(stream) && event->is_recorded && event->context == current) return foreign().followed = event->after, OK;
    if (is_collective_stream(stream) && event->is_recorded && event->context == current) return queue().followed = event->after, OK;
    if (is_our_stream(stream) && event->collectives) return finish_collectives(event->collectives - 1), OK;
    if (!is_our_stream(stream) || !event->is_recorded || event->context == current) return INVALID_HANDLE;
    return queue().awaited = max(queue().awaited, event->after), queue().queued++, OK;
}

// The host's clock is the device's.
int cuEventCreate(Event** event, unsigned) { return current ? (*event = new Event{current, false, {}, 0, 0, 0, false}, OK) : INVALID_CONTEXT; }
int cuEventDestroy_v2(Event* event) { return delete event, OK; }

int cuEventSynchronize(Event* event) {
    ALONE;
    return event->context == current ? (wait_for(event->after), OK) : INVALID_HANDLE;
}

int cuEventQuery(Event* event) {
    ALONE;
    if (event->context != current) return INVALID_HANDLE;
    if (++queue().queries >= event->due) queue().finished = max(queue().finished, event->after);
    return event->after > queue().finished ? NOT_READY : OK;
}

int cuEventRecord(Event* event, void* stream) {
    ALONE;
    if (event->context == current && is_collective_stream(stream)) return event->collectives = collectives_started() + 1, OK;
    if (event->context == current && is_foreign_stream(stream)) return *event = {current, true, {}, foreign().queued, 0, 0, true}, OK;
    if (event->context != current || !(is_our_stream(stream) || is_copy_stream(stream))) return INVALID_HANDLE;
    *event = {current, true, chrono::steady_clock::now(), is_our_stream(stream) ? queue().queued : 0, queue().queries + 6, 0, false};
    return OK;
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
int cuDriverGetVersion(int* version) { return *version = setting("STAND_IN_DRIVER", 13000), OK; }
int cuGetErrorName(int status, const char** name) { return *name = "CUDA_ERROR_OUT_OF_MEMORY", status == OUT_OF_MEMORY ? OK : INVALID_VALUE; }
int cuInit(unsigned) { return OK; }
int cuDeviceGetCount(int* count) { return *count = getenv("STAND_IN_EMPTY") ? 0 : 2, OK; }
int cuDeviceGet(int* device, int index) { return *device = index, index < 2 ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "stand-in"), OK; }

int cuDevicePrimaryCtxRetain(Context** context, int device) {
    if (setting("STAND_IN_BUSY", 0) >> device & 1) fail("a device is opened that should have been left alone");
    return *context = &contexts[device], OK;
}

int cuCtxGetCurrent(Context** context) { return *context = current, OK; }
int cuCtxSetCurrent(Context* context) { return current = context, OK; }
}
