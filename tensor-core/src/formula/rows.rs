//! The methods of a row. They are only ever recorded on a tape, so they have no values and no `backward`.
#![allow(non_camel_case_types)]

use super::{Across, Action, CastTo, Mode, Value};
use crate::dtype::{Differentiable, Element, Float, Integer, Number, Ordered};

#[inline(always)]
fn step<M: Mode, T: Element>(mode: M, action: Action, args: &[M::Slot]) -> (Value<M, T>,) {
    (Value::symbol(mode.step(action, args, T::Compute::DTYPE)),)
}

macro_rules! methods {
    ($($name:ident<$($T:ident: $class:ident),*>($mode:ident, $($x:ident: $from:ty),*) -> $to:ty $body:block)*) => {$(
        pub struct $name;

        impl $name {
            pub const READS: u128 = 0;
            pub const INPUTS: super::Count<{ [$(stringify!($x)),*].len() }> = super::Count;

            pub fn forward<M: Mode, $($T: $class),*>($mode: M, ($($x,)*): ($(Value<M, $from>,)*)) -> (Value<M, $to>,) $body
        }
    )*};
}

methods! {
    spread<T: Element>(mode, x: T) -> T { step(mode, Action::Spread, &[x.slot()]) }
    len<T: Element, U: Number>(mode, _x: T) -> U { step(mode, Action::Len, &[]) }
    positions<T: Element>(mode, _x: T) -> i64 { step(mode, Action::Positions, &[]) }
    pick<T: Element, I: Integer>(mode, x: T, index: I) -> T {
        step(mode, Action::Pick, &[x.slot(), CastTo::<i64>::forward(mode, (index,)).0.slot()])
    }
    sum<T: Element>(mode, x: T) -> T::Sum {
        step(mode, Action::Reduce(Across::Sum), &[CastTo::<T::Sum>::forward(mode, (x,)).0.slot()])
    }
    mean<T: Differentiable>(mode, x: T) -> T { step(mode, Action::Reduce(Across::Mean), &[x.slot()]) }
    max<T: Ordered>(mode, x: T) -> T { step(mode, Action::Reduce(Across::Max), &[x.slot()]) }
    min<T: Ordered>(mode, x: T) -> T { step(mode, Action::Reduce(Across::Min), &[x.slot()]) }
    peak<T: Float>(mode, x: T) -> T { step(mode, Action::Reduce(Across::Peak), &[x.slot()]) }
    any<T: Element>(mode, x: T) -> bool {
        step(mode, Action::Reduce(Across::Any), &[CastTo::<bool>::forward(mode, (x,)).0.slot()])
    }
    all<T: Element>(mode, x: T) -> bool {
        step(mode, Action::Reduce(Across::All), &[CastTo::<bool>::forward(mode, (x,)).0.slot()])
    }
}
