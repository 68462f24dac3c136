//! What the code from `define_ops!` runs on.
//!
//! A formula is written once, generic over a [`Mode`]. As [`Lanes`] it computes one element, and a loop
//! around it is the fused kernel. As symbols it writes its primitives on a [`Tape`], from which the back
//! end makes everything else: a GPU's kernels, the loops over rows, and gradients of higher orders.

mod fit;
mod recorded;
pub mod rows;
mod scalar_op;
mod structural;
mod symbols;
mod tape;
mod value;

pub use fit::{Call, Count, Fit, Like, quiet, takes};
pub use recorded::{Across, Action, Handle, Instruction, Recorded, Running, Scan};
pub use scalar_op::ScalarOp;
pub(crate) use scalar_op::with_scalar_ops;
pub use structural::{CastTo, accumulate, detach, either, in_arm, merge, only, wide};
pub use symbols::{record_backward, record_forward};
pub use tape::Tape;
pub use value::{
    Lanes, LoopFlags, Mode, Value, adjoint_of, constant, counter, draw, if_differentiable, integer, loop_bound, number,
    or_zero, retyped,
};

use crate::dtype::{Element, Kind};

/// The conditions that the elements of a loop have raised.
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
    const DECLARATION: Declaration;

    fn apply<M: Mode>(mode: M, inputs: <Self::Inputs as List>::Values<M>) -> <Self::Results as List>::Values<M>;

    fn reverse<M: Mode>(
        mode: M,
        inputs: <Self::Inputs as List>::Values<M>,
        results: <Self::Results as List>::Values<M>,
        seeds: <Self::Results as List>::Adjoints<M>,
    ) -> <Self::Inputs as List>::Adjoints<M>;
}

/// What the macro knows about an op.
#[derive(Clone, Copy)]
pub struct Declaration {
    pub name: &'static str,
    /// For each input, the mask of the inputs and results that its gradient reads.
    pub reads: &'static [u128],
    /// The mask of the inputs whose gradient is that of the result, unchanged.
    pub passes: u128,
    /// The mask of the inputs whose gradient is stated.
    pub stated: u128,
    pub signature: Signature,
    /// For each input and then each result of the function for users, unless none has parts. All else counts each part.
    pub parts: &'static [Parts],
    /// Whether it is one instruction on two floats, whose NaN is an input's or else the processor's default one.
    pub basic: bool,
    /// The primitive that it is, unless it is composed of others.
    pub primitive: Option<ScalarOp>,
    /// Whether a plain number is rounded to the tensor's dtype first.
    pub compares: bool,
}

/// A declaration, with the dtypes of the formula's own lists. Those are never declared, since loops trust them.
pub struct Info {
    pub inputs: &'static [&'static Kind],
    pub results: &'static [&'static Kind],
    pub declared: Declaration,
}

impl std::ops::Deref for Info {
    type Target = Declaration;

    #[inline(always)]
    fn deref(&self) -> &Declaration {
        &self.declared
    }
}

impl Declaration {
    /// Whether it is a primitive that refuses an integer zero divisor.
    pub(crate) fn divides(&self) -> bool {
        self.primitive.is_some_and(ScalarOp::divides)
    }
}

/// Masks of an op's inputs and results. The new values of the inputs that it writes are its last results.
#[derive(Clone, Copy)]
pub struct Signature {
    pub row_inputs: u128,
    pub row_results: u128,
    pub written: u128,
    /// Whether it draws random numbers. Those are further inputs, which only a routine can take.
    pub draws: bool,
    /// Whether its gradient is derived on a tape, since the macro has written none.
    pub derived_on_tape: bool,
}

/// How a tensor's last axis is dealt out to several rows.
#[derive(Clone, Copy)]
pub struct Parts {
    pub count: usize,
    /// Whether the rows take turns, in place of following each other.
    pub interleaved: bool,
}

impl Signature {
    pub const fn has_rows(self) -> bool {
        self.row_inputs != 0
    }

    /// Whether a caller may give this for an input.
    pub const fn takes(self, input: usize, is_row: bool) -> bool {
        !is_row || !self.has_rows() || self.row_inputs >> input & 1 == 1
    }

    /// Whether a caller gets a row for a result, if it has `given` one or not.
    pub const fn gives_row(self, result: usize, given: bool) -> bool {
        if self.has_rows() { self.row_results >> result & 1 == 1 } else { given }
    }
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
