// From the product of a query and a key to its weight: the scale, the formula, the bias, the masks and dropout.
//
// `head` counts the query heads.

#define INFINITE __uint_as_float(0x7f800000)
constexpr f32 LOG2_E = 1.44269504f;

// A row's first maximum, for which `weight` never computes inf - inf. A mask may be as low as an f32 goes.
constexpr f32 LOWEST = PLAIN ? -2e38f : -3.40282347e38f;

// A plain score stays unscaled, so that its weight takes one fmaf.
FN f32 score(const Problem& p, f32 dot, const Place& at, i32 head, i32 q, i32 k) {
    if (PLAIN) return dot;
    q = LEAST(q, p.queries - 1), k = LEAST(k, p.keys - 1);
    f32 x = dot * p.scale;
#if FORMULA
    x = new_score(p.terms, at.batch, head, q, k, x);
#endif
    if (BIAS_BYTES == 0) return x;
    i64 row = at.bias + head * p.bias.head_stride + (BIAS_BY_QUERY ? q * p.bias.row_stride : 0);
    k = BIAS_BY_KEY ? k : 0;
    f32 bias = BIAS_BYTES == 2 ? widen(((const u16*)p.bias.start + row)[k]) : ((const f32*)p.bias.start + row)[k];
    return bias == -INFINITE || (FORMULA && x == -INFINITE) ? -INFINITE : x + bias;
}

FN f32 score_slope(const Problem& p, f32 dot, const Place& at, i32 head, i32 q, i32 k) {
#if FORMULA
    return new_score_slope(p.terms, at.batch, head, LEAST(q, p.queries - 1), LEAST(k, p.keys - 1), dot * p.scale);
#else
    return 1;
#endif
}

FN f32 scaled(const Problem& p, f32 score) { return PLAIN ? score * p.scale : score; }
FN bool hides(f32 score) { return !PLAIN && score == -INFINITE; }

// exp(score - top) / 2^rest. With plain scores a query's `lse` is all of its log-sum-exp, and there is no `rest`. With
// others it is only the maximum: beside a bias of -1e9 on every key, the logarithm of the sum would be rounded away.
FN f32 weight(const Problem& p, f32 score, f32 top, f32 rest) {
    return fast_exp2(PLAIN ? fmaf(score, p.scale * LOG2_E, top * -LOG2_E) : fmaf(score - top, LOG2_E, -rest));
}

// That one fmaf leaves the rounding error of `top` in the exponent, which overflows once the scores are large enough. A
// query with a plain score past this gets an lse of NaN, so that `mend` computes all that depends on it.
constexpr f32 LOUD = 1 << 20;

FN bool visible(const Problem& p, const Place& at, i32 head, i32 q, i32 k) {
    bool seen = PASS == DKV ? (q < p.queries) & (q >= k - p.offset) : k <= LEAST(q + p.offset, p.keys - 1);
    if (WINDOW) seen &= k - q >= p.least_ahead;
#if DOCUMENTS
    q = LEAST(q, p.queries - 1), k = LEAST(k, p.keys - 1);
    seen &= query_document(p.terms, at.batch, head, q, k) == key_document(p.terms, at.batch, head, q, k);
#endif
    return seen;
}

enum Sight { NONE, SOME, ALL };

// Which pairs are visible, between `rows` owned rows and the tile that starts at `walked`.
FN Sight sight(const Problem& p, const Place& at, i32 owned, i32 rows, i32 walked) {
    i32 q0 = query_of(owned, walked), q1 = LEAST(query_of(owned + rows, walked + STEP), p.queries) - 1;
    i32 k0 = key_of(owned, walked), k1 = LEAST(key_of(owned + rows, walked + STEP), p.keys) - 1;
    if (owned >= owned_length(p) || k0 > q1 + p.offset || (WINDOW && k1 < q0 + p.least_ahead)) return NONE;
    bool whole = walked + STEP <= walked_length(p) && k1 <= q0 + p.offset;
    if (WINDOW) whole &= k0 >= q1 + p.least_ahead;
    if (DOCUMENTS) whole &= walked >= at.same_begin && walked + STEP <= at.same_end;
    return whole ? ALL : SOME;
}

// Bit i says whether dropout keeps the weight of key k + i, for i < count. These are the bits of one draw for all the
// scores in row-major order, in which a block of Philox serves four.
FN u32 kept_run(const Problem& p, const Place& at, i32 head, i32 q, i32 k, i32 count) {
    u64 first = (u64)query_index(p, at.batch, head, q) * p.keys + k;
    u32 bits = 0, skipped = first % 4;
    _Pragma("unroll 2") for (u32 block = 0; 4 * block < skipped + count; block++) {
        u32 words[4];
        philox(words, p.dropout.key, p.dropout.stream, p.dropout.position + first / 4 + block);
        TIMES(i, 4) bits |= (u32)(words[i] >= p.dropout.threshold) << (4 * block + i);
    }
    return bits >> skipped;
}

// Bit c of `rows[r]` says whether dropout keeps that cell.
struct Kept { u32 rows[2 * BLOCKS]; };
#define KEPT (!DROPOUT || kept.rows[r] >> c & 1)

// The lanes share out the tile's runs of 16 keys, so that no block is drawn twice, and then fetch their cells' bits.
FN Kept draw_kept(const Problem& p, const Place& at, Tile tile) {
    Kept kept = {};
    if (!DROPOUT) return kept;
    constexpr i32 RUNS = (PASS == DKV ? WARP_ROWS : STEP) / 16, TURNS = (WARP_ROWS * STEP + 511) / 512;
    i32 q0 = query_of(at.warp_first, tile.first), k0 = key_of(at.warp_first, tile.first);
    u32 drawn[TURNS], runs[2 * BLOCKS][STEP / 4];
    TIMES(i, TURNS) drawn[i] = kept_run(p, at, tile.head, q0 + (32 * i + LANE) / RUNS, k0 + LANE % RUNS * 16, 16);
    EACH_CELL(STEP) {
        i32 q = query_of(ROW, COLUMN), k = key_of(ROW, COLUMN);
        // Several cells of a lane lie in one run, and the first of them fetches it.
        i32 first_r = PASS == DKV ? r / 2 * 2 : r, first_c = PASS == DKV ? c : c / 4 * 4;
        if (r == first_r && c == first_c)
            runs[r][c] = of_lane(drawn[query_of(8 * r, c / 2 * 8) * RUNS / 32], (q * RUNS + k / 16) % 32);
        kept.rows[r] |= (runs[first_r][first_c] >> k % 16 & 1) << c;
    }
    return kept;
}
