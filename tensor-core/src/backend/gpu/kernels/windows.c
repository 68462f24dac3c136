// Windows that slide over planes of `height` by `width`, to `rows` by `columns` positions. All arrays are contiguous.

#define WINDOWS ix count, ix height, ix width, ix rows, ix columns, ix kernel_y, ix kernel_x, ix stride_y, \
    ix stride_x, ix padding_y, ix padding_x, ix dilation_y, ix dilation_x
// Where step `k` of window `w` lies along an axis. In the padding before, it wraps to a huge number.
#define PLACE(axis, w, k) ((w) * stride_##axis + (k) * dilation_##axis - padding_##axis)
// Runs over the steps of the window at `job` that lie in the plane, with `y` and `x` their place.
#define EACH_STEP \
    for (ix ky = 0, y; y = PLACE(y, job / columns % rows, ky), ky < kernel_y; ky++) \
        for (ix kx = 0, x; x = PLACE(x, job % columns, kx), kx < kernel_x && y < height; kx++) \
            if (x < width)
// Runs in order over the windows `w` along an axis that may cover the place `at`, with `k` the step that would.
#define SPAN(axis) ((kernel_##axis - 1) * dilation_##axis + 1)
#define COVERING(axis, w, k, at, windows) \
    for (ix from = (at) + padding_##axis, w = from < SPAN(axis) ? 0 : (from - SPAN(axis)) / stride_##axis + 1, k; \
         k = (from - w * stride_##axis) / dilation_##axis, w < (windows) && w * stride_##axis <= from; w++) \
        if (PLACE(axis, w, k) == (at))
#define EACH_WINDOW COVERING(y, row, ky, job / width % height, rows) COVERING(x, column, kx, job % width, columns)
#define WINDOW ((job / width / height * rows + row) * columns + column)
#define PIXEL ((job / columns / rows * height + y) * width + x)

// How many steps of a window lie before `end` of the padded plane.
#define BEFORE(axis, w, end) \
    LEAST(((end) - LEAST(end, (w) * stride_##axis) + dilation_##axis - 1) / dilation_##axis, kernel_##axis)
#define COUNTED(axis, w, size) (count_padding ? BEFORE(axis, w, size + 2 * padding_##axis) \
    : BEFORE(axis, w, size + padding_##axis) - BEFORE(axis, w, padding_##axis))
#define DIVISOR(row, column) ($T)(COUNTED(y, row, height) * COUNTED(x, column, width))

//# unfold
// To [channels, steps, samples, len], for `len` positions from `first`. A thread takes one window.
KERNEL(GLOBAL $T* out, IN($T, image), WINDOWS, ix channels, ix samples, ix first, ix len) {
    EACH(job, count) {
        ix at = first + job % len, sample = job / len % samples, channel = job / len / samples;
        ix plane = (sample * channels + channel) * height, to = (channel * kernel_y * kernel_x * samples + sample) * len + job % len;
        for (ix ky = 0; ky < kernel_y; ky++) {
            for (ix kx = 0; kx < kernel_x; kx += 4) {
                $T values[4];
                TIMES(u, 4) {
                    ix y = PLACE(y, at / columns, ky), x = PLACE(x, at % columns, kx + u);
                    values[u] = kx + u < kernel_x && y < height && x < width ? AT(image, (plane + y) * width + x) : 0;
                }
                TIMES(u, 4) if (kx + u < kernel_x) out[to] = values[u], to += samples * len;
            }
        }
    }
}

//# refold
// The transpose of `unfold`, to the planes from `start`. It adds to what earlier positions gave.
KERNEL(GLOBAL $T* out, IN($T, parts), WINDOWS, ix channels, ix samples, ix first, ix len, ix start) {
    EACH(job, count) {
        ix sample = job / width / height / channels, channel = job / width / height % channels;
        $T sum = first > 0 ? out[start + job] : 0;
        EACH_WINDOW {
            ix at = row * columns + column - first;
            if (at < len) sum += AT(parts, (((channel * kernel_y + ky) * kernel_x + kx) * samples + sample) * len + at);
        }
        out[start + job] = sum;
    }
}

//# depthwise
// Each channel has one filter of its own. Padding is multiplied too, since a weight may not be finite.
KERNEL(GLOBAL $T* out, IN($T, image), IN($T, weight), IN($T, bias), WINDOWS, ix channels, ix biased) {
    EACH(job, count) {
        ix channel = job / columns / rows % channels, step = channel * kernel_y * kernel_x;
        $T sum = 0;
        for (ix ky = 0; ky < kernel_y; ky++) {
            for (ix kx = 0; kx < kernel_x; kx++) {
                ix y = PLACE(y, job / columns % rows, ky), x = PLACE(x, job % columns, kx);
                sum = mul_add_$T(y < height && x < width ? AT(image, PIXEL) : 0, AT(weight, step++), sum);
            }
        }
        out[job] = biased ? sum + AT(bias, channel) : sum;
    }
}

//# depthwise_inputs
KERNEL(GLOBAL $T* out, IN($T, grad), IN($T, weight), WINDOWS, ix channels) {
    EACH(job, count) {
        ix channel = job / width / height % channels;
        $T sum = 0;
        EACH_WINDOW sum = mul_add_$T(AT(grad, WINDOW), AT(weight, (channel * kernel_y + ky) * kernel_x + kx), sum);
        out[job] = sum;
    }
}

//# depthwise_weights
// To [planes, steps, lanes]: a thread sums every so many of a plane's positions.
KERNEL(GLOBAL $T* out, IN($T, image), IN($T, grad), WINDOWS, ix lanes) {
    EACH(job, count) {
        ix step = job / lanes, plane = step / kernel_x / kernel_y, ky = step / kernel_x % kernel_y, kx = step % kernel_x;
        $T sum = 0;
        for (ix at = job % lanes; at < rows * columns; at += lanes) {
            ix y = PLACE(y, at / columns, ky), x = PLACE(x, at % columns, kx);
            $T value = y < height && x < width ? AT(image, (plane * height + y) * width + x) : 0;
            sum = mul_add_$T(value, AT(grad, plane * rows * columns + at), sum);
        }
        out[job] = sum;
    }
}

//# max_pool
KERNEL(GLOBAL $T* out, GLOBAL u32* places, IN($T, image), WINDOWS) {
    EACH(job, count) {
        $T best = -infinity_$T();
        u32 place = ~0u;
        EACH_STEP {
            $T value = AT(image, PIXEL);
            if (value > best || value != value || place == ~0u) {
                best = value;
                place = (u32)(y * width + x);
            }
        }
        out[job] = best;
        places[job] = place;
    }
}

//# to_maxima
KERNEL(GLOBAL $T* out, IN($T, values), IN(u32, places), WINDOWS) {
    EACH(job, count) {
        $T sum = 0;
        EACH_WINDOW {
            if (AT(places, WINDOW) == job % (height * width)) sum += AT(values, WINDOW);
        }
        out[job] = sum;
    }
}

//# average_pool
KERNEL(GLOBAL $T* out, IN($T, image), WINDOWS, ix count_padding) {
    EACH(job, count) {
        $W sum = 0;
        EACH_STEP sum += AT(image, PIXEL);
        $T divisor = DIVISOR(job / columns % rows, job % columns);
        $W mean = sum / divisor;
        // The sum may have overflowed where the mean does not.
        if (mean - mean != 0) {
            $W half_mean = 0, largest = 0;
            EACH_STEP {
                $W value = AT(image, PIXEL);
                half_mean += value / (2 * ($W)divisor);
                largest = value > largest ? value : -value > largest ? -value : largest;
            }
            if (divisor > 0) mean = 2 * half_mean > largest ? largest : -2 * half_mean > largest ? -largest : 2 * half_mean;
        }
        out[job] = ($T)mean;
    }
}

//# spread
KERNEL(GLOBAL $T* out, IN($T, values), WINDOWS, ix count_padding) {
    EACH(job, count) {
        $T sum = 0;
        EACH_WINDOW sum += AT(values, WINDOW) / DIVISOR(row, column);
        out[job] = sum;
    }
}
