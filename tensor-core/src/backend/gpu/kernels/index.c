// Kernels of positions. One that is out of range reads zero and writes nothing; `check` reports it.

//# iota
KERNEL(GLOBAL i64* out, ix count, u64 start, u64 step) {
    EACH(i, count) out[i] = (i64)(start + step * i);
}

//# check
#define BAD(i) !(AT(x, i) >= of_words_$T(low, 0) && AT(x, i) <= of_words_$T(high, 0))
KERNEL(IN($T, x), ix count, u64 low, u64 high, GLOBAL u64* report, u64 site) {
    EACH(i, count) {
        if (BAD(i) && CLAIMS(report, site)) {
            // The message names the first bad value, whichever thread came first.
            ix first = 0;
            while (!BAD(first)) first++;
            report[1] = first;
            report[2] = ((GLOBAL const u64*)x)[x_at + first];
        }
    }
}

//# gather
// A thread takes four elements, a group's width apart.
KERNEL(GLOBAL $T* out, IN3($T, x), IN3(i64, index), ix count, ix size, ix len, ix inner) {
    EACH_FEW(first, count, 4) {
        $T found[4];
        TIMES(u, 4) {
            ix job = LEAST(first + u * 256, count - 1), i = job % inner, j = job / inner % len, o = job / inner / len;
            u64 at = (u64)AT3(index, o, j, i);
            found[u] = at < size ? AT3(x, o, (ix)at, i) : of_words_$T(0, 0);
        }
        TIMES(u, 4) if (first + u * 256 < count) out[first + u * 256] = found[u];
    }
}

//# scatter
// Each element of the target belongs to one thread, which meets its sources in order. Without `sorted` that thread
// has a whole line. With it, it is the one at the start of a run of equal positions in `order`, or at its end if only the
// last source counts.
#if defined(VARIANT_add)
#define PUT(to, value) to = add_$T(to, value)
#elif defined(VARIANT_replace)
#define PUT(to, value) to = value
#else
#define PUT(to, value) to = $V_$T(value, to)
#endif
#define SOURCE(k) (ix)AT3(order, o, k, i)
#define TARGET(k) ((u64)AT3(index, o, k, i))
KERNEL(GLOBAL $T* out, IN3($T, x), IN3(i64, index), IN3(i64, order), ix count, ix size, ix len, ix inner, ix sorted) {
    EACH(job, count) {
        ix starts = sorted ? len : 1, i = job % inner, k = job / inner % starts, o = job / inner / starts;
        if (!sorted) {
            for (; k < len; k++) {
                if (TARGET(k) < size) PUT(out[(o * size + (ix)TARGET(k)) * inner + i], AT3(x, o, k, i));
            }
            continue;
        }
        u64 own = TARGET(SOURCE(k));
        if (own >= size) continue;
        GLOBAL $T* to = out + (o * size + (ix)own) * inner + i;
#ifdef VARIANT_replace
        if (k + 1 == len || TARGET(SOURCE(k + 1)) != own) *to = AT3(x, o, SOURCE(k), i);
#else
        if (k > 0 && TARGET(SOURCE(k - 1)) == own) continue;
        $T total = *to;
        // Eight sources are read at once, so that a long run does not wait for each.
        for (b8 goes_on = 1; goes_on; k += 8) {
            ix from[8];
            b8 is_own[8];
            $T held[8];
            TIMES(u, 8) from[u] = SOURCE(LEAST(k + u, len - 1));
            TIMES(u, 8) is_own[u] = k + u < len && TARGET(from[u]) == own;
            TIMES(u, 8) if (is_own[u]) held[u] = AT3(x, o, from[u], i);
            TIMES(u, 8) if (is_own[u]) PUT(total, held[u]);
            goes_on = is_own[7];
        }
        *to = total;
#endif
    }
}
