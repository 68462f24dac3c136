//! The methods of a row. They are only ever recorded on a tape, so they have no values and no `backward`.
#![allow(non_camel_case_types)]

use super::{Across, Action, CastTo, Mode, Running, ScalarOp, Scan, Value};
use crate::dtype::{DType, Differentiable, Element, Float, Integer, Number, Ordered};

#[inline(always)]
fn step<M: Mode, T: Element>(mode: M, action: Action, args: &[M::Slot]) -> (Value<M, T>,) {
    (Value::symbol(mode.step(action, args, T::Compute::DTYPE)),)
}

fn scan<M: Mode, T: Element>(mode: M, running: Running, reverse: bool, args: &[M::Slot]) -> (Value<M, T>,) {
    step(mode, Action::Scan(Scan { running, reverse, exclusive: false }), args)
}

/// The first position that holds the row's maximum or minimum. That is NaN if any element is.
fn position_of<M: Mode>(mode: M, extreme: Across, row: M::Slot, dtype: DType) -> (Value<M, i64>,) {
    let test = |op, a, b| mode.call(op, &[a, b], DType::Bool);
    let mut is_there = test(ScalarOp::Eq, row, mode.step(Action::Reduce(extreme), &[row], dtype));
    if dtype.is_float() {
        is_there = test(ScalarOp::BitwiseOr, is_there, test(ScalarOp::Ne, row, row));
    }
    let [here, end] = [Action::Positions, Action::Len].map(|action| mode.step(action, &[], DType::Int64));
    step(mode, Action::Reduce(Across::Min), &[mode.call(ScalarOp::IfElse, &[is_there, here, end], DType::Int64)])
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
    argmax<T: Ordered>(mode, x: T) -> i64 { position_of(mode, Across::Max, x.slot(), T::Compute::DTYPE) }
    argmin<T: Ordered>(mode, x: T) -> i64 { position_of(mode, Across::Min, x.slot(), T::Compute::DTYPE) }
    cumsum<T: Element>(mode, x: T) -> T::Sum {
        scan(mode, Running::Sum, false, &[CastTo::<T::Sum>::forward(mode, (x,)).0.slot()])
    }
    cumprod<T: Element>(mode, x: T) -> T::Sum {
        scan(mode, Running::Product, false, &[CastTo::<T::Sum>::forward(mode, (x,)).0.slot()])
    }
    recurrence<T: Differentiable>(mode, x: T, a: T) -> T {
        scan(mode, Running::Recurrence, false, &[x.slot(), a.slot()])
    }
    recurrence_reverse<T: Differentiable>(mode, x: T, a: T) -> T {
        scan(mode, Running::Recurrence, true, &[x.slot(), a.slot()])
    }
    peak<T: Float>(mode, x: T) -> T { step(mode, Action::Reduce(Across::Peak), &[x.slot()]) }
    any<T: Element>(mode, x: T) -> bool {
        step(mode, Action::Reduce(Across::Any), &[CastTo::<bool>::forward(mode, (x,)).0.slot()])
    }
    all<T: Element>(mode, x: T) -> bool {
        step(mode, Action::Reduce(Across::All), &[CastTo::<bool>::forward(mode, (x,)).0.slot()])
    }
}
