// The checks around cuSOLVER. Any thread that has a doubt sets the one word, and the host then takes over.
#define IS_SINGLE (sizeof($P) == 4)
#define EPSILON (IS_SINGLE ? ($P)1.1920929e-7f : ($P)2.220446e-16f)
// Between these, no product, quotient or sum of squares leaves the range.
#define HUGE_SIZE (IS_SINGLE ? ($P)4e12f : ($P)1e34f * ($P)1e34f * ($P)1e34f)
#define TINY_SIZE (1 / HUGE_SIZE)

//# take_matrices
enum { LOWER = 1, UPPER = 2, UNIT_DIAGONAL = 4, REAL_DIAGONAL = 8, MIRRORED = 16, CONJUGATED = 32, NO_TINY_DIAGONAL = 64, FULL_RANK = 128 };

// `to` lies by columns. It may be null, or be `from` itself.
KERNEL(GLOBAL $T* to, GLOBAL i32* doubt, IN3($T, from), ix count, ix rows, ix columns, ix how) {
    EACH(i, count) {
        ix row = i % rows, column = i / rows % columns, which = i / rows / columns;
        $T x = cast_$P_$T(0);
        if (row == column || how & (row > column ? LOWER : UPPER)) x = AT3(from, which, row, column);
        else if (how & MIRRORED) x = conj_$T(AT3(from, which, column, row));
        if (how & CONJUGATED) x = conj_$T(x);
        if (row == column && how & REAL_DIAGONAL) x = cast_$P_$T(cast_$T_$P(x));
        if (row == column && how & UNIT_DIAGONAL) x = cast_$P_$T(1);
        $P size = abs_$T(x);
        bool is_sound = size <= HUGE_SIZE && !(row == column && how & NO_TINY_DIAGONAL && size < TINY_SIZE);
        // A pivot that is only the rounding of its column might have been zero.
        if (how & FULL_RANK && row < column && column < rows) is_sound &= abs_$T(AT3(from, which, column, column)) > 16 * EPSILON * size;
        if (!is_sound) *doubt = 1;
        if (to) to[i] = x;
    }
}

//# check_vectors
// `left` and `right` must be the identity, and `images` the vectors times their values, which must be in order.
KERNEL(GLOBAL i32* doubt, IN3($T, left), IN3($T, right), IN3($T, images), IN3($T, vectors), IN($P, values), ix count, ix rows, ix n,
       ix descends) {
    $P rounding = EPSILON * (16 + 8 * sqrt_$P(($P)rows));
    EACH(i, count) {
        ix row = i % rows, column = i / rows % n, which = i / rows / n;
        $P value = AT(values, which * n + column), before = column ? AT(values, which * n + column - 1) : value;
        $P first = abs_$P(AT(values, which * n)), last = abs_$P(AT(values, which * n + n - 1)), largest = first > last ? first : last;
        $T residual = sub_$T(AT3(images, which, row, column), mul_$T(AT3(vectors, which, row, column), cast_$P_$T(value)));
        bool is_sound = largest >= TINY_SIZE && abs_$T(residual) <= rounding * largest;
        is_sound &= descends ? before >= value && value >= 0 : before <= value;
        if (row < n) {
            $T unit = cast_$P_$T(row == column);
            is_sound &= abs_$T(sub_$T(AT3(left, which, row, column), unit)) <= rounding;
            is_sound &= abs_$T(sub_$T(AT3(right, which, row, column), unit)) <= rounding;
        }
        if (!is_sound) *doubt = 1;
    }
}
