// Writes `count` runs of eight weights as `$T`. The same launch may also round the inputs of a product with them, which are
// `x_count` runs in rows of `x_len`.

FN Eight scaled_codes(u32 first, u32 second, f32 scale, f32 least, bool has_least) {
    f32 values[8];
    TIMES(e, 8) {
        // A code becomes a float as the low bits of 2^23, since the conversion instruction is slow.
        f32 code = OF_BITS_f32((((e < 4 ? first : second) >> e % 4 * 8 & 255) ^ 0x4b000080)) - 8388736.0f;
        values[e] = has_least ? scale * code + least : scale * code;
    }
    Eight out;
    TIMES(pair, 4) store_pair_$T(out.values + 2 * pair, values[2 * pair], values[2 * pair + 1]);
    return out;
}

KERNEL(GLOBAL $T* out, IN(u8, blocks), ix count, GLOBAL $T* x_out, IN($T, x), ix x_row, ix x_len, ix x_count) {
    ix x_groups = (x_count + 255) / 256;
    for (ix group = GROUP; group < x_groups + (count + 255) / 256; group += GROUPS) {
        if (group < x_groups) {
            ix job = group * 256 + THREAD, i = job < x_count ? job : THREAD % 4;
            Rounded own = rounded_inputs((GLOBAL const Eight*)&AT(x, i / x_len * x_row), i % x_len);
            if (job < x_count) ((GLOBAL Eight*)x_out)[job] = scaled_codes(own.codes[0], own.codes[1], own.scale, 0, false);
        } else if ((group - x_groups) * 256 + THREAD < count) {
            // Four threads read the same span, so that neighbours write neighbouring bytes.
            ix job = (group - x_groups) * 256 + THREAD;
            Span span = span_at(blocks, blocks_at, job / 4);
            u32 first = 0, second = 0;
            f32 scale = 0, least = 0;
            TIMES(quarter, 4) if (quarter == THREAD % 4) {
                first = span.codes[2 * quarter], second = span.codes[2 * quarter + 1];
                scale = span.steps[quarter * PARTS / 4], least = span.leasts[quarter * PARTS / 4];
            }
            ((GLOBAL Eight*)out)[job] = scaled_codes(first, second, scale, least, HAS_LEAST);
        }
    }
}
