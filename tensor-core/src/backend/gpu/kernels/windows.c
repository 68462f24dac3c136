// Windows that slide over planes of `height` by `width`, to `rows` by `columns` positions. All arrays are contiguous.

#define WINDOWS u64 count, u64 height, u64 width, u64 rows, u64 columns, u64 kernel_y, u64 kernel_x, u64 stride_y, \
    u64 stride_x, u64 padding_y, u64 padding_x, u64 dilation_y, u64 dilation_x
// Where step `k` of window `w` lies along an axis. In the padding before, it wraps to a huge number.
#define PLACE(axis, w, k) ((w) * stride_##axis + (k) * dilation_##axis - padding_##axis)
// Runs over the steps of the window at `job` that lie in the plane, with `y` and `x` their place.
#define EACH_STEP \
    for (u64 ky = 0, y; y = PLACE(y, job / columns % rows, ky), ky < kernel_y; ky++) \
        for (u64 kx = 0, x; x = PLACE(x, job % columns, kx), kx < kernel_x && y < height; kx++) \
            if (x < width)
// Runs in order over the windows `w` along an axis that may cover the place `at`, with `k` the step that would.
#define SPAN(axis) ((kernel_##axis - 1) * dilation_##axis + 1)
#define COVERING(axis, w, k, at, windows) \
    for (u64 from = (at) + padding_##axis, w = from < SPAN(axis) ? 0 : (from - SPAN(axis)) / stride_##axis + 1, k; \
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
// To [planes, steps, len], for `len` positions from `first`.
KERNEL(GLOBAL $T* out, IN($T, image), WINDOWS, u64 first, u64 len) {
    EACH(job, count) {
        u64 at = first + job % len, step = job / len, plane = step / kernel_x / kernel_y;
        u64 y = PLACE(y, at / columns, step / kernel_x % kernel_y), x = PLACE(x, at % columns, step % kernel_x);
        out[job] = y < height && x < width ? AT(image, (plane * height + y) * width + x) : 0;
    }
}

//# refold
// The transpose of `unfold`, added to the planes from `start`.
KERNEL(GLOBAL $T* out, IN($T, parts), WINDOWS, u64 first, u64 len, u64 start) {
    EACH(job, count) {
        $T sum = out[start + job];
        EACH_WINDOW {
            u64 at = row * columns + column - first;
            if (at < len) sum += AT(parts, ((job / width / height * kernel_y + ky) * kernel_x + kx) * len + at);
        }
        out[start + job] = sum;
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

//# from_maxima
KERNEL(GLOBAL $T* out, IN($T, image), IN(u32, places), WINDOWS) {
    EACH(job, count) {
        u64 place = AT(places, job);
        out[job] = place < height * width ? AT(image, job / columns / rows * height * width + place) : 0;
    }
}

//# average_pool
KERNEL(GLOBAL $T* out, IN($T, image), WINDOWS, u64 count_padding) {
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
KERNEL(GLOBAL $T* out, IN($T, values), WINDOWS, u64 count_padding) {
    EACH(job, count) {
        $T sum = 0;
        EACH_WINDOW sum += AT(values, WINDOW) / DIVISOR(row, column);
        out[job] = sum;
    }
}
