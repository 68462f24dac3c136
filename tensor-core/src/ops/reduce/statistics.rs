//! The methods of variances and norms.

use super::Along;
use super::compose::{masked, op};
use super::fold::reduce;
use crate::dtype::{Differentiable, Element, Scalar, ToScalar};
use crate::error::{OrPanic, Result, bail};
use crate::ir::Reducer;
use crate::layout::Axes;
use crate::tensor::{Raw, Tensor};

impl<T: Element> Tensor<T> {
    /// The sample variance over `axes`, which divides by `n - 1`. It is real for a complex tensor too.
    #[doc(alias = "variance")]
    #[track_caller]
    pub fn var(&self, axes: impl Axes) -> Tensor<T::Part>
    where
        T: Differentiable,
    {
        self.var_with(axes, 1)
    }

    /// The variance that divides by `n - correction`, or by 0 if that is negative.
    #[doc(alias = "unbiased", alias = "ddof")]
    #[track_caller]
    pub fn var_with(&self, axes: impl Axes, correction: impl ToScalar) -> Tensor<T::Part>
    where
        T: Differentiable,
    {
        let along = Along::new("var", &axes, &self.raw).or_panic();
        let correction = real("var", correction.to_scalar()).or_panic();
        reduce(Reducer::Variance(correction), &self.raw, &along).or_panic().typed()
    }

    /// The square root of [`var`](Self::var). Where it is 0, so is its gradient.
    #[doc(alias = "stddev")]
    #[track_caller]
    pub fn std(&self, axes: impl Axes) -> Tensor<T::Part>
    where
        T: Differentiable,
    {
        self.std_with(axes, 1)
    }

    /// The square root of [`var_with`](Self::var_with).
    #[track_caller]
    pub fn std_with(&self, axes: impl Axes, correction: impl ToScalar) -> Tensor<T::Part>
    where
        T: Differentiable,
    {
        let along = Along::new("std", &axes, &self.raw).or_panic();
        let correction = real("std", correction.to_scalar()).or_panic();
        reduce(Reducer::Deviation(correction), &self.raw, &along).or_panic().typed()
    }

    /// The Euclidean length over `axes`. Where it is 0, so is its gradient.
    #[doc(alias = "l2_norm", alias = "frobenius_norm")]
    #[track_caller]
    pub fn norm(&self, axes: impl Axes) -> Tensor<T::Part>
    where
        T: Differentiable,
    {
        self.norm_p(2, axes)
    }

    /// `sum(|x|^p)^(1/p)` over `axes`.
    ///
    /// A `p` of 0 counts the elements that are not zero, and an infinite one gives the greatest or the least
    /// magnitude.
    ///
    /// # Panics
    /// If `p` is infinite or negative, and one of the axes is empty.
    #[doc(alias = "vector_norm", alias = "p_norm")]
    #[track_caller]
    pub fn norm_p(&self, p: impl ToScalar, axes: impl Axes) -> Tensor<T::Part>
    where
        T: Differentiable,
    {
        let along = Along::new("norm", &axes, &self.raw).or_panic();
        norm(&self.raw, &along, real("norm", p.to_scalar()).or_panic()).or_panic().rounded()
    }
}

impl Raw {
    #[inline]
    #[track_caller]
    fn rounded<T: Element>(self) -> Tensor<T> {
        self.cast(T::DTYPE).or_panic().typed()
    }
}

fn real(op: &str, number: Scalar) -> Result<f64> {
    match number.parts() {
        (re, 0.0) if !re.is_nan() => Ok(re),
        _ => bail!(Value, "{op}: needs a real number, but got {number}"),
    }
}

#[track_caller]
fn norm(x: &Raw, along: &Along, p: f64) -> Result<Raw> {
    if (p < 0.0 || p.is_infinite()) && along.count(x.shape()) == 0 {
        bail!(Shape, "norm: p = {p} needs elements, but axes {:?} of shape {:?} have none", along.axes, x.shape());
    }
    if Reducer::norm_needs_scale(p) {
        return reduce(Reducer::Norm(p), x, along);
    }
    let magnitude = op!(abs, x.widened()?)?;
    match p {
        f64::INFINITY => reduce(Reducer::Max, &magnitude, along),
        f64::NEG_INFINITY => reduce(Reducer::Min, &magnitude, along),
        1.0 => reduce(Reducer::Sum, &magnitude, along),
        0.0 => {
            // `sign` keeps the graph, with a zero gradient. A NaN is not zero, but has no sign.
            let is_nan = op!(is_nan, &magnitude)?;
            reduce(Reducer::Sum, &masked(op!(sign, magnitude)?, &is_nan, 1.0)?, along)
        }
        _ => power(reduce(Reducer::Sum, &power(magnitude, p)?, along)?, 1.0 / p),
    }
}

/// `x^p` for an `x` that is not negative, with a gradient of 0 at 0 where the true one is infinite.
#[track_caller]
fn power(x: Raw, p: f64) -> Result<Raw> {
    #[track_caller]
    fn plain(x: Raw, p: f64) -> Result<Raw> {
        if p == 0.5 { op!(sqrt, x) } else { op!(pow, x, p) }
    }
    if x.origin.is_none() && x.trace.is_none() {
        return plain(x, p);
    }
    let is_zero = op!(eq, &x, 0.0)?;
    masked(plain(masked(x, &is_zero, 1.0)?, p)?, &is_zero, 0f64.powf(p))
}
