// Positions drawn in proportion to rows of weights, with `$A` for their sums.
//
// Each row has a tree of sums, in which a node has 64 children and the weights are level 0. The levels above lie one
// after another. A bad weight makes a sum NaN. `shrunk` is the same sum over 2^64, for where that one overflows.
typedef struct { $A sum, shrunk, positives; } Node;
#define WEIGHT(row, j) cast_$C_$A(cast_$T_$C(AT3(x, row, j, 0)))
#define IS_GOOD(weight) ((weight) >= 0 && finite_$A(weight))
FN Node leaf($A weight) {
    Node node;
    node.sum = IS_GOOD(weight) ? weight : infinity_$A() - infinity_$A();
    node.shrunk = weight * (1 / 18446744073709551616.0f);
    node.positives = weight > 0 ? 1 : 0;
    return node;
}
#define CHILD(level, start, row, j) ((level) == 0 ? leaf(WEIGHT(row, j)) : tree[(row) * nodes + (start) + (j)])
// Sets `total` to the sum of the children from `first` up to `end`.
#define SUM_CHILDREN(level, start, row, first, end) \
    total = leaf(0); \
    for (ix j = first; j < (end); j += 8) { \
        Node held[8]; \
        TIMES(u, 8) held[u] = j + u < (end) ? CHILD(level, start, row, j + u) : leaf(0); \
        TIMES(u, 8) total.sum += held[u].sum, total.shrunk += held[u].shrunk, total.positives += held[u].positives; \
    }

// The number at this place of a uniform draw of doubles, with the digits that `$A` has.
FN $A uniform(u64 key, u64 stream, u64 position, u64 at) {
    u32 words[4];
    philox(words, key, stream, position + at / 2);
    u64 bits = at & 1 ? (u64)words[3] << 32 | words[2] : (u64)words[1] << 32 | words[0];
    return sizeof($A) == 8 ? ($A)(i64)(bits >> 11) / 9007199254740992.0f : ($A)(i32)(bits >> 40) / 16777216.0f;
}

//# sum_weights
// Makes the level above one that has `len` nodes from `start`.
KERNEL(GLOBAL Node* tree, IN3($T, x), ix rows, ix nodes, ix level, ix start, ix len) {
    ix parents = (len + 63) / 64;
    EACH(job, rows * parents) {
        ix row = job / parents, parent = job % parents, end = LEAST(len, parent * 64 + 64);
        Node total;
        SUM_CHILDREN(level, start, row, parent * 64, end)
        tree[row * nodes + (level == 0 ? 0 : start + len) + parent] = total;
    }
}

//# draw_by_weight
// A thread takes one draw from the `top` level down. With a `count` of 0 it only checks its row. The report is that
// of `Check::Weights`.
#define LEN(level) (((len - 1) >> (6 * (level))) + 1)
#define IS_REFUSED (total.sum != total.sum || total.positives < ($A)needed)
KERNEL(GLOBAL i64* out, GLOBAL const Node* tree, IN3($T, x), ix rows, ix nodes, ix top, ix len, ix count, ix needed,
       u64 key, u64 stream, u64 position, GLOBAL u64* report, u64 site) {
    ix each = count > 0 ? count : 1, widest = LEN(top);
    EACH(job, rows * each) {
        ix row = job / each, start = top == 0 ? 0 : nodes - widest, chosen = 0;
        Node total;
        SUM_CHILDREN(top, start, row, 0, widest)
        if (IS_REFUSED) {
            if (CLAIMS(report, site)) {
                // The message names the first bad row, whichever thread came first.
                for (row = 0;; row++) {
                    SUM_CHILDREN(top, start, row, 0, widest)
                    if (IS_REFUSED) break;
                }
                ix bad = 0;
                while (total.sum != total.sum && IS_GOOD(WEIGHT(row, bad))) bad++;
                report[1] = 4 * (u64)row + (total.sum != total.sum ? sizeof($A) / 4 : 0);
                report[2] = total.sum != total.sum ? (u64)BITS_$A(WEIGHT(row, bad)) : (u64)total.positives;
            }
        } else if (count > 0) {
            // A power of two keeps a tiny total from losing digits in the product.
            b8 overflows = !finite_$A(total.sum);
            $A boost = total.sum < 1 ? 18446744073709551616.0f : 1;
            $A target = uniform(key, stream, position, job) * (overflows ? total.shrunk : total.sum * boost);
            for (ix level = top;; level--) {
                // If rounding leaves the target past them all, the last child with any weight has it.
                $A passed = 0, before = 0;
                for (ix j = chosen * 64, end = LEAST(LEN(level), j + 64); j < end && passed <= target; j++) {
                    Node child = CHILD(level, start, row, j);
                    $A share = overflows ? child.shrunk : child.sum * boost;
                    if (share > 0) chosen = j, before = passed, passed += share;
                }
                if (level == 0) break;
                target -= before;
                if (level > 1) start -= LEN(level - 1);
            }
        }
        if (count > 0) out[job] = (i64)chosen;
    }
}

//# arrivals
// The logarithm of an exponential time whose rate is the weight. A weight of zero never arrives.
KERNEL(GLOBAL $A* out, IN3($T, x), ix count, ix len, u64 key, u64 stream, u64 position) {
    EACH(job, count) {
        $A weight = WEIGHT(job / len, job % len), draw = uniform(key, stream, position, job);
        out[job] = weight > 0 ? log_$A(-log1p_$A(-draw)) - log_$A(weight) : infinity_$A();
    }
}
