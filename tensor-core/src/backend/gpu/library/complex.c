// The primitives of complex numbers.

//# float
FN c64 complex_f32(f32 re, f32 im) { return pair_c64(re, im); }
FN c128 complex_f64(f64 re, f64 im) { return pair_c128(re, im); }

//# complex
FN $T pair_$T($P re, $P im) {
    $T z;
    z.re = re;
    z.im = im;
    return z;
}
FN c64 of_words_c64(u64 low, u64 high) { return pair_c64(OF_BITS_f32((u32)low), OF_BITS_f32((u32)(low >> 32))); }
FN c128 of_words_c128(u64 low, u64 high) { return pair_c128(OF_BITS_f64(low), OF_BITS_f64(high)); }
FN $T add_$T($T a, $T b) { return pair_$T(a.re + b.re, a.im + b.im); }
FN $T sub_$T($T a, $T b) { return pair_$T(a.re - b.re, a.im - b.im); }
FN $T mul_$T($T a, $T b) { return pair_$T(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re); }
FN $T mul_add_$T($T a, $T b, $T c) { return add_$T(mul_$T(a, b), c); }
FN $T neg_$T($T z) { return pair_$T(-z.re, -z.im); }
FN $T conj_$T($T z) { return pair_$T(z.re, -z.im); }
FN $P imag_$T($T z) { return z.im; }
FN $P abs_$T($T z) { return hypot_$P(z.re, z.im); }
FN $T sign_$T($T z) {
    $P size = abs_$T(z);
    return size == 0 ? pair_$T(0, 0) : pair_$T(z.re / size, z.im / size);
}
FN b8 eq_$T($T a, $T b) { return a.re == b.re && a.im == b.im; }
FN b8 ne_$T($T a, $T b) { return !eq_$T(a, b); }
FN b8 is_nan_$T($T z) { return ne_$T(z, z); }
FN b8 is_inf_$T($T z) { return is_inf_$P(z.re) || is_inf_$P(z.im); }

//# complex: sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
FN $T $N_$T($T z) { return cast_$W_$T(wide_$N_$W(cast_$T_$W(z))); }

//# complex: pow div
FN $T $N_$T($T a, $T b) { return cast_$W_$T(wide_$N_$W(cast_$T_$W(a), cast_$T_$W(b))); }
