// Batch, group and instance norm. Each way is three launches: partial sums, their totals, and the elements.
//
// The input is `sets` matrices of `rows` and `columns`, counted in runs of WIDTH neighbours that one load gives. If
// channels come LAST, a run's elements belong to WIDTH columns. Otherwise they belong to one, which has `plane` runs
// together in each sample, and there is one set. A thread stays with one column of runs. `norm.rs` says how columns
// make channels and groups.
#define LOADS 4
#define SLOTS (LAST ? WIDTH : 1)
#define SLOT(e) (LAST ? (e) : 0)
#define FMA mul_add_$C
typedef struct ALIGNED(WIDTH * sizeof($T)) { $T lanes[WIDTH]; } Run;
#define RUN(x, at) ((GLOBAL const Run*)(x + x##_at))[at]

// The normalised value of `x` is `(x * scale - mean - rest) * inverse`. `scale` is a power of two that keeps squares in
// range, and `rest` is what rounding took from `mean`.
typedef struct ALIGNED(16) { $C scale, mean, rest, inverse; } Statistic;

#if BACKWARD
// The sums of the gradient, and of its products with the normalised values.
typedef struct { $C grad, moment; } Sums;

FN Sums no_sums() {
    Sums sums = {0, 0};
    return sums;
}
FN Sums merged(Sums a, Sums b) {
    a.grad += b.grad, a.moment += b.moment;
    return a;
}
#else
// Of `count` values times `scale`: their mean in two parts, and the sum of their squared deviations.
typedef struct { $C scale, mean, rest, squares, count; } Sums;

// A scale shrinks when a value times it passes this.
#define LARGE 1024
// The bits of 1, and the least bit of an exponent.
#define ONE BITS_$C(($C)1)
#define STEP (ONE & (0 - ONE))

// `1 / power`, for a power of two.
FN $C inverted($C power) { return OF_BITS_$C(2 * ONE - BITS_$C(power)); }
// The power of two that brings `size` nearest to 1.
FN $C scale_for($C size) {
    $U bits = BITS_$C(size) & (0 - STEP);
    return inverted(OF_BITS_$C(bits < STEP ? STEP : LEAST(bits, 2 * ONE - STEP)));
}
FN Sums no_sums() {
    Sums sums = {scale_for(0), 0, 0, 0, 0};
    return sums;
}
FN Sums rescaled(Sums sums, $C scale) {
    $C ratio = scale * inverted(sums.scale);
    sums.scale = scale, sums.mean *= ratio, sums.rest *= ratio, sums.squares = sums.squares * ratio * ratio;
    return sums;
}
FN Sums moved(Sums sums, $C step) {
    $C rest = sums.rest + step, mean = sums.mean + rest;
    sums.rest = rest - (mean - sums.mean), sums.mean = mean;
    return sums;
}
// Welford's update, with the first `count` of LOADS values at once. The others repeat the first. Deviations are from
// the mean so far, so neither a large mean nor an outlier cancels, and those of equal values are exactly 0.
FN Sums with_values(Sums sums, const $C* values, u32 count) {
    $C peak = 0, sum = 0, squares = 0;
    TIMES(u, LOADS) peak = MATH_$C(fmax)(peak, abs_$C(values[u]));
    if (peak * sums.scale > LARGE) sums = rescaled(sums, scale_for(peak));
    if (sums.count == 0) sums.mean = values[0] * sums.scale;
    TIMES(u, LOADS) {
        $C deviation = u < count ? FMA(values[u], sums.scale, -sums.mean) - sums.rest : 0;
        sum += deviation, squares = FMA(deviation, deviation, squares);
    }
    sums.count += count;
    $C step = sum * (1 / sums.count);
    sums.squares += FMA(-sum, step, squares);
    return moved(sums, step);
}
// By the formula of Chan, Golub and LeVeque.
FN Sums merged(Sums a, Sums b) {
    if (a.count == 0) return b;
    if (b.count == 0) return a;
    $C scale = LEAST(a.scale, b.scale);
    a = rescaled(a, scale), b = rescaled(b, scale);
    $C gap = (b.mean - a.mean) + (b.rest - a.rest), step = gap * (b.count / (a.count + b.count));
    a.squares += FMA(gap * step, a.count, b.squares), a.count += b.count;
    return moved(a, step);
}
#endif

// Merges the `members` lines of `all`, each of `len` sums, into the first.
#define MERGE_LINES(all, members, len) \
    SYNC(); \
    for (u32 left = (u32)(members); left > 1; left = (left + 1) / 2) { \
        u32 apart = (left + 1) / 2 * (len); \
        for (u32 k = THREAD; k + apart < left * (len); k += 256) all[k] = merged(all[k], all[k + apart]); \
        SYNC(); \
    }

// A group takes one of the `parts` of the rows of `across` columns. The `members` of a column take turns at its rows.
#define TILING ix sets, ix rows, ix columns, ix plane, ix parts, ix tiles, ix across, ix members
#define TAKE_JOB(job) \
    u32 own = LAST ? THREAD % (u32)across : THREAD / (u32)members; \
    u32 member = LAST ? THREAD / (u32)across : THREAD % (u32)members; \
    ix leftmost = (job) % tiles * across, part = (job) / tiles % parts, set = (job) / tiles / parts; \
    ix column = LEAST(leftmost + own, columns - 1), stride = LOADS * members; \
    ix batches = leftmost + own < columns && member < members ? (rows + stride - 1) / stride : 0;
// The column of a slot, counted in elements and through all sets.
#define COLUMN(e) ((set * columns + column) * SLOTS + (e))
#define ROW(u) (first + (u) * members)
#define PLACE(u) \
    (LAST ? (set * rows + ROW(u)) * columns + column : (ROW(u) / plane * columns + column) * plane + ROW(u) % plane)

// A vector with an element for each channel, which may be absent.
#define VECTOR(x) IN($T, x), ix x##_step, ix has_##x
#define READ(x, channel, otherwise) (has_##x ? load_$T(AT(x, (channel) * x##_step)) : ($C)(otherwise))
// A mean or a variance is in the dtype that is computed in.
#define WIDE_VECTOR(x) IN($C, x), ix x##_step, ix has_##x
#define WIDE(x, channel) AT(x, (channel) * x##_step)
// The statistics were computed, or are GIVEN as a mean and a variance. `span` columns share one.
#define STATISTICS GLOBAL const Statistic* statistics, WIDE_VECTOR(mean), WIDE_VECTOR(variance), u64 eps, ix span
FN Statistic given($C mean, $C variance, u64 eps) {
    Statistic statistic = {1, mean, 0, 1 / sqrt_$C(variance + of_words_$C(eps, 0))};
    return statistic;
}
#define STATISTIC(at) (GIVEN ? given(WIDE(mean, at), WIDE(variance, at), eps) : statistics[at])

// Running statistics, their new values, and what makes a variance unbiased. With no momentum all batches count alike.
#define RUNNING \
    GLOBAL $C* new_mean, GLOBAL $C* new_variance, GLOBAL i64* new_batches, WIDE_VECTOR(mean), WIDE_VECTOR(variance), \
        IN(i64, batches), u64 momentum, u64 unbiased, ix has_momentum
// Moves one by a `share` toward the batch's. A side with no share is left out: it may be infinite.
FN $C blended($C old, $C batch, $C share, $C factor) {
    return (share == 1 ? 0 : old * (1 - share)) + (share == 0 ? 0 : batch * (share * factor));
}
#define UPDATE(channel, batch_mean, batch_variance) { \
    i64 seen = AT(batches, 0) + 1; \
    $C share = has_momentum ? of_words_$C(momentum, 0) : 1 / ($C)seen; \
    new_mean[channel] = blended(WIDE(mean, channel), batch_mean, share, 1); \
    new_variance[channel] = blended(WIDE(variance, channel), batch_variance, share, of_words_$C(unbiased, 0)); \
    if (channel == 0) *new_batches = seen; \
}

//# norm_sums
// Leaves the sums of each part of each column in `partial`. The sums of ROUND slots fit in shared memory at once.
#define ROUND LEAST(SLOTS, 4)
BOUNDED_KERNEL(256, 2)(GLOBAL Sums* partial, IN($T, x), IN($T, grad), STATISTICS, TILING) {
    SHARED Sums all[256 * ROUND];
    for (ix job = GROUP; job < sets * parts * tiles; job += GROUPS) {
        TAKE_JOB(job)
        Sums sums[SLOTS];
        TIMES(e, SLOTS) sums[e] = no_sums();
#if BACKWARD
        Statistic known[SLOTS];
        TIMES(e, SLOTS) known[e] = STATISTIC(COLUMN(e) / span);
#endif
        for (ix batch = part; batch < batches && batch * stride + member < rows; batch += parts) {
            ix first = batch * stride + member;
            Run xs[LOADS];
#if BACKWARD
            Run grads[LOADS];
            TIMES(u, LOADS) if (ROW(u) < rows) xs[u] = RUN(x, PLACE(u)), grads[u] = RUN(grad, PLACE(u));
            TIMES(e, WIDTH) {
                Sums few = no_sums();
                Statistic of = known[SLOT(e)];
                TIMES(u, LOADS) if (ROW(u) < rows) {
                    $C term = load_$T(grads[u].lanes[e]);
                    few.grad += term;
                    few.moment = FMA(term, FMA(load_$T(xs[u].lanes[e]), of.scale, -of.mean) - of.rest, few.moment);
                }
                sums[SLOT(e)] = merged(sums[SLOT(e)], few);
            }
#else
            u32 count = 0;
            TIMES(u, LOADS) xs[u] = RUN(x, ROW(u) < rows ? PLACE(u) : PLACE(0)), count += ROW(u) < rows;
            TIMES(e, WIDTH) {
                $C values[LOADS];
                TIMES(u, LOADS) values[u] = load_$T(xs[u].lanes[e]);
                sums[SLOT(e)] = with_values(sums[SLOT(e)], values, count);
            }
#endif
        }
#if BACKWARD
        TIMES(e, SLOTS) sums[e].moment *= known[e].inverse;
#endif
        u32 len = (u32)across * ROUND;
        TIMES(turn, SLOTS / ROUND) {
            if (member < members) TIMES(e, ROUND) all[member * len + own * ROUND + e] = sums[turn * ROUND + e];
            MERGE_LINES(all, members, len)
            column = leftmost + THREAD / ROUND;
            if (THREAD < len && column < columns)
                partial[part * (sets * columns * SLOTS) + COLUMN(turn * ROUND + THREAD % ROUND)] = all[THREAD];
            SYNC();
        }
    }
}

//# norm_statistics
// Makes `count` statistics, each with `members` threads, and leaves their means and then their biased variances in
// `moments`. Where there are running statistics, each is a channel's.
KERNEL(GLOBAL Statistic* statistics, GLOBAL $C* moments, GLOBAL const Sums* partial, RUNNING, u64 eps, ix count,
       ix span, ix parts, ix members) {
    SHARED Sums all[256];
    u32 across = 256 / (u32)members, own = THREAD / (u32)members, member = THREAD % (u32)members;
    for (ix first = GROUP * across; first < count; first += GROUPS * across) {
        Sums sums = no_sums();
        for (ix k = member; first + own < count && k < span * parts; k += members)
            sums = merged(sums, partial[(k / span * count + first + own) * span + k % span]);
        all[member * across + own] = sums;
        MERGE_LINES(all, members, across)
        ix at = first + THREAD;
        if (THREAD < across && at < count) {
            sums = all[THREAD];
            $C unit = inverted(sums.scale);
            $C own_mean = sums.mean * unit, own_variance = sums.squares / sums.count * unit * unit;
            moments[at] = own_mean, moments[count + at] = own_variance;
            if (has_mean) UPDATE(at, own_mean, own_variance)
            // Scaled up, `eps` may overflow. Scaled down it may be lost, which only equal values would notice.
            $C added = of_words_$C(eps, 0), root = sqrt_$C(added);
            if (root * sums.scale > LARGE) sums = rescaled(sums, scale_for(root) * (LARGE / 2));
            if (sums.squares == 0 && sums.scale < 1) sums = rescaled(sums, 1);
            $C inverse = 1 / sqrt_$C(sums.squares / sums.count + added * sums.scale * sums.scale);
            Statistic statistic = {sums.scale, sums.mean, sums.rest, inverse};
            statistics[at] = statistic;
        }
        SYNC();
    }
}

//# norm_running
// An instance norm's running statistics follow the means of its `moments` over the samples.
KERNEL(GLOBAL const $C* moments, RUNNING, ix channels, ix samples) {
    EACH(channel, channels) {
        $C means = 0, variances = 0;
        for (ix at = channel; at < samples * channels; at += channels)
            means += moments[at] / ($C)samples, variances += moments[samples * channels + at] / ($C)samples;
        UPDATE(channel, means, variances)
    }
}

//# norm_totals
// Two kinds of jobs. The first `early` groups take the `count` statistics, and leave the means of their weighted sums
// over `size` elements. The later ones take the channels, each `spread` columns in each of `samples`, and write the
// gradients of the weight and of the bias.
KERNEL(GLOBAL Sums* means, GLOBAL $T* of_weight, GLOBAL $T* of_bias, GLOBAL const Sums* partial, VECTOR(weight),
       ix count, ix span, ix size, ix channels, ix spread, ix samples, ix parts, ix early, ix late, ix early_members,
       ix late_members) {
    SHARED Sums all[256];
    for (ix job = GROUP; job < early + late; job += GROUPS) {
        b8 is_early = job < early;
        u32 members = (u32)(is_early ? early_members : late_members), across = 256 / members;
        u32 own = THREAD / members, member = THREAD % members;
        ix first = (is_early ? job : job - early) * across, end = is_early ? count : channels;
        ix together = is_early ? span : spread, terms = together * parts * (is_early ? 1 : samples);
        Sums sums = no_sums();
        for (ix k = member; first + own < end && k < terms; k += members) {
            ix at = (k / together * end + first + own) * together + k % together;
            $C factor = is_early ? READ(weight, at / spread % channels, 1) : 1;
            sums.grad = FMA(partial[at].grad, factor, sums.grad);
            sums.moment = FMA(partial[at].moment, factor, sums.moment);
        }
        all[member * across + own] = sums;
        MERGE_LINES(all, members, across)
        ix at = first + THREAD;
        if (THREAD < across && at < end) {
            sums = all[THREAD];
            if (is_early) means[at].grad = sums.grad / ($C)size, means[at].moment = sums.moment / ($C)size;
            else of_weight[at] = cast_$C_$T(sums.moment), of_bias[at] = cast_$C_$T(sums.grad);
        }
        SYNC();
    }
}

//# norm_apply
// Writes the result, or BACKWARD the input's gradient. It starts where `norm_sums` ended, which the cache still holds.
#define READS_X (!BACKWARD || !GIVEN)
BOUNDED_KERNEL(256, 2)(GLOBAL $T* out, IN($T, x), IN($T, grad), GLOBAL const Sums* means, VECTOR(weight), VECTOR(bias),
                       ix channels, ix spread, STATISTICS, TILING) {
    for (ix done = GROUP, jobs = sets * parts * tiles; done < jobs; done += GROUPS) {
        TAKE_JOB(jobs - 1 - done)
        $C scale[SLOTS], centre[SLOTS], of_x[SLOTS], of_grad[SLOTS], constant_term[SLOTS];
        TIMES(e, SLOTS) {
            ix at = COLUMN(e) / span, channel = COLUMN(e) / spread % channels;
            Statistic of = STATISTIC(at);
            scale[e] = of.scale, centre[e] = of.mean, of_x[e] = of_grad[e] = of.inverse * READ(weight, channel, 1);
#if !BACKWARD
            constant_term[e] = READ(bias, channel, 0);
#elif !GIVEN
            of_x[e] = -means[at].moment * of.inverse * of.inverse, constant_term[e] = -means[at].grad * of.inverse;
#endif
            if (!GIVEN) constant_term[e] -= of.rest * of_x[e];
        }
        for (ix batch = parts - 1 - part; batch < batches; batch += parts) {
            ix first = (batches - 1 - batch) * stride + member;
            Run xs[LOADS], grads[LOADS];
            TIMES(u, LOADS) if (ROW(u) < rows) {
                if (READS_X) xs[u] = RUN(x, PLACE(u));
                if (BACKWARD) grads[u] = RUN(grad, PLACE(u));
            }
            TIMES(u, LOADS) if (ROW(u) < rows) {
                $C values[WIDTH];
                TIMES(e, WIDTH) {
                    u32 s = SLOT(e);
                    $C value = 0;
                    if (READS_X)
                        value = FMA(FMA(load_$T(xs[u].lanes[e]), scale[s], -centre[s]), of_x[s], constant_term[s]);
                    values[e] = BACKWARD ? FMA(load_$T(grads[u].lanes[e]), of_grad[s], value) * scale[s] : value;
                }
                Run run;
#if WIDTH == 1
                run.lanes[0] = cast_$C_$T(values[0]);
#else
                TIMES(pair, WIDTH / 2) store_pair_$T(run.lanes + 2 * pair, values[2 * pair], values[2 * pair + 1]);
#endif
                ((GLOBAL Run*)out)[PLACE(u)] = run;
            }
        }
    }
}
