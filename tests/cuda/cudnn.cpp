// cuDNN's graph API, for convolutions. It ends the process at each mistake that the real one lets pass, or answers with
// wrong or slow results. An error code would not do: the library would take it for a refusal, and use its own kernels.
//
// With STAND_IN_CUDNN, the real cuDNN gets each descriptor too, and makes the plans for an H100. See `real_cudnn.cpp`.
#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "convolution.h"
#include "real_cudnn.h"
#include "stand_in.h"

using namespace std;

#define REQUIRE(condition, mistake) ((condition) ? (void)0 : (fprintf(stderr, "cuDNN stand-in: %s\n", mistake), abort()))

namespace {
enum { SUCCESS, NOT_SUPPORTED = 3000, BAD_LAUNCH = 3012 };
enum { TENSOR_CORE, DOWN_CONVERT_INPUTS, REDUCED_PRECISION, FFT, NONDETERMINISTIC, WINOGRAD, DOES_NOT_BUILD = 98, GREEDY };
// A heuristic lists an engine for each of these in turn, with that number as its note. Only the last will do.
constexpr int ENGINES[] = {NONDETERMINISTIC, REDUCED_PRECISION, DOWN_CONVERT_INPUTS, FFT, WINOGRAD, DOES_NOT_BUILD, GREEDY, TENSOR_CORE};
constexpr size_t MOST_PLANS = 2048;

struct Session { Context* context; void* stream; };

struct Descriptor {
    int kind;
    void* real;
    bool is_final = false;
    map<int, pair<int, vector<int64_t>>> attributes = {};
    // An operation's, which is passed on up to its plan.
    Convolution work = {};
    int engine = TENSOR_CORE;
    int64_t workspace = 0;
    // What a plan that has run was made for.
    string key = "";

    const vector<int64_t>& all(int name, int type) const {
        auto found = attributes.find(name);
        REQUIRE(found != attributes.end(), ("attribute " + to_string(name) + " is not set").c_str());
        REQUIRE(found->second.first == type, ("attribute " + to_string(name) + " has the wrong type").c_str());
        return found->second.second;
    }

    int64_t one(int name, int type) const {
        REQUIRE(all(name, type).size() == 1, "an attribute has several values");
        return all(name, type)[0];
    }

    const Descriptor& part(int name, int wanted) const;
};

// Never destroyed, since other threads may still run while the process ends.
auto& live = *new set<const Descriptor*>;
auto& plans = *new set<pair<Context*, string>>;

const Descriptor& Descriptor::part(int name, int wanted) const {
    auto part = (const Descriptor*)one(name, TYPE_DESCRIPTOR);
    REQUIRE(live.count(part) && part->is_final && part->kind == wanted, "a descriptor is dead, unfinished or of the wrong kind");
    return *part;
}

// Whether a variable lists the pass.
bool is_listed(const char* variable, const Convolution& work) {
    const char *list = getenv(variable), *names[] = {"input", "weight", "forward"};
    return list && strstr(list, names[work.result]);
}

int64_t elements(const Operand& x) { return x.shape[0] * x.strides[0]; }

Operand operand_of(const Descriptor& tensor, size_t axes) {
    auto &shape = tensor.all(902, TYPE_INTEGER), &strides = tensor.all(903, TYPE_INTEGER);
    REQUIRE(shape.size() == axes + 2 && strides.size() == axes + 2, "a tensor has the wrong number of axes");
    REQUIRE(*min_element(shape.begin(), shape.end()) > 0, "a tensor is empty");
    REQUIRE(tensor.one(900, TYPE_INTEGER) == 16, "an alignment below 16 bytes gives a plan, and wrong results");
    REQUIRE(!tensor.one(907, TYPE_BOOLEAN) && !tensor.one(908, TYPE_BOOLEAN), "a tensor is not in the device's memory");
    Operand x = {tensor.one(906, TYPE_INTEGER), {shape[0], shape[1], 1, 1, 1}, {}, nullptr};
    copy(shape.begin() + 2, shape.end(), x.shape + 5 - axes);
    int64_t step = 1;
    for (size_t axis : {1, 4, 3, 2, 0}) {
        bool is_given = axis != 2 || axes == 3;
        REQUIRE(!is_given || strides[axis < 2 ? axis : axis + axes - 3] == step,
                "strides must be those of channels last, on an axis of size 1 too, or it takes 2 to 10 times as long");
        x.strides[axis] = step, step *= x.shape[axis];
    }
    REQUIRE(elements(x) <= INT32_MAX, "a tensor of 2^31 elements gets the slowest engine");
    return x;
}

Convolution work_of(const Descriptor& operation) {
    // The attributes that name the convolution, the input, the weight, the output and alpha. Beta follows alpha.
    constexpr int NAMES[3][5] = {{708, 710, 709, 711, 706}, {714, 716, 715, 717, 712}, {702, 704, 703, 705, 700}};
    Convolution work = {};
    work.result = INPUT_GRADIENT - operation.kind;
    auto& names = NAMES[work.result];
    REQUIRE(operation.attributes.count(names[4]) && operation.attributes.count(names[4] + 1),
            "without alpha and beta a plan builds and runs, and is wrong");
    work.alpha = __builtin_bit_cast(float, (uint32_t)operation.one(names[4], TYPE_FLOAT));
    work.beta = __builtin_bit_cast(float, (uint32_t)operation.one(names[4] + 1, TYPE_FLOAT));

    auto& how = operation.part(names[0], CONVOLUTION);
    size_t axes = how.one(106, TYPE_INTEGER);
    REQUIRE(axes == 2 || axes == 3, "a convolution has two axes or three");
    REQUIRE(how.one(100, TYPE_DATA) == 0 && how.one(101, TYPE_CONVOLUTION_MODE) == 1, "it must be a cross-correlation in f32");
    REQUIRE(how.all(104, TYPE_INTEGER) == how.all(105, TYPE_INTEGER), "few engines pad the two ends differently");
    for (auto [name, to, unused] : {tuple{103, work.stride, 1}, {105, work.padding, 0}, {102, work.dilation, 1}}) {
        auto& values = how.all(name, TYPE_INTEGER);
        REQUIRE(values.size() == axes && *max_element(values.begin(), values.end()) <= INT32_MAX, "a setting does not fit");
        to[0] = unused;
        copy(values.begin(), values.end(), to + 3 - axes);
    }
    for (int i = 0; i < 3; i++) {
        auto& tensor = operation.part(names[1 + i], TENSOR);
        int64_t type = tensor.one(901, TYPE_DATA);
        REQUIRE(type == 2 || type == 9, "f32 would be rounded to TF32 by the engines with tensor cores");
        REQUIRE(i == 0 || work.type == (type == 2 ? F16 : BF16), "the dtypes differ");
        work.type = type == 2 ? F16 : BF16;
        work.operands[i] = operand_of(tensor, axes);
    }
    auto &x = work.operands[0].shape, &w = work.operands[1].shape, &y = work.operands[2].shape;
    REQUIRE(x[0] == y[0] && w[0] == y[1] && x[1] % w[1] == 0 && w[0] % (x[1] / w[1]) == 0, "the channels don't go together");
    for (int axis = 0; axis < 3; axis++) {
        int64_t slack = x[2 + axis] + 2 * work.padding[axis] - (w[2 + axis] - 1) * work.dilation[axis] - 1;
        REQUIRE(slack >= 0 && y[2 + axis] == slack / work.stride[axis] + 1, "the output has the wrong size");
    }
    return work;
}

// An H100's engines pad the channels of a copy of the input to a multiple of 8, and otherwise need a few MiB at most.
int64_t workspace_of(const Convolution& work) {
    auto& x = work.operands[Convolution::INPUT];
    return x.shape[1] % 8 ? elements(x) / x.shape[1] * (x.shape[1] / 8 + 1) * 16 : work.result == Convolution::WEIGHT ? 4096 : 0;
}

int finish(Descriptor& d) {
    switch (d.kind) {
        case FORWARD: case WEIGHT_GRADIENT: case INPUT_GRADIENT: d.work = work_of(d); break;
        case GRAPH:
            REQUIRE(((Session*)d.one(800, TYPE_HANDLE))->context == current, "the handle's device is not current");
            d.work = d.part(801, ((Descriptor*)d.one(801, TYPE_DESCRIPTOR))->kind).work;
            break;
        case HEURISTIC: d.work = d.part(201, GRAPH).work; break;
        case PLAN: {
            REQUIRE(((Session*)d.one(400, TYPE_HANDLE))->context == current, "the handle's device is not current");
            auto& config = d.part(401, CONFIG);
            if (config.engine == DOES_NOT_BUILD) return NOT_SUPPORTED;
            REQUIRE(config.engine == TENSOR_CORE || config.engine == GREEDY, "this engine loses digits, or varies between runs");
            d.work = config.work;
            d.workspace = config.engine == GREEDY ? int64_t(1) << 40 : workspace_of(d.work);
            break;
        }
        case TENSOR: case CONVOLUTION: case VARIANT_PACK: break;
        default: REQUIRE(false, "only convolutions are modelled; cuDNN's attention varies, and lets hidden NaNs through");
    }
    return SUCCESS;
}

// The real cuDNN's twins of some descriptors.
vector<void*> twins(const void* descriptors, int64_t len) {
    vector<void*> found;
    for (int64_t i = 0; i < len; i++) found.push_back(((Descriptor* const*)descriptors)[i]->real);
    return found;
}

bool has_cublas_lt() {
    istringstream folders(getenv("LD_LIBRARY_PATH"));
    for (string folder; getline(folders, folder, ':');) {
        if (access((folder + "/libcublasLt.so.13").c_str(), F_OK) == 0) return true;
    }
    return false;
}
}  // namespace

extern "C" {
size_t cudnnGetVersion() { return 91900; }
size_t cudnnGetCudartVersion() { return 13010; }
void cudnnGetLastErrorString(char* message, size_t room) { snprintf(message, room, "the stand-in refuses"); }

int cudnnCreate(void** handle) {
    REQUIRE(has_cublas_lt(), "cuDNN ends the process if cuBLASLt is missing");
    REQUIRE(current, "no device is current");
    return *handle = new Session{current, nullptr}, SUCCESS;
}

int cudnnSetStream(void* handle, void* stream) { return ((Session*)handle)->stream = stream, SUCCESS; }

int cudnnBackendCreateDescriptor(int kind, void** descriptor) {
    ALONE;
    return *descriptor = (void*)*live.insert(new Descriptor{kind, real_create(kind)}).first, SUCCESS;
}

int cudnnBackendDestroyDescriptor(void* descriptor) {
    ALONE;
    auto d = (Descriptor*)descriptor;
    REQUIRE(live.erase(d), "a descriptor is destroyed twice");
    if (!d->key.empty()) plans.erase({((Session*)d->one(400, TYPE_HANDLE))->context, d->key});
    if (d->real) real_destroy(d->real);
    return delete d, SUCCESS;
}

int cudnnBackendSetAttribute(void* descriptor, int name, int type, int64_t len, const void* values) {
    ALONE;
    auto& d = *(Descriptor*)descriptor;
    REQUIRE(live.count(&d) && !d.is_final && len > 0, "an attribute is set too late, or to nothing");
    bool is_wide = type == TYPE_HANDLE || type == TYPE_INTEGER || type == TYPE_POINTER || type == TYPE_DESCRIPTOR;
    size_t size = is_wide ? 8 : type == TYPE_BOOLEAN ? 1 : 4;
    auto& kept = (d.attributes[name] = {type, vector<int64_t>(len)}).second;
    for (int64_t i = 0; i < len; i++) memcpy(&kept[i], (const char*)values + i * size, size);
    if (!d.real) return SUCCESS;
    return real_set(d.real, name, type, len, type == TYPE_DESCRIPTOR ? twins(values, len).data() : values);
}

int cudnnBackendFinalize(void* descriptor) {
    ALONE;
    auto& d = *(Descriptor*)descriptor;
    int status = finish(d);
    if (status == SUCCESS && d.real) status = real_finalize(d.real, d.kind);
    return d.is_final = status == SUCCESS, status;
}

int cudnnBackendGetAttribute(void* descriptor, int name, int type, int64_t room, int64_t* len, void* to) {
    ALONE;
    auto& d = *(Descriptor*)descriptor;
    REQUIRE(live.count(&d) && d.is_final && room > 0, "an attribute is read too early, or into no room");
    auto asks = [&](int kind, int wanted, int of_type) { return d.kind == kind && name == wanted && type == of_type; };
    *len = 1;
    if (asks(HEURISTIC, 202, TYPE_DESCRIPTOR)) {
        bool refuses = is_listed("STAND_IN_NO_ENGINE", d.work);
        // With an odd number of filters, only the fallback has an engine that will do.
        bool is_short = d.one(200, TYPE_HEURISTIC_MODE) == 3 && d.work.operands[Convolution::WEIGHT].shape[0] % 2;
        *len = min<int64_t>(room, size(ENGINES) - (refuses || is_short));
    } else if (asks(ENGINE, 1303, TYPE_NOTE)) {
        *(int*)to = d.engine;
    } else if (asks(PLAN, 402, TYPE_INTEGER)) {
        *(int64_t*)to = d.workspace;
    } else {
        REQUIRE(asks(CONFIG, 300, TYPE_DESCRIPTOR), "this attribute is not modelled");
    }
    if (d.real) {
        int status = real_get(d.real, name, type, room, len, type == TYPE_DESCRIPTOR ? twins(to, room).data() : to);
        if (status != SUCCESS) return status;
        if (d.kind == PLAN) d.workspace = *(int64_t*)to;
    }
    for (int64_t i = 0; type == TYPE_DESCRIPTOR && i < min(*len, room); i++) {
        auto& part = *((Descriptor**)to)[i];
        REQUIRE(live.count(&part) && part.kind == (d.kind == CONFIG ? ENGINE : CONFIG), "a descriptor must be made before it is filled");
        part.is_final = true, part.work = d.work;
        part.engine = d.real || d.kind == CONFIG ? d.engine : ENGINES[i];
    }
    return SUCCESS;
}

int cudnnBackendExecute(void* handle, void* plan_descriptor, void* pack_descriptor) {
    ALONE;
    auto& session = *(Session*)handle;
    auto &plan = *(Descriptor*)plan_descriptor, &pack = *(Descriptor*)pack_descriptor;
    REQUIRE(live.count(&plan) && plan.is_final && live.count(&pack) && pack.is_final, "the plan or its pack is dead or unfinished");
    REQUIRE(session.context == current && is_our_stream(session.stream), "the work would go to another device or stream");
    REQUIRE(plan.one(400, TYPE_HANDLE) == (int64_t)handle, "the plan is of another handle");
    if (is_listed("STAND_IN_NO_LAUNCH", plan.work)) return BAD_LAUNCH;
    if (plan.key.empty()) {
        auto& work = plan.work;
        plan.key = string((char*)work.operands, sizeof work.operands) + string((char*)work.stride, 9 * sizeof(int64_t));
        plan.key += {char(work.result), char(work.type), char(work.beta)};
        REQUIRE(plans.insert({current, plan.key}).second, "a graph was planned twice, which takes up to a second");
        auto is_here = [](auto& known) { return known.first == current; };
        REQUIRE((size_t)count_if(plans.begin(), plans.end(), is_here) <= MOST_PLANS, "the plans grow without a bound");
    }

    Convolution work = plan.work;
    auto &ids = pack.all(1000, TYPE_INTEGER), &pointers = pack.all(1001, TYPE_POINTER);
    REQUIRE(ids.size() == 3 && pointers.size() == 3, "there must be three operands");
    for (auto& operand : work.operands) {
        REQUIRE(count(ids.begin(), ids.end(), operand.id) == 1, "an operand's id is missing");
        uintptr_t at = pointers[find(ids.begin(), ids.end(), operand.id) - ids.begin()];
        REQUIRE(at % 16 == 0, "a start that is no multiple of 16 bytes gives wrong results, with no error");
        REQUIRE(owns(at, elements(operand) * size_of(work.type)), "an operand is not within a live block");
        operand.start = on_host(at);
    }
    uintptr_t workspace = pack.one(1003, TYPE_POINTER);
    REQUIRE(plan.workspace == 0 || (workspace % 16 == 0 && owns(workspace, plan.workspace)), "the workspace is too small");
    if (is_dry) return SUCCESS;
    if (plan.workspace > 0) memset(on_host(workspace), 0xff, plan.workspace);
    return convolve(work), SUCCESS;
}
}
