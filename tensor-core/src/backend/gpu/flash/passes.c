// The three passes, and how they write their results.

template <int COLUMNS> FN f32 dot_of_rows(const u16* a, const u16* b) {
    f32 sum = 0;
    TIMES(i, CHUNKS / 4) if (LANE + 32 * i < COLUMNS) sum = fmaf(widen(a[LANE + 32 * i]), widen(b[LANE + 32 * i]), sum);
    return sum_of_lanes<32>(sum);
}

// The weight of a product whose query has no lse, from that query's largest product and its `rest`.
FN f32 loud_weight(const Problem& p, f32 dot, f32 peak, f32 rest) {
    return fast_exp2(fmaf(dot - peak, p.scale * LOG2_E, -rest));
}

// Finds those two, with the very products that `mend` computes.
FN void measure_loud(const Problem& p, const Place& at, i32 q) {
    f32 peak = -3.40282347e38f, sum = 0;
    for (i32 k = 0; k < at.end && sum == sum; k++) {
        if (!visible(p, at, at.head, q, k)) continue;
        f32 dot = dot_of_rows<DEPTH>(row_of(p.q, at.batch, at.head, q), row_of(p.k, at.batch, at.key_head, k));
        f32 most = fmaxf(peak, dot);
        sum = sum * loud_weight(p, peak, most, 0) + loud_weight(p, dot, most, 0), peak = most;
    }
    i64 index = query_index(p, at.batch, at.head, q);
    if (LANE == 0) peaks(p)[index] = peak, rests(p)[index] = log2f(sum);
    __syncwarp();
}

// In `mma`, a hidden pair's zero times a NaN or an infinity is a NaN. So a row that has a NaN is computed again, slowly
// and from the visible pairs alone: the sum of the rows of `by` times their weights, or their scores' gradients.
template <int COLUMNS>
FN void mend(const Problem& p, const Place& at, u16* to, i32 row, const Tensor& by, bool of_scores) {
    f32 totals[CHUNKS / 4] = {};
    bool spoilt = false, hopeless = false;
    for (i32 column = LANE; column < COLUMNS; column += 32) spoilt |= widen(to[column]) != widen(to[column]);
    if (!any_lane(spoilt)) return;
    auto is_loud = [&](i64 index) { return PLAIN && p.lse[index] != p.lse[index]; };
    if (PASS == FORWARD && is_loud(query_index(p, at.batch, at.head, row))) measure_loud(p, at, row);
    for (i32 head = at.head; head < at.end_head; head++)
        for (i32 other = at.begin; other < at.end && !hopeless; other++) {
            i32 q = query_of(row, other), k = key_of(row, other), batch = at.batch;
            if (!visible(p, at, head, q, k)) continue;
            i64 index = query_index(p, batch, head, q);
            f32 dot = dot_of_rows<DEPTH>(row_of(p.q, batch, head, q), row_of(p.k, batch, at.key_head, k));
            f32 x = score(p, dot, at, head, q, k);
            if (hides(x)) continue;
            f32 factor = is_loud(index) ? loud_weight(p, dot, peaks(p)[index], rests(p)[index])
                                        : weight(p, x, p.lse[index], PLAIN ? 0 : rests(p)[index]);
            f32 boost = !DROPOUT ? 1.0f : kept_run(p, at, head, q, k, 1) & 1 ? p.dropout.boost : 0;
            if (of_scores) {
                f32 dp = dot_of_rows<WIDTH>(row_of(p.d_o, batch, head, q), row_of(p.v, batch, at.key_head, k));
                factor *= (dp * boost - p.delta[index]) * score_slope(p, dot, at, head, q, k) * p.scale;
            } else {
                factor *= boost;
            }
            const u16* from = row_of(by, batch, PASS == DKV ? head : at.key_head, other) + LANE;
            TIMES(i, CHUNKS / 4) if (LANE + 32 * i < COLUMNS) totals[i] = fmaf(factor, widen(from[32 * i]), totals[i]);
            hopeless = any_lane(factor != factor);
        }
    TIMES(i, CHUNKS / 4) if (LANE + 32 * i < COLUMNS) to[LANE + 32 * i] = (u16)pack(totals[i], 0);
}

struct alignas(16) Chunk { u16 halves[8]; };

// Writes a warp's rows. They pass through `room`, its owned rows' memory, so that each lane stores 16 bytes at once.
template <int COLUMNS>
FN void finish(const Problem& p, const Place& at, const Totals<COLUMNS>& totals, char* room, const Tensor& out,
               const Tensor& by, bool of_scores) {
    f32 sum = 0, factor = of_scores ? p.scale : DROPOUT ? p.dropout.boost : 1.0f;
    __syncwarp();
    EACH_CELL(16 * SLICES(COLUMNS)) if (c % 2 == 0) {
        f32 first = CELL(totals), second = (&CELL(totals))[1];
        *(u32*)(room + swizzled(ROW, c / 2) + LANE % 4 * 4) = pack(first * factor, second * factor);
        sum += first + second;
    }
    __syncwarp();
    i32 rows = LEAST(owned_length(p) - at.warp_first, WARP_ROWS);
    u16* to = row_of(out, at.batch, PASS == DKV ? at.key_head : at.head, at.warp_first);
    TIMES(i, WARP_ROWS * CHUNKS / 32) {
        i32 row = i * (32 / CHUNKS) + LANE / CHUNKS, chunk = LANE % CHUNKS;
        if (row < rows && chunk < COLUMNS / 8)
            ((Chunk*)(to + row * out.row_stride))[chunk] = *(Chunk*)(room + swizzled(row, chunk));
    }
    __syncwarp();
    if (p.mends && any_lane(sum != sum))
        for (i32 row = 0; row < rows; row++)
            mend<COLUMNS>(p, at, to + row * out.row_stride, at.warp_first + row, by, of_scores);
}

FN void forward(const Problem& p, const Place& at) {
    Owned<DEPTH> q = fetch_owned<DEPTH>(p, at, p.q, 0);
    Totals<WIDTH> o = {};
    f32 top[2 * BLOCKS], sum[2 * BLOCKS] = {};  // Weights are exp(score - top). A lane sums only its own columns.
    EACH_ROW top[r] = LOWEST;
    walk(p, at, [&] { hold(q); }, [&](Tile tile, const char* memory, bool masked) {
        Kept kept = draw_kept(p, at, tile);
        Scores s;
        multiply(s, q, memory);
        EACH_CELL(STEP) CELL(s) = score(p, CELL(s), PAIR);
        if (masked) EACH_CELL(STEP) CELL(s) = visible(p, PAIR) ? CELL(s) : -INFINITE;
        f32 most[2 * BLOCKS];
        bool outgrown = false;
        EACH_CELL(STEP) most[r] = c == 0 ? CELL(s) : fmaxf(most[r], CELL(s));
        // `top` may lag behind the maximum while the weights stay under e^5, which spares most tiles the rescaling.
        auto outgrows = [&](i32 r) { return scaled(p, most[r]) > top[r] + 5.0f; };
        EACH_ROW outgrown |= outgrows(r);
        if (any_lane(outgrown)) EACH_ROW {
            TIMES(i, 2) most[r] = fmaxf(most[r], shuffle_xor(most[r], 1 << i));
            // The other rows keep their `top`, so that no query's bits depend on its neighbours.
            f32 new_top = outgrows(r) ? scaled(p, most[r]) : top[r], shrink = fast_exp2((top[r] - new_top) * LOG2_E);
            top[r] = new_top, sum[r] *= shrink;
            TIMES(c, 4 * SLICES(WIDTH)) CELL(o) *= shrink;
        }
        EACH_CELL(STEP) sum[r] += CELL(s) = weight(p, CELL(s), top[r], 0);
        EACH_CELL(STEP) CELL(s) = KEPT ? CELL(s) : 0;
        accumulate<WIDTH>(o, s, memory + TILE_BYTES);
    });
    EACH_ROW {
        // A query that sees no key gets zeros, and an lse that makes each of its weights zero.
        f32 total = sum_of_lanes<4>(sum[r]);
        if (PLAIN && top[r] != LOWEST && fabsf(top[r]) > LOUD) total = __uint_as_float(0x7fc00000);
        f32 share = total == 0 ? 0 : fast_reciprocal(total);
        TIMES(c, 4 * SLICES(WIDTH)) CELL(o) *= share;
        if (i32 row = at.warp_first + ROW; LANE % 4 == 0 && row < p.queries) {
            i64 index = query_index(p, at.batch, at.head, row);
            p.lse[index] = total == 0 ? INFINITE : PLAIN ? top[r] + logf(total) : top[r];
            if (!PLAIN) rests(p)[index] = total == 0 ? 0 : log2f(total);
        }
    }
    finish<WIDTH>(p, at, o, q.rows, p.o, p.v, false);
}

// Turns a product and the gradient of its weight after dropout into that weight, but for dropout's boost, and the
// gradient of the scaled product. It gives the gradient of the score, which is the bias's.
FN f32 differentiate(const Problem& p, f32& s, f32& ds, f32 lse, f32 rest, f32 delta, bool kept, const Place& at,
                     i32 head, i32 q, i32 k) {
    f32 dot = s, x = score(p, dot, at, head, q, k), share = weight(p, x, lse, rest);
    if (DROPOUT) ds *= kept ? p.dropout.boost : 0;
    f32 of_score = share * (ds - delta);
    s = hides(x) ? 0 : share * (kept ? 1.0f : 0);
    ds = hides(x) ? 0 : of_score * score_slope(p, dot, at, head, q, k);
    return hides(x) ? 0 : of_score;
}

// With SUMS, the gradients of the scores are added to `sums`, which is [queries, keys].
FN void backward_queries(const Problem& p, const Place& at, f32* sums) {
    Owned<DEPTH> q = fetch_owned<DEPTH>(p, at, p.q, 0);
    Owned<WIDTH> d_o = fetch_owned<WIDTH>(p, at, p.d_o, 1);
    Totals<DEPTH> dq = {};
    f32 lse[2 * BLOCKS], rest[2 * BLOCKS], delta[2 * BLOCKS] = {};
    auto store_delta = [&](i32 r) {
        if (i32 row = at.warp_first + ROW; LANE % 4 == 0 && row < p.queries)
            p.delta[query_index(p, at.batch, at.head, row)] = delta[r];
    };
    auto begin = [&] {
        hold(q), hold(d_o);
        EACH_ROW {
            i32 row = LEAST(at.warp_first + ROW, p.queries - 1);
            lse[r] = p.lse[query_index(p, at.batch, at.head, row)];
            rest[r] = PLAIN ? 0 : rests(p)[query_index(p, at.batch, at.head, row)];
            TIMES(i, CHUNKS / 4) if (i32 chunk = 4 * i + LANE % 4; chunk < WIDTH / 8) {
                Chunk a = ((Chunk*)row_of(p.o, at.batch, at.head, row))[chunk];
                Chunk b = *(Chunk*)(d_o.rows + swizzled(ROW, chunk));
                TIMES(j, 8) delta[r] = fmaf(widen(a.halves[j]), widen(b.halves[j]), delta[r]);
            }
        }
        EACH_ROW delta[r] = sum_of_lanes<4>(delta[r]), store_delta(r);
    };
    walk(p, at, begin, [&](Tile tile, const char* memory, bool masked) {
        Kept kept = draw_kept(p, at, tile);
        Scores s, ds;
        multiply(s, q, memory);
        multiply(ds, d_o, memory + TILE_BYTES);
        // O was rounded, and so delta is a little off. The gradients of a query's scores should add up to zero, so their
        // sum is that error. A query that is left to `mend` has no finite sum, and keeps its delta.
        if (ONE_TILE) EACH_ROW {
            f32 error = 0;
            TIMES(c, STEP / 4) {
                f32 dot = CELL(s), of_weight = CELL(ds);
                f32 of_score = differentiate(p, dot, of_weight, lse[r], rest[r], delta[r], KEPT, PAIR);
                error += visible(p, PAIR) ? of_score : 0;
            }
            error = sum_of_lanes<4>(error);
            if (fabsf(error) < INFINITE) delta[r] += error, store_delta(r);
        }
        EACH_CELL(STEP) {
            f32 of_bias = differentiate(p, CELL(s), CELL(ds), lse[r], rest[r], delta[r], KEPT, PAIR);
            if (i32 row = at.warp_first + ROW; SUMS && row < p.queries && visible(p, PAIR))
                sums[(i64)row * p.keys + (tile.first + COLUMN)] += of_bias;
        }
        if (masked) EACH_CELL(STEP) CELL(ds) = visible(p, PAIR) ? CELL(ds) : 0;
        accumulate<DEPTH>(dq, ds, memory);
    });
    finish<DEPTH>(p, at, dq, q.rows, p.dq, p.k, true);
}

// The heads that share a slot of the sums take turns in one group, so that they are always added in the same order.
FN void backward_queries_in_turn(const Problem& p, Place at) {
    i32 batch_slot = at.batch, head_slot = at.head;
    f32* sums = p.sums + ((i64)batch_slot * p.head_slots + head_slot) * p.queries * p.keys;
    for (i32 batch = batch_slot; batch < p.batches; batch += p.batch_slots)
        for (i32 head = head_slot; head < p.heads; head += p.head_slots) {
            move_to_head(p, at, batch, head);
            if (DOCUMENTS) find_walk(p, at);
            backward_queries(p, at, sums);
            __syncthreads();
        }
}

template <bool KEYS, bool VALUES> FN void backward_keys(const Problem& p, const Place& at) {
    Owned<DEPTH> k = fetch_owned<DEPTH>(p, at, p.k, 0);
    Owned<WIDTH> v = fetch_owned<WIDTH>(p, at, p.v, 1);
    Totals<DEPTH> dk = {};
    Totals<WIDTH> dv = {};
    walk(p, at, [&] { hold(k), hold(v); }, [&](Tile tile, const char* memory, bool masked) {
        const f32 *lse = (const f32*)(memory + 2 * TILE_BYTES), *delta = lse + STEP, *rest = delta + STEP;
        Kept kept = draw_kept(p, at, tile);
        Scores s, ds;
        f32 sum[2 * BLOCKS] = {};
        multiply(s, k, memory);
        if (KEYS) multiply(ds, v, memory + TILE_BYTES);
        else EACH_CELL(STEP) CELL(ds) = 0;
        EACH_CELL(STEP) {
            f32 own_rest = PLAIN ? 0 : rest[COLUMN];
            f32 of_bias = differentiate(p, CELL(s), CELL(ds), lse[COLUMN], own_rest, delta[COLUMN], KEPT, PAIR);
            if (SUMS && visible(p, PAIR)) sum[r] += of_bias;
        }
        if (masked) EACH_CELL(STEP) if (!visible(p, PAIR)) CELL(s) = CELL(ds) = 0;
        if (SUMS && KEYS) EACH_ROW {
            f32 total = sum_of_lanes<4>(sum[r]);
            if (i32 row = at.warp_first + ROW; LANE % 4 == 0 && row < p.keys)
                p.sums[((i64)at.batch * p.heads + tile.head) * p.keys + row] += total;
        }
        if (VALUES) accumulate<WIDTH>(dv, s, memory + TILE_BYTES);
        if (KEYS) accumulate<DEPTH>(dk, ds, memory);
    });
    if (KEYS) finish<DEPTH>(p, at, dk, k.rows, p.dk, p.q, true);
    if (VALUES) finish<WIDTH>(p, at, dv, v.rows, p.dv, p.d_o, false);
}

// The launch has a group for each GROUP_ROWS owned rows of each slot. No length is zero.
BOUNDED_KERNEL(THREADS, RESIDENT)(const Problem p) {
    Place at = find_place(p);
    if constexpr (PASS == FORWARD) {
        forward(p, at);
    } else if constexpr (PASS == DQ) {
        SUMS ? backward_queries_in_turn(p, at) : backward_queries(p, at, nullptr);
    } else if constexpr (CHUNKS < 32) {
        backward_keys<true, true>(p, at);
    } else {
        // The totals of both gradients would not fit the registers, so each has a walk of its own.
        backward_keys<false, true>(p, at);
        __syncthreads();
        backward_keys<true, false>(p, at);
    }
}
