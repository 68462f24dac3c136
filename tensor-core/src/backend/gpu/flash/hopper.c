// The two products of `tiles.c` on `wgmma`. They read the same shared memory, and fill the same registers.
// No model shows a compiler's fault, so a change here needs a card. `verify.rs` is the net for the next such fault.
static_assert(BLOCKS == 1, "a warpgroup's 64 rows must be adjacent");
static_assert(!HOLD, "NVRTC 13.0 reuses the registers of a left side that is kept from one tile to the next");

// Describes rows from a multiple of 1024 bytes on: 1024 bytes to the next 64 columns, the bytes to the next 8 rows, and
// the 128-byte swizzle. Sizes count 16 bytes.
FN u64 describe(const char* rows, i32 block, i32 slice) {
    u32 start = shared_address(rows) / 16 + swizzled(16 * block, 2 * slice) / 16;
    return (start + (1024 / 16 << 16)) | (u64)(8 * ROW_BYTES / 16) << 32 | 1ull << 62;
}

template <int COLUMNS> FN void multiply(Scores& s, const Owned<COLUMNS>& x, const char* tile) {
    const char* team_rows = x.rows - of_first_lane(THREAD / 32) % 4 * WARP_ROWS * ROW_BYTES;
    wgmma_fence();
    TIMES(d, SLICES(COLUMNS)) wgmma<false>(s[0], describe(team_rows, 0, d), describe(tile, 0, d), d > 0);
    wgmma_commit_and_wait();
    EACH_CELL(STEP) pin(CELL(s));
}

template <int COLUMNS> FN void accumulate(Totals<COLUMNS>& totals, const Scores& s, const char* tile) {
    // The slices of one instruction: 128 columns if they divide the row, and else 64.
    constexpr i32 PIECE = SLICES(COLUMNS) % 8 == 0 ? 8 : 4;
    u32 a[STEP / 16][4];
    TIMES(n, STEP / 16) TIMES(i, 4) pin(a[n][i] = packed(s, 0, n, i));
    EACH_CELL(16 * SLICES(COLUMNS)) pin(CELL(totals));
    wgmma_fence();
    TIMES(n, STEP / 16) TIMES(i, SLICES(COLUMNS) / PIECE)
        wgmma<true>(((f32(*)[2 * PIECE][4])totals[0])[i], a[n], describe(tile, n, PIECE * i), true);
    wgmma_commit_and_wait();
    EACH_CELL(16 * SLICES(COLUMNS)) pin(CELL(totals));
}
