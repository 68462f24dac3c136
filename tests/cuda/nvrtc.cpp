// NVRTC. The real one compiles each kernel, and the "binary" that comes back is the text, for `executor.cpp`.
#include <dlfcn.h>

#include <string>

#include "stand_in.h"

namespace {
struct Source { std::string text; void* real; };

template <class... Arguments> int real(const char* name, Arguments... arguments) {
    static void* library = dlopen(getenv("NVRTC"), RTLD_NOW);
    if (!library) fprintf(stderr, "the stand-in can't load NVRTC: %s\n", dlerror()), abort();
    return ((int (*)(Arguments...))dlsym(library, name))(arguments...);
}
}  // namespace

extern "C" {
int nvrtcVersion(int* major, int* minor) { return is_dry ? (*major = 13, *minor = 0, OK) : real(__func__, major, minor); }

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
    return is_dry ? OK : real(__func__, source->real, count, options);
}

int nvrtcGetProgramLogSize(Source* source, size_t* size) { return is_dry ? (*size = 1, OK) : real(__func__, source->real, size); }
int nvrtcGetProgramLog(Source* source, char* log) { return is_dry ? (*log = 0, OK) : real(__func__, source->real, log); }

int nvrtcGetCUBINSize(Source* source, size_t* size) {
    // The real machine code has to exist.
    if (!is_dry && (real(__func__, source->real, size) || *size == 0)) return INVALID_VALUE;
    return *size = source->text.size() + 1, OK;
}

int nvrtcGetCUBIN(Source* source, char* binary) { return strcpy(binary, source->text.c_str()), OK; }
}
