//! Comparisons of whole tensors, for tests.

use super::compose::op;
use crate::backend::Array;
use crate::dtype::{DType, Element, Scalar};
use crate::error::{OrPanic, Result};
use crate::layout;
use crate::ops::{position, to_tensor};
use crate::tensor::{Data, Raw, Tensor};

impl<T: Element> Tensor<T> {
    /// Whether the shapes and all the elements are the same. NaN equals nothing.
    #[doc(alias = "equal_all", alias = "array_equal")]
    #[track_caller]
    pub fn equal(&self, other: &Tensor<T>) -> bool {
        equal(self.raw.read("equal"), other.raw.read("equal")).or_panic()
    }

    /// Whether `|self - other| <= atol + rtol * |other|` everywhere. The two broadcast.
    ///
    /// An infinity is close only to itself, and NaN to nothing. PyTorch's defaults are 1e-5 and 1e-8.
    ///
    /// # Panics
    /// If the shapes don't broadcast, or a tolerance is negative.
    #[track_caller]
    pub fn allclose(&self, other: &Tensor<T>, rtol: f64, atol: f64) -> bool {
        let tolerance = Tolerance::default().rtol(rtol).atol(atol);
        tolerance.compare(self.raw.read("allclose"), other.raw.read("allclose")).or_panic().is_none()
    }
}

fn equal(a: &Array, b: &Array) -> Result<bool> {
    let same = || op!(eq, Raw::from(a.clone()), Raw::from(b.clone()));
    Ok(a.shape() == b.shape() && super::fold::is_all_true(&same()?)?)
}

/// Panics unless a tensor has the shape of the expected one and is close to it, naming the worst element.
///
/// The expected value is a tensor of the same dtype, or numbers as [`to_tensor`](crate::to_tensor) takes them.
/// The test is that of [`allclose`](crate::Tensor::allclose). `rtol =`, `atol =` and `equal_nan =` each replace one
/// of PyTorch's defaults, under which NaN is close to nothing:
///
/// | dtype | `rtol` | `atol` |
/// |---|---|---|
/// | f16 | 1e-3 | 1e-5 |
/// | bf16 | 1.6e-2 | 1e-5 |
/// | f32, `Complex<f32>` | 1.3e-6 | 1e-5 |
/// | f64, `Complex<f64>` | 1e-7 | 1e-7 |
/// | float8, integers, bool | 0 | 0 |
///
/// ```
/// use tensor_core::prelude::*;
///
/// let x = Tensor::<f32>::new([0.5, 2.0]);
/// assert_close!(x.log().exp(), x);
/// assert_close!(x.sqrt(), [0.707, 1.414], atol = 1e-3);
/// ```
#[macro_export]
macro_rules! assert_close {
    ($actual:expr, $expected:expr $(, $option:ident = $value:expr)* $(,)?) => {
        $crate::__private::Tolerance::default()$(.$option($value))*.assert(&$actual, &$expected)
    };
}

/// What [`assert_close!`] compares a tensor with.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't be compared with a tensor of dtype `{T}`",
    note = "pass a `Tensor<{T}>` or plain numbers; dtypes never mix by themselves, so cast one side"
)]
pub trait Expected<T> {
    /// The value as a tensor.
    #[track_caller]
    fn to_expected(&self) -> Tensor<T>;
}

impl<T: Element> Expected<T> for Tensor<T> {
    fn to_expected(&self) -> Tensor<T> {
        self.clone()
    }
}

impl<T: Element> Expected<T> for &Tensor<T> {
    fn to_expected(&self) -> Tensor<T> {
        (*self).clone()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element, D: Data + Clone> Expected<T> for D {
    fn to_expected(&self) -> Tensor<T> {
        to_tensor(self.clone())
    }
}

/// The options of [`assert_close!`]. What is not set is the dtype's default.
#[derive(Clone, Copy, Default)]
pub struct Tolerance {
    rtol: Option<f64>,
    atol: Option<f64>,
    equal_nan: bool,
}

/// The elements that are not close.
struct Mismatch {
    count: usize,
    /// The one that is furthest beyond its tolerance, in row-major order.
    worst: usize,
    excess: f64,
    values: (Scalar, Scalar),
}

impl Tolerance {
    /// Sets the relative tolerance.
    #[track_caller]
    pub fn rtol(self, rtol: impl Into<f64>) -> Tolerance {
        Tolerance { rtol: Some(not_negative("rtol", rtol.into())), ..self }
    }

    /// Sets the absolute tolerance.
    #[track_caller]
    pub fn atol(self, atol: impl Into<f64>) -> Tolerance {
        Tolerance { atol: Some(not_negative("atol", atol.into())), ..self }
    }

    /// Sets whether NaN is close to NaN.
    pub fn equal_nan(self, equal_nan: bool) -> Tolerance {
        Tolerance { equal_nan, ..self }
    }

    /// Panics unless the two are close.
    #[track_caller]
    pub fn assert<T: Element>(self, actual: &Tensor<T>, expected: &impl Expected<T>) {
        self.assert_arrays(actual.raw.read("assert_close"), expected.to_expected().raw.read("assert_close"));
    }

    #[track_caller]
    fn assert_arrays(self, actual: &Array, expected: &Array) {
        let shape = actual.shape();
        assert!(
            shape == expected.shape(),
            "assert_close: the shape is {shape:?}, but {:?} was expected",
            expected.shape()
        );
        let Some(Mismatch { count, worst, values: (a, b), .. }) = self.compare(actual, expected).or_panic() else {
            return;
        };
        let (rtol, atol) = self.limits(actual.dtype());
        panic!(
            "assert_close: {count} of {} elements differ (rtol = {rtol:e}, atol = {atol:e}); the worst, at {:?}, is {a} \
            where {b} was expected, off by {:.3e}",
            actual.numel(),
            position(worst, shape),
            distance(a, b),
        );
    }

    fn limits(self, dtype: DType) -> (f64, f64) {
        let (rtol, atol) = dtype.precision().map_or((0.0, 0.0), |precision| precision.tolerance);
        (self.rtol.unwrap_or(rtol), self.atol.unwrap_or(atol))
    }

    fn compare(self, actual: &Array, expected: &Array) -> Result<Option<Mismatch>> {
        let shape =
            layout::broadcast([actual.shape(), expected.shape()].into_iter()).map_err(|e| e.within("allclose"))?;
        let (actual, expected) = (actual.broadcast_to(&shape)?.host()?, expected.broadcast_to(&shape)?.host()?);
        let (rtol, atol) = self.limits(actual.dtype());
        let mut found: Option<Mismatch> = None;
        for at in 0..actual.numel() {
            let (a, b) = (actual.scalar(at), expected.scalar(at));
            if a == b || (self.equal_nan && is_nan(a) && is_nan(b)) {
                continue;
            }
            let (error, allowed) = (distance(a, b), atol + rtol * distance(b, Scalar::Integer(0)));
            if error.is_finite() && error <= allowed {
                continue;
            }
            let excess = if error.is_finite() { error - allowed } else { f64::INFINITY };
            let mismatch = found.get_or_insert(Mismatch { count: 0, worst: at, excess, values: (a, b) });
            mismatch.count += 1;
            if excess > mismatch.excess {
                (mismatch.worst, mismatch.excess, mismatch.values) = (at, excess, (a, b));
            }
        }
        Ok(found)
    }
}

#[track_caller]
fn not_negative(name: &str, tolerance: f64) -> f64 {
    assert!(tolerance >= 0.0, "{name} must be 0 or more, but is {tolerance}");
    tolerance
}

fn is_nan(value: Scalar) -> bool {
    let (re, im) = value.parts();
    re.is_nan() || im.is_nan()
}

fn distance(a: Scalar, b: Scalar) -> f64 {
    if let (Scalar::Integer(a), Scalar::Integer(b)) = (a, b) {
        return a.abs_diff(b) as f64;
    }
    let ((a_re, a_im), (b_re, b_im)) = (a.parts(), b.parts());
    (a_re - b_re).hypot(a_im - b_im)
}
