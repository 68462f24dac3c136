// The PTX instructions of sm_80 and later, each in a function of its own. `tests/cuda/ptx.h` has the same for a CPU.
// A u32 holds two halves, the first in its low bits. They are bf16 if BF16 is 1, and else f16.
#ifdef HOST_MODEL
#include "ptx.h"
#else
// A call that stayed one would put the arrays of registers into memory.
#undef FN
#define FN static __device__ __forceinline__
#if BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

FN u32 shared_address(const void* at) { return (u32)__cvta_generic_to_shared(at); }

// Start a copy of 16 or 4 aligned bytes to shared memory. Unless `inside`, they read nothing and write zeros.
FN void cp_async_16(void* to, const void* from, bool inside) {
    asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }"
                 :: "r"(shared_address(to)), "l"(from), "r"((u32)inside));
}

FN void cp_async_4(void* to, const void* from, bool inside) {
    asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, skip; }"
                 :: "r"(shared_address(to)), "l"(from), "r"((u32)inside));
}

// Closes a batch of this thread's copies. An empty batch counts too.
FN void cp_async_commit() { asm volatile("cp.async.commit_group;"); }

// Waits for all of this thread's batches but the newest PENDING. Other threads see the bytes after a barrier.
template <int PENDING> FN void cp_async_wait() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

// Loads four 8x8 matrices. Lane 8i + r names row r of matrix i, and lane 4r + c gets that row's pair c in `to[i]`.
FN void ldmatrix(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row));
}

// The same, with each matrix transposed.
FN void ldmatrix_trans(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row));
}

// C (16x8) += A (16x16) B (16x8). Lane 4r + t holds C[r + 8 (e / 2)][2t + e % 2] in `c[e]`, the pair at
// A[r + 8 (i % 2)][2t + 8 (i / 2)] in `a[i]`, and the pairs that go down from B[2t][r] and B[2t + 8][r].
FN void mma(f32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

FN f32 shuffle_xor(f32 x, i32 lanes) { return __shfl_xor_sync(~0u, x, lanes); }
FN u32 of_lane(u32 x, i32 lane) { return __shfl_sync(~0u, x, lane); }
FN i32 of_first_lane(i32 x) { return __shfl_sync(~0u, x, 0); }
FN bool any_lane(bool x) { return __any_sync(~0u, x); }

// Rounds to the nearest halves.
FN u32 pack(f32 first, f32 second) {
    u32 pair;
    asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

FN f32 widen(u16 half) {
    f32 x = __uint_as_float((u32)half << 16);
    if (!BF16) asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
}

FN f32 fast_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

FN f32 fast_reciprocal(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#endif
