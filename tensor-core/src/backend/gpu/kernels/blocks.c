// GGUF's blocks, as `cpu/quantized/formats.rs` describes them. KIND_ and a name is defined, and a block has BLOCK_SIZE
// bytes for BLOCK_SPANS spans of 32 elements. `blocks` is aligned to 16 bytes, and positions count bytes from there.

#if defined(KIND_Q2_K) || defined(KIND_Q3_K) || defined(KIND_Q6_K)
#define PARTS 2
#else
#define PARTS 1
#endif
#if defined(KIND_Q4_1) || defined(KIND_Q5_1) || defined(KIND_Q2_K) || defined(KIND_Q4_K) || defined(KIND_Q5_K)
#define HAS_LEAST 1
#else
#define HAS_LEAST 0
#endif

// 32 elements, each of which is `step * code + least`. The codes are signed bytes, and each part has its own numbers.
typedef struct { u32 codes[8]; f32 steps[PARTS], leasts[PARTS]; } Span;

FN Run run_at(GLOBAL const u8* blocks, ix at) {
    if (BLOCK_SIZE % 16 == 0) return aligned_run(blocks + at);
    // Some blocks are aligned to two bytes only, so a run lies in four words or five.
    u32 skipped = BLOCK_SIZE % 4 == 0 ? 0 : (u32)at % 4, words[5];
    GLOBAL const u8* from = blocks + (at - skipped);
    TIMES(w, 4) words[w] = STREAMED(u32, from + 4 * w);
    words[4] = skipped ? STREAMED(u16, from + 16) : 0;
    Run run;
    TIMES(w, 4) run.words[w] = (u32)(((u64)words[w + 1] << 32 | words[w]) >> skipped * 8);
    return run;
}

FN f32 half_at(GLOBAL const u8* blocks, ix at) { return load_f16(STREAMED(u16, blocks + at)); }

// The low four bits of 16 bytes are the first codes, and the high four the rest.
FN void put_nibbles(u32* codes, GLOBAL const u8* blocks, ix at) {
    Run run = run_at(blocks, at);
    TIMES(w, 8) codes[w] = run.words[w % 4] >> w / 4 * 4 & 0x0f0f0f0f;
}

// From `at`: the fifth bit of each element in order, then the lower four.
FN void put_five_bits(u32* codes, GLOBAL const u8* blocks, ix at) {
    u32 fifths = STREAMED(u16, blocks + at) | (u32)STREAMED(u16, blocks + at + 2) << 16;
    put_nibbles(codes, blocks, at + 4);
    TIMES(w, 8) codes[w] |= ((fifths >> 4 * w & 15) * 0x00204081 & 0x01010101) << 4;
}

// Adds fields of `bits` bits to the codes of span `s`, at bit `place`. From `at`, each `len` bytes hold one field in the
// lowest bits of each byte, then the next fields in the bits above, and so on.
FN void add_fields(u32* codes, GLOBAL const u8* blocks, ix at, u32 bits, u32 len, u32 s, u32 place) {
    u32 layer = 32 * s / len, layers = 8 / bits;
    TIMES(h, 2) {
        Run run = run_at(blocks, at + layer / layers * len + 32 * s % len + 16 * h);
        TIMES(w, 4) codes[4 * h + w] |= (run.words[w] >> layer % layers * bits & ((1 << bits) - 1) * 0x01010101u) << place;
    }
}

// Takes the code of 0 from each byte.
FN void subtract_zero(u32* codes, u32 zero) { TIMES(w, 8) codes[w] = (codes[w] + (128 - zero) * 0x01010101u) ^ 0x80808080; }

// Span number `index` of those from `start` on.
FN Span span_at(GLOBAL const u8* blocks, ix start, ix index) {
    ix at = start + index / BLOCK_SPANS * BLOCK_SIZE;
    u32 s = (u32)index % BLOCK_SPANS;
    Span span = {{0}};
#if defined(KIND_Q4_0)
    // The codes come times 16, which takes two instructions for each word.
    Run run = run_at(blocks, at + 2);
    TIMES(w, 8) span.codes[w] = (run.words[w % 4] << (w < 4 ? 4 : 0) & 0xf0f0f0f0) ^ 0x80808080;
    span.steps[0] = half_at(blocks, at) * 0.0625f;
#elif defined(KIND_Q4_1)
    put_nibbles(span.codes, blocks, at + 4);
    span.steps[0] = half_at(blocks, at), span.leasts[0] = half_at(blocks, at + 2);
#elif defined(KIND_Q5_0)
    put_five_bits(span.codes, blocks, at + 2);
    subtract_zero(span.codes, 16);
    span.steps[0] = half_at(blocks, at);
#elif defined(KIND_Q5_1)
    put_five_bits(span.codes, blocks, at + 4);
    span.steps[0] = half_at(blocks, at), span.leasts[0] = half_at(blocks, at + 2);
#elif defined(KIND_Q8_0)
    add_fields(span.codes, blocks, at + 2, 8, 32, 0, 0);
    span.steps[0] = half_at(blocks, at);
#elif defined(KIND_Q2_K)
    add_fields(span.codes, blocks, at + 16, 2, 32, s, 0);
    f32 unit = half_at(blocks, at + 80), least_unit = half_at(blocks, at + 82);
    TIMES(h, 2) {
        u32 both = blocks[at + 2 * s + h];
        span.steps[h] = unit * (f32)(both & 15), span.leasts[h] = -least_unit * (f32)(both >> 4);
    }
#elif defined(KIND_Q3_K)
    add_fields(span.codes, blocks, at + 32, 2, 32, s, 0);
    add_fields(span.codes, blocks, at, 1, 32, s, 2);
    subtract_zero(span.codes, 4);
    f32 unit = half_at(blocks, at + 108);
    TIMES(h, 2) {
        u32 g = 2 * s + h;
        i32 low = blocks[at + 96 + g % 8] >> g / 8 * 4 & 15, high = blocks[at + 104 + g % 4] >> g / 4 * 2 & 3;
        span.steps[h] = unit * (f32)((low | high << 4) - 32);
    }
#elif defined(KIND_Q4_K) || defined(KIND_Q5_K)
#ifdef KIND_Q4_K
    add_fields(span.codes, blocks, at + 16, 4, 32, s, 0);
#else
    add_fields(span.codes, blocks, at + 48, 4, 32, s, 0);
    add_fields(span.codes, blocks, at + 16, 1, 32, s, 4);
#endif
    Run head = run_at(blocks, at);
    u32 size = head.words[1] >> s % 4 * 8, least = head.words[2] >> s % 4 * 8, rest = head.words[3] >> s % 4 * 8;
    span.steps[0] = load_f16((f16)head.words[0]) * (f32)(s < 4 ? size & 63 : (size >> 2 & 48) | (rest & 15));
    span.leasts[0] = -load_f16((f16)(head.words[0] >> 16)) * (f32)(s < 4 ? least & 63 : (least >> 2 & 48) | (rest >> 4 & 15));
#elif defined(KIND_Q6_K)
    add_fields(span.codes, blocks, at, 4, 64, s, 0);
    add_fields(span.codes, blocks, at + 128, 2, 32, s, 4);
    subtract_zero(span.codes, 32);
    f32 unit = half_at(blocks, at + 208);
    TIMES(h, 2) span.steps[h] = unit * (f32)(i8)blocks[at + 192 + 2 * s + h];
#endif
    return span;
}
