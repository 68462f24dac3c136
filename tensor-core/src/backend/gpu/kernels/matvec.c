// `x · weightsᵀ + bias` for ROWS rows of `x`, which reads each weight once. A team of LANES threads makes COLUMNS columns
// of the result, and a thread has AHEAD pieces of each in flight. A piece is a run of eight halves, or else a span of
// `blocks.c`, and then the group first rounds its inputs into shared memory.
#define SUMS (ROWS * COLUMNS)
#define TILE (LANES * AHEAD)
// The threads that add up their sums before those go to shared memory.
#define JOINED (WARPS ? 32 : 1)

// Adds the products of four signed bytes.
FN i32 dot_of_bytes(u32 a, u32 b, i32 sum) {
#if __CUDA_ARCH__ >= 610
    return __dp4a((i32)a, (i32)b, sum);
#else
    TIMES(e, 4) sum += (i8)(a >> 8 * e) * (i8)(b >> 8 * e);
    return sum;
#endif
}

#ifndef BLOCK_SIZE
FN f32 element_of(Run run, u32 e) { return load_$T(($T)(run.words[e / 2] >> e % 2 * 16)); }
#endif

// Without the second bound, a compiler moves the loads between the sums to save registers.
BOUNDED_KERNEL(256, RESIDENT)(GLOBAL $T* out, IN($T, x), ix x_row, IN(WEIGHT, weights), ix weights_row, IN($T, bias),
                              ix biased, ix pieces, ix n) {
    SHARED f32 partial[SUMS][256 / JOINED];
#ifdef BLOCK_SIZE
    SHARED Run codes[ROWS][TILE][2];
    SHARED f32 scales[ROWS][TILE];
#endif
    u32 lane = THREAD % LANES;
    ix first = (GROUP * (256 / LANES) + THREAD / LANES) * COLUMNS, starts[COLUMNS];
    // What lies past an end is read from the last place before it, and not used.
    TIMES(c, COLUMNS) starts[c] = weights_at + LEAST(first + c, n - 1) * weights_row;
    f32 sums[SUMS];
    TIMES(i, SUMS) sums[i] = 0;
    _Pragma("unroll 1") for (ix tile = 0; tile < pieces; tile += TILE) {
#ifdef BLOCK_SIZE
        if (tile > 0) SYNC();
        for (u32 job = THREAD; job < ROWS * TILE * 4; job += 256) {
            u32 r = job / (TILE * 4), piece = job / 4 % TILE, part = job % 4;
            Rounded own = rounded_inputs((GLOBAL const Eight*)&AT(x, r * x_row), LEAST(tile + piece, pieces - 1) * 4 + part);
            TIMES(w, 2) codes[r][piece][part / 2].words[part % 2 * 2 + w] = own.codes[w];
            if (part == 0) scales[r][piece] = own.scale;
        }
        SYNC();
        Span held[AHEAD][COLUMNS];
        TIMES(u, AHEAD) TIMES(c, COLUMNS) held[u][c] = span_at(weights, starts[c], LEAST(tile + u * LANES + lane, pieces - 1));
        TIMES(u, AHEAD) TIMES(r, ROWS) {
            Run inputs[2] = {codes[r][u * LANES + lane][0], codes[r][u * LANES + lane][1]};
            f32 scale = scales[r][u * LANES + lane];
            TIMES(c, COLUMNS) {
                f32 sum = sums[r * COLUMNS + c];
                TIMES(part, PARTS) {
                    i32 exact = 0, total = 0;
                    TIMES(w, 8) if (w * PARTS / 8 == part) {
                        exact = dot_of_bytes(held[u][c].codes[w], inputs[w / 4].words[w % 4], exact);
                        total = dot_of_bytes(0x01010101, inputs[w / 4].words[w % 4], total);
                    }
                    sum = MATH_f32(fma)(held[u][c].steps[part] * scale, (f32)exact, sum);
                    if (HAS_LEAST) sum = MATH_f32(fma)(held[u][c].leasts[part], scale * (f32)total, sum);
                }
                if (tile + u * LANES + lane < pieces) sums[r * COLUMNS + c] = sum;
            }
        }
#else
        Run held[AHEAD][COLUMNS];
        TIMES(u, AHEAD) TIMES(c, COLUMNS)
            held[u][c] = aligned_run((GLOBAL const u8*)(weights + starts[c] + LEAST(tile + u * LANES + lane, pieces - 1) * 8));
        TIMES(u, AHEAD) TIMES(r, ROWS) {
            Run inputs = ((GLOBAL const Run*)&AT(x, r * x_row))[LEAST(tile + u * LANES + lane, pieces - 1)];
            TIMES(c, COLUMNS) {
                f32 sum = sums[r * COLUMNS + c];
                TIMES(e, 8) sum = MATH_f32(fma)(element_of(held[u][c], e), element_of(inputs, e), sum);
                if (tile + u * LANES + lane < pieces) sums[r * COLUMNS + c] = sum;
            }
        }
#endif
    }
    TIMES(i, SUMS) {
#if WARPS
        TIMES(turn, 5) sums[i] += shuffle_xor(sums[i], 1 << turn);
#endif
        if (THREAD % JOINED == 0) partial[i][THREAD / JOINED] = sums[i];
    }
    SYNC();
    ix column = first + lane % COLUMNS;
    if (lane < SUMS && column < n) {
        f32 sum = 0;
        for (u32 i = 0; i < LANES / JOINED; i++) sum += partial[lane][(THREAD - lane) / JOINED + i];
        out[lane / COLUMNS * n + column] = cast_f32_$T(biased ? sum + (f32)load_$T(AT(bias, column)) : sum);
    }
}
