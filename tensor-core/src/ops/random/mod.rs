//! Random tensors.

mod generator;
pub(crate) mod multinomial;

pub use generator::{Generator, manual_seed};
pub(crate) use generator::{draw, reserve};

use super::elementwise::{apply_raw, complex, lt, mul};
use crate::backend::Draw::{Integers, Normal32, Normal64, Uniform32, Uniform64};
use crate::backend::{Check, Device, check, profile};
use crate::dtype::{DType, Differentiable, Element, Float, Real, Scalar, ToScalar};
use crate::error::{OrPanic, Result, bail};
use crate::layout::{Shape, sizes_of};
use crate::tensor::Argument::{Number, Owned};
use crate::tensor::{Raw, Tensor};

impl<T: Element> Tensor<T> {
    /// Uniform in `0..1`, and so is each part of a complex number. No dtype rounds up to 1.
    #[doc(alias = "uniform")]
    #[track_caller]
    pub fn rand(shape: impl Shape) -> Tensor<T>
    where
        T: Differentiable,
    {
        Tensor::try_rand(shape).or_panic()
    }

    /// [`rand`](Self::rand), or an error if the shape is wrong or memory is refused.
    #[track_caller]
    pub fn try_rand(shape: impl Shape) -> Result<Tensor<T>>
    where
        T: Differentiable,
    {
        Ok(uniform("rand", T::DTYPE, Device::current(), &sizes_of("rand", &shape.written_sizes())?)?.typed())
    }

    /// [`rand`](Self::rand) of this shape and dtype, untracked.
    #[track_caller]
    pub fn rand_like(&self) -> Tensor<T>
    where
        T: Differentiable,
    {
        uniform("rand_like", T::DTYPE, self.device(), self.raw.shape()).or_panic().typed()
    }

    /// Normal, with mean 0 and variance 1. Each part of a complex number has half of that variance.
    #[doc(alias = "normal")]
    #[track_caller]
    pub fn randn(shape: impl Shape) -> Tensor<T>
    where
        T: Differentiable,
    {
        Tensor::try_randn(shape).or_panic()
    }

    /// [`randn`](Self::randn), or an error if the shape is wrong or memory is refused.
    #[track_caller]
    pub fn try_randn(shape: impl Shape) -> Result<Tensor<T>>
    where
        T: Differentiable,
    {
        Ok(normal("randn", T::DTYPE, Device::current(), &sizes_of("randn", &shape.written_sizes())?)?.typed())
    }

    /// [`randn`](Self::randn) of this shape and dtype, untracked.
    #[track_caller]
    pub fn randn_like(&self) -> Tensor<T>
    where
        T: Differentiable,
    {
        normal("randn_like", T::DTYPE, self.device(), self.raw.shape()).or_panic().typed()
    }

    /// Whole numbers, uniform in `low..high`.
    ///
    /// # Panics
    /// If the range is empty, or `T` does not hold all of it exactly.
    #[track_caller]
    pub fn randint(low: impl ToScalar, high: impl ToScalar, shape: impl Shape) -> Tensor<T>
    where
        T: Real,
    {
        Tensor::try_randint(low, high, shape).or_panic()
    }

    /// [`randint`](Self::randint), or an error.
    #[track_caller]
    pub fn try_randint(low: impl ToScalar, high: impl ToScalar, shape: impl Shape) -> Result<Tensor<T>>
    where
        T: Real,
    {
        let shape = sizes_of("randint", &shape.written_sizes())?;
        Ok(integers(T::DTYPE, low.to_scalar(), high.to_scalar(), &shape)?.typed())
    }

    /// The numbers `0..n` in a random order.
    ///
    /// # Panics
    /// If `T` does not hold all of them exactly.
    #[doc(alias = "shuffle", alias = "permutation")]
    #[track_caller]
    pub fn randperm(n: usize) -> Tensor<T>
    where
        T: Real,
    {
        Tensor::try_randperm(n).or_panic()
    }

    /// [`randperm`](Self::randperm), or an error.
    #[track_caller]
    pub fn try_randperm(n: usize) -> Result<Tensor<T>>
    where
        T: Real,
    {
        Ok(permutation(T::DTYPE, n)?.typed())
    }

    /// 1 with each element's probability, and else 0. The result is untracked.
    ///
    /// # Panics
    /// If an element is not in `0..=1`.
    #[track_caller]
    pub fn bernoulli(&self) -> Tensor<T>
    where
        T: Float,
    {
        bernoulli(&self.raw).or_panic().typed()
    }

    /// Draws `count` positions along the last axis, each in proportion to its weight there.
    ///
    /// The last axis of the result holds them in the order drawn. The weights need not sum to 1.
    ///
    /// # Panics
    /// If a weight is negative or not finite, or a row has too few above zero to draw from.
    #[doc(alias = "categorical")]
    #[track_caller]
    pub fn multinomial(&self, count: usize, replacement: bool) -> Tensor<i64>
    where
        T: Float,
    {
        multinomial::sample(&self.raw, count, replacement, false).or_panic().typed()
    }

    /// [`multinomial`](Self::multinomial), or an error.
    #[track_caller]
    pub fn try_multinomial(&self, count: usize, replacement: bool) -> Result<Tensor<i64>>
    where
        T: Float,
    {
        Ok(multinomial::sample(&self.raw, count, replacement, true)?.typed())
    }
}

/// The binary digits of a float dtype, or of the parts of a complex one.
fn digits(dtype: DType) -> u32 {
    dtype.precision().expect("it is a float or complex").digits
}

#[track_caller]
fn uniform(op: &'static str, dtype: DType, device: Device, shape: &[usize]) -> Result<Raw> {
    let _op = profile::op(op);
    let bits = digits(dtype);
    let part = Raw::from(draw(op, if bits > 32 { Uniform64 } else { Uniform32 { bits } }, device, shape)?);
    if !dtype.is_complex() {
        return part.cast(dtype);
    }
    let im = uniform(op, part.dtype(), device, shape)?;
    apply_raw(complex::kernels().at(im.dtype()), &mut [Owned(part), Owned(im)])
}

#[track_caller]
fn normal(op: &'static str, dtype: DType, device: Device, shape: &[usize]) -> Result<Raw> {
    let _op = profile::op(op);
    let part = Raw::from(draw(op, if digits(dtype) > 32 { Normal64 } else { Normal32 }, device, shape)?);
    if !dtype.is_complex() {
        return part.cast(dtype);
    }
    let im = normal(op, part.dtype(), device, shape)?;
    let z = apply_raw(complex::kernels().at(im.dtype()), &mut [Owned(part), Owned(im)])?;
    apply_raw(mul::kernels().at(dtype), &mut [Owned(z), Number(Scalar::Float(std::f64::consts::FRAC_1_SQRT_2))])
}

fn check_exact(op: &str, dtype: DType, first: i128, last: i128) -> Result<()> {
    let (least, most) =
        if dtype.is_integer() { dtype.integer_range() } else { (-1 << digits(dtype), 1 << digits(dtype)) };
    if first < least || last > most {
        bail!(Value, "{op}: {first} to {last} does not fit {dtype}, which holds the whole numbers {least} to {most}");
    }
    Ok(())
}

#[track_caller]
fn integers(dtype: DType, low: Scalar, high: Scalar, shape: &[usize]) -> Result<Raw> {
    let _op = profile::op("randint");
    let (Some(low), Some(high)) = (super::sequence::whole(low), super::sequence::whole(high)) else {
        bail!(Value, "randint: the bounds must be whole numbers, but they are {low} and {high}");
    };
    if low >= high {
        bail!(Value, "randint: the range {low}..{high} is empty");
    }
    check_exact("randint", dtype, low, high - 1)?;
    Raw::from(draw("randint", Integers { low: low as i64, span: high.abs_diff(low) }, Device::current(), shape)?)
        .cast(dtype)
}

#[track_caller]
fn permutation(dtype: DType, n: usize) -> Result<Raw> {
    check_exact("randperm", dtype, 0, n as i128 - 1)?;
    let mut array = generator::draw_readable("randperm", Integers { low: 0, span: 1 << 64 }, &[n])?;
    let values = array.data_mut::<i64>().expect("the array is new");
    // Fisher and Yates's shuffle from the inside out: each slot's random bits are read just before it is filled.
    for i in 0..n {
        let j = ((u128::from(values[i] as u64) * (i as u128 + 1)) >> 64) as usize;
        values[i] = values[j];
        values[j] = i as i64;
    }
    Raw::made(array.into_cast(dtype)?)
}

#[track_caller]
fn bernoulli(probabilities: &Raw) -> Result<Raw> {
    const OP: &str = "bernoulli";
    let _op = profile::op("bernoulli");
    let wide = probabilities
        .array
        .cast(DType::Float64)
        .and_then(|wide| wide.contiguous())
        .map_err(|error| error.within(OP))?;
    check(&wide, Check::Probability.of(OP)).map_err(|error| error.within(OP))?;
    let draws = draw(OP, Uniform64, wide.device(), wide.shape())?;
    apply_raw(lt::kernels().of::<f64>(), &mut [Owned(draws.into()), Owned(wide.into())])?.cast(probabilities.dtype())
}
