//! The loops around a formula: one forward, one backward.

use super::convert::convert;
use super::level::Isa;
use super::loops::{Body, Flags};
use crate::dtype::Element;
use crate::formula::{Formula, Lanes, List, Mode, Notes, Value};
use half::bf16;
use std::marker::PhantomData;

/// Dtypes in a nested list, `(A, (B, ()))`, as the operands of a loop.
pub trait Columns: List {
    const COUNT: usize;
    type Pointers: Copy;

    /// # Safety
    /// There are `COUNT` pointers at `operands`.
    unsafe fn pointers(operands: *const *mut u8) -> Self::Pointers;
    /// # Safety
    /// Each pointer has a valid element `i` of its compute dtype, or of bf16 if `BF16`.
    unsafe fn load<M: Mode, const BF16: bool>(from: Self::Pointers, i: usize) -> Self::Values<M>;
    /// # Safety
    /// Each pointer has room for an element `i` of its compute dtype, or of bf16 if `BF16`.
    unsafe fn store<M: Mode, const BF16: bool>(to: Self::Pointers, i: usize, values: Self::Values<M>);
    /// # Safety
    /// As for `store`, of the first value alone.
    unsafe fn store_first<M: Mode>(to: *mut u8, i: usize, values: Self::Values<M>);
}

impl Columns for () {
    const COUNT: usize = 0;
    type Pointers = ();

    #[inline(always)]
    unsafe fn pointers(_: *const *mut u8) {}
    #[inline(always)]
    unsafe fn load<M: Mode, const BF16: bool>((): (), _: usize) {}
    #[inline(always)]
    unsafe fn store<M: Mode, const BF16: bool>((): (), _: usize, (): ()) {}
    #[inline(always)]
    unsafe fn store_first<M: Mode>(_: *mut u8, _: usize, (): ()) {}
}

impl<T: Element, Rest: Columns> Columns for (T, Rest) {
    const COUNT: usize = 1 + Rest::COUNT;
    type Pointers = (*mut T::Compute, Rest::Pointers);

    #[inline(always)]
    unsafe fn pointers(operands: *const *mut u8) -> Self::Pointers {
        // SAFETY: the caller's.
        unsafe { (operands.read().cast(), Rest::pointers(operands.add(1))) }
    }

    #[inline(always)]
    unsafe fn load<M: Mode, const BF16: bool>((first, rest): Self::Pointers, i: usize) -> Self::Values<M> {
        // SAFETY: the caller's.
        unsafe {
            let value = if BF16 { convert(first.cast::<bf16>().add(i).read()) } else { first.add(i).read() };
            (Value::new(value), Rest::load::<M, BF16>(rest, i))
        }
    }

    #[inline(always)]
    unsafe fn store<M: Mode, const BF16: bool>((first, rest): Self::Pointers, i: usize, values: Self::Values<M>) {
        // SAFETY: the caller's.
        unsafe {
            if BF16 {
                first.cast::<bf16>().add(i).write(convert(values.0.get()))
            } else {
                first.add(i).write(values.0.get())
            }
            Rest::store::<M, BF16>(rest, i, values.1);
        }
    }

    #[inline(always)]
    unsafe fn store_first<M: Mode>(to: *mut u8, i: usize, values: Self::Values<M>) {
        // SAFETY: the caller's.
        unsafe { to.cast::<T::Compute>().add(i).write(values.0.get()) }
    }
}

/// Its operands are the inputs, then the results: of their compute dtypes, or all `BF16`.
pub(super) struct Forward<F, G, const BF16: bool>(PhantomData<(F, G)>);

impl<F: Formula<G>, G, const BF16: bool> Body for Forward<F, G, BF16> {
    #[inline(always)]
    unsafe fn run<I: Isa>(operands: *const *mut u8, len: usize) -> Flags {
        let notes = Notes::default();
        let mode = Lanes::<I>::new(&notes);
        // SAFETY: the operands are as described above, with `len` elements each.
        unsafe {
            let (inputs, results) =
                (F::Inputs::pointers(operands), F::Results::pointers(operands.add(F::Inputs::COUNT)));
            let mut i = 0;
            while i < len {
                F::Results::store::<_, BF16>(results, i, F::apply(mode, F::Inputs::load::<_, BF16>(inputs, i)));
                i = i.wrapping_add(1);
            }
        }
        notes.finish()
    }
}

/// Its operands are the inputs, the results, the results' gradients, and the gradients of the inputs
/// or of the `FIRST` input alone.
pub(super) struct Backward<F, G, const FIRST: bool>(PhantomData<(F, G)>);

impl<F: Formula<G>, G, const FIRST: bool> Body for Backward<F, G, FIRST> {
    #[inline(always)]
    unsafe fn run<I: Isa>(operands: *const *mut u8, len: usize) -> Flags {
        let notes = Notes::default();
        let mode = Lanes::<I>::new(&notes);
        // SAFETY: the operands are as described above, with `len` elements each.
        unsafe {
            let after_inputs = operands.add(F::Inputs::COUNT);
            let after_results = after_inputs.add(F::Results::COUNT);
            let targets = after_results.add(F::Results::COUNT);
            let (inputs, results) = (F::Inputs::pointers(operands), F::Results::pointers(after_inputs));
            let (seeds, first) = (F::Results::pointers(after_results), targets.read());
            let all = if FIRST { inputs } else { F::Inputs::pointers(targets) };
            let mut i = 0;
            while i < len {
                let seeds = F::Results::seeds(F::Results::load::<_, false>(seeds, i));
                let gradients = F::reverse(
                    mode,
                    F::Inputs::load::<_, false>(inputs, i),
                    F::Results::load::<_, false>(results, i),
                    seeds,
                );
                let gradients = F::Inputs::or_zeros(mode, gradients);
                if FIRST {
                    F::Inputs::store_first(first, i, gradients);
                } else {
                    F::Inputs::store::<_, false>(all, i, gradients);
                }
                i = i.wrapping_add(1);
            }
        }
        notes.finish()
    }
}
