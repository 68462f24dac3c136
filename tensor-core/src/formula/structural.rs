//! Casts, masks and the other steps of a formula that are not ops. Each has an op's `forward` and `backward`.

use super::{Action, Mode, ScalarOp, Value};
use crate::dtype::Element;
use crate::dtype::arithmetic::Basics;
use std::marker::PhantomData;

type Adjoint<M, T> = Option<Value<M, T>>;

/// Adds up the gradients of a value that is used twice.
#[inline(always)]
pub fn accumulate<M: Mode, T: Element>(mode: M, a: Adjoint<M, T>, b: Adjoint<M, T>) -> Adjoint<M, T> {
    match (a, b) {
        (Some(a), Some(b)) if M::SYMBOLIC => Some(Value::called(mode, ScalarOp::Add, &[a.slot(), b.slot()])),
        (Some(a), Some(b)) => Some(Value::new(a.get().plus(b.get()))),
        (one, None) | (None, one) => one,
    }
}

/// The elements that an adjoint is for. `None` is all of them.
type Mask<M> = Option<Value<M, bool>>;

/// The mask of one arm of a select.
#[inline(always)]
pub fn in_arm<M: Mode>(mode: M, outer: Mask<M>, condition: Value<M, bool>, then: bool) -> Mask<M> {
    let own = match then {
        true => condition,
        false if M::SYMBOLIC => Value::called(mode, ScalarOp::BitwiseNot, &[condition.slot()]),
        false => Value::new(!condition.get()),
    };
    Some(match outer {
        None => own,
        Some(outer) if M::SYMBOLIC => Value::called(mode, ScalarOp::BitwiseAnd, &[outer.slot(), own.slot()]),
        Some(outer) => Value::new(outer.get() & own.get()),
    })
}

#[inline(always)]
pub fn either<M: Mode>(mode: M, a: Mask<M>, b: Mask<M>) -> Mask<M> {
    match (a, b) {
        (Some(a), Some(b)) if M::SYMBOLIC => mode.union(a.slot(), b.slot()).map(Value::symbol),
        (Some(a), Some(b)) => Some(Value::new(a.get() | b.get())),
        _ => None,
    }
}

/// The adjoint, with zeros outside its mask.
#[inline(always)]
pub fn only<M: Mode, T: Element>(mode: M, adjoint: Adjoint<M, T>, mask: Mask<M>) -> Adjoint<M, T> {
    match (adjoint, mask) {
        (Some(adjoint), Some(mask)) if M::SYMBOLIC => Some(Value::symbol(mode.masked(adjoint.slot(), mask.slot()))),
        (Some(adjoint), Some(mask)) => Some(Value::new(if mask.get() { adjoint.get() } else { Default::default() })),
        _ => adjoint,
    }
}

/// [`accumulate`], for adjoints with masks.
#[inline(always)]
pub fn merge<M: Mode, T: Element>(
    mode: M,
    a: (Adjoint<M, T>, Mask<M>),
    b: (Adjoint<M, T>, Mask<M>),
) -> (Adjoint<M, T>, Mask<M>) {
    match (a.0, b.0) {
        (None, _) => b,
        (_, None) => a,
        _ => (accumulate(mode, only(mode, a.0, a.1), only(mode, b.0, b.1)), either(mode, a.1, b.1)),
    }
}

/// `.cast::<To>()`.
pub struct CastTo<To>(PhantomData<To>);

impl<To: Element> CastTo<To> {
    pub const READS: u128 = 0;
    pub const INPUTS: super::Count<1> = super::Count;

    #[inline(always)]
    pub fn forward<M: Mode, T: Element>(mode: M, (x,): (Value<M, T>,)) -> (Value<M, To>,) {
        (if const { T::DTYPE as u8 == To::DTYPE as u8 } { x.retyped() } else { x.rounded_to(mode) },)
    }

    #[inline(always)]
    pub fn backward<M: Mode, T: Element>(
        mode: M,
        _: (Value<M, T>,),
        _: (Value<M, To>,),
        (seed,): (Adjoint<M, To>,),
    ) -> (Adjoint<M, T>,) {
        match seed {
            Some(seed) if const { T::DTYPE.is_differentiable() } => {
                // Float8 is no dtype to compute in, so a gradient that crosses it is rounded, as in eager code.
                let seed = if const { To::DTYPE.is_float8() } { seed.rounded(mode) } else { seed };
                (Some(CastTo::<T::Compute>::forward(mode, (seed,)).0.retyped()),)
            }
            _ => (None,),
        }
    }
}

/// `.wide()`.
#[allow(non_camel_case_types)]
pub struct wide;

impl wide {
    pub const READS: u128 = 0;
    pub const INPUTS: super::Count<1> = super::Count;

    #[inline(always)]
    pub fn forward<M: Mode, T: Element>(_: M, (x,): (Value<M, T>,)) -> (Value<M, T::Wide>,) {
        (x.retyped(),)
    }

    #[inline(always)]
    pub fn backward<M: Mode, T: Element>(
        _: M,
        _: (Value<M, T>,),
        _: (Value<M, T::Wide>,),
        (seed,): (Adjoint<M, T::Wide>,),
    ) -> (Adjoint<M, T>,) {
        (super::retyped(seed),)
    }
}

/// `.detach()`.
#[allow(non_camel_case_types)]
pub struct detach;

impl detach {
    pub const READS: u128 = 0;
    pub const INPUTS: super::Count<1> = super::Count;

    #[inline(always)]
    pub fn forward<M: Mode, T: Element>(mode: M, (x,): (Value<M, T>,)) -> (Value<M, T>,) {
        (if M::SYMBOLIC { Value::symbol(mode.step(Action::Detach, &[x.slot()], T::Compute::DTYPE)) } else { x },)
    }

    #[inline(always)]
    pub fn backward<M: Mode, T: Element>(
        _: M,
        _: (Value<M, T>,),
        _: (Value<M, T>,),
        _: (Adjoint<M, T>,),
    ) -> (Adjoint<M, T>,) {
        (None,)
    }
}
