// The primitives of the dtypes that are not complex. `text.rs` says how these files are read.

//# ordered
FN b8 eq_$T($T a, $T b) { return a == b; }
FN b8 ne_$T($T a, $T b) { return a != b; }
FN b8 lt_$T($T a, $T b) { return a < b; }
FN b8 le_$T($T a, $T b) { return a <= b; }
FN b8 gt_$T($T a, $T b) { return a > b; }
FN b8 ge_$T($T a, $T b) { return a >= b; }
FN b8 is_nan_$T($T x) { return x != x; }
FN $T maximum_$T($T a, $T b) { return (a < b || b != b) ? b : a; }
FN $T minimum_$T($T a, $T b) { return (a > b || b != b) ? b : a; }
FN $T conj_$T($T x) { return x; }
FN $T imag_$T($T x) { return 0; }

//# any
FN $T if_else_$T(b8 mask, $T then, $T otherwise) { return mask ? then : otherwise; }

//# bitwise
FN b8 add_b8(b8 a, b8 b) { return a | b; }
FN b8 bitwise_not_b8(b8 x) { return x ^ 1; }
FN $T bitwise_and_$T($T a, $T b) { return a & b; }
FN $T bitwise_or_$T($T a, $T b) { return a | b; }
FN $T bitwise_xor_$T($T a, $T b) { return a ^ b; }
FN $T bitwise_not_$T($T x) { return ~x; }
FN b8 is_inf_$T($T x) { return 0; }
FN $T of_words_$T(u64 low, u64 high) { return ($T)low; }

//# integer: floor ceil trunc round
FN $T $N_$T($T x) { return x; }

//# integer
// Signed overflow is undefined, so all that wraps is done unsigned.
FN $T add_$T($T a, $T b) { return ($T)(($U)a + ($U)b); }
FN $T sub_$T($T a, $T b) { return ($T)(($U)a - ($U)b); }
FN $T mul_$T($T a, $T b) { return ($T)(($U)a * ($U)b); }
FN $T neg_$T($T x) { return sub_$T(0, x); }
FN $T mul_add_$T($T a, $T b, $T c) { return add_$T(mul_$T(a, b), c); }
FN b8 negative_$T($T x) { return x < 1 && x != 0; }
FN $T abs_$T($T x) { return negative_$T(x) ? neg_$T(x) : x; }
FN $T sign_$T($T x) { return negative_$T(x) ? ($T)-1 : ($T)(x != 0); }
FN $T pow_$T($T x, $T exponent) {
    // A negative power truncates to 0, except of 1 and -1, where only its parity counts.
    if (negative_$T(exponent) && x != 1 && x != ($T)-1) return 0;
    $T result = 1;
    for ($U left = negative_$T(exponent) ? exponent & 1 : exponent; left > 0; left >>= 1) {
        if (left & 1) result = mul_$T(result, x);
        x = mul_$T(x, x);
    }
    return result;
}
FN $T floor_divide_$T($T x, $T by) {
    if (by == 0) return 0;
    if (negative_$T(by) && by == ($T)-1) return neg_$T(x);
    return x / by - (x % by != 0 && negative_$T(x) != negative_$T(by));
}
FN $T remainder_$T($T x, $T by) {
    if (by == 0 || (negative_$T(by) && by == ($T)-1)) return 0;
    $T rest = x % by;
    return rest != 0 && negative_$T(rest) != negative_$T(by) ? add_$T(rest, by) : rest;
}
FN $T shift_left_$T($T x, $T by) { return (u64)by < 8 * sizeof x ? ($T)(($U)x << by) : 0; }
FN $T shift_right_$T($T x, $T by) { return (u64)by < 8 * sizeof x ? ($T)(x >> by) : ($T)-negative_$T(x); }

//# float: sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf exp2 floor ceil trunc
FN $T $N_$T($T x) { return MATH_$T($N)(x); }

//# float: pow atan2 hypot copysign fmod
FN $T $N_$T($T a, $T b) { return MATH_$T($N)(a, b); }

//# float
FN $T of_words_$T(u64 low, u64 high) { return OF_BITS_$T(($U)low); }
FN f32 infinity_f32() { return OF_BITS_f32(0x7f800000u); }
FN f64 infinity_f64() { return OF_BITS_f64((u64)0x7ff << 52); }
FN $T add_$T($T a, $T b) { return a + b; }
FN $T sub_$T($T a, $T b) { return a - b; }
FN $T mul_$T($T a, $T b) { return a * b; }
FN $T div_$T($T a, $T b) { return a / b; }
FN $T neg_$T($T x) { return -x; }
FN $T mul_add_$T($T a, $T b, $T c) { return MATH_$T(fma)(a, b, c); }
FN $T abs_$T($T x) { return MATH_$T(fabs)(x); }
FN $T round_$T($T x) { return MATH_$T(rint)(x); }
FN $T sign_$T($T x) { return x > 0 ? 1 : x < 0 ? -1 : 0; }
FN b8 is_inf_$T($T x) { return abs_$T(x) == infinity_$T(); }
FN b8 finite_$T($T x) { return abs_$T(x) < infinity_$T(); }
FN $T floor_divide_$T($T x, $T by) {
    // Through the exact remainder: `floor(x / by)` is one too high where the quotient rounds up to a whole.
    if (by == 0) return x / by;
    $T rest = fmod_$T(x, by);
    $T close = (x - rest) / by - (rest != 0 && (rest < 0) != (by < 0) ? 1 : 0);
    $T down = floor_$T(close);
    return close == 0 ? copysign_$T(0, x / by) : close - down > 0.5f ? down + 1 : down;
}
FN $T remainder_$T($T x, $T by) {
    $T rest = fmod_$T(x, by);
    return rest != 0 && (rest < 0) != (by < 0) ? rest + by : rest;
}

//# ordered
// Integers in the order of the values, with NaN last and both zeros alike. A dtype of up to 32 bits is told by the low 32.
FN u64 key_f32(f32 x) {
    u32 bits = x == 0 ? 0 : BITS_f32(x);
    return x != x ? ~(u64)0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}
FN u64 key_f64(f64 x) {
    u64 bits = x == 0 ? 0 : BITS_f64(x);
    return x != x ? ~(u64)0 : bits >> 63 ? ~bits : bits | (u64)1 << 63;
}
FN u64 key_$T($T x) { return ($U)x ^ (($T)-1 < 1 ? ($U)1 << (8 * sizeof($U) - 1) : 0); }
