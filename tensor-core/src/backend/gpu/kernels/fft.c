// What cuFFT leaves to its caller.

//# scale_bins
// A bin that is its own mirror image has a factor of its own. In the spectrum of a real signal it has no imaginary part,
// and cuFFT's result is undefined if it is given one.
KERNEL(GLOBAL $T* to, IN($T, from), ix count, ix bins, ix len, ix to_real, u64 low, u64 high) {
    $T factors = of_words_$T(low, high);
    EACH(i, count) {
        bool is_single = i % bins == 0 || 2 * (i % bins) == len;
        $P factor = is_single ? factors.re : factors.im;
        $T z = AT(from, i);
        to[i] = pair_$T(z.re * factor, is_single && to_real ? 0 : z.im * factor);
    }
}
