// Kernels along an axis. `$T` is what is read, `$A` what is gathered, and `$V` the variant.

//# fold
// What a fold starts from, what it makes of an element, and how it joins two results.
#define START_add cast_i32_$A(0)
#define START_mul cast_i32_$A(1)
#define START_squares START_add
#define START_maximum TAKE(AT3(x, o, 0, i))
#define START_minimum START_maximum
#define VALUE(x) cast_$T_$C(x)
#ifdef VARIANT_squares
#define TAKE(x) (($A)VALUE(x) * ($A)VALUE(x))
#else
#define TAKE(x) cast_$C_$A(VALUE(x))
#endif
// `lanes` threads share one part of one result. Neighbours in a group read neighbours in memory.
KERNEL(GLOBAL $A* out, IN3($T, x), ix results, ix len, ix inner, ix parts, ix span, ix lanes) {
    SHARED $A all[256];
    u32 per_group = 256 / (u32)lanes, apart = inner == 1 ? 1 : per_group;
    u32 lane = THREAD / apart % (u32)lanes, own = inner == 1 ? THREAD / (u32)lanes : THREAD % per_group;
    for (ix first = GROUP * per_group; first < results * parts; first += GROUPS * per_group) {
        ix job = first + own, at = LEAST(job, results * parts - 1);
        ix i = at % inner, part = at / inner % parts, o = at / inner / parts;
        $A total = START_$V;
        for (ix j = part * span + lane, end = LEAST(len, (part + 1) * span); j < end; j += 8 * lanes) {
            $T held[8];
            TIMES(u, 8) if (j + u * lanes < end) held[u] = AT3(x, o, j + u * lanes, i);
            TIMES(u, 8) if (j + u * lanes < end) total = $J_$A(total, TAKE(held[u]));
        }
        all[THREAD] = total;
        SYNC();
        for (u32 left = (u32)lanes / 2; left > 0; left /= 2) {
            if (lane < left) all[THREAD] = $J_$A(all[THREAD], all[THREAD + left * apart]);
            SYNC();
        }
        if (lane == 0 && job == at) out[job] = all[THREAD];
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
