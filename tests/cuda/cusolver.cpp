// cuSOLVER's dense routines, by columns. They compute in their own dtype and scale nothing, so awkward matrices go wrong
// here as they may on a card.
#include <algorithm>
#include <complex>
#include <numeric>
#include <utility>
#include <vector>

#include "stand_in.h"

using namespace std;

namespace {
enum { NOT_INITIALIZED = 1, BAD_VALUE = 3, EXECUTION_FAILED = 6 };
enum { LOWER, VECTORS = 1 };
struct Solver { Context* context; void* stream; };

template <class T> using Real = decltype(abs(T()));
template <class T> T conjugate(T x) {
    if constexpr (is_floating_point_v<T>) return x; else return conj(x);
}

template <class T>
struct Matrix {
    uintptr_t at;
    int rows, columns, leading;
    T& operator()(int row, int column = 0) const { return ((T*)on_host(at))[size_t(column) * leading + row]; }
    bool is_valid() const {
        return rows > 0 && columns > 0 && leading >= rows && at % sizeof(T) == 0 && owns(at, (size_t(columns - 1) * leading + rows) * sizeof(T));
    }
};
template <class T> Matrix<T> list(uintptr_t at, int len) { return {at, len, 1, len}; }

// The elements of workspace that each routine asks for.
int room(int rows, int columns) { return 3 * max(rows, columns) + 1; }

template <class... Operands>
bool accepts(Solver* solver, bool holds, Operands... operands) {
    bool is_fine = solver->context == current && is_our_stream(solver->stream) && holds && (operands.is_valid() && ...);
    if (!is_fine) fprintf(stderr, "the stand-in's cuSOLVER refuses a stream, a size or an operand\n");
    return is_fine;
}
#define TAKE(...)                                \
    ALONE;                                       \
    if (!accepts(__VA_ARGS__)) return BAD_VALUE; \
    if (is_dry) return OK

template <class T>
int cholesky(Matrix<T> a) {
    for (int j = 0; j < a.rows; j++) {
        if (real(a(j, j)) <= 0) return j + 1;
        a(j, j) = sqrt(real(a(j, j)));
        for (int i = j + 1; i < a.rows; i++) a(i, j) /= real(a(j, j));
        for (int k = j + 1; k < a.rows; k++)
            for (int i = k; i < a.rows; i++) a(i, k) -= a(i, j) * conjugate(a(k, j));
    }
    return 0;
}

template <class T>
int potrf(Solver* solver, int half, Matrix<T> a, Matrix<T> work, Matrix<int> info) {
    TAKE(solver, half == LOWER && work.rows >= room(a.rows, a.rows), a, work, info);
    return info(0) = cholesky(a), OK;
}

template <class T>
int potrf_batched(Solver* solver, int half, int n, Matrix<uintptr_t> addresses, int leading, Matrix<int> info) {
    TAKE(solver, half == LOWER && info.rows < 1 << 16, addresses, info);
    for (int place = 0; place < info.rows; place++) {
        Matrix<T> a{addresses(place), n, n, leading};
        if (!a.is_valid()) return BAD_VALUE;
        info(place) = cholesky(a);
        // The other triangle is its workspace.
        for (int j = 1; j < n; j++) a(0, j) = NAN;
    }
    return OK;
}

template <class T>
int getrf(Solver* solver, Matrix<T> a, Matrix<T> work, Matrix<int> swaps, Matrix<int> info) {
    TAKE(solver, a.rows == a.columns, a, work, swaps, info);
    info(0) = 0;
    for (int j = 0, n = a.rows; j < n; j++) {
        int best = j;
        for (int i = j; i < n; i++) best = abs(a(i, j)) > abs(a(best, j)) ? i : best;
        swaps(j) = best + 1;
        for (int k = 0; k < n; k++) swap(a(j, k), a(best, k));
        if (a(j, j) == T(0) && !info(0)) info(0) = j + 1;
        for (int i = j + 1; i < n; i++) a(i, j) *= T(1) / a(j, j);
        for (int k = j + 1; k < n; k++)
            for (int i = j + 1; i < n; i++) a(i, k) -= a(i, j) * a(j, k);
    }
    return OK;
}

template <class T>
int getrs(Solver* solver, int transposed, Matrix<T> a, Matrix<int> swaps, Matrix<T> b, Matrix<int> info) {
    TAKE(solver, (transposed == 0 || (transposed == 1 && !swaps.at)) && (!swaps.at || swaps.is_valid()), a, b, info);
    auto at = [&](int i, int j) { return transposed ? a(j, i) : a(i, j); };
    for (int k = 0, n = a.rows; k < b.columns; k++) {
        for (int j = 0; j < n && swaps.at; j++) swap(b(j, k), b(swaps(j) - 1, k));
        for (int j = 0; j < n; j++) {
            if (transposed) b(j, k) *= T(1) / a(j, j);
            for (int i = j + 1; i < n; i++) b(i, k) -= at(i, j) * b(j, k);
        }
        for (int j = n - 1; j >= 0; j--) {
            if (!transposed) b(j, k) *= T(1) / a(j, j);
            for (int i = 0; i < j; i++) b(i, k) -= at(i, j) * b(j, k);
        }
    }
    return info(0) = 0, OK;
}

// Applies `I - tau v vᴴ` to the columns after `j`, where `v` is 1 and what lies below the diagonal.
template <class T>
void reflect(Matrix<T> a, int j, T tau) {
    for (int k = j + 1; k < a.columns; k++) {
        T overlap = a(j, k);
        for (int i = j + 1; i < a.rows; i++) overlap += conjugate(a(i, j)) * a(i, k);
        a(j, k) -= tau * overlap;
        for (int i = j + 1; i < a.rows; i++) a(i, k) -= a(i, j) * tau * overlap;
    }
}

template <class T>
int geqrf(Solver* solver, Matrix<T> a, Matrix<T> tau, Matrix<T> work, Matrix<int> info) {
    TAKE(solver, work.rows >= room(a.rows, a.columns), a, tau, work, info);
    for (int j = 0; j < tau.rows; j++) {
        Real<T> below = 0;
        for (int i = j + 1; i < a.rows; i++) below += norm(a(i, j));
        T top = a(j, j), beta = -copysign(sqrt(norm(top) + below), real(top));
        tau(j) = 0;
        if (below == 0 && imag(top) == 0) continue;
        tau(j) = (beta - top) / beta, a(j, j) = beta;
        for (int i = j + 1; i < a.rows; i++) a(i, j) /= top - beta;
        reflect(a, j, conjugate(tau(j)));
    }
    return info(0) = 0, OK;
}

template <class T>
int orgqr(Solver* solver, Matrix<T> a, Matrix<T> tau, Matrix<T> work, Matrix<int> info) {
    TAKE(solver, a.rows >= a.columns && a.columns == tau.rows && work.rows >= room(a.rows, a.columns), a, tau, work, info);
    for (int j = a.columns - 1; j >= 0; j--) {
        reflect(a, j, tau(j));
        for (int i = 0; i < a.rows; i++) a(i, j) = i < j ? T(0) : i == j ? T(1) - tau(j) : -tau(j) * a(i, j);
    }
    return info(0) = 0, OK;
}

template <class T>
void turn(T& x, T& y, double c, T s) { tie(x, y) = pair(c * x - conjugate(s) * y, s * x + c * y); }

vector<int> order_of(const vector<double>& values) {
    vector<int> order(values.size());
    iota(order.begin(), order.end(), 0);
    stable_sort(order.begin(), order.end(), [&](int i, int j) { return values[i] < values[j]; });
    return order;
}

// By Jacobi's rotations, in f64.
template <class T>
int syevd(Solver* solver, int job, int half, Matrix<T> a, Matrix<Real<T>> values, Matrix<T> work, Matrix<int> info) {
    TAKE(solver, job == VECTORS && half == LOWER && work.rows >= room(a.rows, a.rows), a, values, work, info);
    using Wide = conditional_t<is_floating_point_v<T>, double, complex<double>>;
    int n = a.rows;
    vector<vector<Wide>> h(n, vector<Wide>(n)), v = h;
    double largest = 0;
    for (int j = 0; j < n; j++)
        for (int i = j; i < n; i++) {
            if (!isfinite(abs(a(i, j)))) return EXECUTION_FAILED;
            h[i][j] = a(i, j), h[j][i] = conjugate(h[i][j]), v[j][j] = 1, largest = max(largest, abs(h[i][j]));
        }
    for (int sweep = 0; sweep < 30; sweep++)
        for (int p = 0; p < n; p++)
            for (int q = p + 1; q < n; q++) {
                if (abs(h[p][q]) <= 1e-17 * largest) continue;
                double angle = atan(2 * abs(h[p][q]) / real(h[q][q] - h[p][p])) / 2, c = cos(angle);
                Wide s = sin(angle) * h[p][q] / abs(h[p][q]);
                for (int i = 0; i < n; i++) turn(h[i][p], h[i][q], c, s), turn(v[i][p], v[i][q], c, s);
                for (int i = 0; i < n; i++) turn(h[p][i], h[q][i], c, conjugate(s));
                h[p][q] = h[q][p] = 0;
            }
    vector<double> diagonal(n);
    for (int j = 0; j < n; j++) diagonal[j] = real(h[j][j]);
    vector<int> order = order_of(diagonal);
    for (int j = 0; j < n; j++) {
        values(j) = real(h[order[j]][order[j]]);
        for (int i = 0; i < n; i++) a(i, j) = T(v[i][order[j]]);
    }
    if (getenv("STAND_IN_FAULTY_SYEVD")) a(n / 2, n / 2) += T(0.01);
    return info(0) = 0, OK;
}

// By one-sided Jacobi rotations. The left vectors of values that are zero come out wrong.
template <class T>
int gesvd(Solver* solver, bool is_thin, Matrix<T> a, Matrix<Real<T>> values, Matrix<T> u, Matrix<T> vh, Matrix<T> work, Matrix<int> info) {
    TAKE(solver, is_thin && a.rows >= a.columns && work.rows >= room(a.rows, a.columns), a, values, u, vh, work, info);
    using Wide = conditional_t<is_floating_point_v<T>, double, complex<double>>;
    int m = a.rows, n = a.columns;
    // Each column of `a` has that of `v` below it.
    vector<vector<Wide>> x(n, vector<Wide>(m + n));
    for (int j = 0; j < n; j++) copy(&a(0, j), &a(0, j) + m, x[j].begin()), x[j][m + j] = 1, a(0, j) = NAN;
    auto dot = [&](int p, int q) {
        Wide sum = 0;
        for (int i = 0; i < m; i++) sum += conjugate(x[p][i]) * x[q][i];
        return sum;
    };
    vector<double> squares(n);
    for (int j = 0; j < n; j++) squares[j] = real(dot(j, j));
    for (int sweep = 0, has_turned = 1; sweep < 30 && exchange(has_turned, 0); sweep++)
        for (int p = 0; p < n; p++)
            for (int q = p + 1; q < n; q++) {
                Wide overlap = dot(p, q);
                if (!(norm(overlap) > 1e-29 * squares[p] * squares[q])) continue;
                double angle = atan(2 * abs(overlap) / (squares[q] - squares[p])) / 2;
                Wide s = sin(angle) * overlap / abs(overlap);
                for (int i = 0; i < m + n; i++) turn(x[p][i], x[q][i], cos(angle), s);
                squares[p] = real(dot(p, p)), squares[q] = real(dot(q, q)), has_turned = 1;
            }
    vector<int> order = order_of(squares);
    for (int j = 0; j < n; j++) {
        int from = order[n - 1 - j];
        values(j) = sqrt(squares[from]);
        for (int i = 0; i < m; i++) u(i, j) = T(x[from][i] / sqrt(squares[from]));
        for (int i = 0; i < n; i++) vh(j, i) = T(conjugate(x[from][m + i]));
    }
    return info(0) = 0, OK;
}
}  // namespace

#define ROUTINES(X, T, ORGQR, SYEVD)                                                                                        \
    int cusolverDn##X##potrf_bufferSize(Solver*, int, int n, uintptr_t, int, int* len) { return *len = room(n, n), OK; }    \
    int cusolverDn##X##getrf_bufferSize(Solver*, int m, int n, uintptr_t, int, int* len) { return *len = room(m, n), OK; }  \
    int cusolverDn##X##geqrf_bufferSize(Solver*, int m, int n, uintptr_t, int, int* len) { return *len = room(m, n), OK; }  \
    int cusolverDn##X##ORGQR##_bufferSize(Solver*, int m, int n, int, uintptr_t, int, uintptr_t, int* len) {                \
        return *len = room(m, n), OK;                                                                                       \
    }                                                                                                                       \
    int cusolverDn##X##SYEVD##_bufferSize(Solver*, int, int, int n, uintptr_t, int, uintptr_t, int* len) {                  \
        return *len = room(n, n), OK;                                                                                       \
    }                                                                                                                       \
    int cusolverDn##X##gesvd_bufferSize(Solver*, int m, int n, int* len) { return *len = room(m, n), OK; }                  \
    int cusolverDn##X##gesvd(Solver* s, signed char of_u, signed char of_v, int m, int n, uintptr_t a, int lda,             \
                             uintptr_t values, uintptr_t u, int ldu, uintptr_t vh, int ldv, uintptr_t work, int len,        \
                             uintptr_t, uintptr_t info) {                                                                   \
        return gesvd<T>(s, of_u == 'S' && of_v == 'S', {a, m, n, lda}, list<Real<T>>(values, n), {u, m, n, ldu},            \
                        {vh, n, n, ldv}, list<T>(work, len), list<int>(info, 1));                                           \
    }                                                                                                                       \
    int cusolverDn##X##potrf(Solver* s, int half, int n, uintptr_t a, int lda, uintptr_t work, int len, uintptr_t info) {   \
        return potrf<T>(s, half, {a, n, n, lda}, list<T>(work, len), list<int>(info, 1));                                   \
    }                                                                                                                       \
    int cusolverDn##X##potrfBatched(Solver* s, int half, int n, uintptr_t all, int lda, uintptr_t info, int count) {        \
        return potrf_batched<T>(s, half, n, list<uintptr_t>(all, count), lda, list<int>(info, count));                      \
    }                                                                                                                       \
    int cusolverDn##X##getrf(Solver* s, int m, int n, uintptr_t a, int lda, uintptr_t work, uintptr_t swaps, uintptr_t info) { \
        return getrf<T>(s, {a, m, n, lda}, list<T>(work, room(m, n)), list<int>(swaps, n), list<int>(info, 1));             \
    }                                                                                                                       \
    int cusolverDn##X##getrs(Solver* s, int op, int n, int sides, uintptr_t a, int lda, uintptr_t swaps, uintptr_t b,       \
                             int ldb, uintptr_t info) {                                                                     \
        return getrs<T>(s, op, {a, n, n, lda}, list<int>(swaps, n), {b, n, sides, ldb}, list<int>(info, 1));                \
    }                                                                                                                       \
    int cusolverDn##X##geqrf(Solver* s, int m, int n, uintptr_t a, int lda, uintptr_t tau, uintptr_t work, int len,         \
                             uintptr_t info) {                                                                              \
        return geqrf<T>(s, {a, m, n, lda}, list<T>(tau, min(m, n)), list<T>(work, len), list<int>(info, 1));                \
    }                                                                                                                       \
    int cusolverDn##X##ORGQR(Solver* s, int m, int n, int k, uintptr_t a, int lda, uintptr_t tau, uintptr_t work, int len,  \
                             uintptr_t info) {                                                                              \
        return orgqr<T>(s, {a, m, n, lda}, list<T>(tau, k), list<T>(work, len), list<int>(info, 1));                        \
    }                                                                                                                       \
    int cusolverDn##X##SYEVD(Solver* s, int job, int half, int n, uintptr_t a, int lda, uintptr_t values, uintptr_t work,   \
                             int len, uintptr_t info) {                                                                     \
        return syevd<T>(s, job, half, {a, n, n, lda}, list<Real<T>>(values, n), list<T>(work, len), list<int>(info, 1));    \
    }

extern "C" {
int cusolverGetProperty(int property, int* value) { return *value = property == 0 ? 12 : 0, OK; }
int cusolverDnCreate(Solver** solver) { return current ? (*solver = new Solver{current, nullptr}, int(OK)) : int(NOT_INITIALIZED); }
int cusolverDnSetStream(Solver* solver, void* stream) { return solver->stream = stream, OK; }
ROUTINES(S, float, orgqr, syevd)
ROUTINES(D, double, orgqr, syevd)
ROUTINES(C, complex<float>, ungqr, heevd)
ROUTINES(Z, complex<double>, ungqr, heevd)
}
