//! Casts between dtypes.

use super::elementwise::{apply_raw, clamp, clamp_or_zero, complex, ge, if_else, imag};
use crate::backend::{CASTS, Cast};
use crate::dtype::{DType, Element, Kind, Promote, Scalar, kind};
use crate::dtype::{bitcast, convert::convert};
use crate::error::{OrPanic, Result, bail};
use crate::formula::{Mode, Value, detach};
use crate::ir::Primitive;
use crate::tensor::Argument::{Borrowed, Number, Owned};
use crate::tensor::{AnyTensor, Backward, Op, Raw, Tensor, trace};

/// Casts both tensors to the dtype in PyTorch's `promote_types` table. Pairs that it refuses don't compile.
#[doc(alias = "promote_types", alias = "result_type")]
#[track_caller]
pub fn promote<A: Promote<B>, B: Element>(a: &Tensor<A>, b: &Tensor<B>) -> (Tensor<A::Output>, Tensor<A::Output>) {
    (a.cast(), b.cast())
}

/// The pairs of dtypes that [`Tensor::bitcast`] takes.
#[diagnostic::on_unimplemented(
    message = "`bitcast` needs two dtypes of one size",
    note = "to convert the values, use `cast`"
)]
pub trait SameSize<Other> {}

impl<const N: usize> SameSize<[u8; N]> for [u8; N] {}

/// `.bitcast::<To>()` in a formula.
pub struct BitcastTo<To>(std::marker::PhantomData<To>);

#[doc(hidden)]
impl<To: Element> BitcastTo<To> {
    #[inline(always)]
    pub fn forward<M: Mode, T: Element>(mode: M, (x,): (Value<M, T>,)) -> (Value<M, To>,)
    where
        T::Bytes: SameSize<To::Bytes>,
    {
        if const { T::DTYPE as u8 == To::DTYPE as u8 || matches!(To::DTYPE, DType::Bool) } {
            detach::forward(mode, (x.rounded_to(mode),))
        } else if M::SYMBOLIC {
            (Value::symbol(mode.bitcast(x.slot(), T::DTYPE, To::DTYPE)),)
        } else {
            (Value::computed(bitcast::<T, To>(convert(x.get()))),)
        }
    }

    #[inline(always)]
    pub fn backward<M: Mode, T: Element>(
        _: M,
        _: (Value<M, T>,),
        _: (Value<M, To>,),
        _: (Option<Value<M, To>>,),
    ) -> (Option<Value<M, T>>,) {
        (None,)
    }
}

impl<T: Element> Tensor<T> {
    /// Converts each element to `U`. The results are the same on every CPU.
    ///
    /// | From, to | Rule |
    /// |---|---|
    /// | anything, bool | true unless zero; NaN is true; a complex number is true if either part is |
    /// | integer, integer | keep the low bits |
    /// | float, i32 or i64 | truncate; NaN or out of range gives `MIN` |
    /// | float, i8 or i16 | the low bits of the i32 result |
    /// | float, unsigned | the low bits of the i64 result; u64 also holds 2^63 to 2^64 exactly |
    /// | anything, float | round once, to nearest even; `f8e4m3` saturates at ±448 |
    /// | complex, real | as the real part |
    /// | `T`, `T` | the same tensor |
    ///
    /// A gradient crosses a cast between float or complex dtypes, and arrives in the source's dtype.
    #[doc(alias = "astype", alias = "to_dtype", alias = "type_as")]
    #[track_caller]
    pub fn cast<U: Element>(&self) -> Tensor<U> {
        if const { T::DTYPE as u8 == U::DTYPE as u8 } {
            return self.raw.clone().typed();
        }
        self.raw.cast_by(CASTS.of::<T>().of::<U>()).or_panic().typed()
    }

    /// Like [`cast`](Self::cast), but an error names the first value that does not fit `U`.
    ///
    /// A value fits if it truncates into an integer's range, stays finite if it was, and has no imaginary
    /// part to lose. Anything fits bool.
    #[track_caller]
    pub fn cast_checked<U: Element>(&self) -> Result<Tensor<U>> {
        let values = self.raw.read("cast_checked").host()?;
        for (flat, value) in values.data::<T>().iter().enumerate() {
            if let Err(error) = value.to_scalar().fit::<U>() {
                return Err(error.within(format_args!("cast_checked: at index {:?}", position(flat, values.shape()))));
            }
        }
        Ok(self.cast())
    }

    /// Like [`cast`](Self::cast), but clamps to the finite range of `U`. NaN becomes 0 as an integer.
    #[track_caller]
    pub fn cast_saturating<U: Element>(&self) -> Tensor<U> {
        self.raw.cast_saturating(U::DTYPE).or_panic().typed()
    }

    /// The same bits as another dtype of the same size. A byte other than 0 is true as a bool.
    ///
    /// Bits have no gradient: a backward pass that reaches a bitcast between float dtypes is an error.
    #[doc(alias = "view_dtype", alias = "reinterpret")]
    #[track_caller]
    pub fn bitcast<U: Element>(&self) -> Tensor<U>
    where
        T::Bytes: SameSize<U::Bytes>,
    {
        if const { T::DTYPE as u8 == U::DTYPE as u8 || matches!(U::DTYPE, DType::Bool) } {
            return self.cast();
        }
        self.raw.bitcast(kind::<U>()).or_panic().typed()
    }
}

pub(crate) fn position(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut position = shape.to_vec();
    for at in position.iter_mut().rev() {
        (*at, flat) = (flat % *at, flat / *at);
    }
    position
}

impl Raw {
    #[track_caller]
    pub(crate) fn cast(&self, to: DType) -> Result<Raw> {
        if self.dtype() == to { Ok(self.clone()) } else { self.cast_by(CASTS.at(self.dtype()).at(to)) }
    }

    /// Casts a half type to f32.
    #[track_caller]
    pub(crate) fn widened(&self) -> Result<Raw> {
        self.cast(self.dtype().compute())
    }

    #[track_caller]
    fn cast_by(&self, cast: &'static Cast) -> Result<Raw> {
        let result = self.array.cast_by(cast).map_err(|error| error.within("cast"))?;
        trace::note_copy(self, &result);
        Ok(Op::new("cast", &[self]).traced_as(|| Primitive::Cast(cast.to().dtype)).finish(result, |_| {
            let reverse = CASTS.at(cast.to().dtype).at(self.dtype());
            move |back: &Backward| back.each(|_| back.grad().cast_by(reverse))
        }))
    }

    #[track_caller]
    fn bitcast(&self, to: &'static Kind) -> Result<Raw> {
        Ok(Op::new("bitcast", &[self]).finish(self.array.reinterpret(to)?, |_| {
            |_: &Backward| bail!(Autograd, "bits have no gradient; use `cast`, or `detach()` first")
        }))
    }

    /// Made of ops that have gradients and trace, so it needs no loops of its own.
    #[track_caller]
    fn cast_saturating(&self, to: DType) -> Result<Raw> {
        let from = self.dtype();
        if to == DType::Bool || from == DType::Bool {
            return self.cast(to);
        }
        if to.is_complex() {
            let part = to.part();
            let im = if from.is_complex() {
                apply_raw(imag::kernels().at(from), &mut [Borrowed(self)])?
            } else {
                self.full_like(self.kind(), Scalar::Integer(0))?
            };
            let mut parts = [Owned(self.cast_saturating(part)?), Owned(im.cast_saturating(part)?)];
            return apply_raw(complex::kernels().at(part), &mut parts);
        }
        if let Some(most) = to.precision().map(|precision| precision.max) {
            let mut args = [Owned(self.cast(to)?), Number(Scalar::Float(-most)), Number(Scalar::Float(most))];
            return apply_raw(clamp::kernels().at(to), &mut args);
        }
        let (low, high) = to.integer_range();
        if from.is_integer() {
            let (least, most) = from.integer_range();
            let mut args =
                [Borrowed(self), Number(Scalar::Integer(low.max(least))), Number(Scalar::Integer(high.min(most)))];
            return apply_raw(clamp::kernels().at(from), &mut args)?.cast(to);
        }
        let x = self.detached().cast(from.part().compute())?;
        let mut args = [Borrowed(&x), Number(Scalar::Integer(low)), Number(Scalar::Integer(high))];
        let cast = apply_raw(clamp_or_zero::kernels().at(x.dtype()), &mut args)?.cast(to)?;
        if to.size() < x.dtype().size() {
            return Ok(cast);
        }
        // The float rounds the greatest integer up, to one that the cast can't take.
        let over = apply_raw(ge::kernels().at(x.dtype()), &mut [Borrowed(&x), Number(Scalar::Integer(high))])?;
        apply_raw(if_else::kernels().at(to), &mut [Owned(over), Number(Scalar::Integer(high)), Owned(cast)])
    }
}

impl AnyTensor {
    /// Casts to `T`, by the rules of [`Tensor::cast`].
    #[track_caller]
    pub fn cast<T: Element>(&self) -> Tensor<T> {
        self.to_dtype(T::DTYPE).raw.typed()
    }

    /// Casts to a dtype that is chosen at run time, by the rules of [`Tensor::cast`].
    #[doc(alias = "astype")]
    #[must_use]
    #[track_caller]
    pub fn to_dtype(&self, dtype: DType) -> AnyTensor {
        AnyTensor { raw: self.raw.cast(dtype).or_panic() }
    }
}

crate::dtype::conversions!();

impl<T: Element> Tensor<T> {
    /// Casts to the dtype that `T` computes in: f32 for the narrower floats, and else `T` itself.
    #[track_caller]
    pub fn wide(&self) -> Tensor<T::Wide> {
        self.cast()
    }
}
