// A model of the PTX instructions that a warp executes together, and of asynchronous copies.
//
// It is as unkind as a card may be: a copy or a warpgroup's product spoils its target when it starts, and lands only
// when it is waited for. Each sum of a product is rounded once and to the nearest; a card's last bits differ.
#include "ptx.h"

#include <algorithm>
#include <deque>
#include <vector>

#include "stand_in.h"

using namespace std;

namespace {
struct Copy { void* to; const void* from; unsigned size, batch; };
struct Product { float* c; int columns; unsigned a[4]; uint64_t a_descriptor, b; bool transposed, adds, is_bf16; };
struct Thread { deque<Copy> copies; unsigned batches; vector<Product> products; vector<float> before; };
// Never destroyed, since a kernel may still run while the process ends.
Thread* const threads = new Thread[1024];

// Plays a compiler that loses a register of `wgmma`'s left side.
const bool has_faulty_wgmma = getenv("STAND_IN_FAULTY_WGMMA");

void require(bool holds, const char* rule) {
    if (!holds) fprintf(stderr, "a kernel breaks a rule of the card: %s\n", rule), abort();
}

char* in_shared(size_t at, unsigned size) {
    require(at % size == 0 && at < shared_size() && at + size <= shared_size(), "aligned access within shared memory");
    return shared_memory() + at;
}

// Calls `work` once, with the letters of all the lanes, when the whole warp has come here.
template <class Letter, class Work> void together(Letter own, Work work) {
    static Letter* letters[32];
    static uint64_t arrivals;
    uint64_t round = arrivals / 32;
    letters[thread_index() % 32] = &own;
    if (++arrivals % 32 == 0) work(letters);
    __syncwarp();
    require(arrivals / 32 > round, "all lanes of a warp execute the same instruction");
}

const float* widened(bool is_bf16) {
    static const vector<float>& all = *[] {
        auto* all = new vector<float>(2 << 16);
        for (unsigned i = 0; i < all->size(); i++) {
            uint16_t half = i;
            (*all)[i] = load(i >> 16 ? BF16 : F16, (char*)&half);
        }
        return all;
    }();
    return &all[is_bf16 << 16];
}

// Of a matrix of 16 rows, lane 4r + t has in register i the pair at [r + 8 (i % 2)][2t + 8 (i / 2)].
void place_left(double (&a)[16][16], int lane, const unsigned* registers, const float* wide) {
    for (int i = 0; i < 8; i++)
        a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i / 4 * 8 + i % 2] = wide[uint16_t(registers[i / 2] >> i % 2 * 16)];
}

// C (16x8) += A B, where lane 4r + t holds C[r + 8 (e / 2)][2t + e % 2] in `cells(lane)[e]`.
template <class Cells> void multiply(const double (&a)[16][16], const double (&b)[16][8], Cells cells) {
    for (int row = 0; row < 16; row++) {
        double sums[8] = {};
        for (int k = 0; k < 16; k++)
            for (int n = 0; n < 8; n++) sums[n] += a[row][k] * b[k][n];
        for (int n = 0; n < 8; n++) cells(row % 8 * 4 + n / 2)[row / 8 * 2 + n % 2] += sums[n];
    }
}

// A half of an operand with the 128-byte swizzle: `along` counts within its rows, and `across` counts them.
uint16_t operand(uint64_t descriptor, int across, int along) {
    auto bytes = [&](int field) { return (descriptor >> 16 * field) % 16384 * 16; };
    size_t at = bytes(0) + across / 8 * bytes(2) + across % 8 * 128 + along / 64 * bytes(1) + along % 64 * 2;
    require(descriptor >> 62 == 1, "a descriptor names the 128-byte swizzle");
    return *(uint16_t*)in_shared(at ^ at / 128 % 8 * 16, 2);
}

// This warp's 16 rows of a warpgroup's product.
void finish_product(Thread** lanes, size_t which) {
    const Product& first = lanes[0]->products[which];
    const float* wide = widened(first.is_bf16);
    double a[16][16], b[16][8];
    for (int lane = 0; lane < 32; lane++) {
        const Product& own = lanes[lane]->products[which];
        require(own.b == first.b && own.a_descriptor == first.a_descriptor, "the lanes give the same descriptors");
        if (!own.adds) fill_n(own.c, own.columns / 2, 0.0f);
        place_left(a, lane, own.a, wide);
    }
    for (int i = 0; first.a_descriptor && i < 256; i++)
        a[i / 16][i % 16] = wide[operand(first.a_descriptor, thread_index() / 32 % 4 * 16 + i / 16, i % 16)];
    for (int column = 0; column < first.columns; column += 8) {
        for (int k = 0; k < 16; k++)
            for (int n = 0; n < 8; n++)
                b[k][n] = wide[first.transposed ? operand(first.b, k, column + n) : operand(first.b, column + n, k)];
        multiply(a, b, [&](int lane) { return lanes[lane]->products[which].c + column / 2; });
    }
}
}  // namespace

void model_copy(void* to, const void* from, unsigned size, bool inside) {
    Thread& own = threads[thread_index()];
    require(!inside || (uintptr_t)from % size == 0, "a copy's source is aligned");
    memset(in_shared((char*)to - shared_memory(), size), 0xff, size);
    own.copies.push_back({to, inside ? from : nullptr, size, own.batches});
}

void model_commit_copies() { threads[thread_index()].batches++; }

void model_wait_for_copies(unsigned pending) {
    Thread& own = threads[thread_index()];
    for (; !own.copies.empty() && own.batches - own.copies.front().batch > pending; own.copies.pop_front()) {
        const Copy& copy = own.copies.front();
        copy.from ? memcpy(copy.to, copy.from, copy.size) : memset(copy.to, 0, copy.size);
    }
}

void model_ldmatrix(unsigned* to, unsigned row, bool transposed) {
    struct Letter { unsigned* to; const uint16_t* row; };
    together(Letter{to, (uint16_t*)in_shared(row, 16)}, [&](Letter** lanes) {
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < 4; i++) {
                auto half = [&](int r, int c) -> unsigned { return transposed ? lanes[8 * i + c]->row[r] : lanes[8 * i + r]->row[c]; };
                lanes[lane]->to[i] = half(lane / 4, lane % 4 * 2) | half(lane / 4, lane % 4 * 2 + 1) << 16;
            }
    });
}

void model_mma(float* c, const unsigned* a, unsigned b0, unsigned b1, bool is_bf16) {
    struct Letter { float* c; const unsigned* a; unsigned b[2]; };
    together(Letter{c, a, {b0, b1}}, [&](Letter** lanes) {
        const float* wide = widened(is_bf16);
        double left[16][16], right[16][8];
        for (int lane = 0; lane < 32; lane++) {
            place_left(left, lane, lanes[lane]->a, wide);
            for (int i = 0; i < 4; i++)
                right[lane % 4 * 2 + i / 2 * 8 + i % 2][lane / 4] = wide[uint16_t(lanes[lane]->b[i / 2] >> i % 2 * 16)];
        }
        multiply(left, right, [&](int lane) { return lanes[lane]->c; });
    });
}

void model_wgmma(float* c, int columns, const unsigned* a, unsigned long long a_descriptor, unsigned long long b,
                 bool transposed, bool adds, bool is_bf16) {
    Thread& own = threads[thread_index()];
    own.before.insert(own.before.end(), c, c + columns / 2);
    memset(c, 0xff, 2 * columns);
    own.products.push_back({c, columns, {}, a_descriptor, b, transposed, adds, is_bf16});
    if (a) copy_n(a, has_faulty_wgmma ? 3 : 4, own.products.back().a);
}

void model_wait_for_products() {
    Thread& own = threads[thread_index()];
    for (auto product = own.products.rbegin(); product != own.products.rend(); product++) {
        copy(own.before.end() - product->columns / 2, own.before.end(), product->c);
        own.before.resize(own.before.size() - product->columns / 2);
    }
    together(&own, [](Thread*** letters) {
        Thread* lanes[32];
        for (int lane = 0; lane < 32; lane++) lanes[lane] = *letters[lane];
        for (size_t which = 0; which < lanes[0]->products.size(); which++) finish_product(lanes, which);
    });
    own.products.clear();
}

unsigned model_shuffle(unsigned x, int lane) {
    struct Letter { unsigned x; int lane; unsigned* got; };
    unsigned got = 0;
    together(Letter{x, lane, &got}, [](Letter** lanes) {
        for (int i = 0; i < 32; i++) *lanes[i]->got = lanes[lanes[i]->lane & 31]->x;
    });
    return got;
}

bool model_any(bool x) {
    together(&x, [](bool*** lanes) {
        bool any = any_of(lanes, lanes + 32, [](bool** lane) { return **lane; });
        for (int i = 0; i < 32; i++) **lanes[i] = any;
    });
    return x;
}

unsigned short model_narrow(float x, bool is_bf16) {
    uint16_t half;
    store(is_bf16 ? BF16 : F16, (char*)&half, x);
    return x != x ? 0x7fff : half;
}

float model_widen(unsigned short half, bool is_bf16) { return widened(is_bf16)[half]; }
