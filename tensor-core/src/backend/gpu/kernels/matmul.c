// Matrix products over a batch of two axes. `$T` is read, `$C` is summed, and `$A` is written.

#define MATRICES(x) IN($T, x), ix x##_outer, ix x##_inner, ix x##_row, ix x##_column
#define ELEMENT(x, r, c) cast_$T_$C(AT(x, which / inner * x##_outer + which % inner * x##_inner + (r) * x##_row + (c) * x##_column))
#define PRODUCT GLOBAL $A* out, MATRICES(a), MATRICES(b), IN($T, bias), ix biased, ix batch, ix inner, ix m, ix k, ix n
#define STORE(r, c, sum) out[(which * m + (r)) * n + (c)] = cast_$C_$A(biased ? add_$C(sum, cast_$T_$C(AT(bias, c))) : (sum))

//# tiled
// A group makes 64 by 64 results, a thread 4 by 4 of them, from 16 steps of `k` at a time.
KERNEL(PRODUCT) {
    SHARED $C left[16][65], right[16][65];
    ix down = (m + 63) / 64, across = (n + 63) / 64;
    u32 x = THREAD % 16, y = THREAD / 16;
    for (ix tile = GROUP; tile < batch * down * across; tile += GROUPS) {
        ix which = tile / across / down, top = tile / across % down * 64, side = tile % across * 64;
        $C zero = cast_i32_$C(0), sums[16], totals[16];
        for (int i = 0; i < 16; i++) sums[i] = totals[i] = zero;
        for (ix first = 0; first < k; first += 16) {
            for (u32 at = THREAD; at < 1024; at += 256) {
                // Neighbouring threads read along whichever axis is dense.
                u32 r = a_column == 1 ? at / 16 : at % 64, p = a_column == 1 ? at % 16 : at / 64;
                left[p][r] = top + r < m && first + p < k ? ELEMENT(a, top + r, first + p) : zero;
                u32 c = b_row == 1 ? at / 16 : at % 64, q = b_row == 1 ? at % 16 : at / 64;
                right[q][c] = side + c < n && first + q < k ? ELEMENT(b, first + q, side + c) : zero;
            }
            SYNC();
            for (int p = 0; p < 16; p++) {
                TIMES(i, 16) sums[i] = mul_add_$C(left[p][y + i / 4 * 16], right[p][x + i % 4 * 16], sums[i]);
            }
            // Sums of sums keep the error of a long product small.
            if (first % 256 == 240) {
                for (int i = 0; i < 16; i++) {
                    totals[i] = add_$C(totals[i], sums[i]);
                    sums[i] = zero;
                }
            }
            SYNC();
        }
        for (int i = 0; i < 16; i++) {
            ix r = top + y + i / 4 * 16, c = side + x + i % 4 * 16;
            if (r < m && c < n) STORE(r, c, add_$C(totals[i], sums[i]));
        }
    }
}

//# thin
// For products that would leave a tile mostly empty: `lanes` threads share one result.
KERNEL(PRODUCT, ix lanes) {
    SHARED $C all[256];
    u32 per_group = 256 / (u32)lanes, lane = THREAD % (u32)lanes;
    for (ix first = GROUP * per_group; first < batch * m * n; first += GROUPS * per_group) {
        ix job = first + THREAD / (u32)lanes, which = job / n / m, r = job / n % m, c = job % n;
        $C total = cast_i32_$C(0);
        for (ix start = lane; start < k && which < batch; start += 256 * lanes) {
            $C sum = cast_i32_$C(0);
            for (ix p = start; p < LEAST(k, start + 256 * lanes); p += lanes) sum = mul_add_$C(ELEMENT(a, r, p), ELEMENT(b, p, c), sum);
            total = add_$C(total, sum);
        }
        all[THREAD] = total;
        SYNC();
        for (u32 left = (u32)lanes / 2; left > 0; left /= 2) {
            if (lane < left) all[THREAD] = add_$C(all[THREAD], all[THREAD + left]);
            SYNC();
        }
        if (lane == 0 && which < batch) STORE(r, c, all[THREAD]);
    }
}

//# pad_matrices
// Copies matrices of 16-bit cells into larger ones, with zeros added. A thread writes 16 bytes.
typedef struct ALIGNED(16) { u16 cells[8]; } Run;
KERNEL(GLOBAL u16* out, IN3(u16, x), ix x_rows, ix x_columns, ix rows, ix columns, ix count) {
    EACH(job, (count + 7) / 8) {
        ix first = job * 8, which = first / columns / rows, r = first / columns % rows, c = first % columns;
        Run run;
        TIMES(e, 8) {
            run.cells[e] = first + e < count && r < x_rows && c < x_columns ? AT3(x, which, r, c) : 0;
            if (++c == columns) c = 0, r++;
            if (r == rows) r = 0, which++;
        }
        if (first + 8 <= count) ((GLOBAL Run*)out)[job] = run;
        else TIMES(e, 8) if (first + e < count) out[first + e] = run.cells[e];
    }
}

//# mend
// Puts or adds a product into `to`. What is not finite is summed again, without the terms whose left factor is -0.
KERNEL(GLOBAL $T* to, ix to_at, ix to_outer, IN($T, product), IN3($T, a), IN3($T, b), ix count, ix m, ix k,
       ix n, ix adds) {
    EACH_FEW(first, count, 4) {
        $T sums[4];
        TIMES(u, 4) if (first + u * 256 < count) sums[u] = AT(product, first + u * 256);
        TIMES(u, 4) if (first + u * 256 < count) {
            ix job = first + u * 256, c = job % n, r = job / n % m, which = job / n / m;
            $T sum = finite_$T(sums[u]) ? sums[u] : 0;
            for (ix p = 0; p < k && !finite_$T(sums[u]); p++) {
                $T left = AT3(a, which, r, p);
                if (left != 0 || copysign_$T(1, left) > 0) sum += left * AT3(b, which, p, c);
            }
            GLOBAL $T* place = &AT(to, which * to_outer + r * n + c);
            *place = adds ? *place + sum : sum;
        }
    }
}
