// A stable sort into rows of [outer, inner, len]. Each element is a key that orders as an unsigned integer.
// The `setting` is the bits that are flipped, or the bound of positions. Only a wide key has more than 32 bits.
#ifdef VARIANT_bounded
#define KEY(value) LEAST((u64)(value), setting)
#else
#define KEY(value) (key_$C(cast_$T_$C(value)) ^ setting)
#endif
#ifdef VARIANT_wide
typedef u64 Key;
#else
typedef u32 Key;
#endif
#define ELEMENT(j) AT3(x, line / inner, j, line % inner)

// What both kernels of a pass of the radix sort take. The first pass reads the elements, and a later one their keys.
#define PASS IN3($T, x), GLOBAL const Key* old_keys, ix jobs, ix len, ix inner, ix parts, ix span, ix shift, ix is_first, u64 setting
#define KEY_AT(j) (is_first ? (Key)KEY(ELEMENT(j)) : old_keys[line * len + (j)])
#define DIGIT_AT(j) ((u32)(KEY_AT(j) >> shift) & 255)

//# sort_runs
// A group sorts 2,048 elements with a bitonic network, as runs of `run`. Positions break ties, and what lies past the
// end of a line goes last. A key of up to 32 bits has its position in the same word. The first `count` of a line are
// written.
#ifndef VARIANT_wide
#define ITEM(key, at) (key) << 32 | (at)
#define PLACE(slot) (u16)held[slot]
#else
#define ITEM(key, at) key, places[slot] = (u16)(at)
#define PLACE(slot) places[slot]
#endif
KERNEL(GLOBAL u64* keys, GLOBAL $T* values, GLOBAL i64* order, IN3($T, x), ix runs, ix len, ix inner, ix run, ix count,
       ix has_keys, ix has_values, u64 setting) {
    SHARED u64 held[2048];
    SHARED u16 places[2048];
    ix per_line = (len + run - 1) / run, per_group = 2048 / run;
    for (ix first = GROUP * per_group; first < runs; first += GROUPS * per_group) {
#define EACH_SLOT \
    for (u32 slot = THREAD; slot < 2048; slot += 256) { \
        ix own = first + slot / run, line = own / per_line, start = own % per_line * run, j = start + (slot & (run - 1));
        EACH_SLOT
            u64 key = own < runs && j < len ? KEY(ELEMENT(j)) : ~(u64)0;
            held[slot] = ITEM(key, j - start);
        }
        for (u32 size = 2, step = 1; size <= run; step /= 2, size *= step ? 1 : 2, step = step ? step : size / 2) {
            SYNC();
            TIMES(u, 4) {
                // The first step of each size pairs mirror images, so all steps sort upwards.
                u32 pair = THREAD + u * 256, low = 2 * pair - (pair & (step - 1));
                u32 high = low ^ (2 * step == size ? size - 1 : step);
                u64 a = held[low], b = held[high];
#ifndef VARIANT_wide
                if (a > b) held[low] = b, held[high] = a;
#else
                u16 i = places[low], j = places[high];
                if (a > b || (a == b && i > j)) held[low] = b, held[high] = a, places[low] = j, places[high] = i;
#endif
            }
        }
        SYNC();
        EACH_SLOT
            if (own >= runs || j >= count) continue;
            order[line * count + j] = (i64)(start + PLACE(slot));
            if (has_values) values[line * count + j] = ELEMENT(start + PLACE(slot));
#ifndef VARIANT_wide
            if (has_keys) keys[line * len + j] = held[slot] >> 32;
#else
            if (has_keys) keys[line * len + j] = held[slot];
#endif
        }
        SYNC();
    }
}

//# merge_runs
// Joins pairs of sorted runs. Among equal keys, the first run's go first.
KERNEL(GLOBAL u64* keys, GLOBAL i64* order, IN(u64, old_keys), IN(i64, old_order), ix count, ix len, ix run) {
    EACH(job, count) {
        u64 key = AT(old_keys, job);
        ix j = job % len, row = job - j, own = j / run, first = LEAST((own ^ 1) * run, len);
        ix low = first, high = LEAST(first + run, len);
        while (low < high) {
            ix middle = low + (high - low) / 2;
            u64 its = AT(old_keys, row + middle);
            if (its < key || (its == key && (own & 1))) low = middle + 1;
            else high = middle;
        }
        ix place = row + own / 2 * 2 * run + j % run + (low - first);
        keys[place] = key;
        order[place] = AT(old_order, job);
    }
}

//# select
// A group holds 8,192 keys of a line in registers, finds the `top` least by their bytes from the highest, and writes
// them in order. A key has its position in its low half, so no two are equal. A later launch does the same with what the
// parts have kept, and the one that has a single part writes the result.
#define EACH_KEY TIMES(u, 32) if (u * 256 + THREAD < count)
KERNEL(GLOBAL u64* best, GLOBAL $T* values, GLOBAL i64* order, IN3($T, x), GLOBAL const u64* candidates, ix jobs, ix len,
       ix inner, ix parts, ix top, ix kept, ix is_first, ix has_values, u64 setting) {
    SHARED u32 counts[256], sums[272], digit, below, within, found;
    SHARED u64 chosen[1024];
    for (ix job = GROUP; job < jobs; job += GROUPS) {
        ix line = job / parts, part = job % parts, first = part * 8192;
        u32 count = (u32)LEAST(8192, len - first), taken = (u32)LEAST(top, count), wanted = taken, shift = 64;
        u64 keys[32], prefix = 0;
        EACH_KEY {
            ix j = first + u * 256 + THREAD;
            keys[u] = is_first ? KEY(ELEMENT(j)) << 32 | j : candidates[line * len + j];
        }
        if (THREAD == 0) found = 0;
        do {
            shift -= 8;
            counts[THREAD] = 0;
            SYNC();
            EACH_KEY if ((keys[u] ^ prefix) >> shift < 256) ATOMIC_ADD(&counts[(u32)(keys[u] >> shift) & 255], 1u);
            SYNC();
            u32 own = counts[THREAD], before;
            SUM_BEFORE(u32, own, before);
            if (before < wanted && before + own >= wanted) digit = THREAD, below = before, within = own;
            SYNC();
            prefix |= (u64)digit << shift, wanted -= below;
        } while (within != wanted);
        EACH_KEY if (keys[u] >> shift <= prefix >> shift) chosen[ATOMIC_ADD(&found, 1u)] = keys[u];
        SYNC();
        for (u32 k = THREAD; k < taken; k += 256) {
            u64 key = chosen[k];
            u32 rank = 0;
            for (u32 other = 0; other < taken; other++) rank += chosen[other] < key;
            if (parts > 1) best[line * kept + part * top + rank] = key;
            else order[line * top + rank] = (i64)(u32)key;
            if (parts == 1 && has_values) values[line * top + rank] = ELEMENT((ix)(u32)key);
        }
        SYNC();
    }
}

//# count_digits
// How often each digit occurs in each part of a line.
KERNEL(GLOBAL $A* out, PASS) {
    SHARED u32 counts[256];
    for (ix job = GROUP; job < jobs; job += GROUPS) {
        ix line = job / parts, end = LEAST(len, (job % parts + 1) * span);
        counts[THREAD] = 0;
        SYNC();
        for (ix j = job % parts * span + THREAD; j < end; j += 8 * 256) {
            u32 digits[8];
            TIMES(u, 8) digits[u] = DIGIT_AT(LEAST(j + u * 256, end - 1));
            TIMES(u, 8) if (j + u * 256 < end) ATOMIC_ADD(&counts[digits[u]], 1u);
        }
        SYNC();
        out[job * 256 + THREAD] = counts[THREAD];
    }
}

//# place_by_digit
// Moves each element of a part to its place by one digit, from the running counts over the parts. A group first sorts a
// tile of 4,096 in shared memory, four bits at a time, so that it writes runs. An item is a digit and a slot of the tile.
// The gaps keep the runs of neighbouring threads in different banks.
#define ITEM(slot) items[(slot) + (slot) / 32]
#define RANK(at) ranks[(at) + (at) / 64 * 2]
#define EACH_SLOT for (u32 slot = THREAD; slot < count; slot += 256)
KERNEL(GLOBAL Key* keys, GLOBAL $A* places, GLOBAL i64* order, GLOBAL const $A* old_places, GLOBAL const $A* seen,
       ix is_last, PASS) {
    SHARED u32 items[4096 + 128];
    SHARED u16 ranks[4096 + 128], firsts[256], ends[256];
    SHARED $A sums[272], offsets[256];
    for (ix job = GROUP; job < jobs; job += GROUPS) {
        ix line = job / parts, part = job % parts, end = LEAST(len, (part + 1) * span);
        // Where the next element goes whose digit is this thread's number.
        $A next;
        SUM_BEFORE($A, seen[(line * parts + parts - 1) * 256 + THREAD], next);
        if (part > 0) next += seen[(job - 1) * 256 + THREAD];
        for (ix tile = part * span; tile < end; tile += 4096) {
            u32 count = (u32)LEAST(4096, end - tile), own[16];
            TIMES(u, 16) own[u] = u * 256 + THREAD < count ? DIGIT_AT(tile + u * 256 + THREAD) : 255;
            TIMES(u, 16) ITEM(u * 256 + THREAD) = own[u] << 16 | (u * 256 + THREAD);
            firsts[THREAD] = 0, ends[THREAD] = 0;
            SYNC();
            for (u32 low = 16; low < 24; low += 4) {
                TIMES(u, 16) RANK(u * 256 + THREAD) = 0;
                TIMES(u, 16) own[u] = ITEM(THREAD * 16 + u);
                TIMES(u, 16) RANK((own[u] >> low & 15) * 256 + THREAD)++;
                SYNC();
                $A counted = 0, before;
                TIMES(u, 16) counted += RANK(THREAD * 16 + u);
                SUM_BEFORE($A, counted, before);
                TIMES(u, 16) {
                    u16 here = RANK(THREAD * 16 + u);
                    RANK(THREAD * 16 + u) = (u16)before, before += here;
                }
                SYNC();
                TIMES(u, 16) {
                    u32 to = RANK((own[u] >> low & 15) * 256 + THREAD)++;
                    ITEM(to) = own[u];
                }
                SYNC();
            }
            EACH_SLOT {
                u32 digit = ITEM(slot) >> 16;
                if (slot == 0 || ITEM(slot - 1) >> 16 != digit) firsts[digit] = (u16)slot;
                if (slot + 1 == count || ITEM(slot + 1) >> 16 != digit) ends[digit] = (u16)(slot + 1);
            }
            SYNC();
            offsets[THREAD] = next - firsts[THREAD];
            next += ends[THREAD] - firsts[THREAD];
            SYNC();
            EACH_SLOT {
                ix j = tile + (ITEM(slot) & 0xffff), to = line * len + (ix)(offsets[ITEM(slot) >> 16] + slot);
                $A place = is_first ? ($A)j : old_places[line * len + j];
                if (is_last) order[to] = (i64)place;
                else keys[to] = KEY_AT(j), places[to] = place;
            }
            SYNC();
        }
    }
}
