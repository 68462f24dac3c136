// What the threads of a group do together. It goes before the files that need it.

// Adds to a u32 that other threads add to, and gives what was there.
#if defined(__OPENCL_VERSION__)
#define ATOMIC_ADD atomic_add
#elif defined(HOST_MODEL)
#define ATOMIC_ADD __sync_fetch_and_add
#else
#define ATOMIC_ADD atomicAdd
#endif

// The same for the two words of a u64, since OpenCL has atomics only for words. It is whole once all have added.
#define ATOMIC_ADD_WIDE(words, value) \
    { \
        u32 low = (u32)(value), high = (u32)((u64)(value) >> 32) + (ATOMIC_ADD(words, low) > ~low); \
        if (high != 0) ATOMIC_ADD((words) + 1, high); \
    }

// Sets `before` to the sum of `own` over the earlier threads. It works in a shared `T sums[272]`.
#define SUM_BEFORE(T, own, before) \
    sums[THREAD] = own; \
    SYNC(); \
    if (THREAD < 16) { \
        T raked = 0; \
        TIMES(k, 16) { \
            T term = sums[THREAD * 16 + k]; \
            sums[THREAD * 16 + k] = raked, raked += term; \
        } \
        sums[256 + THREAD] = raked; \
    } \
    SYNC(); \
    before = sums[THREAD]; \
    TIMES(k, 15) if (k < THREAD / 16) before += sums[256 + k]; \
    SYNC()

