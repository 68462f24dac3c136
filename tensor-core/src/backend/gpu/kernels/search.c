// Kernels that compare elements: extremes' positions, places in a table, counts and other sums of integers, and the true ones.

//# position
// The first position of a NaN, or else of the extreme, in each part of a line. A later launch does the same with the
// positions that were `given`. `lanes` threads share a part, as in `fold`.
#ifdef VARIANT_maximum
#define BEYOND >
#else
#define BEYOND <
#endif
#define OFFER(value, place) \
    if (value != value ? best == best || place < where : value BEYOND best || (value == best && place < where)) \
        best = value, where = place
#define PLACE(j) (has_given ? (ix)given[(o * len + (j)) * inner + i] : (j))
KERNEL(GLOBAL i64* out, IN3($T, x), GLOBAL const i64* given, ix lines, ix len, ix inner, ix parts, ix span, ix lanes,
       ix has_given) {
    SHARED $C values[256];
    SHARED ix places[256];
    u32 per_group = 256 / (u32)lanes, apart = inner == 1 ? 1 : per_group;
    u32 lane = THREAD / apart % (u32)lanes, own = inner == 1 ? THREAD / (u32)lanes : THREAD % per_group;
    for (ix first = GROUP * per_group; first < lines * parts; first += GROUPS * per_group) {
        ix job = first + own, at = LEAST(job, lines * parts - 1);
        ix i = at % inner, part = at / inner % parts, o = at / inner / parts, end = LEAST(len, (part + 1) * span);
        ix where = PLACE(part * span);
        $C best = cast_$T_$C(AT3(x, o, where, i));
        for (ix j = part * span + lane; j < end; j += 8 * lanes) {
            ix place[8];
            $C held[8];
            TIMES(u, 8) place[u] = PLACE(LEAST(j + u * lanes, end - 1));
            TIMES(u, 8) held[u] = cast_$T_$C(AT3(x, o, place[u], i));
            TIMES(u, 8) { OFFER(held[u], place[u]); }
        }
        values[THREAD] = best, places[THREAD] = where;
        SYNC();
        for (u32 left = (u32)lanes / 2; left > 0; left /= 2) {
            if (lane < left) {
                OFFER(values[THREAD + left * apart], places[THREAD + left * apart]);
                values[THREAD] = best, places[THREAD] = where;
            }
            SYNC();
        }
        if (lane == 0 && job == at) out[job] = (i64)where;
    }
}

//# searchsorted
// It settles one bit of a place at a time, from the `highest`, as the CPU does. So they agree on any table.
KERNEL(GLOBAL i64* out, IN3($T, table), IN3($T, x), ix count, ix each, ix len, ix highest, ix last) {
    EACH(job, count) {
        ix row = job / each, place = 0;
        $C value = cast_$T_$C(AT3(x, row, job % each, 0));
        for (ix step = highest; step > 0; step /= 2) {
            $C before = cast_$T_$C(AT3(table, row, LEAST(place + step, len) - 1, 0));
            if (place + step <= len && (before < value || (last && before == value) || value != value)) place += step;
        }
        out[job] = (i64)place;
    }
}

//# histogram
// Adds to counts of 64 bits. A group counts the first 4,096 bins in shared memory. What has no bin is left out.
KERNEL(GLOBAL u32* words, IN3($T, x), ix len, ix span, ix bins) {
    SHARED u32 counts[4096];
    u32 near = (u32)LEAST(bins, 4096);
    for (u32 bin = THREAD; bin < near; bin += 256) counts[bin] = 0;
    SYNC();
    for (ix j = GROUP * span + THREAD, end = LEAST(len, (GROUP + 1) * span); j < end; j += 8 * 256) {
        u64 held[8];
        TIMES(u, 8) held[u] = j + u * 256 < end ? (u64)AT3(x, 0, j + u * 256, 0) : ~(u64)0;
        TIMES(u, 8) {
            if (held[u] < near) ATOMIC_ADD(&counts[(u32)held[u]], 1u);
            else if (held[u] < bins) ATOMIC_ADD_WIDE(words + 2 * (ix)held[u], 1u)
        }
    }
    SYNC();
    for (u32 bin = THREAD; bin < near; bin += 256) {
        if (counts[bin] > 0) ATOMIC_ADD_WIDE(words + 2 * bin, counts[bin])
    }
}

//# count_true
// A group counts one part of a mask.
KERNEL(GLOBAL i64* out, IN3(b8, mask), ix len, ix span) {
    SHARED ix sums[272];
    ix own = 0, before;
    for (ix j = GROUP * span + THREAD, end = LEAST(len, (GROUP + 1) * span); j < end; j += 8 * 256) {
        TIMES(u, 8) own += j + u * 256 < end && AT3(mask, 0, j + u * 256, 0);
    }
    SUM_BEFORE(ix, own, before);
    if (THREAD == 255) out[GROUP] = (i64)(before + own);
}

//# coordinates
// One column of the coordinates of the true elements, from the running counts of the parts. A group lists those of
// 4,096 elements in shared memory, so that neighbours write neighbours.
KERNEL(GLOBAL i64* out, GLOBAL const i64* seen, IN3(b8, mask), ix len, ix span, ix columns, ix column, ix size, ix inner) {
    SHARED u32 sums[272], count;
    SHARED u16 slots[4096];
    ix written = GROUP > 0 ? (ix)seen[GROUP - 1] : 0, end = LEAST(len, (GROUP + 1) * span);
    for (ix tile = GROUP * span; tile < end; tile += 4096) {
        b8 held[16];
        u32 own = 0, before;
        TIMES(u, 16) held[u] = tile + THREAD * 16 + u < end && AT3(mask, 0, tile + THREAD * 16 + u, 0);
        TIMES(u, 16) own += held[u];
        SUM_BEFORE(u32, own, before);
        TIMES(u, 16) if (held[u]) slots[before++] = (u16)(THREAD * 16 + u);
        if (THREAD == 255) count = before;
        SYNC();
        for (u32 k = THREAD; k < count; k += 256) out[(written + k) * columns + column] = (i64)((tile + slots[k]) / inner % size);
        written += count;
    }
}

//# add_integers
// A scatter of integers of one word or two, whose sums are the same in any order.
KERNEL(GLOBAL u32* words, IN3($T, x), IN3(i64, index), ix count, ix size, ix len, ix inner) {
    EACH(job, count) {
        ix i = job % inner, k = job / inner % len, o = job / inner / len;
        u64 at = (u64)AT3(index, o, k, i);
        $T value = AT3(x, o, k, i);
        if (at >= size || value == 0) continue;
        GLOBAL u32* to = words + ((o * size + (ix)at) * inner + i) * (ix)(sizeof($T) / 4);
        if (sizeof($T) == 4) ATOMIC_ADD(to, (u32)value);
        else ATOMIC_ADD_WIDE(to, value)
    }
}
