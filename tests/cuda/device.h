// What NVRTC gives a kernel, for g++. `executor.cpp` puts it before each text.
#define HOST_MODEL
struct Dim { unsigned x, y, z; };
extern "C" {
extern Dim threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void* host_address(const void* on_device);
void host_addresses(void* fields, unsigned long bytes);
char* shared_memory();
#define ONE(name) float name##f(float); double name(double);
#define TWO(name) float name##f(float, float); double name(double, double);
ONE(sqrt) ONE(exp) ONE(exp2) ONE(expm1) ONE(log) ONE(log1p) ONE(log2) ONE(log10) ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos)
ONE(atan) ONE(sinh) ONE(cosh) ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh) ONE(erf) ONE(floor) ONE(ceil) ONE(trunc)
ONE(rint) ONE(fabs) TWO(pow) TWO(atan2) TWO(hypot) TWO(copysign) TWO(fmod) TWO(fmax)
float fmaf(float, float, float);
double fma(double, double, double);
float frexpf(float, int*), ldexpf(float, int);
double frexp(double, int*), ldexp(double, int);
}
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))

static inline unsigned atomicCAS(unsigned* at, unsigned expected, unsigned value) {
    unsigned old = *at;
    if (old == expected) *at = value;
    return old;
}

// A kernel's pointers become the host's as they are passed.
template <class T> struct Passed {
    static T from(void* place) {
        T value = *(T*)place;
        if (__is_class(T) && alignof(T) >= 8) host_addresses(&value, sizeof value);
        return value;
    }
};
template <class T> struct Passed<T*> { static T* from(void* place) { return (T*)host_address(*(T**)place); } };
template <int... I> struct Indices {};
template <class... A, int... I> void call_with(void (*kernel)(A...), void** places, Indices<I...>) {
    kernel(Passed<A>::from(places[I])...);
}
template <class... A> void call_kernel(void (*kernel)(A...), void** places) {
    call_with(kernel, places, Indices<__integer_pack((int)sizeof...(A))...>{});
}
