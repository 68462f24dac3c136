// The three passes of a convolution, with sums in f64 that are rounded once. The operands are channels last.
#pragma GCC optimize("O3")
#include "convolution.h"

#include <algorithm>
#include <vector>

#include "stand_in.h"

using namespace std;

namespace {
void add_scaled(double* __restrict to, const double* __restrict from, double factor, int64_t len) {
    for (int64_t i = 0; i < len; i++) to[i] += factor * from[i];
}

int64_t positions(const Operand& x) { return x.shape[2] * x.shape[3] * x.shape[4]; }

struct Job : Convolution {
    const Operand &input = operands[INPUT], &weight = operands[WEIGHT], &output = operands[OUTPUT];
    const int64_t channels = input.shape[1], filters = weight.shape[0], steps = positions(weight), size = size_of(type);
    // Of one group.
    const int64_t own_channels = weight.shape[1], own_filters = filters / (channels / own_channels);

    // The position of the input that a step of a window meets, or -1 in the padding.
    int64_t position(int64_t window, int64_t step) const {
        int64_t at = 0;
        for (int64_t axis = 2, apart = 1; axis >= 0; apart *= input.shape[2 + axis--]) {
            int64_t windows = output.shape[2 + axis], kernel = weight.shape[2 + axis];
            int64_t place = window % windows * stride[axis] + step % kernel * dilation[axis] - padding[axis];
            if (place < 0 || place >= input.shape[2 + axis]) return -1;
            at += place * apart, window /= windows, step /= kernel;
        }
        return at;
    }

    char* element(const Operand& x, int64_t first, int64_t at, int64_t channel) const {
        return x.start + (first * x.strides[0] + at * x.strides[4] + channel * x.strides[1]) * size;
    }

    // The channels of one position. Those of the padding are zeros, which are multiplied like any other value.
    void read(const Operand& x, int64_t first, int64_t at, double* to) const {
        for (int64_t c = 0; c < x.shape[1]; c++) to[c] = at < 0 ? 0 : load(type, element(x, first, at, c));
    }

    void write(char* to, double sum) const { store(type, to, alpha * sum + (beta == 0 ? 0 : beta * load(type, to))); }

    // Visits the weight as [steps, a group's channels, filters].
    template <class F> void each_weight(F visit) const {
        for (int64_t i = 0; i < steps * own_channels * filters; i++) {
            visit(i, element(weight, i % filters, i / filters / own_channels, i / filters % own_channels));
        }
    }

    // Visits each channel with the first filter of its group, and the place of that filter's weight in `each_weight`.
    template <class F> void each_channel(int64_t step, F visit) const {
        for (int64_t c = 0, first = 0; first < filters; first += own_filters) {
            for (int64_t own = 0; own < own_channels; own++) visit(c++, first, (step * own_channels + own) * filters + first);
        }
    }

    void run() const {
        vector<double> weights(steps * own_channels * filters), x(channels), y(filters);
        vector<double> sample_sums(result == INPUT ? positions(input) * channels : 0);
        if (result != WEIGHT) each_weight([&](int64_t i, char* at) { weights[i] = load(type, at); });
        for (int64_t sample = 0; sample < input.shape[0]; sample++) {
            for (int64_t window = 0; window < positions(output); window++) {
                read(output, sample, result == OUTPUT ? -1 : window, y.data());
                for (int64_t step = 0; step < steps; step++) {
                    int64_t at = position(window, step);
                    if (result != INPUT) read(input, sample, at, x.data());
                    each_channel(step, [&](int64_t c, int64_t first, int64_t w) {
                        if (result == OUTPUT) return add_scaled(&y[first], &weights[w], x[c], own_filters);
                        if (result == WEIGHT) return add_scaled(&weights[w], &y[first], x[c], own_filters);
                        if (at < 0) return;
                        double sum = 0;
                        for (int64_t k = 0; k < own_filters; k++) sum += weights[w + k] * y[first + k];
                        sample_sums[at * channels + c] += sum;
                    });
                }
                for (int64_t k = 0; k < filters && result == OUTPUT; k++) write(element(output, sample, window, k), y[k]);
            }
            for (size_t i = 0; i < sample_sums.size(); i++) write(element(input, sample, i / channels, i % channels), sample_sums[i]);
            fill(sample_sums.begin(), sample_sums.end(), 0);
        }
        if (result == WEIGHT) each_weight([&](int64_t i, char* at) { write(at, weights[i]); });
    }
};
}  // namespace

void convolve(const Convolution& convolution) { Job{convolution}.run(); }
