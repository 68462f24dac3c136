// Passes descriptors on to the real cuDNN, with a card's properties in the place of a handle. It then accepts or refuses
// each graph as on that card, picks the card's engines, and compiles those that need it.
//
// STAND_IN_CUDNN lists what to load, with colons between: the card's properties, then the libraries that cuDNN would ask for
// by name, which would otherwise be the stand-in's, and cuDNN last.
#include "real_cudnn.h"

#include <dlfcn.h>

#include <fstream>
#include <sstream>

#include "stand_in.h"

using namespace std;

namespace {
void *library, *card;

template <class... A> int call(const char* name, A... arguments) { return ((int (*)(A...))dlsym(library, name))(arguments...); }

[[noreturn]] void fail(const char* reason) {
    fprintf(stderr, "the real cuDNN: %s\n", reason);
    abort();
}

// Only an engine may refuse. A descriptor that cuDNN finds wrong is our mistake.
int checked(int status, bool may_refuse = false) {
    if (status == 0 || may_refuse) return status;
    char reason[512];
    call("cudnnGetLastErrorString", reason, sizeof reason);
    fail(reason);
}

// At once, since a name stays with the first file that is found by it, and NVRTC asks for the driver's.
__attribute__((constructor)) void start() {
    const char* files = getenv("STAND_IN_CUDNN");
    if (!files) return;
    istringstream list(files);
    string path, properties;
    getline(list, path, ':');
    getline(ifstream(path), properties);
    while (getline(list, path, ':')) {
        if (!(library = dlopen(path.c_str(), RTLD_NOW))) fail(dlerror());
    }
    card = real_create(CARD);
    real_set(card, 2702, TYPE_CHAR, properties.size(), properties.data());
    real_finalize(card, CARD);
}
}  // namespace

void* real_create(int kind) {
    if (!library) return nullptr;
    void* descriptor;
    return checked(call("cudnnBackendCreateDescriptor", kind, &descriptor)), descriptor;
}

void real_destroy(void* descriptor) { checked(call("cudnnBackendDestroyDescriptor", descriptor)); }

int real_set(void* descriptor, int name, int type, int64_t len, const void* values) {
    return type == TYPE_HANDLE ? 0 : checked(call("cudnnBackendSetAttribute", descriptor, name, type, len, values));
}

int real_get(void* descriptor, int name, int type, int64_t room, int64_t* len, void* to) {
    return checked(call("cudnnBackendGetAttribute", descriptor, name, type, room, len, to));
}

int real_finalize(void* descriptor, int kind) {
    if (kind == HEURISTIC || kind == PLAN) real_set(descriptor, kind == PLAN ? 407 : 204, TYPE_DESCRIPTOR, 1, &card);
    return checked(call("cudnnBackendFinalize", descriptor), kind == PLAN);
}
