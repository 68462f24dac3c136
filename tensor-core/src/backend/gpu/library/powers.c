// Keeps the power of two apart from a long product, which may leave the dtype's range.

//# float
FN $T times_power_$T($T x, i32 power) { return power == 0 ? x : MATH_$T(ldexp)(x, power); }
// Leaves a size from a half to 1, and adds the rest to the power. Two such powers can be added.
FN $T without_power_$T($T x, i32* power) {
    i32 own = 0;
    $T rest = MATH_$T(frexp)(x, &own);
    own = *power + (finite_$T(x) ? own : 0);
    *power = own > 1 << 29 ? 1 << 29 : own < -(1 << 29) ? -(1 << 29) : own;
    return rest;
}

//# complex
FN $T times_power_$T($T z, i32 power) { return pair_$T(times_power_$P(z.re, power), times_power_$P(z.im, power)); }
FN $T without_power_$T($T z, i32* power) {
    i32 before = *power;
    without_power_$P(maximum_$P(abs_$P(z.re), abs_$P(z.im)), power);
    return times_power_$T(z, before - *power);
}

//# integer
FN $T times_power_$T($T x, i32 power) { return x; }
FN $T without_power_$T($T x, i32* power) { return x; }
