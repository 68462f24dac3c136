//! Every path, type and level against a naive product, on values whose sums are exact.

use super::pairs::Pairing;
use super::{BatchAxis, Level, Matrix, Product, Scalar};
use crate::backend::cpu::threads;
use Order::*;
use half::{bf16, f16};
use num_complex::Complex;
use std::fmt::Debug;

/// Wide enough to hold any sum here exactly. Real types ignore the imaginary part.
type Exact = Complex<i64>;

trait Sample: Scalar + PartialEq + Debug {
    const COMPLEX: bool = false;
    /// Rounds or wraps.
    fn of(value: Exact) -> Self;
}

macro_rules! samples {
    ($($($type:ty),*: |$x:ident| $of:expr;)*) => {$($(
        impl Sample for $type {
            fn of($x: Exact) -> Self {
                $of
            }
        }
    )*)*};
}
samples! {
    u8, i8, u16, i16, u32, i32, u64, i64, f32, f64: |x| x.re as Self;
    f16, bf16: |x| Self::from_f32(x.re as f32);
}
impl Sample for Complex<f32> {
    const COMPLEX: bool = true;
    fn of(x: Exact) -> Self {
        Complex::new(x.re as f32, x.im as f32)
    }
}
impl Sample for Complex<f64> {
    const COMPLEX: bool = true;
    fn of(x: Exact) -> Self {
        Complex::new(x.re as f64, x.im as f64)
    }
}

struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % end
    }

    fn values<T: Sample>(&mut self, len: usize) -> Vec<Exact> {
        let mut part = || self.below(31) as i64 - 15;
        (0..len).map(|_| Exact::new(part(), if T::COMPLEX { part() } else { 0 })).collect()
    }
}

#[derive(Clone, Copy, Debug)]
enum Order {
    Rows,
    Columns,
    PaddedRows,
    PaddedColumns,
    Reversed,
    SameRow,
    SameColumn,
}
const ORDERS: [Order; 7] = [Rows, Columns, PaddedRows, PaddedColumns, Reversed, SameRow, SameColumn];

/// A batch of matrices, both exact and in `T`.
struct Stored<T> {
    exact: Vec<Exact>,
    data: Vec<T>,
    offset: usize,
    strides: [isize; 3],
}

impl<T: Sample> Stored<T> {
    fn new(random: &mut Random, count: usize, rows: usize, cols: usize, order: Order) -> Self {
        let (r, c) = (rows as isize, cols as isize);
        let (row, col) = match order {
            Rows => (c, 1),
            Columns => (1, r),
            PaddedRows => (c + 131, 1),
            PaddedColumns => (1, r + 401),
            Reversed => (-2 * c, -2),
            SameRow => (0, 1),
            SameColumn => (1, 0),
        };
        let span = ((r - 1).max(0) * row.abs() + (c - 1).max(0) * col.abs()) as usize + 1;
        let exact = random.values::<T>(count * span);
        let (offset, batch) = (if row < 0 { span - 1 } else { 0 }, if count > 1 { span as isize } else { 0 });
        Stored { data: exact.iter().copied().map(T::of).collect(), exact, offset, strides: [batch, row, col] }
    }

    fn matrix(&self) -> Matrix<'_, T> {
        Matrix { data: &self.data, offset: self.offset, row_stride: self.strides[1], col_stride: self.strides[2] }
    }

    fn index(&self, batch: usize, i: usize, j: usize) -> isize {
        let [step, row, col] = self.strides;
        self.offset as isize + batch as isize * step + i as isize * row + j as isize * col
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// `m`, `k` and `n`.
    lens: [usize; 3],
    /// The matrices in `a` and in `b`. One is broadcast.
    counts: [usize; 2],
    orders: [Order; 2],
    bias: Option<Order>,
    accumulate: bool,
}

fn compute<T: Scalar>(product: &Product<T>, level: Level, out: &mut [T], accumulate: bool) {
    assert!(Level::available().contains(&level));
    // SAFETY: the CPU has the level, and `out` is borrowed mutably.
    unsafe { product.compute(level, out.as_mut_ptr(), out.len(), accumulate) }.unwrap()
}

fn check<T: Sample>(random: &mut Random, case: Case) {
    let kernels = |level| (Level::to_string(&level), T::kernels(level));
    check_with::<T>(random, case, &Vec::from_iter(Level::available().into_iter().map(kernels)));
}

/// The kernels, each with its name, are for `T` and for this CPU.
fn check_with<T: Sample>(random: &mut Random, case: Case, all: &[(String, &'static super::Kernels)]) {
    let Case { lens: [m, k, n], counts, orders, bias, accumulate } = case;
    let count = counts[0].max(counts[1]);
    let a = Stored::<T>::new(random, counts[0], m, k, orders[0]);
    let b = Stored::<T>::new(random, counts[1], k, n, orders[1]);
    let bias = bias.map(|order| Stored::<T>::new(random, counts[1], m, n, order));
    let before = random.values::<T>(count * m * n);
    let expected: Vec<T> = (0..before.len())
        .map(|index| {
            let (batch, i, j) = (index / (m * n), index / n % m, index % n);
            let mut sum = if accumulate { before[index] } else { Exact::default() };
            sum += bias.as_ref().map_or(Exact::default(), |bias| bias.exact[bias.index(batch, i, j) as usize]);
            let (mut p, mut q) = (a.index(batch, i, 0), b.index(batch, 0, j));
            for _ in 0..k {
                let (x, y) = (a.exact[p as usize], b.exact[q as usize]);
                (sum.re, sum.im) = (sum.re + x.re * y.re - x.im * y.im, sum.im + x.re * y.im + x.im * y.re);
                (p, q) = (p + a.strides[2], q + b.strides[1]);
            }
            T::of(sum)
        })
        .collect();

    let bias_step = bias.as_ref().map_or(0, |bias| bias.strides[0]);
    let batch = &[BatchAxis { len: count, a: a.strides[0], b: b.strides[0], bias: bias_step }];
    let bias = bias.as_ref().map(Stored::matrix);
    let product = Product { batch, bias, ..Product::new([m, k, n], a.matrix(), b.matrix()) };
    let guard = T::of(Exact::new(77, 0));
    for (level, kernels) in all {
        let mut out: Vec<T> = before.iter().copied().map(T::of).chain([guard; 16]).collect();
        let operands = (product.a.erase(), product.b.erase(), product.bias.as_ref().map(Matrix::erase));
        // SAFETY: the caller chose the kernels, and `out` is longer than the result.
        unsafe {
            super::compute(kernels, case.lens, operands, batch, (out.as_mut_ptr().cast(), before.len()), accumulate)
        }
        .unwrap();
        let wrong = out.iter().zip(expected.iter().chain(&[guard; 16])).position(|(got, want)| got != want);
        assert_eq!(wrong, None, "{} at {level}: {case:?}", std::any::type_name::<T>());
    }
}

fn random_case(random: &mut Random, lens: [usize; 3]) -> Case {
    let mut order = || {
        let float_vectors = if random.below(2) == 0 { 2 } else { ORDERS.len() };
        ORDERS[random.below(float_vectors)]
    };
    let orders = [order(), order()];
    let bias = [None, None, Some(SameRow), Some(SameRow), Some(SameColumn), Some(Reversed)][random.below(6)];
    Case { lens, counts: [1, 1], orders, bias, accumulate: random.below(3) == 0 }
}

fn small_products<T: Sample>(cases: usize) {
    const LENS: [usize; 18] = [0, 1, 1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 32, 33, 49, 70];
    let random = &mut Random(size_of::<T>() as u64);
    for _ in 0..cases {
        let lens = [(); 3].map(|()| LENS[random.below(LENS.len())]);
        let counts = [[1, 1], [1, 1], [3, 1], [1, 2], [2, 2]][random.below(5)];
        let case = Case { counts, ..random_case(random, lens) };
        check::<T>(random, case);
    }
}

#[test]
fn small_floats_in_every_layout() {
    small_products::<f32>(400);
    small_products::<f64>(100);
    small_products::<f16>(100);
    small_products::<bf16>(100);
}

#[test]
fn small_integers_and_complex_numbers_in_every_layout() {
    macro_rules! each {
        ($($type:ty),*) => { $(small_products::<$type>(30);)* };
    }
    each!(u8, i8, u16, i16, u32, i32, u64, i64, Complex<f32>, Complex<f64>);
}

/// Each shape is long on some axis, to cross the blocks of a path and the cuts between threads.
#[test]
fn long_products_cross_blocks_and_threads() {
    let shapes = [
        [1, 4500, 19],
        [1, 19, 4500],
        [3, 1100, 130],
        [7, 50, 3001],
        [9, 1100, 17],
        [13, 9, 1100],
        [1100, 40, 2],
        [1, 70000, 1],
    ];
    let random = &mut Random(1);
    for (turn, lens) in shapes.into_iter().enumerate() {
        for orders in [[Rows, Rows], [Rows, Columns], [Columns, Rows]] {
            threads::set_num_threads(1 + random.below(5));
            let case = Case { orders, ..random_case(random, lens) };
            if (turn + random.below(2)).is_multiple_of(2) {
                check::<f32>(random, case)
            } else {
                check::<bf16>(random, case)
            }
        }
    }
    threads::set_num_threads(1);
    let case = Case { orders: [PaddedColumns, Rows], ..random_case(random, [7, 50, 3001]) };
    check::<f32>(random, case);
    for (threads, counts) in [(2, [3, 3]), (3, [6, 6]), (4, [1, 2])] {
        threads::set_num_threads(threads);
        let case = Case { counts, ..random_case(random, [10, 600, 10]) };
        check::<f16>(random, case);
    }
    threads::set_num_threads(0);
}

/// A larger sweep, for an optimised build.
#[test]
#[ignore = "slow without optimisation"]
fn large_products() {
    let random = &mut Random(2);
    for turn in 0..400 {
        let mut lens = [2100, 300, 70].map(|most| 1 + random.below(most));
        lens.swap(0, random.below(3));
        lens.swap(1, 1 + random.below(2));
        if turn % 3 == 0 {
            lens[random.below(3)] = 1 + random.below(9);
        }
        if turn % 100 < 4 {
            lens = [800 + turn % 7, 1100, 70 + turn];
        }
        threads::set_num_threads(1 + random.below(6));
        let case = random_case(random, lens);
        [check::<f32>, check::<bf16>, check::<f64>, check::<i16>, check::<Complex<f64>>][turn % 5](random, case);
    }
    threads::set_num_threads(0);
}

#[test]
fn nan_and_infinity_reach_their_own_row_and_column_only() {
    fn run<T: Scalar>(narrow: fn(f32) -> T, widen: fn(T) -> f32) {
        for [m, k, n] in [[2, 37, 21], [13, 5, 21], [21, 37, 2]] {
            // The last row of `a` holds a zero, which meets the infinity in the last column of `b`.
            let (mut a, mut b) = (vec![narrow(1.0); m * k], vec![narrow(1.0); k * n]);
            (a[m * k - 1], b[k * n - 1], b[0]) = (narrow(0.0), narrow(f32::INFINITY), narrow(f32::NAN));
            for (b, level) in [Matrix::rows(&b, n), Matrix::rows(&b, k).transposed()]
                .into_iter()
                .flat_map(|b| Level::available().into_iter().map(move |level| (b, level)))
            {
                let mut out = vec![narrow(f32::NAN); m * n];
                compute(&Product::new([m, k, n], Matrix::rows(&a, k), b), level, &mut out, false);
                for (index, got) in out.into_iter().map(widen).enumerate() {
                    let right = match (index / n == m - 1, index % n) {
                        (_, 0) => got.is_nan(),
                        (true, j) if j == n - 1 => got.is_nan(),
                        (false, j) if j == n - 1 => got == f32::INFINITY,
                        (last, _) => got == (k - usize::from(last)) as f32,
                    };
                    assert!(right, "{m}x{k}x{n} at {level}: element {index} is {got}");
                }
            }
        }
    }
    run(|x| x, |x| x);
    run(f64::from, |x| x as f32);
    run(f16::from_f32, f16::to_f32);
    run(bf16::from_f32, bf16::to_f32);
}

#[test]
fn every_half_value_survives_a_product_with_one() {
    fn run<T: Scalar + PartialEq + Debug>(from_bits: fn(u16) -> T, one: T, is_nan: fn(T) -> bool) {
        let (all, one): (Vec<T>, _) = ((0..=u16::MAX).map(from_bits).collect(), [one]);
        for level in Level::available() {
            let mut out = vec![one[0]; all.len()];
            compute(
                &Product::new([1, 1, all.len()], Matrix::rows(&one, 1), Matrix::rows(&all, 0)),
                level,
                &mut out,
                false,
            );
            for (&got, &want) in out.iter().zip(&all) {
                assert!(got == want || is_nan(got) && is_nan(want), "{want:?} became {got:?} at {level}");
            }
        }
    }
    run(f16::from_bits, f16::ONE, f16::is_nan);
    run(bf16::from_bits, bf16::ONE, bf16::is_nan);
}

#[test]
#[should_panic(expected = "reaches outside its memory")]
fn an_operand_that_is_too_short_is_refused() {
    let data = [1.0f32; 5];
    Product::new([2, 3, 1], Matrix::rows(&data, 3), Matrix::rows(&data, 1)).write(&mut [0.0; 2]).unwrap();
}

#[test]
#[should_panic(expected = "wrong length")]
fn an_output_of_the_wrong_length_is_refused() {
    let data = [1.0f32; 6];
    Product::new([2, 3, 2], Matrix::rows(&data, 3), Matrix::rows(&data, 2)).add_to(&mut [0.0; 3]).unwrap();
}

/// What `vdpbf16ps` does, so that the code around it is tested on any CPU.
impl super::pairs::PairProduct for crate::backend::cpu::simd::Portable<f32, 4> {
    unsafe fn add_pair_products(self, a: Self, b: Self) -> Self {
        let flushed = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
        let half = |pair: f32, shift: u32| flushed(f32::from_bits(pair.to_bits() << shift & 0xffff_0000));
        let add = |l: usize, sum: f32, shift| flushed(half(a.0[l], shift).mul_add(half(b.0[l], shift), sum));
        Self(std::array::from_fn(|l| add(l, add(l, flushed(self.0[l]), 0), 16)))
    }
}

fn paired_products(name: &str, kernels: &'static super::Kernels) {
    let (random, all) = (&mut Random(9), [(name.to_string(), kernels)]);
    let small = [[9, 32, 9], [13, 33, 70], [70, 35, 13], [50, 64, 17]].repeat(12);
    for lens in small.into_iter().chain([[50, 1601, 9], [10, 1700, 90], [11, 34, 1100], [800, 1540, 3]]) {
        let case = Case { counts: [1 + random.below(2), 1], ..random_case(random, lens) };
        check_with::<bf16>(random, case, &all);
    }
}

/// The loops of bf16, with a model of x86's instruction.
pub const PAIRS: &super::Kernels = {
    use super::table::{Kernels, baseline};
    type Plain = crate::backend::cpu::simd::Portable<f32, 4>;
    const PLAIN: Kernels = baseline::kernels::<bf16, Plain>(4, 2);
    const PAIRED: Kernels =
        Kernels { tiles: baseline::kernels::<f32, super::pairs::Paired<Plain>>(4, 2).tiles, ..PLAIN };
    &Kernels { paired: Some(&const { Pairing::new::<2>(PAIRED) }), ..PLAIN }
};

#[test]
fn pairs_of_bf16_are_laid_out_as_a_model_of_the_instruction_takes_them() {
    paired_products("the model", PAIRS);
}

/// What `bfmmla` does, but for its rounding to odd: the sums here are exact.
impl super::squares::SquareProduct for crate::backend::cpu::simd::Portable<f32, 4> {
    unsafe fn add_square(self, rows: Self, columns: Self) -> Self {
        use super::pairs::PairProduct;
        let lanes = |of: Self, lanes: [usize; 4], pair: usize| Self(lanes.map(|word| of.0[2 * word + pair]));
        // SAFETY: the model runs anywhere.
        (0..2).fold(self, |sum, pair| unsafe {
            sum.add_pair_products(lanes(rows, [0, 0, 1, 1], pair), lanes(columns, [0, 1, 0, 1], pair))
        })
    }
}

/// Likewise, with Arm's.
pub const SQUARES: &super::Kernels = {
    use super::squares::tiles;
    use super::table::{Kernels, baseline};
    type V = crate::backend::cpu::simd::Portable<f32, 4>;
    const fn row<const R: usize>() -> [unsafe fn(&super::Tiles, usize, usize); 4] {
        [tiles::<V, R, 1>, tiles::<V, R, 2>, tiles::<V, R, 3>, tiles::<V, R, 4>]
    }
    const PLAIN: Kernels = baseline::kernels::<bf16, V>(6, 4);
    const PAIRED: Kernels = Kernels { tiles: [row::<1>(), row::<2>(), row::<3>()], ..PLAIN };
    &Kernels { paired: Some(&const { Pairing::new::<4>(PAIRED) }), ..PLAIN }
};

#[test]
fn squares_of_bf16_are_laid_out_as_a_model_of_the_instruction_takes_them() {
    paired_products("the model", SQUARES);
}

#[test]
#[cfg(target_arch = "aarch64")]
#[ignore = "needs a CPU with bf16"]
fn squares_of_bf16_with_bfmmla() {
    assert!(std::arch::is_aarch64_feature_detected!("bf16"));
    paired_products("BFMMLA", &super::table::WITH_PAIRS);
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs a CPU with avx512_bf16"]
fn pairs_of_bf16_with_avx512_bf16() {
    assert!(Level::available().contains(&Level::Avx512) && is_x86_feature_detected!("avx512bf16"));
    paired_products("AVX-512 BF16", &super::table::WITH_PAIRS);
}
