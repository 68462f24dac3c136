//! The mode that records a formula's primitives in place of computing them.

use super::{Across, Action, Flags, Formula, Handle, List, Mode, ScalarOp, Tape, Value};
use crate::dtype::level::Baseline;
use crate::dtype::{DType, Scalar};

pub fn record_forward<F: Formula<G>, G>(tape: &Tape) {
    let results = F::apply(Symbols { tape, taken: None }, F::Inputs::symbols(0));
    F::Results::record(results, tape);
}

/// `given` is the mask of the results that have a gradient. It leaves out what is derived on a tape.
pub fn record_backward<F: Formula<G>, G>(tape: &Tape, given: u32) {
    let (inputs, results) = (F::Inputs::COUNT + tape.draws.borrow().len(), F::Results::COUNT);
    // A node runs only once a gradient has reached it.
    let seeds = F::Results::symbolic_seeds(inputs + results, if results == 1 { 1 } else { given });
    let mode = Symbols { tape, taken: None };
    F::Inputs::record_adjoints(F::reverse(mode, F::Inputs::symbols(0), F::Results::symbols(inputs), seeds), tape);
}

#[derive(Clone, Copy)]
struct Symbols<'a> {
    tape: &'a Tape,
    /// The mask of the elements that take the current branch.
    taken: Option<usize>,
}

impl Mode for Symbols<'_> {
    type Isa = Baseline;
    type Slot = usize;
    const SYMBOLIC: bool = true;

    #[inline(never)]
    fn within(self, condition: Value<Self, bool>) -> Self {
        Symbols { taken: Some(self.tape.intersection(self.taken, condition.slot())), ..self }
    }

    fn raise_if(self, _: bool, _: Flags) {}

    fn keeps_ops_whole(self) -> bool {
        self.tape.keeps_ops_whole && !self.tape.inlines_next_op.take()
    }

    fn drawn(self) -> usize {
        self.tape.drawn.get()
    }

    fn rewind_draws(self) {
        self.tape.drawn.set(0);
    }

    #[inline(never)]
    fn whole(
        self,
        op: Handle,
        args: &[usize],
        first_draw: usize,
        result: (usize, Option<bool>),
        dtype: DType,
    ) -> usize {
        let args = [args, &self.tape.draws.borrow()[first_draw..self.drawn()]].concat();
        self.tape.push(Action::Whole(op, result.0, result.1), &args, dtype)
    }

    #[inline(never)]
    fn bitcast(self, value: usize, from: DType, to: DType) -> usize {
        self.tape.bitcast(value, from, to)
    }

    #[inline(never)]
    fn step(self, action: Action, args: &[usize], dtype: DType) -> usize {
        let (tape, taken) = (self.tape, || self.taken.map(|taken| self.tape.anywhere(taken)));
        let last = match action {
            Action::Draw { normal, .. } => return tape.draw(args, normal, dtype),
            Action::Pick => Some(taken().unwrap_or_else(|| tape.integer(1, DType::Bool))),
            Action::Reduce(Across::Max | Across::Min) => taken(),
            _ => None,
        };
        tape.push(action, &[args, last.as_slice()].concat(), dtype)
    }

    #[inline(never)]
    fn call(self, primitive: ScalarOp, args: &[usize], dtype: DType) -> usize {
        let tape = self.tape;
        // Both arms are computed, so an element that skips this one gets a harmless divisor.
        if let Some(mut kept) = self.taken.filter(|_| primitive.divides() && dtype.is_integer()) {
            if tape.is_row(kept) {
                // A reduction in the arm sees those elements too.
                kept = tape
                    .call(ScalarOp::BitwiseOr, &[kept, tape.compare(ScalarOp::Ne, args[1], tape.integer(0, dtype))]);
                kept = if tape.is_row(args[1]) { kept } else { tape.anywhere(kept) };
            }
            return tape
                .call(primitive, &[args[0], tape.call(ScalarOp::IfElse, &[kept, args[1], tape.integer(1, dtype)])]);
        }
        tape.push(Action::Call(primitive), args, dtype)
    }

    #[inline(never)]
    fn number(self, value: Scalar, dtype: DType) -> usize {
        self.tape.number(value, dtype)
    }

    #[inline(never)]
    fn cast(self, value: usize, dtype: DType) -> usize {
        self.tape.cast(value, dtype)
    }

    fn constant(self, value: usize) -> Option<Scalar> {
        self.tape.constant(value)
    }

    fn union(self, a: usize, b: usize) -> Option<usize> {
        self.tape.union(a, b)
    }

    fn masked(self, value: usize, mask: usize) -> usize {
        self.tape.masked(value, mask)
    }
}
