// The PTX instructions of sm_90a alone. A warpgroup is 4 adjacent warps, and all of them must call these.
#ifndef HOST_MODEL

// Lets `wgmma` see what this thread's finished copies wrote. It goes before the barrier.
FN void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Goes between any other write to a product's registers and the product.
FN void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

FN void wgmma_commit_and_wait() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving a register's writes after this point, or its reads before it.
FN void pin(f32& x) { asm volatile("" : "+f"(x) :: "memory"); }
FN void pin(u32& x) { asm volatile("" : "+r"(x) :: "memory"); }

#define OUT_4(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define OUT_16(i) OUT_4(i), OUT_4(i + 1), OUT_4(i + 2), OUT_4(i + 3)
#define OUT_N32 OUT_16(0)
#define OUT_N64 OUT_N32, OUT_16(4)
#define OUT_N128 OUT_N64, OUT_16(8), OUT_16(12)
#define LIST_N32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define LIST_N64 LIST_N32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LIST_N128 LIST_N64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                           ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define START(n, adds) "{ .reg .pred adds; setp.ne.u32 adds, " adds ", 0; " \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." HALF "." HALF " {" LIST_N##n "}, "

// Starts C (64 x n) = A (64x16) B (16 x n), plus C if `adds`. Each warp holds 16 rows of C, and of an A in registers,
// as for `mma`. A u64 describes an operand in shared memory, whose rows are B's columns unless TRANSPOSED.
#define DEFINE_WGMMA(n, ADDS, B, TRANS, A0, A1, A2, A3) \
    template <bool TRANSPOSED> FN void wgmma(f32 (&c)[n / 8][4], const u32 (&a)[4], u64 b, bool adds) { \
        asm volatile(START(n, ADDS) "{" A0 ", " A1 ", " A2 ", " A3 "}, " B ", adds, 1, 1, " TRANS "; }" : OUT_N##n \
                     : "r"((u32)adds), "l"(b), "n"((i32)TRANSPOSED), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
    } \
    template <bool TRANSPOSED> FN void wgmma(f32 (&c)[n / 8][4], u64 a, u64 b, bool adds) { \
        asm volatile(START(n, ADDS) A0 ", " B ", adds, 1, 1, 0, " TRANS "; }" : OUT_N##n \
                     : "r"((u32)adds), "l"(b), "n"((i32)TRANSPOSED), "l"(a)); \
    }
DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
#endif
