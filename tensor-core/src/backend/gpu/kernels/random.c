// The distributions of `cpu/random.rs`.

//# draw
#define WORD(k) ((k) & 2 ? ((k) & 1 ? words[3] : words[2]) : ((k) & 1 ? words[1] : words[0]))
#define PAIR(k) ((u64)WORD(2 * (k) + 1) << 32 | WORD(2 * (k)))
#define UNIT(bits) (($T)(i64)((bits) >> 11) / 9007199254740992.0f)

#if defined(VARIANT_uniform)
FN $T drawn(const u32* words, u32 lane, u64 digits, u64 unused) {
    return sizeof($T) == 8 ? UNIT(PAIR(lane)) : ($T)(WORD(lane) >> (32 - digits)) * (1 / ($T)((u64)1 << digits));
}
#elif defined(VARIANT_at_least)
FN $T drawn(const u32* words, u32 lane, u64 threshold, u64 unused) { return WORD(lane) >= threshold; }
#elif defined(VARIANT_integers)
FN u64 upper(u64 a, u64 b) {
    u64 middle = (a >> 32) * (u32)b + ((u64)(u32)a * (u32)b >> 32), other = (u64)(u32)a * (b >> 32) + (u32)middle;
    return (a >> 32) * (b >> 32) + (middle >> 32) + (other >> 32);
}
// A span of 0 stands for 2^64.
FN $T drawn(const u32* words, u32 lane, u64 low, u64 span) {
    u64 fine = upper(PAIR(0), span), coarse = PAIR(1);
    return ($T)(low + (span == 0 ? coarse : upper(coarse, span) + (coarse * span + fine < fine)));
}
#else
// An angle is within an eighth of a turn, where these polynomials have the digits of an f32 and need no reduction.
FN $T sine_of($T x) {
    $T z = x * x, series = mul_add_$T(mul_add_$T(-1.9515295891e-4f, z, 8.3321608736e-3f), z, -1.6666654611e-1f);
    return sizeof($T) == 8 ? sin_$T(x) : mul_add_$T(series * z, x, x);
}
FN $T cosine_of($T x) {
    $T z = x * x, series = mul_add_$T(mul_add_$T(2.443315711809948e-5f, z, -1.388731625493765e-3f), z, 4.166664568298827e-2f);
    return sizeof($T) == 8 ? cos_$T(x) : mul_add_$T(mul_add_$T(series, z, -0.5f), z, 1);
}
FN $T drawn(const u32* words, u32 lane, u64 first, u64 second) {
    b8 wide = sizeof($T) == 8;
    u32 quarter = wide ? words[2] : WORD(lane | 1);
    $T above_zero = wide ? 1 - UNIT(PAIR(0)) : (($T)(i32)(WORD(lane & 2) >> 1) + 0.5f) / 2147483648.0f;
    $T angle = ((wide ? UNIT(PAIR(1)) : ($T)(quarter >> 8) / 16777216.0f) - 0.5f) * half_pi_$T();
    $T radius = sqrt_$T(-2 * log_$T(above_zero)) * (quarter & 1 ? -1 : 1), sine = sine_of(angle), cosine = cosine_of(angle);
    return radius * (quarter & 2 ? (lane & 1 ? cosine : -sine) : (lane & 1 ? sine : cosine));
}
#endif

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
            TIMES(lane, 4) run.lanes[lane] = drawn(words, lane, first, second);
            ((GLOBAL Run*)out)[job] = run;
            continue;
        }
        for (ix i = 4 * job; i < LEAST(count, 4 * job + 4); i++) {
            u64 block = at >> (per_block / 2);
            if (block != held) philox(words, key, stream, position + block);
            held = block;
            out[i] = drawn(words, (u32)(at & (per_block - 1)), first, second);
            at++;
            if (++column == kept) column = 0, at += (u64)period - kept;
        }
    }
}
