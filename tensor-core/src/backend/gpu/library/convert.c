// The rules of `dtype/convert.rs`: each dtype from i64, u64, f32 and f64, to which every source widens exactly.

//# any
FN f32 widen_bf16(bf16 x) { return OF_BITS_f32((u32)x << 16); }
FN bf16 narrow_bf16(f32 x) {
    u32 bits = BITS_f32(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
FN f32 widen_f16(f16 x) {
    u32 size = x & 0x7fff;
    u32 subnormal = BITS_f32((f32)size * (1.0f / 16777216.0f));
    u32 normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    return OF_BITS_f32((u32)(x & 0x8000) << 16 | (size < 0x0400 ? subnormal : normal));
}
FN f16 narrow_f16(f32 x) {
    u32 size = BITS_f32(x) & 0x7fffffff;
    // Next to 0.5 an f32 has steps of 2^-24, as a subnormal half has, so the addition does the rounding.
    u32 subnormal = BITS_f32(OF_BITS_f32(size) + 0.5f) - (126u << 23);
    u32 normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    return (BITS_f32(x) >> 16 & 0x8000) | (x != x ? 0x7e00 : size < 113u << 23 ? subnormal : LEAST(normal, 0x7c00));
}
FN f32 widen_f8e5m2(f8e5m2 x) { return widen_f16((f16)(x << 8)); }
FN f32 widen_f8e4m3(f8e4m3 x) {
    u32 size = x & 0x7f, subnormal = BITS_f32((f32)size * (1.0f / 512.0f));
    return OF_BITS_f32((u32)(x & 0x80) << 24 | (size < 8 ? subnormal : size == 0x7f ? 0x7fc00000 : (size << 20) + (120u << 23)));
}
// Likewise, to `fraction` bits and an exponent with this `bias`. What is too large gets the code `top`.
FN u8 narrow_to_byte(f32 x, u32 fraction, u32 bias, u32 top) {
    u32 size = BITS_f32(x) & 0x7fffffff, cut = 23 - fraction, beside = (128 - bias + cut) << 23;
    u32 subnormal = BITS_f32(OF_BITS_f32(size) + OF_BITS_f32(beside)) - beside;
    u32 normal = (size - ((127 - bias) << 23) + (1u << (cut - 1)) - 1 + (size >> cut & 1)) >> cut;
    return (BITS_f32(x) >> 24 & 0x80) | (x != x ? 0x7f : size < (128 - bias) << 23 ? subnormal : LEAST(normal, top));
}
FN f8e4m3 narrow_f8e4m3(f32 x) { return narrow_to_byte(x, 3, 7, 0x7e); }
FN f8e5m2 narrow_f8e5m2(f32 x) { return narrow_to_byte(x, 2, 15, 0x7c); }

// Rounding to odd first makes a second rounding, to a narrow float, give what one would have.
FN f32 to_odd(f32 nearest, u32 above, u32 below) { return OF_BITS_f32((BITS_f32(nearest) - above) | above | below); }
FN f32 odd_f32(f32 x) { return x; }
FN f32 odd_f64(f64 x) {
    f32 nearest = from_f64_f32(x);
    f64 back = abs_f64((f64)nearest);
    return to_odd(nearest, back > abs_f64(x), back < abs_f64(x));
}
FN f32 odd_u64(u64 x) {
    f32 nearest = (f32)x;
    if (nearest == 18446744073709551616.0f) return to_odd(nearest, 1, 0);
    return to_odd(nearest, (u64)nearest > x, (u64)nearest < x);
}
FN f32 odd_i64(i64 x) { return x < 0 ? -odd_u64(0 - (u64)x) : odd_u64((u64)x); }

// Devices differ in what they make of a NaN, so its bits are moved as a processor moves them.
FN f32 from_f64_f32(f64 x) {
    u64 bits = BITS_f64(x);
    return x == x ? (f32)x : OF_BITS_f32((u32)(bits >> 63) << 31 | 0x7fc00000u | ((u32)(bits >> 29) & 0x3fffff));
}
FN f64 from_f32_f64(f32 x) {
    u64 bits = BITS_f32(x);
    return x == x ? (f64)x : OF_BITS_f64(bits >> 31 << 63 | (u64)0x7ff8 << 48 | (bits & 0x3fffff) << 29);
}

//# float
// NaN and what is out of range give the least value.
FN i32 whole32_$T($T x) { return abs_$T(x) < 2147483648.0f ? (i32)x : (i32)0x80000000u; }
FN i64 whole64_$T($T x) { return abs_$T(x) < 9223372036854775808.0f ? (i64)x : (i64)((u64)1 << 63); }

//# any: i64 u64 f32 f64
FN b8 from_$N_b8($N x) { return x != 0; }

//# narrow: i64 u64 f32 f64
FN $T from_$N_$T($N x) { return narrow_$T(odd_$N(x)); }

//# float: i64 u64 f32 f64
FN $T from_$N_$T($N x) { return ($T)x; }

//# integer: i64 u64
FN $T from_$N_$T($N x) { return ($T)x; }

//# integer: f32 f64
FN u64 from_$N_u64($N x) {
    $N top = 9223372036854775808.0f;
    return (u64)whole64_$N(x >= top && x < 2 * top ? x - 2 * top : x);
}
FN $T from_$N_$T($N x) { return ($T)-1 < 1 && sizeof($T) < 8 ? ($T)whole32_$N(x) : ($T)whole64_$N(x); }
