// What NVIDIA's cards from sm_80 up do in one instruction. Unlike a cast, a conversion here keeps no bits of a NaN.

//# float
FN $T load_$T($T x) { return x; }
FN void store_pair_$T($T* to, $T low, $T high) { to[0] = low, to[1] = high; }

//# narrow
FN f32 load_f16(f16 x) {
#if __CUDA_ARCH__ >= 800 && !defined(HOST_MODEL)
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
#else
    return widen_f16(x);
#endif
}
FN f32 load_$T($T x) { return widen_$T(x); }
FN void store_pair_$T($T* to, f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800 && !defined(HOST_MODEL)
    u32 pair;
    asm("cvt.rn.$Tx2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    to[0] = ($T)pair, to[1] = ($T)(pair >> 16);
#else
    to[0] = narrow_$T(low), to[1] = narrow_$T(high);
#endif
}

//# any
// Changes no result. The address and the size are multiples of 16.
FN void prefetch_to_l2(GLOBAL const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900 && !defined(HOST_MODEL)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}
