//! What the code from `define_ops!` runs on.
//!
//! A formula is written once, generic over a [`Mode`]. As [`Lanes`] it computes one element, and a loop
//! around it is the fused kernel. As symbols it writes its primitives on a [`Tape`], which is replayed
//! on whole tensors for a gradient that can be differentiated again, and lowered by a trace.

mod structural;
mod tape;
mod value;

pub use structural::{CastTo, Gate, accumulate, detach};
pub use tape::{Action, Handle, Instruction, Recorded, Tape, record_backward, record_forward};
pub use value::{Lanes, Mode, Notes, Value, adjoint_of, constant, if_differentiable, integer, or_zero, retyped};

use crate::dtype::{Element, Kind};

/// What a loop found among its elements.
pub type Flags = u32;

/// An integer was divided by zero.
pub const ZERO_DIVISOR: Flags = 1;

/// An element needs the slow path that only the baseline has.
pub const NEEDS_BASELINE: Flags = 2;

/// In a mask of what a gradient reads, the bit of the first result. The inputs come before.
pub const FIRST_RESULT: usize = 96;

/// An op at the dtypes in the tuple `G`.
pub trait Formula<G> {
    type Inputs: List;
    type Results: List;
    const INFO: &'static Info;

    fn apply<M: Mode>(mode: M, inputs: <Self::Inputs as List>::Values<M>) -> <Self::Results as List>::Values<M>;

    fn reverse<M: Mode>(
        mode: M,
        inputs: <Self::Inputs as List>::Values<M>,
        results: <Self::Results as List>::Values<M>,
        seeds: <Self::Results as List>::Adjoints<M>,
    ) -> <Self::Inputs as List>::Adjoints<M>;
}

/// What the macro knows about an op.
pub struct Info {
    pub name: &'static str,
    pub inputs: &'static [&'static Kind],
    pub results: &'static [&'static Kind],
    /// For each input, the mask of the inputs and results that its gradient reads.
    pub reads: &'static [u128],
    /// The mask of the inputs whose gradient is that of the result, unchanged.
    pub passes: u128,
    /// Whether it is one instruction on two floats, whose NaN is an input's or else the processor's default one.
    pub basic: bool,
    /// Whether it is a primitive that refuses an integer zero divisor.
    pub partial: bool,
    /// Whether a plain number is rounded to the tensor's dtype first.
    pub compares: bool,
}

/// What a caller's gradient reads on account of one call: `reads` is the callee's mask, and `args` and
/// `results` say which of the caller's inputs those are computed from.
pub const fn reads_through(reads: u128, args: &[u128], results: u128) -> u128 {
    let (mut mask, mut i) = (if reads >> FIRST_RESULT == 0 { 0 } else { results }, 0);
    while i < args.len() {
        mask |= if reads >> i & 1 == 1 { args[i] } else { 0 };
        i += 1;
    }
    mask
}

/// Dtypes in a nested list, `(A, (B, ()))`, so that an op can have any number of inputs.
pub trait List {
    const COUNT: usize;
    type Values<M: Mode>;
    /// `None` where no gradient flows.
    type Adjoints<M: Mode>;

    fn seeds<M: Mode>(values: Self::Values<M>) -> Self::Adjoints<M>;
    fn or_zeros<M: Mode>(mode: M, adjoints: Self::Adjoints<M>) -> Self::Values<M>;
    /// The steps of a tape from `first` on.
    fn symbols<M: Mode<Slot = usize>>(first: usize) -> Self::Values<M>;
    /// Likewise, for those in the mask `given`.
    fn symbolic_seeds<M: Mode<Slot = usize>>(first: usize, given: u32) -> Self::Adjoints<M>;
    /// Makes them the tape's results.
    fn record<M: Mode<Slot = usize>>(values: Self::Values<M>, tape: &Tape);
    fn record_adjoints<M: Mode<Slot = usize>>(adjoints: Self::Adjoints<M>, tape: &Tape);
}

impl List for () {
    const COUNT: usize = 0;
    type Values<M: Mode> = ();
    type Adjoints<M: Mode> = ();

    #[inline(always)]
    fn seeds<M: Mode>((): ()) {}
    #[inline(always)]
    fn or_zeros<M: Mode>(_: M, (): ()) {}
    #[inline(always)]
    fn symbols<M: Mode<Slot = usize>>(_: usize) {}
    #[inline(always)]
    fn symbolic_seeds<M: Mode<Slot = usize>>(_: usize, _: u32) {}
    #[inline(always)]
    fn record<M: Mode<Slot = usize>>((): (), _: &Tape) {}
    #[inline(always)]
    fn record_adjoints<M: Mode<Slot = usize>>((): (), _: &Tape) {}
}

impl<T: Element, Rest: List> List for (T, Rest) {
    const COUNT: usize = 1 + Rest::COUNT;
    type Values<M: Mode> = (Value<M, T>, Rest::Values<M>);
    type Adjoints<M: Mode> = (Option<Value<M, T>>, Rest::Adjoints<M>);

    #[inline(always)]
    fn seeds<M: Mode>((first, rest): Self::Values<M>) -> Self::Adjoints<M> {
        (if_differentiable(first), Rest::seeds(rest))
    }

    #[inline(always)]
    fn or_zeros<M: Mode>(mode: M, (first, rest): Self::Adjoints<M>) -> Self::Values<M> {
        (or_zero(mode, first), Rest::or_zeros(mode, rest))
    }

    #[inline(always)]
    fn symbols<M: Mode<Slot = usize>>(first: usize) -> Self::Values<M> {
        (Value::symbol(first), Rest::symbols(first + 1))
    }

    #[inline(always)]
    fn symbolic_seeds<M: Mode<Slot = usize>>(first: usize, given: u32) -> Self::Adjoints<M> {
        (if given & 1 == 1 { Some(Value::symbol(first)) } else { None }, Rest::symbolic_seeds(first + 1, given >> 1))
    }

    #[inline(always)]
    fn record<M: Mode<Slot = usize>>((first, rest): Self::Values<M>, tape: &Tape) {
        tape.add_result(Some(first.slot()));
        Rest::record(rest, tape);
    }

    #[inline(always)]
    fn record_adjoints<M: Mode<Slot = usize>>((first, rest): Self::Adjoints<M>, tape: &Tape) {
        tape.add_result(first.map(Value::slot));
        Rest::record_adjoints(rest, tape);
    }
}
