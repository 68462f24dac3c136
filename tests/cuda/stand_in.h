// What the files of the stand-in share. Together they stand in for the CUDA driver and NVIDIA's libraries, with two
// devices. `scripts/stand_in.sh` builds them, and lists their settings.
#pragma once
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

// The driver's results.
enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT, INVALID_HANDLE = 400, NOT_READY = 600 };

// In a dry run all arguments are checked, but nothing is compiled or executed, and addresses have no memory behind them.
inline const bool is_dry = getenv("STAND_IN_DRY");

inline std::recursive_mutex one_at_a_time;
#define ALONE std::lock_guard<std::recursive_mutex> alone(one_at_a_time)

struct Context {
    size_t used;
    // The stream that the library has made for kernels.
    void* stream;
};
inline thread_local Context* current;

// Work on any other stream, such as the default one, would race with the library's own.
inline bool is_our_stream(const void* stream) { return current && stream && stream == current->stream; }

// Whether these bytes lie within one live block of the current context. It also notes that queued work uses the block.
bool owns(uintptr_t at, size_t len);

// For `nccl.cpp`: whether this is the stream for collectives, and has waited for all that is queued.
bool follows_all_work(const void* stream);
int current_card();
// From it: a collective has no result until it is among those that are finished.
uint64_t collectives_started();
void finish_collectives(uint64_t count);

// A device's address has this bit set, so the host faults if it reads there.
constexpr uintptr_t MARK = uintptr_t(1) << 62;
inline char* on_host(uintptr_t at) { return (char*)(at & ~MARK); }

// The float types, as `cudaDataType` numbers them.
enum { F32, F64, F16, BF16 = 14 };
inline size_t size_of(int type) { return type == F32 ? 4 : type == F64 ? 8 : 2; }

inline double load(int type, const char* at) {
    if (type == BF16) return __builtin_bit_cast(float, uint32_t(*(uint16_t*)at) << 16);
    return type == F32 ? *(float*)at : type == F64 ? *(double*)at : (double)*(_Float16*)at;
}

inline void store(int type, char* at, double value) {
    uint32_t bits = __builtin_bit_cast(uint32_t, (float)value);
    if (type == F32) *(float*)at = value;
    if (type == F64) *(double*)at = value;
    if (type == F16) *(_Float16*)at = (float)value;
    if (type == BF16) *(uint16_t*)at = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A kernel's text, compiled for the host by `executor.cpp`.
struct Program;
// Null if the text does not compile.
Program* compile_for_host(const char* text);
// Writes a text to the folder STAND_IN_TEXTS, if there is one, for `scripts/check_kernels.py`.
void record_text(const char* text);
bool has_function(const Program*, const char* name);
void execute(const Program*, unsigned groups, unsigned threads, unsigned shared_bytes, void** arguments);

// For `warp.cpp`: the thread that is running, and its group's dynamic shared memory.
unsigned thread_index();
extern "C" char* shared_memory();
size_t shared_size();
