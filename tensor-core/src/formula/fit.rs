//! Checks the dtypes and the calls of a user's formula, with messages that don't speak of this module's types.

use super::{Mode, Value};
use crate::dtype::Element;
use std::marker::PhantomData;

/// Stands for a dtype, which Rust may have yet to infer.
pub struct Like<T>(PhantomData<T>);

impl<T> Like<T> {
    pub const ANY: Like<T> = Like(PhantomData);
}

impl<T: Element> Like<T> {
    #[inline(always)]
    pub fn of<M: Mode>(_: Value<M, T>) -> Like<T> {
        Like::ANY
    }

    pub fn value<M: Mode>(&self) -> Value<M, T> {
        unreachable!("only its type is used")
    }
}

/// Ties the types of `arguments` to those that `callee` takes.
#[inline(always)]
pub fn takes<M, A, R>(_: M, _callee: &impl Fn(M, A) -> R, _arguments: impl Fn() -> A) {}

#[diagnostic::on_unimplemented(
    message = "expected dtype `{Wanted}`, found `{Found}`",
    label = "this has dtype `{Found}`",
    note = "dtypes never mix by themselves: cast, as in `.cast::<T>()`, or `.wide()` for `T::Wide`; for a bool, compare, as in `x != 0`"
)]
pub trait Agree<Wanted, Found, Quiet> {}

#[diagnostic::do_not_recommend]
impl<M: Mode, T, Quiet> Agree<T, T, Quiet> for M {}

// It never applies. Rust would print the other impl in its message if that were the only one.
#[diagnostic::do_not_recommend]
impl<M: Mode> Agree<(), bool, ()> for M {}

/// Rust can't write this function's type, so it suggests no `where` clause for a bound that names it. And it does not
/// repeat a bound on a type parameter, as the mode is.
pub fn quiet() {}

/// Both dtypes are in the receiver, so that they are known before they are compared.
pub struct Fit<M: Mode, Wanted, Found: Element>(pub Like<Wanted>, pub Value<M, Found>);

impl<M: Mode, Wanted: Element, Found: Element> Fit<M, Wanted, Found> {
    #[inline(always)]
    pub fn get<Quiet>(self, _: Quiet) -> Value<M, Wanted>
    where
        M: Agree<Wanted, Found, Quiet>,
    {
        self.1.retyped()
    }
}

/// A number of arguments.
pub struct Count<const N: usize>;

#[diagnostic::on_unimplemented(
    message = "this op takes {WANTED} argument(s), and is given {GIVEN}",
    label = "the value before a method's dot counts too"
)]
pub trait SameCount<const WANTED: usize, const GIVEN: usize> {}

impl<const N: usize> SameCount<N, N> for Call<N, N> {}

/// A call with the wrong count has no method `of`. That is one error, and Rust then checks no more of the call.
pub struct Call<const WANTED: usize, const GIVEN: usize>(pub Count<WANTED>, pub Count<GIVEN>);

impl<const WANTED: usize, const GIVEN: usize> Call<WANTED, GIVEN>
where
    Self: SameCount<WANTED, GIVEN>,
{
    #[inline(always)]
    pub fn of<F>(self, function: F) -> F {
        function
    }
}
