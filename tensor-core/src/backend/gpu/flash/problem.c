// Flash attention. One text gives three kernels, by PASS. In each, a group owns some rows of one head, walks over tiles
// of the other side, and alone writes its rows of the result, so no result depends on the order of the groups.
//
//   PASS     owns   walks over   computes
//   FORWARD  Q      K, V         O = P V, and each query's log-sum-exp
//   DQ       Q, dO  K, V         dQ = dS K, and each query's delta = O . dO
//   DKV      K, V   Q, dO        dK = dS' Q and dV = P' dO; it reads delta, so it runs after DQ
//
// `variant.rs` defines these:
//
//   DEPTH     The columns of Q and K, a multiple of 8  WIDTH     Those of V and O
//   WARPS     The warps of a group                     STEP      The rows of a tile
//   BLOCKS    A warp owns 16 rows for each             STAGES    The tiles in shared memory, 2 or more
//   RESIDENT  The groups that must fit the registers of one SM
//   HOLD      1 keeps the owned rows in registers, and 0 reads them from shared memory for each tile
//   WGMMA     1 takes the two products from `hopper.c`
//   PLAIN     1 if a score is only a product times a positive scale
//   BIAS_BYTES  Of an element of the bias, or 0 for none. BIAS_BY_QUERY and BIAS_BY_KEY say along which axes it varies
//   SUMS      1 if this pass adds up the gradient of the bias: DQ for each pair, or DKV for each key
//   WINDOW    1 if a query may miss the first keys. DOCUMENTS and FORMULA come from `terms.rs`
//   DROPOUT   1 if some weights are dropped
//   ONE_TILE  1 if this is DQ and one tile has all the keys. It then takes the rounding of O out of delta
#define FORWARD 0
#define DQ 1
#define DKV 2

// Rows and columns are signed here, since their differences are compared.
#undef THREAD
#undef TIMES
#undef LANE
#undef MOST
#define THREAD ((i32)threadIdx.x)
#define TIMES(i, count) _Pragma("unroll") for (i32 i = 0; i < (count); i++)
#define LANE (THREAD & 31)
#define MOST(a, b) ((a) > (b) ? (a) : (b))

// The columns are adjacent. The start and the strides, which count halves, are multiples of 16 bytes.
struct Tensor { u16* start; i64 batch_stride, head_stride, row_stride; };

// Its batches are two axes, of which the inner has `period` positions. The keys are adjacent.
struct Bias { const void* start; i64 outer_stride, inner_stride, head_stride, row_stride, period; };

// A weight stays if its Philox word is `threshold` or more, and is then multiplied by `boost`.
struct Dropout { u64 key, stream, position; u32 threshold; f32 boost; };

// `problem.rs` fills in the fields, in this order.
struct Problem {
    Tensor q, k, v, o, dq, dk, dv, d_o;
    Bias bias;
    Dropout dropout;
    f32* lse;    // [3, batches, heads, queries]: each query's lse, rest and peak. See `weight` and `LOUD`.
    f32* delta;  // [batches, heads, queries]
    f32* sums;   // For SUMS, zeros at first: [batch slots, head slots, queries, keys], or [batches, heads, keys].
    i64 all_queries;  // Of all batches and heads. Working it out here makes a kernel spill.
    i32 batches, heads, key_heads, queries, keys;
    i32 batch_slots, head_slots;  // The batches and the heads that have groups of their own.
    i32 offset;                   // Query q sees the keys up to q + offset. With `keys` here, it sees all.
    i32 band;                     // See `find_place`.
    f32 scale;
    i32 mends;        // See `mend`.
    i32 least_ahead;  // For WINDOW, query q sees the keys from q + least_ahead on.
#ifdef TERMS
    Terms terms;
#endif
};

constexpr i32 THREADS = 32 * WARPS, WARP_ROWS = 16 * BLOCKS, GROUP_ROWS = WARPS * WARP_ROWS;
constexpr i32 TEAM_ROWS = WGMMA ? 4 * WARP_ROWS : WARP_ROWS;  // Of the warps that multiply together.
static_assert(DEPTH % 8 == 0 && WIDTH % 8 == 0 && MOST(DEPTH, WIDTH) <= 256, "");
static_assert((STEP == 16 || STEP == 32 || STEP == 64) && (WARPS == 4 || WARPS == 8), "");

FN i32 least(i32 a, i32 b) { return LEAST(a, b); }
FN i32 owned_length(const Problem& p) { return PASS == DKV ? p.keys : p.queries; }
FN i32 walked_length(const Problem& p) { return PASS == DKV ? p.queries : p.keys; }
FN i32 query_of(i32 owned, i32 walked) { return PASS == DKV ? walked : owned; }
FN i32 key_of(i32 owned, i32 walked) { return PASS == DKV ? owned : walked; }

FN u16* row_of(const Tensor& x, i32 batch, i32 head, i32 row) {
    return x.start + batch * x.batch_stride + head * x.head_stride + row * x.row_stride;
}

FN i64 query_index(const Problem& p, i32 batch, i32 head, i32 q) {
    return ((i64)batch * p.heads + head) * p.queries + q;
}

FN f32* rests(const Problem& p) { return p.lse + p.all_queries; }
FN f32* peaks(const Problem& p) { return p.lse + 2 * p.all_queries; }

// What a group works on.
struct Place {
    i32 batch, key_head, head, end_head;  // The query heads: one, or for DKV all that share the key head.
    i32 first, warp_first;                // The first owned row of the group, and of the warp.
    i32 begin, end;                       // The walked rows that causality, the window and the documents leave.
    i32 same_begin, same_end;             // The walked rows that are known to be of the document of all owned rows.
    i64 bias;                             // Where the batch's bias starts.
};

// For DKV, `head` is a key head.
FN void move_to_head(const Problem& p, Place& at, i32 batch, i32 head) {
    i32 sharing = p.heads / p.key_heads;
    at.batch = batch;
    at.head = head * (PASS == DKV ? sharing : 1);
    at.end_head = at.head + (PASS == DKV ? sharing : 1);
    at.key_head = at.head / sharing;
    i32 period = p.bias.period;
    at.bias = batch / period * p.bias.outer_stride + batch % period * p.bias.inner_stride;
}

#if DOCUMENTS
// The least of the threads' numbers. No tile may be in shared memory or on its way.
FN i32 least_of_group(i32 x) {
    i32* of_warps = (i32*)shared_memory();
    TIMES(i, 5) x = least(x, of_lane(x, LANE ^ 1 << i));
    if (LANE == 0) of_warps[THREAD / 32] = x;
    __syncthreads();
    TIMES(warp, WARPS) x = least(x, of_warps[warp]);
    __syncthreads();
    return of_first_lane(x);
}

// Cuts the walk down to the first and the last row whose id lies between those of the owned rows. The low half of an id
// serves for that.
FN void keep_to_documents(const Problem& p, Place& at) {
    auto id = [&](bool of_key, i32 head, i32 row) {
        return of_key ? key_document(p.terms, at.batch, head, 0, row) : query_document(p.terms, at.batch, head, row, 0);
    };
    at.same_begin = at.same_end = 0;
    if (at.end_head > at.head + 1 && (p.terms.at[0].head != 0 || p.terms.at[1].head != 0)) return;
    i64 first = id(PASS == DKV, at.head, at.first);
    i64 own = id(PASS == DKV, at.head, LEAST(at.first + THREAD % GROUP_ROWS, owned_length(p) - 1));
    i32 low = least_of_group((i32)own), high = ~least_of_group(~(i32)own), begin = at.end, end = 0;
    _Pragma("unroll 8") for (i32 row = at.begin + THREAD; row < at.end; row += THREADS) {
        i32 other = (i32)id(PASS != DKV, at.head, row);
        if (other >= low && other <= high) begin = LEAST(begin, row), end = row + 1;
    }
    begin = least_of_group(begin), end = ~least_of_group(~end);
    bool is_same = own == first;
    if (low == high) for (i32 row = begin + THREAD; row < end; row += THREADS) is_same &= id(PASS != DKV, at.head, row) == first;
    if (least_of_group(is_same)) at.same_begin = begin, at.same_end = end;
    at.begin = begin / STEP * STEP, at.end = end;
}
#endif

FN void find_walk(const Problem& p, Place& at) {
    at.begin = PASS == DKV ? MOST(at.first - p.offset, 0) / STEP * STEP : 0;
    at.end = PASS == DKV ? p.queries : LEAST(at.first + GROUP_ROWS + p.offset, p.keys);
    if (WINDOW && PASS == DKV) at.end = LEAST(at.first + GROUP_ROWS - p.least_ahead, p.queries);
    if (WINDOW && PASS != DKV) at.begin = MOST(at.first + p.least_ahead, 0) / STEP * STEP;
#if DOCUMENTS
    keep_to_documents(p, at);
#endif
}

// Groups start roughly in order. Heads go in bands, whose tiles fit the L2 cache, and a band's longest walks go first.
FN Place find_place(const Problem& p) {
    i32 parts = (owned_length(p) + GROUP_ROWS - 1) / GROUP_ROWS, group = blockIdx.x;
    i32 band_start = group / (parts * p.band) * p.band, band = LEAST(p.band, p.batch_slots * p.head_slots - band_start);
    i32 within = group - band_start * parts, slot = band_start + within % band, part = within / band;
    Place at;
    move_to_head(p, at, slot / p.head_slots, slot % p.head_slots);
    at.first = (PASS == DKV ? part : parts - 1 - part) * GROUP_ROWS;
    at.warp_first = at.first + of_first_lane(THREAD / 32) * WARP_ROWS;  // So the compiler knows that lanes agree.
    find_walk(p, at);
    return at;
}

// STEP walked rows, and the query head that they are for.
struct Tile { i32 head, first; };

// A lane holds rows r < 2 BLOCKS of its warp's, and of each, two columns c in every 8 of a product.
#define EACH_ROW TIMES(r, 2 * BLOCKS)
#define EACH_CELL(columns) EACH_ROW TIMES(c, (columns) / 4)
#define CELL(x) x[r / 2][c / 2][r % 2 * 2 + c % 2]
#define ROW (8 * r + LANE / 4)
#define COLUMN (c / 2 * 8 + c % 2 + LANE % 4 * 2)

// The arguments that name the pair of a cell.
#define PAIR at, tile.head, query_of(at.warp_first + ROW, tile.first + COLUMN), \
    key_of(at.warp_first + ROW, tile.first + COLUMN)

template <int LANES> FN f32 sum_of_lanes(f32 x) {
    TIMES(i, 5) if (1 << i < LANES) x += shuffle_xor(x, 1 << i);
    return x;
}
