// A stable sort into rows of [outer, inner, len]. Each element is a key that orders as an unsigned integer.

//# sort_runs
// A group sorts 2,048 elements with a bitonic network, as runs of `run`. Positions break ties, and what lies past the
// end of a line goes last. A key of up to 32 bits has its position in the same word.
#ifdef VARIANT_packed
#define ITEM(key, at) (key) << 32 | (at)
#define PLACE(slot) (u16)held[slot]
#else
#define ITEM(key, at) key, places[slot] = (u16)(at)
#define PLACE(slot) places[slot]
#endif
KERNEL(GLOBAL u64* keys, GLOBAL i64* order, IN3($T, x), ix runs, ix len, ix inner, ix run, ix has_keys, u64 flip) {
    SHARED u64 held[2048];
    SHARED u16 places[2048];
    ix per_line = (len + run - 1) / run, per_group = 2048 / run;
    for (ix first = GROUP * per_group; first < runs; first += GROUPS * per_group) {
#define EACH_SLOT \
    for (u32 slot = THREAD; slot < 2048; slot += 256) { \
        ix own = first + slot / run, line = own / per_line, start = own % per_line * run, j = start + (slot & (run - 1));
        EACH_SLOT
            u64 key = own < runs && j < len ? key_$C(cast_$T_$C(AT3(x, line / inner, j, line % inner))) ^ flip : ~(u64)0;
            held[slot] = ITEM(key, j - start);
        }
        for (u32 size = 2, step = 1; size <= run; step /= 2, size *= step ? 1 : 2, step = step ? step : size / 2) {
            SYNC();
            TIMES(u, 4) {
                // The first step of each size pairs mirror images, so all steps sort upwards.
                u32 pair = THREAD + u * 256, low = 2 * pair - (pair & (step - 1));
                u32 high = low ^ (2 * step == size ? size - 1 : step);
                u64 a = held[low], b = held[high];
#ifdef VARIANT_packed
                if (a > b) held[low] = b, held[high] = a;
#else
                u16 i = places[low], j = places[high];
                if (a > b || (a == b && i > j)) held[low] = b, held[high] = a, places[low] = j, places[high] = i;
#endif
            }
        }
        SYNC();
        EACH_SLOT
            if (own >= runs || j >= len) continue;
            order[line * len + j] = (i64)(start + PLACE(slot));
#ifdef VARIANT_packed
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
