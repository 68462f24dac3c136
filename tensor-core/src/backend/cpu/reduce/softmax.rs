//! Softmax, its logarithm and their backward passes, along the last axis.
//!
//! Short rows are taken in groups, so that `exp` runs over whole vectors whatever their length. Long
//! ones are cut into pieces that stay in the L1 cache.

use super::lanes::{Peak, Sum, fold_run, map_run};
use crate::backend::Array;
use crate::backend::cpu::memory::{LINE, prefetch};
use crate::backend::cpu::threads;
use crate::backend::cpu::threads::Shared;
use crate::backend::cpu::vectorize::{Vectorized, vectorize};
use crate::dtype::arithmetic::{Arithmetic, Order};
use crate::dtype::convert::convert;
use crate::dtype::level::Isa;
use crate::dtype::math::Analytic;
use crate::dtype::{Element, Table, kind, table};
use crate::error::Result;
#[cfg(target_arch = "x86_64")]
use crate::{DType, backend::cpu::exp_run::exp_run, dtype::level::Level};
use std::mem::MaybeUninit;

/// The most elements, and the most rows, that are worked on at a time.
const PIECE: usize = 1024;
const GROUP: usize = 128;
/// The fewest elements that are worth another thread.
const GRAIN: usize = 4096;

/// Contiguous arrays of one shape and of a compute dtype, with at least one row of `len` elements.
#[derive(Clone, Copy)]
pub struct SoftmaxRows<'a> {
    /// The input; or, beside a gradient, the result.
    pub values: &'a Array,
    /// The result's gradient, to compute the input's.
    pub gradient: Option<&'a Array>,
    pub len: usize,
    pub log: bool,
}

pub static SOFTMAXES: Table<fn(SoftmaxRows) -> Result<Array>> = table!(Float, |T| softmax::<<T as Element>::Compute>);

trait Exponent: Element + Arithmetic + Order + Analytic {
    type Bits: Default + std::ops::BitOrAssign;
    fn bits(self) -> Self::Bits;
}

macro_rules! values {
    ($($float:ty: $bits:ty),*) => {$(
        impl Exponent for $float {
            type Bits = $bits;

            #[inline(always)]
            fn bits(self) -> $bits {
                self.to_bits()
            }
        }
    )*};
}
values!(f32: u32, f64: u64);

fn softmax<T: Exponent>(rows: SoftmaxRows) -> Result<Array> {
    let SoftmaxRows { values, gradient, len, log } = rows;
    let dense = |array| Array::as_slice::<T>(array).expect("it is contiguous");
    // SAFETY: the rows below cover the array, and each is written whole.
    let result = unsafe { Array::uninit(kind::<T>(), values.shape()) }?;
    let (values, gradient, target) = (dense(values), gradient.map(dense), Shared(result.as_mut_ptr().cast::<T>()));
    assert!(values.len().is_multiple_of(len));
    threads::for_ranges(values.len() / len, GRAIN.div_ceil(len), &|rows| {
        let part = rows.start * len..rows.end * len;
        let (to, gradient) = (target.get().wrapping_add(part.start), gradient.map(|all| &all[part.clone()]));
        vectorize(Work { values: &values[part], gradient, to, len, log });
    });
    Ok(result)
}

/// Invariant: `values` and `gradient` are the same number of whole rows, and `to` is room for as many
/// that nothing else uses.
struct Work<'a, T> {
    values: &'a [T],
    gradient: Option<&'a [T]>,
    to: *mut T,
    len: usize,
    log: bool,
}

impl<T: Exponent> Vectorized for Work<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        let Work { values, gradient, to, len, log } = self;
        let (group, all) = ((PIECE / len).clamp(1, GROUP), values.len() / len);
        for first in (0..all).step_by(group) {
            let (start, rows) = (first * len, group.min(all - first));
            // SAFETY: these rows are among the work's (the invariant of `Work`).
            unsafe {
                let group = Group { from: values.as_ptr().add(start), to: to.add(start), rows, len };
                match gradient {
                    None => group.forward::<I>(log),
                    Some(gradient) => group.backward::<I>(gradient.as_ptr().add(start), log),
                }
            }
        }
    }
}

/// At most [`GROUP`] rows, and only one if it is longer than a [`PIECE`].
#[derive(Clone, Copy)]
struct Group<T> {
    from: *const T,
    to: *mut T,
    rows: usize,
    len: usize,
}

impl<T: Exponent> Group<T> {
    /// # Safety
    /// `from` has the rows, and `to` has room for them.
    #[inline(always)]
    unsafe fn forward<I: Isa>(self, log: bool) {
        let Group { from, to, rows, len } = self;
        let (mut peaks, mut sums) = ([T::default(); GROUP], [0f64; GROUP]);
        let (peaks, sums) = (&mut peaks[..rows], &mut sums[..rows]);
        let mut shifted = MaybeUninit::<[T; PIECE]>::uninit();
        let shifted = shifted.as_mut_ptr().cast::<T>();
        // SAFETY: the caller's. Each element of `to` is written before it is read.
        unsafe {
            // A NaN that the peak misses still reaches the sum, and from there the whole row.
            for (row, peak) in peaks.iter_mut().enumerate() {
                *peak = fold_run::<Peak, T>(
                    len,
                    #[inline(always)]
                    |i| from.add(row.wrapping_mul(len)).add(i).read(),
                );
            }
            for start in (0..len).step_by(PIECE) {
                let next = start + rows * PIECE.min(len);
                let upcoming = [from.wrapping_add(rows * len + start), to.wrapping_add(next).cast_const()];
                // The logarithm keeps no exponentials, so all its pieces share one place.
                let (piece, to) = (PIECE.min(len - start), to.add(if log { 0 } else { start }));
                // One row's peak is taken off on the way. Several rows go through `exp` as one run, so theirs go first.
                let (mut source, mut shift) = (from.add(start), peaks[0]);
                if rows > 1 {
                    (source, shift) = (shifted, T::default());
                    for (row, &peak) in peaks.iter().enumerate() {
                        map_run(
                            shifted.add(row * len),
                            len,
                            #[inline(always)]
                            |i| from.add(row.wrapping_mul(len)).add(i).read().minus(peak),
                        );
                    }
                }
                exponentiate::<I, T, 2>(source, shift, to, rows * piece, upcoming);
                for (row, sum) in sums.iter_mut().enumerate() {
                    *sum += convert::<T, f64>(fold_run::<Sum, T>(
                        piece,
                        #[inline(always)]
                        |i| to.add(row.wrapping_mul(len)).add(i).read(),
                    ));
                }
            }
            if log {
                for sum in sums.iter_mut() {
                    *sum = convert(Analytic::log::<I>(convert::<f64, T>(*sum)));
                }
            }
            for (row, (&peak, &sum)) in peaks.iter().zip(&*sums).enumerate() {
                let (from, to, sum) = (from.add(row * len), to.add(row * len), convert::<f64, T>(sum));
                if log {
                    map_run(
                        to,
                        len,
                        #[inline(always)]
                        |i| from.add(i).read().minus(peak).minus(sum),
                    );
                } else {
                    let scale = convert::<u8, T>(1).divide(sum);
                    map_run(
                        to,
                        len,
                        #[inline(always)]
                        |i| to.add(i).read().times(scale),
                    );
                }
            }
        }
    }

    /// `y * (g - sum(g * y))`, and for the logarithm `g - exp(y) * sum(g)`.
    ///
    /// # Safety
    /// As for [`forward`](Self::forward), and `gradient` has as many rows.
    #[inline(always)]
    unsafe fn backward<I: Isa>(self, gradient: *const T, log: bool) {
        let Group { from, to, rows, len } = self;
        let mut sums = [0f64; GROUP];
        let sums = &mut sums[..rows];
        // SAFETY: the caller's. Each element of `to` is written before it is read.
        unsafe {
            for start in (0..len).step_by(PIECE) {
                let piece = PIECE.min(len - start);
                for (row, sum) in sums.iter_mut().enumerate() {
                    let (y, g) = (from.add(row * len + start), gradient.add(row * len + start));
                    *sum += convert::<T, f64>(if log {
                        fold_run::<Sum, T>(
                            piece,
                            #[inline(always)]
                            |i| g.add(i).read(),
                        )
                    } else {
                        fold_run::<Sum, T>(
                            piece,
                            #[inline(always)]
                            |i| g.add(i).read().times(y.add(i).read()),
                        )
                    });
                }
            }
            for start in (0..len).step_by(PIECE) {
                let piece = PIECE.min(len - start);
                if log {
                    let (next, later) = (start + rows * piece, start + rows * len);
                    let upcoming = [from.wrapping_add(next), to.wrapping_add(next), gradient.wrapping_add(later)];
                    exponentiate::<I, T, 3>(from.add(start), T::default(), to.add(start), rows * piece, upcoming);
                }
                for (row, &sum) in sums.iter().enumerate() {
                    let (at, sum) = (row * len + start, convert::<f64, T>(sum));
                    let (y, g, to) = (from.add(at), gradient.add(at), to.add(at));
                    if log {
                        map_run(
                            to,
                            piece,
                            #[inline(always)]
                            |i| g.add(i).read().minus(to.add(i).read().times(sum)),
                        );
                    } else {
                        map_run(
                            to,
                            piece,
                            #[inline(always)]
                            |i| y.add(i).read().times(g.add(i).read().minus(sum)),
                        );
                    }
                }
            }
        }
    }
}

/// Writes `exp(from - shift)`. That leaves memory idle, so it also fetches as many elements from each of `upcoming`.
///
/// # Safety
/// `from` has `len` elements, and `to` has room for as many, apart from them.
#[inline(always)]
unsafe fn exponentiate<I: Isa, T: Exponent, const N: usize>(
    from: *const T,
    shift: T,
    to: *mut T,
    len: usize,
    upcoming: [*const T; N],
) {
    const CHUNK: usize = 128;
    for start in (0..len).step_by(CHUNK) {
        for line in (start..start + CHUNK).step_by(LINE / size_of::<T>()) {
            upcoming.iter().for_each(|next| prefetch(next.wrapping_add(line).cast()));
        }
        #[cfg(target_arch = "x86_64")]
        if const { matches!((I::LEVEL, T::DTYPE), (Level::Avx512, DType::Float32)) } {
            // SAFETY: the caller's, and code for `I` runs only on a CPU that has it.
            unsafe { exp_run(from.add(start).cast(), convert(shift), to.add(start).cast(), CHUNK.min(len - start)) };
            continue;
        }
        let mut bits = T::Bits::default();
        for i in start..len.min(start + CHUNK) {
            // SAFETY: the caller's.
            unsafe {
                let value = Analytic::exp::<I>(from.add(i).read().minus(shift));
                to.add(i).write(value);
                bits |= value.bits();
            }
        }
        // The compiler interleaves only loops that reduce, and one chain of `exp` leaves the CPU waiting.
        std::hint::black_box(bits);
    }
}
