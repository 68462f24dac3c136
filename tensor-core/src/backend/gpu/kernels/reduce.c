// Kernels along an axis. `$T` is what is read, `$A` what is gathered, and `$V` the variant.

//# fold
// What a fold starts from, what it makes of an element, and how it joins two results.
#define START_add cast_i32_$A(0)
#define START_mul cast_i32_$A(1)
#define START_squares START_add
#define START_maximum TAKE(AT3(x, o, 0, i), 0)
#define START_minimum START_maximum
#define START_first ($A)len
#define START_argmax START_maximum
#define START_argmin START_maximum
#define START_keys START_maximum
#define VALUE(x) cast_$T_$C(x)
#ifdef VARIANT_first
#define TAKE(x, j) (VALUE(x) == AT(extremes, r) || VALUE(x) != VALUE(x) ? ($A)(j) : ($A)len)
#elif defined(VARIANT_argmax) || defined(VARIANT_argmin)
// The greatest key is that of the first extreme. NaN beats all, and the two zeros are equal.
FN i64 position_key(f32 x, ix j) {
    i32 size = BITS_f32(x) & 0x7fffffff, order = BITS_f32(x) >> 31 ? -size : size;
#ifdef VARIANT_argmin
    order = -order;
#endif
    return (i64)(size > 0x7f800000 ? 0x7fffffff : order) * 4294967296 + ~(u32)j;
}
#define TAKE(x, j) position_key(VALUE(x), j)
#elif defined(VARIANT_squares)
#define TAKE(x, j) (($A)VALUE(x) * ($A)VALUE(x))
#else
#define TAKE(x, j) cast_$C_$A(VALUE(x))
#endif
#if defined(VARIANT_argmax) || defined(VARIANT_argmin) || defined(VARIANT_keys)
#define FINISH(key) (parts == 1 ? (i64)~(u32)(key) : (key))
#else
#define FINISH(total) (total)
#endif
// `lanes` threads share one part of one result. Neighbours in a group read neighbours in memory.
KERNEL(GLOBAL $A* out, IN3($T, x), IN($C, extremes), ix results, ix len, ix inner, ix parts, ix span, ix lanes) {
    SHARED $A all[256];
    u32 per_group = 256 / (u32)lanes, apart = inner == 1 ? 1 : per_group;
    u32 lane = THREAD / apart % (u32)lanes, own = inner == 1 ? THREAD / (u32)lanes : THREAD % per_group;
    for (ix first = GROUP * per_group; first < results * parts; first += GROUPS * per_group) {
        ix job = first + own, at = LEAST(job, results * parts - 1);
        ix i = at % inner, part = at / inner % parts, o = at / inner / parts, r = o * inner + i;
        $A total = START_$V;
        for (ix j = part * span + lane, end = LEAST(len, (part + 1) * span); j < end; j += 8 * lanes) {
            $T held[8];
            TIMES(u, 8) if (j + u * lanes < end) held[u] = AT3(x, o, j + u * lanes, i);
            TIMES(u, 8) if (j + u * lanes < end) total = $J_$A(total, TAKE(held[u], j + u * lanes));
        }
        all[THREAD] = total;
        SYNC();
        for (u32 left = (u32)lanes / 2; left > 0; left /= 2) {
            if (lane < left) all[THREAD] = $J_$A(all[THREAD], all[THREAD + left * apart]);
            SYNC();
        }
        if (lane == 0 && job == at) out[job] = FINISH(all[THREAD]);
    }
}

//# scan
// A thread runs along one part of a line. It writes the part's total, or else each running total, going on from
// those of the parts `before`.
KERNEL(GLOBAL $T* out, GLOBAL $A* totals, IN3($T, x), IN3($T, links), IN($A, before), ix lines, ix len, ix inner,
       ix parts, ix span, ix reverse, ix only_totals) {
    EACH(job, lines * parts) {
        ix i = job % inner, part = job / inner % parts, o = job / inner / parts;
        b8 started = part > 0 && !only_totals;
        $A total = started ? AT(before, job - inner) : cast_i32_$A(0);
        for (ix step = part * span; step < LEAST(len, (part + 1) * span); step++) {
            ix j = reverse ? len - 1 - step : step;
            $A value = cast_$T_$A(AT3(x, o, j, i));
#if defined(VARIANT_add)
            total = add_$A(total, value);
#elif defined(VARIANT_mul)
            total = started ? mul_$A(total, value) : value;
#else
            total = started ? add_$A(mul_$A(total, cast_$T_$A(AT3(links, o, j, i))), value) : value;
#endif
            started = 1;
            if (!only_totals) out[(o * len + j) * inner + i] = cast_$A_$T(total);
        }
        if (only_totals) totals[job] = total;
    }
}

//# sum_parts
// Adds up four lists of partial sums at most, each `[parts, count]`. A list has the groups from the `end` of the one
// before to its own. `lanes` threads share a sum, and neighbours in a group take neighbouring sums.
#define LIST(k) GLOBAL $A* out##k, GLOBAL const $T* partial##k, ix parts##k, ix count##k, ix lanes##k, ix end##k
#define OWN(name) (job < end0 ? name##0 : job < end1 ? name##1 : job < end2 ? name##2 : name##3)
KERNEL(LIST(0), LIST(1), LIST(2), LIST(3)) {
    SHARED $T all[256];
    for (ix job = GROUP; job < end3; job += GROUPS) {
        GLOBAL const $T* partial = OWN(partial);
        ix parts = OWN(parts), count = OWN(count);
        ix start = job < end0 ? 0 : job < end1 ? end0 : job < end2 ? end1 : end2;
        u32 lanes = (u32)OWN(lanes), across = 256 / lanes, lane = THREAD / across;
        ix at = (job - start) * across + THREAD % across;
        $T total = cast_i32_$T(0);
        for (ix part = lane; at < count && part < parts; part += 4 * lanes) {
            $T held[4];
            TIMES(u, 4) if (part + u * lanes < parts) held[u] = partial[(part + u * lanes) * count + at];
            TIMES(u, 4) if (part + u * lanes < parts) total = add_$T(total, held[u]);
        }
        all[THREAD] = total;
        SYNC();
        for (u32 left = lanes / 2; left > 0; left /= 2) {
            if (lane < left) all[THREAD] = add_$T(all[THREAD], all[THREAD + left * across]);
            SYNC();
        }
        if (lane == 0 && at < count) OWN(out)[at] = cast_$T_$A(all[THREAD]);
    }
}
