// What the kernels that stream weights share: loads of 16 bytes, and the rounding of inputs to 8 bits.
// WARPS is 1 on CUDA, where `ptx/warp.c` comes before this.

// Weights are read once, so the caches may drop them first.
#ifdef __CUDA_ARCH__
#define STREAMED(type, at) __ldcs((const type*)(at))
#else
#define STREAMED(type, at) (*(GLOBAL const type*)(at))
#endif

typedef struct ALIGNED(16) { u32 words[4]; } Run;
typedef struct ALIGNED(16) { $T values[8]; } Eight;

FN Run aligned_run(GLOBAL const u8* from) {
#ifdef __CUDA_ARCH__
    uint4 all = STREAMED(uint4, from);
    return {all.x, all.y, all.z, all.w};
#else
    return STREAMED(Run, from);
#endif
}

// Eight inputs, each of which is `scale` times a signed byte.
typedef struct { u32 codes[2]; f32 scale; } Rounded;

// As a size in bits, NaN is the greatest.
FN u32 greatest_size(Eight x, u32 most) {
    TIMES(e, 8) {
        u32 size = BITS_f32((f32)load_$T(x.values[e])) & 0x7fffffff;
        most = size > most ? size : most;
    }
    return most;
}

// Rounds `row[i]` to the codes that the CPU gives: 255 steps for each 32 inputs. All threads of a warp call it, and each
// four neighbours with the four parts of one span. A span that is not finite has a scale of NaN.
FN Rounded rounded_inputs(GLOBAL const Eight* row, ix i) {
    Eight x = row[i];
    u32 most = greatest_size(x, 0);
#if WARPS
    TIMES(turn, 2) {
        u32 other = BITS_f32(shuffle_xor(OF_BITS_f32(most), 1 << turn));
        most = other > most ? other : most;
    }
#else
    for (u32 other = 1; other < 4; other++) most = greatest_size(row[i ^ other], most);
#endif
    f32 top = OF_BITS_f32(most > 1 ? most : 1), inverse = 1.0f / top, shares[8];
    if (top > 0x1p-60f && top < 0x1p60f) {
        // With one correction, a product by the inverse has the bits of the quotient, which decide the many ties.
        TIMES(e, 8) {
            f32 value = (f32)load_$T(x.values[e]), near = value * inverse;
            shares[e] = MATH_f32(fma)(MATH_f32(fma)(-near, top, value), inverse, near);
        }
    } else {
        TIMES(e, 8) shares[e] = (f32)load_$T(x.values[e]) / top;
    }
    Rounded rounded = {{0, 0}, OF_BITS_f32(most) / 127.0f + (top - top)};
    // Beside this number an f32 has steps of 1, so the addition rounds and leaves the code in the low bits.
    TIMES(e, 8) rounded.codes[e / 4] |= (BITS_f32(shares[e] * 127.0f + 12582912.0f) & 255) << e % 4 * 8;
    return rounded;
}
