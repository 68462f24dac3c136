// Writes a draw, or a part of one.

//# draw
// The result is `kept` elements out of every `period` of the whole draw, from `start`.
typedef struct ALIGNED(4 * sizeof($T) < 16 ? 4 * sizeof($T) : 16) { $T lanes[4]; } Run;
KERNEL(GLOBAL $T* out, ix count, u64 key, u64 stream, u64 position, ix per_block, ix start, ix kept, ix period,
       u64 first, u64 second) {
    EACH(job, (count + 3) / 4) {
        u32 words[4];
        ix line = 4 * job < kept ? 0 : 4 * job / kept, column = 4 * job - line * kept;
        u64 at = start + (u64)line * period + column, held = ~(u64)0;
        if (per_block == 4 && at % 4 == 0 && column + 4 <= kept && 4 * job + 4 <= count) {
            Run run;
            philox(words, key, stream, position + at / 4);
            TIMES(lane, 4) run.lanes[lane] = draw_$V_$T(words, lane, first, second);
            ((GLOBAL Run*)out)[job] = run;
            continue;
        }
        for (ix i = 4 * job; i < LEAST(count, 4 * job + 4); i++) {
            u64 block = at >> (per_block / 2);
            if (block != held) philox(words, key, stream, position + block);
            held = block;
            out[i] = draw_$V_$T(words, (u32)(at & (per_block - 1)), first, second);
            at++;
            if (++column == kept) column = 0, at += (u64)period - kept;
        }
    }
}
