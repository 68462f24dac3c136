// Attention for a few queries of $T, to keys and values of $A, with a bias of $V. `split_keys.rs` defines these:
//
//   DEPTH, WIDTH  The columns of a key and of a value     ROWS   The queries of a group, of heads that share their keys
//   LANES         The threads of a team                   RUNS   Each holds this many runs of 8 columns of a row
//   LOADS         The keys of a team                      WHOLE  1 if each run is whole, dense and aligned to 16 bytes
//   BIASED        1 if there is a bias                    DOCUMENTS and FORMULA come from `terms.rs`
//
// Some keys are summed up as their largest score `top`, the `total` of exp(score - top), and the values times those.

// Where all keys are hidden, any number serves to shift the scores.
FN f32 shift_of(f32 top) { return top == OF_BITS_f32(0xff800000) ? 0 : top; }
FN f32 weight_of(f32 score, f32 top) { return fast_exp2((score - shift_of(top)) * 1.44269504f); }
FN $T result_of(f32 sum, f32 total) { return cast_f32_$T(total == 0 ? sum : sum / total); }

//# attend_to_split
// A group takes one split of a head's keys. If there are several, it leaves WIDTH sums, the top and the total for each
// of its queries in `partial`, which is [splits, rows of the result, WIDTH + 2].
template <class T> struct ALIGNED(16) Run { u32 words[2 * sizeof(T)]; };

template <class T> FN T element(const Run<T>& run, u32 e) {
    if constexpr (sizeof(T) == 4) return OF_BITS_f32(run.words[e]);
    else return (T)(run.words[e / 2] >> e % 2 * 16);
}

// Past the last column there are zeros.
template <u32 COLUMNS, class T> FN Run<T> load_run(const T* row, ix step, u32 run) {
    Run<T> held = {};
    if constexpr (WHOLE) {
        if (COLUMNS == LANES * RUNS * 8 || run < COLUMNS / 8) held = ((const Run<T>*)row)[run];
    } else {
        TIMES(e, 8) if (run * 8 + e < COLUMNS) {
            T x = row[(run * 8 + e) * step];
            if constexpr (sizeof(T) == 4) held.words[e] = BITS_f32(x);
            else held.words[e / 2] |= (u32)x << e % 2 * 16;
        }
    }
    return held;
}

FN f32 sum_over_teams(f32 x) {
    TIMES(turn, 5) if (1 << turn >= LANES) x += shuffle_xor(x, 1 << turn);
    return x;
}

#define IN4(T, x) IN(T, x), ix x##_batch, ix x##_head, ix x##_row, ix x##_column
#define ROW4(x, head, row) (&AT(x, batch * x##_batch + (head) * x##_head + (row) * x##_row))

#ifdef TERMS
#define AND_TERMS , const Terms terms
#else
#define AND_TERMS
#endif

// The splits cover the keys from `start` to before `len`. Query `i` sees those from `i + first - queries` to
// `i + last - queries`. The result has its heads inside its rows if `interleaves`.
BOUNDED_KERNEL(256, 2)($T* out, f32* partial, IN4($T, q), IN4($A, k), IN4($A, v), IN4($V, bias), ix batches, ix key_heads,
                       ix sharing, ix queries, ix start, ix len, ix first, ix last, ix splits, ix interleaves,
                       u32 scale AND_TERMS) {
    constexpr u32 TEAMS = 256 / LANES;
    SHARED f32 sums[8][ROWS][WIDTH], tops[8][ROWS], totals[8][ROWS];
    ix rows = sharing * queries, tiles = (rows + ROWS - 1) / ROWS, heads = key_heads * sharing;
    ix first_row = GROUP % tiles * ROWS, key_head = GROUP / tiles % key_heads;
    ix batch = GROUP / tiles / key_heads % batches, split = GROUP / tiles / key_heads / batches;
    ix own = start + split * (LOADS * TEAMS) + THREAD / LANES;
    u32 lane = THREAD % LANES, warp = THREAD / 32;

    // What lies past an end is read from the last place before it, and not used.
    Run<$A> keys[LOADS][RUNS], values[LOADS][RUNS];
    TIMES(u, LOADS) TIMES(i, RUNS) {
        ix key = LEAST(own + u * TEAMS, len - 1);
        keys[u][i] = load_run<DEPTH>(ROW4(k, key_head, key), k_column, i * LANES + lane);
        values[u][i] = load_run<WIDTH>(ROW4(v, key_head, key), v_column, i * LANES + lane);
    }
    TIMES(r, ROWS) {
        ix row = LEAST(first_row + r, rows - 1), head = key_head * sharing + row / queries, query = row % queries;
        Run<$T> asked[RUNS];
        TIMES(i, RUNS) asked[i] = load_run<DEPTH>(ROW4(q, head, query), q_column, i * LANES + lane);
        f32 scores[LOADS], nothing = OF_BITS_f32(0xff800000), top = nothing, total = 0;
        bool is_seen[LOADS];
        TIMES(u, LOADS) {
            ix key = own + u * TEAMS;
            f32 dot = 0, added = BIASED ? cast_$V_f32(ROW4(bias, head, query)[LEAST(key, len - 1) * bias_column]) : 0;
            TIMES(i, RUNS) TIMES(e, 8) dot = fmaf(load_$T(element(asked[i], e)), load_$A(element(keys[u][i], e)), dot);
            TIMES(turn, 5) if (1 << turn < LANES) dot += shuffle_xor(dot, 1 << turn);
            is_seen[u] = key < len && key + queries >= query + first && key + queries <= query + last && added != nothing;
            f32 score = dot * OF_BITS_f32(scale);
            key = LEAST(key, len - 1);
#if DOCUMENTS
            is_seen[u] &= query_document(terms, batch, head, query, key) == key_document(terms, batch, head, query, key);
#endif
#if FORMULA
            score = new_score(terms, batch, head, query, key, score);
            is_seen[u] &= score != nothing;
#endif
            scores[u] = is_seen[u] ? score + added : nothing;
            top = fmaxf(top, scores[u]);
        }
        TIMES(turn, 5) if (1 << turn >= LANES) top = fmaxf(top, shuffle_xor(top, 1 << turn));
        f32 mixed[RUNS * 8] = {};
        // A hidden value is left out, since even a weight of zero would let a NaN through.
        TIMES(u, LOADS) if (is_seen[u]) {
            f32 weight = weight_of(scores[u], top);
            total += weight;
            TIMES(c, RUNS * 8) mixed[c] = fmaf(weight, load_$A(element(values[u][c / 8], c % 8)), mixed[c]);
        }
        TIMES(c, RUNS * 8) {
            u32 column = (c / 8 * LANES + lane) * 8 + c % 8;
            f32 sum = sum_over_teams(mixed[c]);
            if (THREAD % 32 < LANES && column < WIDTH) sums[warp][r][column] = sum;
        }
        total = sum_over_teams(total);
        if (THREAD % 32 == 0) tops[warp][r] = top, totals[warp][r] = total;
    }
    SYNC();
    for (u32 i = THREAD; i < ROWS * WIDTH && first_row + i / WIDTH < rows; i += 256) {
        u32 r = i / WIDTH, column = i % WIDTH;
        f32 top = tops[0][r], total = 0, sum = 0;
        TIMES(w, 8) top = fmaxf(top, tops[w][r]);
        TIMES(w, 8) {
            f32 weight = weight_of(tops[w][r], top);
            total = fmaf(weight, totals[w][r], total), sum = fmaf(weight, sums[w][r][column], sum);
        }
        ix head = key_head * sharing + (first_row + r) / queries, query = (first_row + r) % queries;
        ix row = batch * heads * queries + (interleaves ? query * heads + head : head * queries + query);
        if (splits == 1) {
            out[row * WIDTH + column] = result_of(sum, total);
        } else {
            f32* left = partial + (split * batches * heads * queries + row) * (WIDTH + 2);
            left[column] = sum;
            if (column == 0) left[WIDTH] = top, left[WIDTH + 1] = total;
        }
    }
}

//# join_splits
KERNEL($T* out, const f32* partial, ix rows, ix width, ix splits) {
    EACH(i, rows * width) {
        f32 nothing = OF_BITS_f32(0xff800000), top = nothing, total = 0, sum = 0;
        for (ix first = 0; first < splits; first += 16) {
            f32 sums[16], tops[16], totals[16], old = top;
            TIMES(u, 16) {
                const f32* left = partial + (LEAST(first + u, splits - 1) * rows + i / width) * (width + 2);
                sums[u] = left[i % width], tops[u] = left[width], totals[u] = left[width + 1];
            }
            TIMES(u, 16) top = fmaxf(top, tops[u]);
            total *= weight_of(old, top), sum *= weight_of(old, top);
            TIMES(u, 16) if (first + u < splits) {
                f32 weight = weight_of(tops[u], top);
                total = fmaf(weight, totals[u], total), sum = fmaf(weight, sums[u], sum);
            }
        }
        out[i] = result_of(sum, total);
    }
}
