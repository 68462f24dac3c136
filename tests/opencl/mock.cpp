// Stands before the real OpenCL library, and makes its device seem another one. `tests/devices/mock_opencl.rs` builds it.
//
//   MOCK_TYPE=8             the device's type: 4 is a GPU, and 8 an accelerator
//   MOCK_FLUSHES=1          it has no subnormal f32
//   MOCK_SMALL_GROUPS=some  a kernel's groups have 128 threads at most, unless it states their size
//   MOCK_SMALL_GROUPS=all   even then
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>

#define REAL(name) ((decltype(&name))dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), #name))

extern "C" {
int clGetDeviceInfo(void* device, unsigned name, size_t room, uint64_t* value, size_t* size) {
    int status = REAL(clGetDeviceInfo)(device, name, room, value, size);
    if (value && name == 0x1000 && getenv("MOCK_TYPE")) *value = atoi(getenv("MOCK_TYPE"));
    if (value && name == 0x101b && getenv("MOCK_FLUSHES")) *value &= ~1;
    return status;
}

int clGetKernelWorkGroupInfo(void* kernel, void* device, unsigned name, size_t room, size_t* value, size_t* size) {
    int status = REAL(clGetKernelWorkGroupInfo)(kernel, device, name, room, value, size);
    if (!value || name != 0x11b0 || !getenv("MOCK_SMALL_GROUPS")) return status;
    size_t stated[3];
    REAL(clGetKernelWorkGroupInfo)(kernel, device, 0x11b1, sizeof stated, stated, nullptr);
    if (stated[0] == 0 || getenv("MOCK_SMALL_GROUPS") == std::string("all")) *value = 128;
    return status;
}

int clEnqueueNDRangeKernel(void* queue, void* kernel, unsigned rank, size_t* offset, size_t* global, size_t* local,
                           unsigned count, void* waits, void* event) {
    size_t most;
    clGetKernelWorkGroupInfo(kernel, nullptr, 0x11b0, sizeof most, &most, nullptr);
    const int INVALID_WORK_GROUP_SIZE = -54;
    if (*local > most) return INVALID_WORK_GROUP_SIZE;
    return REAL(clEnqueueNDRangeKernel)(queue, kernel, rank, offset, global, local, count, waits, event);
}
}
