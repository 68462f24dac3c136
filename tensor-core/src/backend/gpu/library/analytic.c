// The methods of `dtype/math/complex.rs`, which explains them, in the widest complex dtype that the device has.

//# float
FN f32 exp_limit_f32() { return 88; }
FN f64 exp_limit_f64() { return 709; }
FN f32 large_f32() { return 1e4f; }
FN f64 large_f64() { return 1e9; }
FN f32 huge_f32() { return 8.5070587e37f; }
FN f64 huge_f64() { return 4.4942328371557893e307; }
FN f32 lift_f32() { return 67108864.0f; }
FN f64 lift_f64() { return 18014398509481984.0; }
FN f32 tiny_f32() { return 1.17549435e-38f * lift_f32(); }
FN f64 tiny_f64() { return 2.2250738585072014e-308 * lift_f64(); }
FN f32 half_pi_f32() { return 1.57079637f; }
FN f64 half_pi_f64() { return 1.5707963267948966; }
FN f32 ln2_f32() { return 0.693147182f; }
FN f64 ln2_f64() { return 0.6931471805599453; }
FN f32 per_log2_f32() { return 1.44269502f; }
FN f64 per_log2_f64() { return 1.4426950408889634; }
FN f32 per_log10_f32() { return 0.434294492f; }
FN f64 per_log10_f64() { return 0.4342944819032518; }
FN $T nan_$T() { return OF_BITS_$T(~($U)0 >> 1); }

//# complex
FN $P extent_$T($T z) { return MATH_$P(fmax)(abs_$P(z.re), abs_$P(z.im)); }
FN $P scale_$T($T z) { return extent_$T(z) > huge_$P() ? 0.5f : extent_$T(z) < tiny_$P() ? lift_$P() : 1; }
FN $T times_$T($T z, $P by) { return pair_$T(z.re * by, z.im * by); }
FN $T over_$T($T z, $P by) { return pair_$T(z.re / by, z.im / by); }
FN $T rescaled_$T($T z) { return times_$T(z, scale_$T(z) * scale_$T(z)); }
FN $T times_i_$T($T z) { return pair_$T(-z.im, z.re); }
FN $T over_i_$T($T z) { return pair_$T(z.im, -z.re); }
FN $T cis_$T($P y) { return pair_$T(cos_$P(y), sin_$P(y)); }
FN $P plus_norm_$T($P addend, $T z) {
    $P re = z.re * z.re, im = z.im * z.im;
    $P terms[5] = {mul_add_$P(z.re, z.re, -re), mul_add_$P(z.im, z.im, -im), addend, re, im};
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 1; i < 5; i++) {
            $P a = terms[i - 1], b = terms[i], sum = a + b, from_b = sum - a;
            terms[i] = sum;
            terms[i - 1] = (a - (sum - from_b)) + (b - from_b);
        }
    }
    return terms[0] + terms[1] + terms[2] + terms[3] + terms[4];
}
FN $P log_abs_$T($T z) {
    if (extent_$T(z) >= 0.5f && extent_$T(z) < 2) return log1p_$P(plus_norm_$T(-1, z)) / 2;
    $P whole = log_$P(abs_$T(rescaled_$T(z)));
    return scale_$T(z) == 1 ? whole : whole - 2 * log_$P(scale_$T(z));
}
FN $T times_exp_$T($T z, $P x, $P factor) {
    for ($P limit = exp_limit_$P(); x > limit; x = LEAST(x, 3 * limit) - limit) {
        z = times_$T(z, factor * exp_$P(limit));
        factor = 1;
    }
    return times_$T(z, factor * exp_$P(x));
}
FN $T wide_div_$T($T z, $T by) {
    if (by.re == 0 && by.im == 0) return over_$T(z, 0);
    $P z_scale = scale_$T(z), by_scale = scale_$T(by);
    $T a = rescaled_$T(z), b = rescaled_$T(by), quotient;
    if (abs_$P(b.re) >= abs_$P(b.im)) {
        $P ratio = b.im / b.re;
        quotient = over_$T(pair_$T(a.re + a.im * ratio, a.im - a.re * ratio), b.re + b.im * ratio);
    } else {
        $P ratio = b.re / b.im;
        quotient = over_$T(pair_$T(a.re * ratio + a.im, a.im * ratio - a.re), b.im + b.re * ratio);
    }
    return z_scale == by_scale ? quotient : times_$T(quotient, (by_scale * by_scale) / (z_scale * z_scale));
}
FN $T wide_sqrt_$T($T z) {
    if (is_inf_$P(z.im)) return pair_$T(infinity_$P(), z.im);
    if (z.re == 0 && z.im == 0) return pair_$T(0, z.im);
    $T w = rescaled_$T(z);
    $P larger = sqrt_$P((abs_$P(w.re) + abs_$T(w)) / 2) / scale_$T(z), smaller = abs_$P(z.im) / (2 * larger);
    return z.re < 0 ? pair_$T(smaller, copysign_$P(larger, z.im)) : pair_$T(larger, copysign_$P(smaller, z.im));
}
FN $T wide_exp_$T($T z) {
    if (z.im == 0) return pair_$T(exp_$P(z.re), z.im);
    if (is_inf_$P(z.re) && !finite_$P(z.im)) return z.re < 0 ? pair_$T(0, copysign_$P(0, z.im)) : pair_$T(z.re, nan_$P());
    return times_exp_$T(cis_$T(z.im), z.re, 1);
}
FN $T wide_expm1_$T($T z) {
    if (!(abs_$P(z.re) < 1)) return sub_$T(wide_exp_$T(z), pair_$T(1, 0));
    $T turn = cis_$T(z.im);
    $P half_sin = sin_$P(z.im / 2);
    return pair_$T(expm1_$P(z.re) * turn.re - 2 * half_sin * half_sin, exp_$P(z.re) * turn.im);
}
FN $T wide_log_$T($T z) { return pair_$T(log_abs_$T(z), atan2_$P(z.im, z.re)); }
FN $T wide_log1p_$T($T z) {
    if (z.im == 0 && z.re >= -1) return pair_$T(log1p_$P(z.re), z.im);
    if (!(z.re > -0.5f && extent_$T(z) < 2)) return wide_log_$T(pair_$T(z.re + 1, z.im));
    return pair_$T(log1p_$P(plus_norm_$T(2 * z.re, z)) / 2, atan2_$P(z.im, 1 + z.re));
}
FN $T wide_pow_$T($T z, $T exponent) {
    $P n = exponent.re;
    if (exponent.im == 0) {
        if (n == 0) return pair_$T(1, 0);
        if (n == 1) return z;
        if (n == 2) return mul_$T(z, z);
        if (n == 0.5f) return wide_sqrt_$T(z);
        if (z.im == 0 && z.re > 0 && finite_$P(z.re) && finite_$P(n)) return pair_$T(pow_$P(z.re, n), z.im * n);
        if (abs_$P(n) <= 64 && n == trunc_$P(n)) {
            $T square = z;
            u32 left = (u32)abs_$P(n);
            for (; (left & 1) == 0; left >>= 1) square = mul_$T(square, square);
            $T power = square;
            for (left >>= 1; left > 0; left >>= 1) {
                square = mul_$T(square, square);
                if (left & 1) power = mul_$T(power, square);
            }
            if (finite_$P(power.re) && finite_$P(power.im) && extent_$T(power) > tiny_$P()) {
                return n < 0 ? wide_div_$T(pair_$T(1, 0), power) : power;
            }
        }
    }
    return wide_exp_$T(mul_$T(exponent, wide_log_$T(z)));
}
FN $T wide_sinh_$T($T z) {
    if (z.im == 0) return pair_$T(sinh_$P(z.re), z.im);
    if (!finite_$P(z.im) && (z.re == 0 || is_inf_$P(z.re))) return pair_$T(z.re, nan_$P());
    $T turn = cis_$T(z.im);
    if (abs_$P(z.re) > exp_limit_$P()) return times_exp_$T(pair_$T(sign_$P(z.re) * turn.re, turn.im), abs_$P(z.re), 0.5f);
    return pair_$T(sinh_$P(z.re) * turn.re, cosh_$P(z.re) * turn.im);
}
FN $T wide_cosh_$T($T z) {
    if (z.im == 0) return pair_$T(cosh_$P(z.re), z.im * copysign_$P(1, z.re));
    if (!finite_$P(z.im) && z.re == 0) return pair_$T(nan_$P(), 0);
    if (!finite_$P(z.im) && is_inf_$P(z.re)) return pair_$T(infinity_$P(), nan_$P());
    $T turn = cis_$T(z.im);
    if (abs_$P(z.re) > exp_limit_$P()) return times_exp_$T(pair_$T(turn.re, sign_$P(z.re) * turn.im), abs_$P(z.re), 0.5f);
    return pair_$T(cosh_$P(z.re) * turn.re, sinh_$P(z.re) * turn.im);
}
FN $T wide_tanh_$T($T z) {
    if (z.im == 0) return pair_$T(tanh_$P(z.re), z.im);
    if (!finite_$P(z.im) && z.re == 0) return pair_$T(z.re, nan_$P());
    if (!finite_$P(z.im) && is_inf_$P(z.re)) return pair_$T(sign_$P(z.re), copysign_$P(0, z.im));
    $T turn = cis_$T(z.im);
    if (abs_$P(z.re) > 22 && finite_$P(z.im)) {
        $P decay = exp_$P(-abs_$P(z.re));
        return pair_$T(sign_$P(z.re), 4 * turn.im * turn.re * decay * decay);
    }
    $P s = sinh_$P(z.re);
    return over_$T(pair_$T(s * cosh_$P(z.re), turn.im * turn.re), s * s + turn.re * turn.re);
}
// The real part of asin, or else of acos, and the imaginary part of asin.
FN $T inverse_sine_$T($T z, b8 sine) {
    if (extent_$T(z) > large_$P()) {
        $P re = sine ? atan2_$P(z.re, abs_$P(z.im)) : atan2_$P(abs_$P(z.im), z.re);
        return pair_$T(re, copysign_$P(log_abs_$T(z) + ln2_$P(), z.im));
    }
    $T minus = wide_sqrt_$T(pair_$T(1 - z.re, -z.im)), plus = wide_sqrt_$T(pair_$T(z.re + 1, z.im));
    $P re = sine ? atan2_$P(z.re, minus.re * plus.re - minus.im * plus.im) : 2 * atan2_$P(minus.re, plus.re);
    return pair_$T(re, copysign_$P(asinh_$P(minus.re * plus.im - minus.im * plus.re), z.im));
}
FN $T wide_asin_$T($T z) { return z.re == 0 ? pair_$T(z.re, asinh_$P(z.im)) : inverse_sine_$T(z, 1); }
FN $T wide_acos_$T($T z) { return conj_$T(z.re == 0 ? pair_$T(half_pi_$P(), asinh_$P(z.im)) : inverse_sine_$T(z, 0)); }
FN $T wide_acosh_$T($T z) {
    $T angle = wide_acos_$T(z);
    return pair_$T(abs_$P(angle.im), z.im != z.im ? z.im : copysign_$P(angle.re, z.im));
}
FN $T wide_atanh_$T($T z) {
    $P x = abs_$P(z.re), y = abs_$P(z.im);
    $T w;
    if (x == 0) {
        w = pair_$T(0, atan_$P(y));
    } else if (is_inf_$T(z)) {
        w = pair_$T(0, y != y ? y : half_pi_$P());
    } else if (extent_$T(z) > large_$P()) {
        w = wide_div_$T(pair_$T(1, 0), pair_$T(x, y));
        w.im += half_pi_$P();
    } else if (x == 1 && y < 1 / large_$P()) {
        w = pair_$T((ln2_$P() - log_$P(y)) / 2, y == 0 ? 0 : atan2_$P(2, -y) / 2);
    } else {
        w = pair_$T(log1p_$P(4 * x / ((1 - x) * (1 - x) + y * y)) / 4, atan2_$P(2 * y, -plus_norm_$T(-1, z)) / 2);
    }
    return pair_$T(copysign_$P(w.re, z.re), copysign_$P(w.im, z.im));
}
FN $T wide_cos_$T($T z) { return wide_cosh_$T(times_i_$T(z)); }
FN $T wide_asinh_$T($T z) { return over_i_$T(wide_asin_$T(times_i_$T(z))); }

//# complex: sin tan atan
FN $T wide_$N_$T($T z) { return over_i_$T(wide_$Nh_$T(times_i_$T(z))); }

//# complex: log2 log10
FN $T wide_$N_$T($T z) {
    $T w = times_$T(wide_log_$T(z), per_$N_$P());
    return z.im == 0 ? pair_$T($N_$P(abs_$P(z.re)), w.im) : w;
}
