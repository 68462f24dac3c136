// The real cuDNN, which plans for an H100 with no card at hand. Each function is the `cudnnBackend` one of its name.
#pragma once
#include <cstdint>

// The kinds of descriptors and the types of attributes, as `cudnn_graph.h` numbers them.
enum { CONVOLUTION = 1, ENGINE, CONFIG, HEURISTIC, PLAN, FORWARD = 10, WEIGHT_GRADIENT, INPUT_GRADIENT, GRAPH = 15, VARIANT_PACK, TENSOR, CARD = 38 };
enum {
    TYPE_HANDLE, TYPE_DATA, TYPE_BOOLEAN, TYPE_INTEGER, TYPE_FLOAT, TYPE_POINTER = 6, TYPE_CONVOLUTION_MODE, TYPE_HEURISTIC_MODE,
    TYPE_NOTE = 11, TYPE_DESCRIPTOR = 15, TYPE_CHAR = 24
};

// Null unless STAND_IN_CUDNN is set.
void* real_create(int kind);
void real_destroy(void* descriptor);
int real_set(void* descriptor, int name, int type, int64_t len, const void* values);
int real_get(void* descriptor, int name, int type, int64_t room, int64_t* len, void* to);
int real_finalize(void* descriptor, int kind);
