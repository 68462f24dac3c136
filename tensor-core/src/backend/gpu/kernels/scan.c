// Running totals along an axis. `$T` is what is read and written, `$A` what is gathered, and `$V` how.

//# scan
// An item stands for a run of elements. Its link is the position of their extreme.
#if defined(VARIANT_maximum) || defined(VARIANT_minimum)
#define EXTREME
typedef struct { $A value; i64 link; } Item;
#else
typedef struct { $A value; } Item;
#endif

FN Item joined(Item early, Item late) {
#if defined(VARIANT_maximum)
    if (!(late.value >= early.value || late.value != late.value)) late = early;
#elif defined(VARIANT_minimum)
    if (!(late.value <= early.value || late.value != late.value)) late = early;
#else
    late.value = $V_$A(early.value, late.value);
#endif
    return late;
}

#define RUN (sizeof($T) <= 4 ? 8 : 32 / (u32)sizeof($T))
// The gaps keep the runs of neighbours in different banks.
#define SLOT(k) (own * (u32)lanes * RUN + (k) + (own * (u32)lanes * RUN + (k)) / 32)
#define PLACE(step) (reverse ? len - 1 - (step) : (step))
// `lanes` threads go along one part of a line, a tile at a time. They move it side by side, and in shared memory each
// takes a run of it. They write the part's total, or else each running total, going on from the parts `before`.
KERNEL(GLOBAL $T* out, GLOBAL i64* places, GLOBAL $A* totals, GLOBAL i64* total_links, IN3($T, x), IN3(i64, links),
       GLOBAL const $A* before, GLOBAL const i64* before_places, ix lines, ix len, ix inner, ix parts, ix span, ix lanes,
       ix reverse, ix has_links, ix only_totals) {
    SHARED $T held[264 * RUN];
    SHARED Item all[256];
#ifdef EXTREME
    SHARED ix found[264 * RUN];
#endif
    u32 per_group = 256 / (u32)lanes, apart = inner == 1 ? 1 : per_group;
    u32 lane = THREAD / apart % (u32)lanes, own = inner == 1 ? THREAD / (u32)lanes : THREAD % per_group;
    for (ix first = GROUP * per_group; first < lines * parts; first += GROUPS * per_group) {
        ix job = first + own, at = LEAST(job, lines * parts - 1);
        ix i = at % inner, part = at / inner % parts, o = at / inner / parts, end = LEAST(len, (part + 1) * span);
        b8 started = part > 0 && !only_totals;
        Item carry;
        carry.value = started ? before[at - inner] : cast_i32_$A(0);
#if defined(EXTREME)
        carry.link = started ? before_places[at - inner] : 0;
#endif
        for (ix done = 0; done < span; done += lanes * RUN) {
            ix start = part * span + done;
            $T read[RUN];
            TIMES(u, RUN) read[u] = AT3(x, o, PLACE(LEAST(start + u * lanes + lane, end - 1)), i);
            TIMES(u, RUN) held[SLOT(u * (u32)lanes + lane)] = read[u];
            SYNC();
            Item items[RUN], total;
            TIMES(u, RUN) {
                ix j = PLACE(LEAST(start + lane * RUN + u, end - 1));
                items[u].value = cast_$T_$A(held[SLOT(lane * RUN + u)]);
#if defined(EXTREME)
                items[u].link = has_links ? AT3(links, o, j, i) : (i64)j;
#elif defined(VARIANT_add)
                // A sum starts from zero, so it is never a negative zero.
                if (u == 0) items[u].value = add_$A(cast_i32_$A(0), items[u].value);
#endif
                if (u == 0) total = items[u];
                else total = joined(total, items[u]);
            }
            all[THREAD] = total;
            SYNC();
            for (u32 reach = 1; reach < lanes; reach *= 2) {
                if (lane >= reach) total = joined(all[THREAD - reach * apart], total);
                SYNC();
                all[THREAD] = total;
                SYNC();
            }
            if (lane > 0 && started) carry = joined(carry, all[THREAD - apart]);
            else if (lane > 0) carry = all[THREAD - apart];
            TIMES(u, RUN) {
                if (u > 0 || lane > 0 || started) carry = joined(carry, items[u]);
                else carry = items[u];
                held[SLOT(lane * RUN + u)] = cast_$A_$T(carry.value);
#ifdef EXTREME
                found[SLOT(lane * RUN + u)] = (ix)carry.link;
#endif
            }
            SYNC();
            all[THREAD] = carry;
            TIMES(u, RUN) {
                u32 k = u * (u32)lanes + lane;
                if (!only_totals && job == at && start + k < end) {
                    out[(o * len + PLACE(start + k)) * inner + i] = held[SLOT(k)];
#ifdef EXTREME
                    places[(o * len + PLACE(start + k)) * inner + i] = (i64)found[SLOT(k)];
#endif
                }
            }
            SYNC();
            carry = all[THREAD + ((u32)lanes - 1 - lane) * apart];
            started = 1;
        }
        // Only the last part is not full, and nothing goes on from its total.
        if (only_totals && job == at && lane == 0) {
            totals[job] = carry.value;
#ifdef EXTREME
            total_links[job] = carry.link;
#endif
        }
    }
}
