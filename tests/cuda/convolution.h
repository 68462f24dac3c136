// A convolution as cuDNN's descriptors state it. `convolution.cpp` computes it.
#pragma once
#include <cstdint>

// An image has a depth of 1. The strides count elements.
struct Operand {
    int64_t id, shape[5], strides[5];
    char* start;
};

struct Convolution {
    enum { INPUT, WEIGHT, OUTPUT };
    Operand operands[3];
    // The operand that is written, as `alpha * sums + beta * itself`.
    int result;
    double alpha, beta;
    int type;
    int64_t stride[3], padding[3], dilation[3];
};

void convolve(const Convolution&);
