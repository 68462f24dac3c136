// Kernels along an axis. `$T` is what is read, `$A` what is gathered, and `$V` the variant.

//# fold
// What a fold starts from, what it makes of an element, and how it joins two results.
#define START_add cast_i32_$A(0)
#define START_mul cast_i32_$A(1)
#define START_squares START_add
#define START_maximum TAKE(0)
#define START_minimum TAKE(0)
#define START_first ($A)len
#define VALUE(j) cast_$T_$C(AT3(x, o, j, i))
#ifdef VARIANT_first
#define TAKE(j) (VALUE(j) == AT(extremes, r) || VALUE(j) != VALUE(j) ? ($A)(j) : ($A)len)
#elif defined(VARIANT_squares)
#define TAKE(j) (($A)VALUE(j) * ($A)VALUE(j))
#else
#define TAKE(j) cast_$C_$A(VALUE(j))
#endif
// `lanes` threads share one part of one result. Neighbours in a group read neighbours in memory.
KERNEL(GLOBAL $A* out, IN3($T, x), IN($C, extremes), u64 results, u64 len, u64 inner, u64 parts, u64 span, u64 lanes) {
    SHARED $A all[256];
    u32 per_group = 256 / (u32)lanes, apart = inner == 1 ? 1 : per_group;
    u32 lane = THREAD / apart % (u32)lanes, own = inner == 1 ? THREAD / (u32)lanes : THREAD % per_group;
    for (u64 first = GROUP * per_group; first < results * parts; first += GROUPS * per_group) {
        u64 job = first + own, at = LEAST(job, results * parts - 1);
        u64 i = at % inner, part = at / inner % parts, o = at / inner / parts, r = o * inner + i;
        $A total = START_$V;
        for (u64 j = part * span + lane; j < LEAST(len, (part + 1) * span); j += lanes) total = $J_$A(total, TAKE(j));
        all[THREAD] = total;
        SYNC();
        for (u32 left = (u32)lanes / 2; left > 0; left /= 2) {
            if (lane < left) all[THREAD] = $J_$A(all[THREAD], all[THREAD + left * apart]);
            SYNC();
        }
        if (lane == 0 && job == at) out[job] = all[THREAD];
    }
}

//# scan
// A thread runs along one part of a line. It writes the part's total, or else each running total, going on from
// those of the parts `before`.
KERNEL(GLOBAL $T* out, GLOBAL $A* totals, IN3($T, x), IN3($T, links), IN($A, before), u64 lines, u64 len, u64 inner,
       u64 parts, u64 span, u64 reverse, u64 only_totals) {
    EACH(job, lines * parts) {
        u64 i = job % inner, part = job / inner % parts, o = job / inner / parts;
        b8 started = part > 0 && !only_totals;
        $A total = started ? AT(before, job - inner) : cast_i32_$A(0);
        for (u64 step = part * span; step < LEAST(len, (part + 1) * span); step++) {
            u64 j = reverse ? len - 1 - step : step;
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

//# sort_runs
// Sorts runs of 16 into rows of [outer, inner, len]: an element's place is the count of those that go before it.
#define KEY(j) (key_$C(cast_$T_$C(AT3(x, line / inner, j, line % inner))) ^ flip)
KERNEL(GLOBAL u64* keys, GLOBAL i64* order, IN3($T, x), u64 count, u64 len, u64 inner, u64 flip) {
    EACH(job, count) {
        u64 line = job / len, j = job % len, start = j / 16 * 16, key = KEY(j), place = line * len + start;
        for (u64 other = start; other < LEAST(start + 16, len); other++) {
            u64 its = KEY(other);
            place += its < key || (its == key && other < j);
        }
        keys[place] = key;
        order[place] = (i64)j;
    }
}

//# merge_runs
// Joins pairs of sorted runs. Among equal keys, the first run's go first.
KERNEL(GLOBAL u64* keys, GLOBAL i64* order, IN(u64, old_keys), IN(i64, old_order), u64 count, u64 len, u64 run) {
    EACH(job, count) {
        u64 j = job % len, row = job - j, key = AT(old_keys, job), own = j / run, first = LEAST((own ^ 1) * run, len);
        u64 low = first, high = LEAST(first + run, len);
        while (low < high) {
            u64 middle = low + (high - low) / 2, its = AT(old_keys, row + middle);
            if (its < key || (its == key && (own & 1))) low = middle + 1;
            else high = middle;
        }
        u64 place = row + own / 2 * 2 * run + j % run + (low - first);
        keys[place] = key;
        order[place] = AT(old_order, job);
    }
}
