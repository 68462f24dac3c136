//! Evenly spaced values, and the identity matrix.

use crate::backend::{Array, Device, queued_iota};
use crate::dtype::{DType, Element, Kind, Number, Real, Scalar, Table, ToScalar, kind, table};
use crate::error::{OrPanic, Result, bail};
use crate::tensor::{Raw, Tensor};
use num_complex::Complex;

impl<T: Element> Tensor<T> {
    /// `start`, `start + step` and so on, up to but not including `end`.
    ///
    /// Integers are exact. Floats are computed in f64 and rounded once.
    ///
    /// # Panics
    /// If `step` is zero or leads away from `end`, or a value does not fit `T`.
    #[doc(alias = "range")]
    #[track_caller]
    pub fn arange(start: impl ToScalar, end: impl ToScalar, step: impl ToScalar) -> Tensor<T>
    where
        T: Real,
    {
        Tensor::try_arange(start, end, step).or_panic()
    }

    /// [`arange`](Self::arange), or an error.
    pub fn try_arange(start: impl ToScalar, end: impl ToScalar, step: impl ToScalar) -> Result<Tensor<T>>
    where
        T: Real,
    {
        let array = arange(T::DTYPE, start.to_scalar(), end.to_scalar(), step.to_scalar());
        Ok(array.and_then(Raw::made).map_err(|error| error.within("arange"))?.typed())
    }

    /// `count` evenly spaced values from `start` to `end`, both included. An integer dtype truncates them.
    ///
    /// # Panics
    /// If `start` or `end` does not fit `T`.
    #[track_caller]
    pub fn linspace(start: impl ToScalar, end: impl ToScalar, count: usize) -> Tensor<T>
    where
        T: Number,
    {
        Tensor::try_linspace(start, end, count).or_panic()
    }

    /// [`linspace`](Self::linspace), or an error.
    pub fn try_linspace(start: impl ToScalar, end: impl ToScalar, count: usize) -> Result<Tensor<T>>
    where
        T: Number,
    {
        let array = FILL.of::<T>()(Sequence::Between(start.to_scalar(), end.to_scalar()), count);
        Ok(array.and_then(Raw::made).map_err(|error| error.within("linspace"))?.typed())
    }

    /// The identity matrix with `n` rows.
    #[doc(alias = "identity")]
    #[track_caller]
    pub fn eye(n: usize) -> Tensor<T> {
        Tensor::try_eye(n).or_panic()
    }

    /// [`eye`](Self::eye), or an error if memory is refused.
    pub fn try_eye(n: usize) -> Result<Tensor<T>> {
        let mut array = Array::zeros(kind::<T>(), &[n, n]).map_err(|error| error.within("eye"))?;
        let values = array.data_mut::<T>().expect("the array is new");
        values.iter_mut().step_by(n + 1).for_each(|value| *value = T::cast_from_i32(1));
        Ok(Raw::made(array).map_err(|error| error.within("eye"))?.typed())
    }
}

enum Sequence {
    /// A start and a step, as their low 64 bits.
    Whole(i64, i64),
    Stepped(f64, f64),
    Between(Scalar, Scalar),
}

static FILL: Table<fn(Sequence, usize) -> Result<Array>> = table!(Number, |T| fill::<T>);

fn fill<T: Element>(sequence: Sequence, count: usize) -> Result<Array> {
    let mut array = Array::zeros(kind::<T>(), &[count])?;
    let out = array.data_mut::<T>().expect("the array is new");
    let values = out.iter_mut().zip(0i64..);
    match sequence {
        Sequence::Whole(start, step) => {
            values.for_each(|(x, i)| *x = T::cast_from_i64(start.wrapping_add(step.wrapping_mul(i))))
        }
        Sequence::Stepped(start, step) => values.for_each(|(x, i)| *x = T::cast_from_f64(start + step * i as f64)),
        Sequence::Between(start, end) => {
            let ends = [end.fit::<T>()?, start.fit()?];
            spaced([start, end], count, &mut |i, z| out[i] = T::cast_from_parts(z.re, z.im));
            if count > 0 {
                [out[count - 1], out[0]] = ends;
            }
        }
    }
    Ok(array)
}

/// Calls `put` with the index and the value of `count` evenly spaced numbers.
#[inline(never)]
fn spaced(ends: [Scalar; 2], count: usize, put: &mut dyn FnMut(usize, Complex<f64>)) {
    let [start, end] = ends.map(|number| Complex::new(number.parts().0, number.parts().1));
    let last = count as f64 - 1.0;
    let step = (end - start) / last;
    let step = if step.is_finite() { step } else { end / last - start / last };
    // Each half is measured from its own end, so that the values are symmetric.
    for i in 0..count {
        put(i, if i < count / 2 { start + step * i as f64 } else { end - step * (last - i as f64) });
    }
}

/// The number, if it is whole.
pub(super) fn whole(number: Scalar) -> Option<i128> {
    match (number, number.parts()) {
        (Scalar::Integer(value), _) => Some(value),
        (_, (re, im)) => (im == 0.0 && re.fract() == 0.0 && re.abs() < 1e38).then_some(re as i128),
    }
}

fn arange(dtype: DType, start: Scalar, end: Scalar, step: Scalar) -> Result<Array> {
    if let Some(bad) =
        [start, end, step].into_iter().find(|number| !number.parts().0.is_finite() || number.parts().1 != 0.0)
    {
        bail!(Value, "the bounds and the step must be real and finite, but one is {bad}");
    }
    let [from, to, by] = [start, end, step].map(|number| number.parts().0);
    if by == 0.0 {
        bail!(Value, "the step is zero");
    }
    let (sequence, count, last) = if dtype.is_integer() {
        let (Some(first), Some(stride)) = (whole(start), whole(step)) else {
            bail!(Value, "{dtype} needs a whole start and step, but they are {start} and {step}");
        };
        let stop = whole(end).unwrap_or(if stride > 0 { to.ceil() } else { to.floor() } as i128);
        let forward = stop == first || (stop > first) == (stride > 0);
        let count = stop.abs_diff(first).div_ceil(stride.unsigned_abs());
        let last = first.wrapping_add(stride.wrapping_mul(count.saturating_sub(1) as i128));
        (Sequence::Whole(first as i64, stride as i64), forward.then_some(count), Scalar::Integer(last))
    } else {
        let forward = to == from || (to > from) == (by > 0.0);
        // The quotient may round to zero, where the start still counts.
        let count = if to == from { 0.0 } else { ((to - from) / by).ceil().max(1.0) };
        (Sequence::Stepped(from, by), forward.then_some(count as u128), Scalar::Float(from + by * (count - 1.0)))
    };
    let Some(count) = count else { bail!(Value, "a step of {step} leads from {start} away from {end}") };
    let Ok(count) = usize::try_from(count) else {
        bail!(Shape, "{start} to {end} in steps of {step} is too many elements")
    };
    for value in [start, last].into_iter().filter(|_| count > 0) {
        value.check(dtype, (Kind::of(dtype).encode)(value).1)?;
    }
    if let Sequence::Whole(start, step) = sequence
        && let Some(queued) = queued_iota(Device::current(), count, start, step)?
    {
        return queued.into_cast(dtype);
    }
    FILL.at(dtype)(sequence, count)
}
