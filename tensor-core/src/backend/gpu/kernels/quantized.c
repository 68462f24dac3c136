// GGUF's blocks, as `cpu/quantized/formats.rs` describes them. `$V` is the kind.

#define HALF(at) widen_f16((f16)(b[at] | b[(at) + 1] << 8))
// Field `i` of `bits` bits. From byte `at`, each `run` of bytes holds one field in the lowest bits of each byte, then
// the next fields in the bits above, and so on.
#define FIELD(at, bits, run, i) (b[(at) + (i) / (run) / (8 / (bits)) * (run) + (i) % (run)] >> (i) / (run) % (8 / (bits)) * (bits) & ((1 << (bits)) - 1))
#define FIVE_BITS(at) (FIELD((at) + 4, 4, 16, e) | (b[(at) + e / 8] >> e % 8 & 1) << 4)
#define SIX_BITS(which) (e < 128 ? b[4 + 4 * which + e / 32] & 63 : b[4 * which + e / 32] >> 6 << 4 | (b[8 + e / 32] >> 4 * which & 15))
#define BY_SIX_BITS(code) HALF(0) * (f32)SIX_BITS(0) * (f32)(code) - HALF(2) * (f32)SIX_BITS(1)

// Element `e` of block `b`.
#define VALUE_Q4_0 HALF(0) * (f32)(FIELD(2, 4, 16, e) - 8)
#define VALUE_Q4_1 HALF(0) * (f32)FIELD(4, 4, 16, e) + HALF(2)
#define VALUE_Q5_0 HALF(0) * (f32)(FIVE_BITS(2) - 16)
#define VALUE_Q5_1 HALF(0) * (f32)FIVE_BITS(4) + HALF(2)
#define VALUE_Q8_0 HALF(0) * (f32)(i8)b[2 + e]
#define VALUE_Q2_K HALF(80) * (f32)(b[e / 16] & 15) * (f32)FIELD(16, 2, 32, e) - HALF(82) * (f32)(b[e / 16] >> 4)
#define VALUE_Q3_K HALF(108) * (f32)((FIELD(96, 4, 8, e / 16) | FIELD(104, 2, 4, e / 16) << 4) - 32) * (f32)((FIELD(32, 2, 32, e) | FIELD(0, 1, 32, e) << 2) - 4)
#define VALUE_Q4_K BY_SIX_BITS(FIELD(16, 4, 32, e))
#define VALUE_Q5_K BY_SIX_BITS(FIELD(48, 4, 32, e) | FIELD(16, 1, 32, e) << 4)
#define VALUE_Q6_K HALF(208) * (f32)(i8)b[192 + e / 16] * (f32)((FIELD(0, 4, 64, e) | FIELD(128, 2, 32, e) << 4) - 32)

//# dequantize
KERNEL(GLOBAL f32* out, IN(u8, blocks), ix len, ix size, ix count) {
    EACH(i, count) {
        GLOBAL const u8* b = &AT(blocks, (len == 32 ? i / 32 : i / 256) * size);
        u32 e = (u32)(i & (len - 1));
        out[i] = VALUE_$V;
    }
}

//# round_inputs
// To the values that the CPU multiplies by: 255 steps for each 32 inputs.
KERNEL(GLOBAL f32* out, IN(f32, x), ix spans) {
    EACH(span, spans) {
        u32 most = 0;
        for (ix i = span * 32; i < span * 32 + 32; i++) {
            u32 bits = BITS_f32(AT(x, i)) & 0x7fffffff;
            most = bits > most ? bits : most;
        }
        f32 top = OF_BITS_f32(most), scale = div_f32(top, 127.0f);
        for (ix i = span * 32; i < span * 32 + 32; i++) out[i] = most == 0 ? 0.0f : round_f32(div_f32(AT(x, i), top) * 127.0f) * scale;
    }
}

//# quantized_thin
// 32 threads share one result, and each takes 16 elements at a time.
KERNEL(GLOBAL f32* out, IN(f32, x), IN(u8, blocks), ix len, ix size, ix m, ix k, ix n) {
    SHARED f32 all[256];
    u32 lane = THREAD % 32;
    for (ix first = GROUP * 8; first < m * n; first += GROUPS * 8) {
        ix job = first + THREAD / 32, row = job % m, column = job / m;
        f32 total = 0.0f;
        for (ix at = lane * 16; at < k && column < n; at += 512) {
            GLOBAL const u8* b = &AT(blocks, (len == 32 ? column * (k / 32) + at / 32 : column * (k / 256) + at / 256) * size);
            u32 group = (u32)(at & (len - 1)) / 16;
            f32 sum = 0.0f;
            TIMES(i, 16) {
                u32 e = group * 16 + i;
                sum = mul_add_f32(VALUE_$V, AT(x, row * k + at + i), sum);
            }
            total += sum;
        }
        all[THREAD] = total;
        SYNC();
        for (u32 left = 16; left > 0; left /= 2) {
            if (lane < left) all[THREAD] += all[THREAD + left];
            SYNC();
        }
        if (lane == 0 && column < n) out[row * n + column] = all[THREAD];
    }
}
