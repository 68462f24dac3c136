//! A formula as a list of primitives.

use super::{Formula, List, Mode, Value};
use crate::dtype::{DType, Scalar};
use crate::kernel::formula_loops::Columns;
use crate::kernel::loops::Flags;
use crate::kernel::{Kernel, Kind, level::Baseline};
use crate::ops::elementwise::{bitwise_and, if_else};
use smallvec::SmallVec;
use std::cell::RefCell;

/// One value of a formula. Numbers that name values are indices of earlier steps.
#[derive(Clone)]
pub enum Step {
    /// An argument, in its compute dtype: an input, and for a gradient a result or a result's gradient.
    Input(usize),
    Constant(Scalar, DType),
    Cast(usize, DType),
    /// A primitive at a compute dtype. Its arguments broadcast.
    Call(&'static Kernel, SmallVec<[usize; 3]>),
    /// One result of an op that is no primitive, at its own dtypes. Only a gradient's formula has these.
    Whole(&'static Kernel, SmallVec<[usize; 3]>, usize),
    /// `value`, with a gradient only where `condition` holds.
    Gate {
        condition: usize,
        value: usize,
    },
}

impl Step {
    pub fn args(&self) -> SmallVec<[usize; 3]> {
        match self {
            Step::Input(_) | Step::Constant(..) => SmallVec::new(),
            Step::Cast(value, _) => SmallVec::from_slice(&[*value]),
            Step::Call(_, args) | Step::Whole(_, args, _) => args.clone(),
            Step::Gate { condition, value } => SmallVec::from_slice(&[*condition, *value]),
        }
    }

    fn repeats(&self, other: &Step) -> bool {
        let alike = match (self, other) {
            (Step::Call(a, _), Step::Call(b, _)) => std::ptr::eq(*a, *b),
            (Step::Whole(a, _, i), Step::Whole(b, _, j)) => std::ptr::eq(*a, *b) && i == j,
            (Step::Cast(_, a), Step::Cast(_, b)) => a == b,
            (Step::Constant(a, in_a), Step::Constant(b, in_b)) => {
                let bits = |value, dtype| (Kind::of(dtype).encode)(value).0;
                in_a == in_b && bits(*a, *in_a) == bits(*b, *in_b)
            }
            (Step::Gate { .. }, Step::Gate { .. }) => true,
            _ => false,
        };
        alike && self.args() == other.args()
    }
}

/// A whole formula. Its results are in their compute dtypes, and may lack the shape of an input that
/// they don't depend on. Some steps may lead to no result.
pub struct Recorded {
    pub steps: Vec<Step>,
    /// `None` for a gradient that is zero.
    pub results: Vec<Option<usize>>,
}

impl Recorded {
    /// For each step, the last that uses it: `steps.len()` for a result, and `None` if no result needs it.
    pub fn last_uses(&self) -> Vec<Option<usize>> {
        let mut last = vec![None; self.steps.len()];
        self.results.iter().flatten().for_each(|&result| last[result] = Some(self.steps.len()));
        for (i, step) in self.steps.iter().enumerate().rev() {
            for arg in step.args() {
                last[arg] = last[arg].or(last[i].and(Some(i)));
            }
        }
        last
    }
}

/// A formula that is being written down.
pub struct Tape(RefCell<Recorded>);

impl Tape {
    /// A derived gradient computes each callee's values again, so a repeated step is kept once.
    fn push(&self, step: Step) -> usize {
        let steps = &mut self.0.borrow_mut().steps;
        steps.iter().position(|earlier| earlier.repeats(&step)).unwrap_or_else(|| {
            steps.push(step);
            steps.len() - 1
        })
    }

    /// A tape whose first steps are `count` arguments.
    fn with_inputs(count: usize) -> Tape {
        Tape(RefCell::new(Recorded { steps: (0..count).map(Step::Input).collect(), results: Vec::new() }))
    }

    #[inline(never)]
    pub(super) fn add_result(&self, step: Option<usize>) {
        self.0.borrow_mut().results.push(step);
    }
}

impl Kernel {
    /// The op's results from its inputs.
    pub(crate) fn formula(&self) -> Recorded {
        let tape = Tape::with_inputs(self.info.inputs.len());
        (self.record_forward)(&tape);
        tape.0.into_inner()
    }

    /// The inputs' gradients from the inputs, the results and those gradients of results that are `given`.
    pub(crate) fn gradient_formula(&self, given: &[bool]) -> Recorded {
        let tape = Tape::with_inputs(self.info.inputs.len() + 2 * given.len());
        let given = given.iter().rfold(0, |mask, &given| mask << 1 | u32::from(given));
        (self.record_backward.expect("only ops with a gradient are recorded"))(&tape, given);
        tape.0.into_inner()
    }
}

// These two are compiled for each op and dtype, so they own nothing and check no index.

pub fn record_forward<F: Formula<G>, G>(tape: &Tape) {
    let results = F::apply(Symbols { tape, taken: None, gradient: false }, F::Inputs::symbols(0));
    F::Results::record(results, tape);
}

/// `given` is the mask of the results that have a gradient.
pub fn record_backward<F: Formula<G>, G>(tape: &Tape, given: u32) {
    let (inputs, results) = (F::Inputs::COUNT, F::Results::COUNT);
    // A node runs only once a gradient has reached it.
    let seeds = F::Results::symbolic_seeds(inputs + results, if results == 1 { 1 } else { given });
    let mode = Symbols { tape, taken: None, gradient: true };
    F::Inputs::record_adjoints(F::reverse(mode, F::Inputs::symbols(0), F::Results::symbols(inputs), seeds), tape);
}

#[derive(Clone, Copy)]
struct Symbols<'a> {
    tape: &'a Tape,
    /// The mask of the elements that take the current branch.
    taken: Option<usize>,
    gradient: bool,
}

impl Mode for Symbols<'_> {
    type Isa = Baseline;
    type Slot = usize;
    const SYMBOLIC: bool = true;

    #[inline(never)]
    fn within(self, condition: Value<Self, bool>) -> Self {
        let both = |outer| self.call(bitwise_and::kernel::<bool>(), &[outer, condition.slot()]);
        Symbols { taken: Some(self.taken.map_or(condition.slot(), both)), ..self }
    }

    fn raise_if(self, _: bool, _: Flags) {}

    fn keeps_ops_whole(self) -> bool {
        self.gradient
    }

    #[inline(never)]
    fn whole(self, op: &'static Kernel, args: &[usize], result: usize) -> usize {
        self.tape.push(Step::Whole(op, SmallVec::from_slice(args), result))
    }

    #[inline(never)]
    fn call(self, primitive: &'static Kernel, args: &[usize]) -> usize {
        let mut args = SmallVec::from_slice(args);
        // Both branches run on whole tensors, so an element that skips this one gets a harmless divisor.
        let dtype = primitive.info.results[0].dtype;
        if let Some(taken) = self.taken.filter(|_| primitive.info.partial && dtype.is_integer()) {
            args[1] =
                self.call(if_else::kernels().at(dtype), &[taken, args[1], self.number(Scalar::Integer(1), dtype)]);
        }
        self.tape.push(Step::Call(primitive, args))
    }

    #[inline(never)]
    fn number(self, value: Scalar, dtype: DType) -> usize {
        self.tape.push(Step::Constant((Kind::of(dtype).encode)(value).1, dtype))
    }

    #[inline(never)]
    fn cast(self, value: usize, dtype: DType) -> usize {
        let rounded = self.tape.push(Step::Cast(value, dtype));
        if dtype.compute() == dtype { rounded } else { self.tape.push(Step::Cast(rounded, dtype.compute())) }
    }

    #[inline(never)]
    fn gate(self, condition: usize, value: usize) -> usize {
        self.tape.push(Step::Gate { condition, value })
    }
}
