// What makes one text both CUDA and OpenCL C 1.2, with no headers. `NAME` is what a profiler shows.
#ifdef __OPENCL_VERSION__
#pragma OPENCL FP_CONTRACT OFF
typedef ulong u64;
typedef long i64;
#ifdef STATES_GROUP_SIZE
#define BOUNDED_KERNEL(threads, resident) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void NAME
#else
#define BOUNDED_KERNEL(threads, resident) __kernel void NAME
#endif
#define KERNEL BOUNDED_KERNEL(256, 0)
#define FN static inline
#define GLOBAL __global
#define SHARED __local
#define ALIGNED(n) __attribute__((aligned(n)))
#define THREAD ((u32)get_local_id(0))
#define GROUP ((ix)get_group_id(0))
#define GROUPS ((ix)get_num_groups(0))
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)
#define EXCHANGE atomic_cmpxchg
#define MATH_f32(name) name
#define BITS_f32 as_uint
#define OF_BITS_f32 as_float
#define BITS_f64 as_ulong
#define OF_BITS_f64 as_double
#ifdef USES_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#else
typedef unsigned long long u64;
typedef long long i64;
#define KERNEL extern "C" __global__ void NAME
// The same for groups of `threads`, of which `resident` should fit on a multiprocessor at once.
#define BOUNDED_KERNEL(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident) NAME
#define FN static __device__ inline
#define GLOBAL
#define SHARED __shared__
#define ALIGNED(n) alignas(n)
#define THREAD ((u32)threadIdx.x)
#define GROUP ((ix)blockIdx.x)
#define GROUPS ((ix)gridDim.x)
#define SYNC() __syncthreads()
#define EXCHANGE atomicCAS
#define MATH_f32(name) name##f
#define BITS_f32 __float_as_uint
#define OF_BITS_f32 __uint_as_float
#define BITS_f64(x) ((u64)__double_as_longlong(x))
#define OF_BITS_f64(x) __longlong_as_double((i64)(x))
#ifndef HOST_MODEL
// The group's dynamic shared memory.
FN char* shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}
#endif
#endif
#define MATH_f64(name) name

typedef unsigned char b8, u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef signed char i8;
typedef short i16;
typedef int i32;
// Sizes, strides and positions. They have 32 bits where that is plenty, which a GPU computes with much faster.
typedef INDEX ix;
typedef float f32;
typedef struct ALIGNED(8) { f32 re, im; } c64;
#ifdef USES_F64
typedef double f64;
typedef struct ALIGNED(16) { f64 re, im; } c128;
#endif

// A group has 256 threads. A launch may have fewer threads than there is work.
#define EACH(i, count) for (ix i = GROUP * 256 + THREAD; i < (count); i += GROUPS * 256)
// The same for a thread that takes `few` jobs: `first`, `first + 256` and so on.
#define EACH_FEW(first, count, few) \
    for (ix first = GROUP * (256 * few) + THREAD; first < (count); first += GROUPS * (256 * few))
// Several loads in flight hide each other's wait.
#define TIMES(u, count) _Pragma("unroll") for (u32 u = 0; u < (count); u++)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
// An array that is read is its memory and an offset, since OpenCL has no pointers into a buffer.
#define IN(T, x) GLOBAL const T* x, ix x##_at
#define AT(x, i) x[x##_at + (i)]
// The same, seen as [outer, axis, inner].
#define IN3(T, x) IN(T, x), ix x##_outer, ix x##_axis, ix x##_inner
#define AT3(x, o, j, i) AT(x, (o) * x##_outer + (j) * x##_axis + (i) * x##_inner)
// True for the one thread that gets to report an error in the data. Site 0 reports nothing.
#define CLAIMS(report, site) ((site) != 0 && EXCHANGE((GLOBAL u32*)(report), 0u, (u32)(site)) == 0)
