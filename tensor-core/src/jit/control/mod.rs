//! What the code from `#[to_static]` calls in a trace. Not for use by hand.
//!
//! A body is a closure from the variables that it assigns to an [`Exit`]: their new values, and whether
//! it ended or jumped. Where a tensor decides that, the rest of the enclosing body is recorded as one
//! more branch, which stays open until that body ends.

mod branch;
mod carry;
mod jump;
mod repeat;

pub use branch::{Condition, branch};
pub use carry::{Codec, Late, State, result, reuse, variable};
pub use repeat::{repeat, unroll};

use crate::tensor::trace::{Place, Trace};
use carry::Slot;
use jump::Jump;

/// Whether this thread is in `jit::trace`.
pub fn is_tracing() -> bool {
    Trace::current().is_some()
}

fn current() -> Trace {
    Trace::current().expect("captured control flow runs on the thread of its trace")
}

/// A branch, or a loop's body.
type Body<'a> = &'a dyn Fn(&mut Frame) -> Exit;

/// How a body was left.
pub struct Exit {
    state: Vec<Slot>,
    /// Empty after a jump.
    value: Vec<Slot>,
    jump: Jump,
}

impl Exit {
    /// The body ran to its end.
    pub fn end<V>(state: State, codec: Codec<V>, value: V) -> Exit {
        Exit { state: state.0, value: codec.slots(&value), jump: Jump::NONE }
    }

    /// A `break` or `continue` that first leaves `loops` loops.
    pub fn jump(state: State, loops: usize, is_break: bool) -> Exit {
        Exit::unchanged(state.0, Jump::new(loops, is_break))
    }

    fn unchanged(state: Vec<Slot>, jump: Jump) -> Exit {
        Exit { state, value: Vec::new(), jump }
    }
}

/// One run of a body.
pub struct Frame {
    arguments: std::vec::IntoIter<Slot>,
    /// For each possible jump so far: whether it is not taken, and the exit if it is.
    pending: Vec<(branch::Fork, Exit)>,
}

impl Frame {
    fn run(state: &[Slot], body: impl FnOnce(&mut Frame) -> Exit) -> Exit {
        let mut frame = Frame { arguments: Vec::from(state).into_iter(), pending: Vec::new() };
        let exit = body(&mut frame);
        frame.pending.into_iter().rfold(exit, |exit, (fork, jumped)| fork.finish(exit, || jumped))
    }

    /// The next of the variables that the body assigns.
    pub fn take<V>(&mut self, codec: Codec<V>) -> V {
        codec.take(&mut self.arguments)
    }

    /// Follows a construct that may have jumped out of this body. Returns the exit if it surely has.
    pub fn resume(&mut self, inner: &Outcome, state: State) -> Option<Exit> {
        let (jump, place) = (&inner.jump, inner.place);
        if !jump.may_be_none() {
            return Some(Exit::unchanged(state.0, jump.clone()));
        }
        if let Some(is_none) = jump.is_none(place) {
            self.pending.push((branch::Fork::open(is_none, place), Exit::unchanged(state.0, jump.taken())));
        }
        None
    }
}

/// The result of a whole construct.
pub struct Outcome {
    state: std::vec::IntoIter<Slot>,
    value: Vec<Slot>,
    jump: Jump,
    place: Place,
}

impl Outcome {
    fn new(Exit { state, value, jump }: Exit, place: Place) -> Outcome {
        Outcome { state: state.into_iter(), value, jump, place }
    }

    /// Gives the next of the assigned variables its new value.
    pub fn store<V>(&mut self, codec: Codec<V>, variable: &mut V) {
        *variable = codec.take(&mut self.state);
    }

    /// What the construct evaluates to.
    pub fn value<V>(self, codec: Codec<V>) -> V {
        codec.take(&mut self.value.into_iter())
    }
}
