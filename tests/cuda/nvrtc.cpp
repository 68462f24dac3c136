// NVRTC. The real one compiles each kernel, and the "binary" that comes back is the text, for `executor.cpp`.
// In a dry run, a copy of this library in a file such as `libnvrtc.so.12.4` has that version.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

#include "stand_in.h"

namespace {
struct Source { std::string text; void* real; };

template <class... Arguments> int real(const char* name, Arguments... arguments) {
    static void* library = dlopen(getenv("NVRTC"), RTLD_NOW);
    if (!library) fprintf(stderr, "the stand-in can't load NVRTC: %s\n", dlerror()), abort();
    return ((int (*)(Arguments...))dlsym(library, name))(arguments...);
}

std::pair<int, int> dry_version() {
    Dl_info self;
    dladdr((void*)dry_version, &self);
    char* path = realpath(self.dli_fname, nullptr);
    int major = 13, minor = 0;
    sscanf(strrchr(path, '/'), "/libnvrtc.so.%d.%d", &major, &minor);
    return free(path), std::pair{major, minor};
}

std::vector<int> dry_architectures() {
    if (dry_version().first < 13) return {50, 52, 60, 61, 70, 75, 80, 86, 89, 90};
    return {75, 80, 86, 89, 90, 100, 120};
}

bool is_refused(const Source* source) {
    const char* name = getenv("STAND_IN_BAD_KERNEL");
    return name && source->text.find(std::string("#define NAME kernel_") + name + "\n") != std::string::npos;
}

// Holds the first compilations back until enough of them run at once.
void meet_others() {
    static std::atomic<int> started;
    const char* wanted = getenv("STAND_IN_SIDE_BY_SIDE");
    started++;
    for (int naps = 0; wanted && started < atoi(wanted); naps++, usleep(1000)) {
        if (naps == 60000) fputs("the stand-in found that kernels are compiled one after another\n", stderr), abort();
    }
}
}  // namespace

extern "C" {
int nvrtcVersion(int* major, int* minor) {
    return is_dry ? (*major = dry_version().first, *minor = dry_version().second, OK) : real(__func__, major, minor);
}

int nvrtcGetNumSupportedArchs(int* count) { return is_dry ? (*count = dry_architectures().size(), OK) : real(__func__, count); }

int nvrtcGetSupportedArchs(int* all) {
    auto known = dry_architectures();
    return is_dry ? (std::copy(known.begin(), known.end(), all), OK) : real(__func__, all);
}

int nvrtcCreateProgram(Source** source, const char* text, const char* name, int count, char** headers, char** names) {
    *source = new Source{text, nullptr};
    return is_dry ? OK : real(__func__, &(*source)->real, text, name, count, headers, names);
}

int nvrtcDestroyProgram(Source** source) {
    int outcome = is_dry ? OK : real(__func__, &(*source)->real);
    delete *source;
    return outcome;
}

int nvrtcCompileProgram(Source* source, int count, char** options) {
    if (is_refused(source)) return INVALID_VALUE;
    if (source->text.find("#define NAME kernel_") != std::string::npos) meet_others();
    return is_dry ? OK : real(__func__, source->real, count, options);
}

int nvrtcGetProgramLogSize(Source* source, size_t* size) { return is_dry ? (*size = 1, OK) : real(__func__, source->real, size); }
int nvrtcGetProgramLog(Source* source, char* log) { return is_dry ? (*log = 0, OK) : real(__func__, source->real, log); }

int nvrtcGetCUBINSize(Source* source, size_t* size) {
    // The real machine code has to exist.
    if (!is_dry && (real(__func__, source->real, size) || *size == 0)) return INVALID_VALUE;
    return *size = source->text.size() + 1, OK;
}

int nvrtcGetPTXSize(Source* source, size_t* size) {
    if (!is_dry && (real(__func__, source->real, size) || *size <= 1)) return INVALID_VALUE;
    return *size = source->text.size() + 1, OK;
}

int nvrtcGetPTX(Source* source, char* text) { return strcpy(text, source->text.c_str()), OK; }
int nvrtcGetCUBIN(Source* source, char* binary) { return strcpy(binary, source->text.c_str()), OK; }
}
