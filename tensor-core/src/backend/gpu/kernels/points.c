// Resampling along an axis, and distances between points.

//# resample
// `[outer, size, inner]` becomes `[outer, len, inner]`, by contiguous positions and weights of `[outputs, taps]`. The
// transpose finds its taps through their `order` by position. A tap whose weight is zero is not read. A thread takes the
// same place in four planes, which share the taps.
#ifdef VARIANT_transposed
#define TAP(k) (ix)order[k]
#define SOURCE(tap) (u64)((tap) / taps)
#define IS_OWN(k) ((k) < all && (u64)AT(positions, TAP(k)) == j)
#else
#define TAP(k) (k)
#define SOURCE(tap) (u64)AT(positions, tap)
#define IS_OWN(k) ((k) < (j + 1) * taps)
#endif
KERNEL(GLOBAL $T* out, IN3($T, x), IN(i64, positions), IN($T, weights), GLOBAL const i64* order, ix outer, ix size,
       ix len, ix inner, ix taps, ix all) {
    EACH(job, (outer + 3) / 4 * len * inner) {
        ix i = job % inner, j = job / inner % len, o = job / inner / len * 4;
#ifdef VARIANT_transposed
        ix k = 0;
        for (ix end = all; k < end;) {
            ix middle = k + (end - k) / 2;
            if ((u64)AT(positions, TAP(middle)) < j) k = middle + 1;
            else end = middle;
        }
#else
        ix k = j * taps;
#endif
        $T sums[4] = {0, 0, 0, 0};
        for (; IS_OWN(k); k++) {
            $T weight = AT(weights, TAP(k));
            u64 source = SOURCE(TAP(k));
            if (weight == 0 || source >= size) continue;
            TIMES(u, 4) sums[u] += AT3(x, LEAST(o + u, outer - 1), (ix)source, i) * weight;
        }
        TIMES(u, 4) if (o + u < outer) out[((o + u) * len + j) * inner + i] = sums[u];
    }
}

//# distances
// From `[batch, m, d]` and `[batch, n, d]`, with `$J` over the absolute differences. A group takes 32 points of each,
// and 32 coordinates at a time, whose own total joins the whole: that keeps a long sum accurate.
KERNEL(GLOBAL $T* out, IN3($T, a), IN3($T, b), ix batch, ix m, ix n, ix d) {
    SHARED $T rows[32][33], columns[32][33];
    ix down = (m + 31) / 32, across = (n + 31) / 32;
    u32 y = THREAD / 16, x = THREAD % 16;
    for (ix job = GROUP; job < batch * down * across; job += GROUPS) {
        ix left = job % across * 32, top = job / across % down * 32, o = job / across / down;
        $T totals[4] = {0, 0, 0, 0};
        for (ix start = 0; start < d; start += 32) {
            TIMES(u, 4) {
                u32 point = u * 8 + THREAD / 32, k = THREAD % 32;
                rows[point][k] = start + k < d && top + point < m ? AT3(a, o, top + point, start + k) : 0;
                columns[point][k] = start + k < d && left + point < n ? AT3(b, o, left + point, start + k) : 0;
            }
            SYNC();
            $T own[4] = {0, 0, 0, 0};
            for (u32 k = 0; k < 32; k++) {
                TIMES(u, 4) own[u] = $J_$T(own[u], abs_$T(rows[y + u / 2 * 16][k] - columns[x + u % 2 * 16][k]));
            }
            TIMES(u, 4) totals[u] = $J_$T(totals[u], own[u]);
            SYNC();
        }
        TIMES(u, 4) {
            ix row = top + y + u / 2 * 16, column = left + x + u % 2 * 16;
            if (row < m && column < n) out[(o * m + row) * n + column] = totals[u];
        }
    }
}

//# manhattan_backward
// The gradient of `a`, a thread for each coordinate. The other points come in runs, as the coordinates do above.
KERNEL(GLOBAL $T* out, IN3($T, a), IN3($T, b), IN3($T, grad), ix count, ix m, ix n, ix d) {
    EACH(job, count) {
        ix k = job % d, row = job / d % m, o = job / d / m;
        $T coordinate = AT3(a, o, row, k), total = 0;
        for (ix start = 0; start < n; start += 16) {
            $T own = 0;
            TIMES(u, 16) {
                if (start + u < n) own += AT3(grad, o, row, start + u) * sign_$T(coordinate - AT3(b, o, start + u, k));
            }
            total += own;
        }
        out[job] = total;
    }
}
