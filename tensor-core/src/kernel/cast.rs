//! The cast matrix as vector loops.

use super::convert::{Convert, Odd, convert};
use super::elementwise::{self, Operand, Source};
use super::level::{Isa, Level};
use super::loops::{Body, Flags, Loop};
use super::{Array, Kind, kind};
use crate::dtype::{DType, Element, Table, table};
use crate::error::Result;
use std::marker::PhantomData;

/// One cell of the matrix.
pub struct Cast {
    body: Loop,
    /// Whether the loop takes f32 from a half source, and gives f32 to a half target, block by block.
    staged: (bool, bool),
    to: &'static Kind,
}

/// `CASTS[from][to]`.
pub static CASTS: Table<Table<Cast>> = table!(Element, |From| table!(Element, |To| Cast::new::<From, To>()));

impl Cast {
    /// Only f32 has loops to and from the half types. The other dtypes reach them through it.
    const fn new<From: Element, To: Element>() -> Cast {
        let (from_half, to_half) = (is_half(From::DTYPE), is_half(To::DTYPE));
        let (body, staged) = match (From::DTYPE.compute(), To::DTYPE) {
            (DType::Float32, _) if to_half => (direct::<f32, To>(), (from_half, false)),
            (_, DType::Float32) => (direct::<From, f32>(), (false, false)),
            _ if to_half => (Loop::of::<Each<From::Compute, Odd>>(Level::Avx512), (false, true)),
            _ => (direct::<From::Compute, To>(), (from_half, false)),
        };
        Cast { body, staged, to: kind::<To>() }
    }

    pub fn to(&self) -> &'static Kind {
        self.to
    }

    /// `from` must have this cell's source dtype.
    pub fn run(&self, from: &Array) -> Result<Array> {
        let in_loop = |kind: &'static Kind, staged| if staged { kind.compute() } else { kind };
        // SAFETY: the cell's loop reads one operand and writes all of the other, of these kinds.
        unsafe {
            let to = Array::uninit_like(self.to, from.shape(), [from].into_iter())?;
            let input = Operand { source: Source::Input(from), kind: in_loop(from.kind(), self.staged.0) };
            let result = Operand { source: Source::Result(&to), kind: in_loop(self.to, self.staged.1) };
            elementwise::run(&self.body, &to, &[input, result]);
            Ok(to)
        }
    }
}

const fn is_half(dtype: DType) -> bool {
    dtype.compute() as u8 != dtype as u8
}

/// The loop from one dtype straight to another.
pub(super) const fn direct<From: Element, To: Element>() -> Loop {
    match (From::DTYPE, To::DTYPE) {
        (DType::Float16, DType::Float32) => Loop::of::<super::f16::Widen>(Level::Avx512),
        (DType::Float32, DType::Float16) => Loop::of::<super::f16::Narrow>(Level::Avx512),
        // Memory bounds these, and AVX2 has all that they need.
        (from, to) if !from.is_differentiable() && !to.is_differentiable() => Loop::of::<Each<From, To>>(Level::Avx2),
        _ => Loop::of::<Each<From, To>>(Level::Avx512),
    }
}

/// Casts element by element, which the compiler vectorises.
pub(super) struct Each<From, To>(PhantomData<(From, To)>);

impl<From: Convert, To: Convert> Body for Each<From, To> {
    #[inline(always)]
    unsafe fn run<I: Isa>(operands: *const *mut u8, len: usize) -> Flags {
        // SAFETY: there are two operands of `len` elements, a source and a target.
        unsafe {
            let (from, to) = (operands.read().cast::<From>(), operands.add(1).read().cast::<To>());
            let mut i = 0;
            while i < len {
                to.add(i).write(convert(from.add(i).read()));
                i = i.wrapping_add(1);
            }
        }
        0
    }
}
