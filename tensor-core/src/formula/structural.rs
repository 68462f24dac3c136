//! The steps of a formula that are no maths, with the same `forward` and `backward` as an op.

use super::value::{Mode, Value, number, or_zero};
use crate::dtype::arithmetic::Basics;
use crate::dtype::{Element, Scalar};
use std::marker::PhantomData;

type Adjoint<M, T> = Option<Value<M, T>>;

/// Adds up the gradients of a value that is used twice.
#[inline(always)]
pub fn accumulate<M: Mode, T: Element>(mode: M, a: Adjoint<M, T>, b: Adjoint<M, T>) -> Adjoint<M, T> {
    match (a, b) {
        (Some(a), Some(b)) if M::SYMBOLIC => Some(Value::called(mode, "add", false, &[a.slot(), b.slot()])),
        (Some(a), Some(b)) => Some(Value::new(a.get().plus(b.get()))),
        (one, None) | (None, one) => one,
    }
}

/// `.cast::<To>()`.
pub struct CastTo<To>(PhantomData<To>);

impl<To: Element> CastTo<To> {
    pub const READS: u128 = 0;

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

/// A value as it enters a branch: itself, with a gradient only where the branch is taken.
pub struct Gate;

impl Gate {
    pub const READS: u128 = 1;

    #[inline(always)]
    pub fn forward<M: Mode, T: Element>(mode: M, (taken, x): (Value<M, bool>, Value<M, T>)) -> (Value<M, T>,) {
        let recorded = M::SYMBOLIC && const { T::DTYPE.is_differentiable() };
        (if recorded { Value::symbol(mode.gate(taken.slot(), x.slot())) } else { x },)
    }

    #[inline(always)]
    pub fn backward<M: Mode, T: Element>(
        mode: M,
        (taken, _): (Value<M, bool>, Value<M, T>),
        _: (Value<M, T>,),
        (seed,): (Adjoint<M, T>,),
    ) -> (Adjoint<M, bool>, Adjoint<M, T>) {
        match seed {
            Some(seed) if M::SYMBOLIC => {
                let args = [taken.slot(), seed.slot(), or_zero::<M, T>(mode, None).slot()];
                (None, Some(Value::called(mode, "if_else", false, &args)))
            }
            Some(seed) => (None, Some(Value::new(if taken.get() { seed.get() } else { Default::default() }))),
            None => (None, None),
        }
    }
}

/// `.detach()`.
#[allow(non_camel_case_types)]
pub struct detach;

impl detach {
    pub const READS: u128 = 0;

    #[inline(always)]
    pub fn forward<M: Mode, T: Element>(mode: M, (x,): (Value<M, T>,)) -> (Value<M, T>,) {
        Gate::forward(mode, (number(mode, Scalar::Integer(0)), x))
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
