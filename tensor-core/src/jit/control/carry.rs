//! The types that can pass through captured control flow, as lists of tensors.

use crate::dtype::Element;
use crate::tensor::{Raw, Tensor};

/// `None` where there is no value yet, or none after a jump.
pub(super) type Slot = Option<Raw>;
type Slots = std::vec::IntoIter<Slot>;

/// The values of the variables that a body assigns.
#[derive(Default)]
pub struct State(pub(super) Vec<Slot>);

impl State {
    /// Adds one more.
    pub fn with<V>(mut self, codec: Codec<V>, value: &V) -> State {
        (codec.put)(value, &mut self);
        self
    }
}

/// Stands in for a trait bound, so that a type that can't be carried is reported once.
pub struct Codec<V> {
    put: fn(&V, &mut State),
    take: fn(&mut Reader) -> Option<V>,
}

/// Hands out the slots of a [`State`] in order.
pub struct Reader<'a>(&'a mut Slots);

impl<V> Clone for Codec<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Codec<V> {}

impl<V> Codec<V> {
    pub(super) fn slots(self, value: &V) -> Vec<Slot> {
        State::default().with(self, value).0
    }

    pub(super) fn take(self, slots: &mut Slots) -> V {
        (self.take)(&mut Reader(slots)).expect("only a jump leaves no value, and nothing after it runs")
    }
}

/// What a captured `if` or `loop` can evaluate to.
#[diagnostic::on_unimplemented(
    message = "control flow that depends on a tensor can't evaluate to `{Self}`",
    label = "its value must be a tensor, or a tuple of tensors",
    note = "wrap a number in `Tensor::new`, and `.clone()` a borrowed tensor"
)]
pub trait Carry: Sized {
    /// How many tensors it holds.
    const SLOTS: usize;
    /// Appends them.
    fn put(&self, state: &mut State);
    /// Takes that many slots, whether or not they are filled.
    fn take(slots: &mut Reader) -> Option<Self>;
}

/// What a captured body can assign.
#[diagnostic::on_unimplemented(
    message = "control flow that depends on a tensor can't change a variable of type `{Self}`",
    label = "only a `Tensor` can be changed here",
    note = "keep a counter in a tensor, and grow a tensor with `Tensor::cat` in place of a `Vec`",
    note = "split a tuple into one variable for each tensor: `let (mut h, mut c) = state;`"
)]
pub trait Variable: Carry {}

#[diagnostic::do_not_recommend]
impl<T: Element> Variable for Tensor<T> {}
#[diagnostic::do_not_recommend]
impl<V: Carry> Variable for Late<V> {}

/// For a variable that a body assigns.
pub fn variable<V: Variable>(_: &V) -> Codec<V> {
    result()
}

/// For the value of a construct.
pub fn result<V: Carry>() -> Codec<V> {
    Codec { put: V::put, take: V::take }
}

impl<T: Element> Carry for Tensor<T> {
    const SLOTS: usize = 1;

    fn put(&self, state: &mut State) {
        state.0.push(Some(self.raw.clone()));
    }

    fn take(slots: &mut Reader) -> Option<Self> {
        slots.0.next()?.map(Raw::typed)
    }
}

macro_rules! tuples {
    () => {
        impl Carry for () {
            const SLOTS: usize = 0;

            fn put(&self, _: &mut State) {}

            fn take(_: &mut Reader) -> Option<()> {
                Some(())
            }
        }
    };
    ($first:ident $($rest:ident)*) => {
        tuples!($($rest)*);

        #[allow(non_snake_case, reason = "each value is named after its type")]
        impl<$first: Carry, $($rest: Carry),*> Carry for ($first, $($rest),*) {
            const SLOTS: usize = $first::SLOTS $(+ $rest::SLOTS)*;

            fn put(&self, state: &mut State) {
                let ($first, $($rest),*) = self;
                $first.put(state);
                $($rest.put(state);)*
            }

            fn take(slots: &mut Reader) -> Option<Self> {
                let ($first, $($rest),*) = ($first::take(slots), $($rest::take(slots)),*);
                Some(($first?, $($rest?),*))
            }
        }
    };
}
tuples!(A B C D E F G H I J K L);

/// The value of a `loop`, which it has only once it breaks.
pub struct Late<V>(Option<V>);

impl<V> Late<V> {
    /// Before the loop.
    pub fn unset() -> Self {
        Late(None)
    }

    /// At a `break`.
    pub fn new(value: V) -> Self {
        Late(Some(value))
    }

    /// After the loop.
    pub fn get(self) -> V {
        self.0.expect("a loop ends only by a `break`")
    }
}

impl<V: Carry> Carry for Late<V> {
    const SLOTS: usize = V::SLOTS;

    fn put(&self, state: &mut State) {
        match &self.0 {
            Some(value) => value.put(state),
            None => state.0.resize(state.0.len() + V::SLOTS, None),
        }
    }

    fn take(slots: &mut Reader) -> Option<Self> {
        Some(Late(V::take(slots)))
    }
}

/// What a captured body can use by value.
#[diagnostic::on_unimplemented(
    message = "control flow that depends on a tensor can't move or change a `{Self}`",
    label = "a trace runs every branch, so this must be `Clone`",
    note = "borrow it with `&`, or use it before or after the `if` or loop"
)]
pub trait Reusable {
    /// A clone.
    fn reuse(&self) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Clone> Reusable for T {
    fn reuse(&self) -> T {
        self.clone()
    }
}

/// In place of a move out of an outer variable.
pub fn reuse<T: Reusable>(value: &T) -> T {
    value.reuse()
}
