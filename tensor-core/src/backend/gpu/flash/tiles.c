// Tiles in shared memory, their two products, and the walk over them.

constexpr i32 CHUNKS = MOST(DEPTH, WIDTH) <= 64 ? 8 : MOST(DEPTH, WIDTH) <= 128 ? 16 : 32;  // Of 16 bytes, in a row.
constexpr i32 ROW_BYTES = 16 * CHUNKS, OWNED_BYTES = GROUP_ROWS * ROW_BYTES, TILE_BYTES = STEP * ROW_BYTES;
// Shared memory has the owned rows of one or two tensors, then the stages: two tiles, and for DKV each query's numbers.
constexpr i32 STAGES_START = (PASS == FORWARD ? 1 : 2) * OWNED_BYTES;
constexpr i32 STAGE_BYTES = 2 * TILE_BYTES + (PASS == DKV ? 1024 : 0);
static_assert(STAGES_START + STAGES * STAGE_BYTES == SHARED_BYTES, "the launch gives another size");

// The slices of 16 columns that products take of a row, which is padded with zeros.
#define SLICES(columns) (WGMMA ? ((columns) + 63) / 64 * 4 : ((columns) + 15) / 16)
typedef f32 Scores[BLOCKS][STEP / 8][4];
template <int COLUMNS> using Totals = f32[BLOCKS][2 * SLICES(COLUMNS)][4];

// Rows lie in squares of 8 rows by 8 chunks, permuted so that a column of chunks covers all the banks.
FN i32 swizzled(u32 row, u32 chunk) {
    return row / 8 * 8 * ROW_BYTES + chunk / 8 * 1024 + row % 8 * 128 + (chunk ^ row) % 8 * 16;
}

// The address 16 `block` rows below and 16 `slice` columns to the right of a spot in the first slice. The constant is
// added last, so that it becomes part of the instruction. Rows start at multiples of 128 bytes.
FN u32 moved(const char* rows, i32 spot, i32 block, i32 slice) {
    return ((shared_address(rows) + spot) ^ (slice % 4 * 32)) + (slice / 4 * 1024 + block * 16 * ROW_BYTES);
}

template <int ROWS, int COLUMNS>
FN void fetch_rows(char* to, const Tensor& x, i32 batch, i32 head, i32 first, i32 length) {
    // The threads take whole squares at once, so that each one's spot in a square stays the same.
    constexpr i32 ACROSS = LEAST(CHUNKS, 16), DOWN = THREADS / ACROSS;
    TIMES(half, CHUNKS / ACROSS) {
        i32 row = THREAD / ACROSS, chunk = THREAD % ACROSS + half * ACROSS;
        i32 left = chunk < COLUMNS / 8 ? length - first - row : 0;
        const u16* from = row_of(x, batch, head, first + row) + 8 * chunk;
        TIMES(i, ROWS / DOWN) {
            cp_async_16(to + swizzled(row, chunk) + i * DOWN * ROW_BYTES, from, i * DOWN < left);
            from += DOWN * x.row_stride;
        }
    }
}

// A warp's rows of one tensor, as the left side of a product.
template <int COLUMNS> struct Owned { char* rows; u32 held[HOLD ? BLOCKS : 1][HOLD ? SLICES(COLUMNS) : 1][4]; };

template <int COLUMNS> FN Owned<COLUMNS> fetch_owned(const Problem& p, const Place& at, const Tensor& x, i32 which) {
    char* rows = shared_memory() + which * OWNED_BYTES;
    fetch_rows<GROUP_ROWS, COLUMNS>(rows, x, at.batch, PASS == DKV ? at.key_head : at.head, at.first, owned_length(p));
    return {rows + (at.warp_first - at.first) * ROW_BYTES};
}

template <int COLUMNS> FN void hold(Owned<COLUMNS>& x) {
    i32 spot = swizzled(LANE % 16, LANE / 16);
    if (HOLD) TIMES(m, BLOCKS) TIMES(d, SLICES(COLUMNS)) ldmatrix(x.held[m][d], moved(x.rows, spot, m, d));
}

// The lanes hold a product just as the next one wants its left side, so scores never leave the registers.
FN u32 packed(const Scores& s, i32 m, i32 n, i32 i) {
    return pack(s[m][2 * n + i / 2][i % 2 * 2], s[m][2 * n + i / 2][i % 2 * 2 + 1]);
}

#if !WGMMA
// s = x times the transposed tile
template <int COLUMNS> FN void multiply(Scores& s, const Owned<COLUMNS>& x, const char* tile) {
    i32 left = swizzled(LANE % 16, LANE / 16), right = swizzled(LANE % 8 + LANE / 16 * 8, LANE / 8 % 2);
    EACH_CELL(STEP) CELL(s) = 0;
    TIMES(d, SLICES(COLUMNS)) {
        u32 a[BLOCKS][4], b[4];
        TIMES(m, BLOCKS) {
            if (HOLD) TIMES(i, 4) a[m][i] = x.held[m][d][i];
            else ldmatrix(a[m], moved(x.rows, left, m, d));
        }
        TIMES(n, STEP / 16) {
            ldmatrix(b, moved(tile, right, n, d));
            TIMES(m, BLOCKS) mma(s[m][2 * n], a[m], b[0], b[1]), mma(s[m][2 * n + 1], a[m], b[2], b[3]);
        }
    }
}

// totals += s times the tile
template <int COLUMNS> FN void accumulate(Totals<COLUMNS>& totals, const Scores& s, const char* tile) {
    i32 right = swizzled(LANE % 16, LANE / 16);
    TIMES(n, STEP / 16) {
        u32 a[BLOCKS][4], b[4];
        TIMES(m, BLOCKS) TIMES(i, 4) a[m][i] = packed(s, m, n, i);
        TIMES(d, SLICES(COLUMNS)) {
            ldmatrix_trans(b, moved(tile, right, n, d));
            TIMES(m, BLOCKS) mma(totals[m][2 * d], a[m], b[0], b[1]), mma(totals[m][2 * d + 1], a[m], b[2], b[3]);
        }
    }
}
#endif

// The next tile of which the group sees something. Past the last, its head is `end_head` or more.
FN Tile next_tile(const Problem& p, const Place& at, Tile tile) {
    // DQ has one head, and spills more with the loop over heads.
    if (PASS == DQ) {
        for (tile.first += STEP; tile.first < at.end; tile.first += STEP)
            if (sight(p, at, at.first, GROUP_ROWS, tile.first) != NONE) return {at.head, tile.first};
        return {at.end_head, tile.first};
    }
    for (tile.first += STEP; tile.head < at.end_head; tile.head++, tile.first = at.begin)
        for (; tile.first < at.end; tile.first += STEP)
            if (sight(p, at, at.first, GROUP_ROWS, tile.first) != NONE) return tile;
    return tile;
}

FN void fetch_tile(const Problem& p, const Place& at, Tile tile, i32 stage) {
    char* to = shared_memory() + STAGES_START + stage * STAGE_BYTES;
    if (tile.head < at.end_head) {
        i32 head = PASS == DKV ? tile.head : at.key_head, q = tile.first + THREAD, length = walked_length(p);
        fetch_rows<STEP, DEPTH>(to, PASS == DKV ? p.q : p.k, at.batch, head, tile.first, length);
        fetch_rows<STEP, WIDTH>(to + TILE_BYTES, PASS == DKV ? p.d_o : p.v, at.batch, head, tile.first, length);
        if (PASS == DKV && THREAD < STEP) {
            f32* numbers = (f32*)(to + 2 * TILE_BYTES) + THREAD;
            cp_async_4(numbers, p.lse + query_index(p, at.batch, head, q), q < p.queries);
            cp_async_4(numbers + STEP, p.delta + query_index(p, at.batch, head, q), q < p.queries);
            if (!PLAIN) cp_async_4(numbers + 2 * STEP, rests(p) + query_index(p, at.batch, head, q), q < p.queries);
        }
    }
    cp_async_commit();
}

// Calls `begin()` once the owned rows have come, and `step(tile, its memory, is some of it hidden)` for each tile of
// which the warp sees something. The next STAGES - 1 tiles are then on their way.
template <class Begin, class Step> FN void walk(const Problem& p, const Place& at, Begin begin, Step step) {
    Tile queue[STAGES];
    cp_async_commit();
    TIMES(i, STAGES - 1) {
        queue[i] = next_tile(p, at, i == 0 ? Tile{at.head, at.begin - STEP} : queue[i - 1]);
        fetch_tile(p, at, queue[i], i);
    }
    cp_async_wait<STAGES - 1>();
    __syncthreads();
    begin();
    for (i32 stage = 0; queue[0].head < at.end_head; stage = stage == STAGES - 1 ? 0 : stage + 1) {
        queue[STAGES - 1] = next_tile(p, at, queue[STAGES - 2]);
        Tile tile = {PASS == DKV ? queue[0].head : at.head, queue[0].first};
        Sight seen = sight(p, at, at.warp_first & -TEAM_ROWS, TEAM_ROWS, tile.first);
        cp_async_wait<STAGES - 2>();
#if WGMMA
        fence_proxy_async();
#endif
        __syncthreads();  // This tile has come, and no warp still reads the last one, whose room is taken next.
        fetch_tile(p, at, queue[STAGES - 1], stage == 0 ? STAGES - 1 : stage - 1);
        if (seen != NONE) step(tile, shared_memory() + STAGES_START + stage * STAGE_BYTES, seen == SOME);
        if (ONE_TILE) break;  // Without a loop, the totals need no registers until the last product.
        TIMES(i, STAGES - 1) queue[i] = queue[i + 1];
    }
}
