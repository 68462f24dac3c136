// The functions of the library's `ptx/warp.c` and `ptx/warpgroup.c`, for g++. `warp.cpp` is their model.
extern "C" {
void __syncwarp();
void model_copy(void* to, const void* from, unsigned size, bool inside);
void model_commit_copies();
void model_wait_for_copies(unsigned pending);
void model_ldmatrix(unsigned* to, unsigned row, bool transposed);
void model_mma(float* c, const unsigned* a, unsigned b0, unsigned b1, bool is_bf16);
// `a` is a lane's registers, or null beside a descriptor.
void model_wgmma(float* c, int columns, const unsigned* a, unsigned long long a_descriptor, unsigned long long b,
                 bool transposed, bool adds, bool is_bf16);
void model_wait_for_products();
unsigned model_shuffle(unsigned x, int lane);
bool model_any(bool x);
unsigned short model_narrow(float x, bool is_bf16);
float model_widen(unsigned short half, bool is_bf16);
}

#ifdef HOST_MODEL
FN u32 shared_address(const void* at) { return (const char*)at - shared_memory(); }
FN void cp_async_16(void* to, const void* from, bool inside) { model_copy(to, from, 16, inside); }
FN void cp_async_4(void* to, const void* from, bool inside) { model_copy(to, from, 4, inside); }
FN void cp_async_commit() { model_commit_copies(); }
template <int PENDING> FN void cp_async_wait() { model_wait_for_copies(PENDING); }
FN void ldmatrix(u32 (&to)[4], u32 row) { model_ldmatrix(to, row, false); }
FN void ldmatrix_trans(u32 (&to)[4], u32 row) { model_ldmatrix(to, row, true); }
FN void mma(f32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { model_mma(c, a, b0, b1, BF16); }
FN u32 of_lane(u32 x, i32 lane) { return model_shuffle(x, lane); }
FN i32 of_first_lane(i32 x) { return of_lane(x, 0); }
FN f32 shuffle_xor(f32 x, i32 lanes) { return __uint_as_float(of_lane(__float_as_uint(x), threadIdx.x % 32 ^ lanes)); }
FN bool any_lane(bool x) { return model_any(x); }
FN u32 pack(f32 first, f32 second) { return model_narrow(first, BF16) | (u32)model_narrow(second, BF16) << 16; }
FN f32 widen(u16 half) { return model_widen(half, BF16); }

// A card approximates these two.
FN f32 fast_exp2(f32 x) { return x < -126 ? 0 : exp2f(x); }
FN f32 fast_reciprocal(f32 x) { return 1 / x; }

template <bool TRANSPOSED, int EIGHTS> FN void wgmma(f32 (&c)[EIGHTS][4], const u32 (&a)[4], u64 b, bool adds) {
    model_wgmma(c[0], 8 * EIGHTS, a, 0, b, TRANSPOSED, adds, BF16);
}
template <bool TRANSPOSED, int EIGHTS> FN void wgmma(f32 (&c)[EIGHTS][4], u64 a, u64 b, bool adds) {
    model_wgmma(c[0], 8 * EIGHTS, nullptr, a, b, TRANSPOSED, adds, BF16);
}
FN void wgmma_commit_and_wait() { model_wait_for_products(); }

// Fences are not modelled.
FN void wgmma_fence() {}
FN void fence_proxy_async() {}
template <class T> FN void pin(T&) {}
#endif
