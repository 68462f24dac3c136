// Philox4x32-10, and the distributions of `cpu/random.rs`. Each of those makes element `lane` of a block of four words.

//# any
FN void philox(u32* words, u64 key, u64 stream, u64 position) {
    u32 a = (u32)position, b = (u32)(position >> 32), c = (u32)stream, d = (u32)(stream >> 32);
    u32 low = (u32)key, high = (u32)(key >> 32);
    for (int pass = 0; pass < 10; pass++) {
        u64 first = (u64)a * 0xD2511F53u, second = (u64)c * 0xCD9E8D57u;
        a = (u32)(second >> 32) ^ b ^ low;
        b = (u32)second;
        c = (u32)(first >> 32) ^ d ^ high;
        d = (u32)first;
        low += 0x9E3779B9u;
        high += 0xBB67AE85u;
    }
    words[0] = a;
    words[1] = b;
    words[2] = c;
    words[3] = d;
}
FN u32 philox_word(const u32* words, u32 k) { return k & 2 ? (k & 1 ? words[3] : words[2]) : (k & 1 ? words[1] : words[0]); }
FN u64 philox_pair(const u32* words, u32 k) { return (u64)philox_word(words, 2 * k + 1) << 32 | philox_word(words, 2 * k); }
FN b8 draw_at_least_b8(const u32* words, u32 lane, u64 threshold, u64 unused) { return philox_word(words, lane) >= threshold; }
FN u64 upper_half(u64 a, u64 b) {
    u64 middle = (a >> 32) * (u32)b + ((u64)(u32)a * (u32)b >> 32), other = (u64)(u32)a * (b >> 32) + (u32)middle;
    return (a >> 32) * (b >> 32) + (middle >> 32) + (other >> 32);
}

//# integer
// A span of 0 stands for 2^64.
FN $T draw_integers_$T(const u32* words, u32 lane, u64 low, u64 span) {
    u64 fine = upper_half(philox_pair(words, 0), span), coarse = philox_pair(words, 1);
    return ($T)(low + (span == 0 ? coarse : upper_half(coarse, span) + (coarse * span + fine < fine)));
}

//# float
FN $T unit_$T(const u32* words, u32 k) { return ($T)(i64)(philox_pair(words, k) >> 11) / 9007199254740992.0f; }
FN $T draw_uniform_$T(const u32* words, u32 lane, u64 digits, u64 unused) {
    if (sizeof($T) == 8) return unit_$T(words, lane);
    return ($T)(philox_word(words, lane) >> (32 - digits)) * (1 / ($T)((u64)1 << digits));
}
// An angle is within an eighth of a turn, where these polynomials have the digits of an f32 and need no reduction.
FN $T small_sine_$T($T x) {
    $T z = x * x, series = mul_add_$T(mul_add_$T(-1.9515295891e-4f, z, 8.3321608736e-3f), z, -1.6666654611e-1f);
    return sizeof($T) == 8 ? sin_$T(x) : mul_add_$T(series * z, x, x);
}
FN $T small_cosine_$T($T x) {
    $T z = x * x, series = mul_add_$T(mul_add_$T(2.443315711809948e-5f, z, -1.388731625493765e-3f), z, 4.166664568298827e-2f);
    return sizeof($T) == 8 ? cos_$T(x) : mul_add_$T(mul_add_$T(series, z, -0.5f), z, 1);
}
FN $T draw_normal_$T(const u32* words, u32 lane, u64 first, u64 second) {
    b8 wide = sizeof($T) == 8;
    u32 quarter = wide ? words[2] : philox_word(words, lane | 1);
    $T above_zero = wide ? 1 - unit_$T(words, 0) : (($T)(i32)(philox_word(words, lane & 2) >> 1) + 0.5f) / 2147483648.0f;
    $T angle = ((wide ? unit_$T(words, 1) : ($T)(quarter >> 8) / 16777216.0f) - 0.5f) * half_pi_$T();
    $T radius = sqrt_$T(-2 * log_$T(above_zero)) * (quarter & 1 ? -1 : 1);
    $T sine = small_sine_$T(angle), cosine = small_cosine_$T(angle);
    return radius * (quarter & 2 ? (lane & 1 ? cosine : -sine) : (lane & 1 ? sine : cosine));
}
