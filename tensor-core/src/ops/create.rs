//! Tensors from data and from one value.

use crate::backend::{Array, Device};
use crate::dtype::{Bits, Element, Kind, Scalar, ToScalar, kind};
use crate::error::{OrPanic, Result};
use crate::ir::Primitive;
use crate::layout::{Layout, Shape, sizes_of};
use crate::tensor::{Data, Op, Raw, Tensor, shape_of};

/// A tensor of dtype `T` from numbers of any type: `to_tensor::<bf16>([[1, 2], [3, 4]])`.
///
/// # Panics
/// If the rows differ in length, or a value does not fit `T`.
#[doc(alias = "tensor", alias = "as_tensor")]
#[track_caller]
pub fn to_tensor<T: Element>(data: impl Data) -> Tensor<T> {
    try_to_tensor(data).or_panic()
}

/// [`to_tensor`], or an error.
pub fn try_to_tensor<T: Element>(data: impl Data) -> Result<Tensor<T>> {
    collect("to_tensor", &data, |run, to| {
        run.iter().zip(to).try_for_each(|(x, to)| x.to_scalar().fit().map(|x| *to = x))
    })
}

/// Lets `copy` fill the tensor, one run of numbers at a time.
fn collect<T: Element, D: Data>(
    op: &str,
    data: &D,
    copy: impl Fn(&[D::Elem], &mut [T]) -> Result<()>,
) -> Result<Tensor<T>> {
    let collect = || {
        let mut array = Array::zeros(kind::<T>(), &shape_of(data)?)?;
        let mut rest = array.data_mut::<T>().expect("the array is new");
        D::for_each(data, &mut |run| copy(run, rest.split_off_mut(..run.len()).expect("the shape was checked")))?;
        Ok(Raw::made(array)?.typed())
    };
    collect().map_err(|error: crate::Error| error.within(op))
}

impl<T: Element> Tensor<T> {
    /// A value with no axes on the CPU, whatever the scope. It goes with tensors on any device.
    pub(crate) fn number(value: T) -> Tensor<T> {
        Raw::from(Array::full(kind::<T>(), &[], Bits::of(value)).or_panic()).typed()
    }

    /// A tensor from a `T`, or from nested arrays, slices or `Vec`s of them.
    ///
    /// # Panics
    /// If the rows differ in length.
    #[track_caller]
    pub fn new(data: impl Data<Elem = T>) -> Tensor<T> {
        Tensor::try_new(data).or_panic()
    }

    /// [`new`](Self::new), or an error.
    pub fn try_new(data: impl Data<Elem = T>) -> Result<Tensor<T>> {
        collect("new", &data, |run, to| {
            to.copy_from_slice(run);
            Ok(())
        })
    }

    /// Takes over `values`, in row-major order, without a copy on the CPU.
    ///
    /// # Panics
    /// If `shape` has another number of elements.
    #[track_caller]
    pub fn from_vec(values: Vec<T>, shape: impl Shape) -> Tensor<T> {
        Tensor::try_from_vec(values, shape).or_panic()
    }

    /// [`from_vec`](Self::from_vec), or an error.
    pub fn try_from_vec(values: Vec<T>, shape: impl Shape) -> Result<Tensor<T>> {
        let array = Array::from_vec(values, &sizes_of("from_vec", &shape.written_sizes())?);
        Ok(array.and_then(Raw::made).map_err(|error| error.within("from_vec"))?.typed())
    }

    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: impl Shape) -> Tensor<T> {
        Tensor::try_zeros(shape).or_panic()
    }

    /// [`zeros`](Self::zeros), or an error if the shape is wrong or memory is refused.
    pub fn try_zeros(shape: impl Shape) -> Result<Tensor<T>> {
        Ok(full("zeros", kind::<T>(), &shape.written_sizes(), Scalar::Integer(0))?.typed())
    }

    /// A tensor of ones.
    #[track_caller]
    pub fn ones(shape: impl Shape) -> Tensor<T> {
        Tensor::try_ones(shape).or_panic()
    }

    /// [`ones`](Self::ones), or an error if the shape is wrong or memory is refused.
    pub fn try_ones(shape: impl Shape) -> Result<Tensor<T>> {
        Ok(full("ones", kind::<T>(), &shape.written_sizes(), Scalar::Integer(1))?.typed())
    }

    /// A tensor that holds `value` everywhere.
    ///
    /// # Panics
    /// If `value` does not fit `T`.
    #[track_caller]
    pub fn full(shape: impl Shape, value: impl ToScalar) -> Tensor<T> {
        Tensor::try_full(shape, value).or_panic()
    }

    /// [`full`](Self::full), or an error.
    pub fn try_full(shape: impl Shape, value: impl ToScalar) -> Result<Tensor<T>> {
        Ok(full("full", kind::<T>(), &shape.written_sizes(), value.to_scalar())?.typed())
    }

    /// Zeros of this shape and dtype, untracked.
    #[track_caller]
    pub fn zeros_like(&self) -> Tensor<T> {
        self.full_like(0)
    }

    /// Ones of this shape and dtype, untracked.
    #[track_caller]
    pub fn ones_like(&self) -> Tensor<T> {
        self.full_like(1)
    }

    /// `value` everywhere in this shape and dtype, untracked.
    ///
    /// # Panics
    /// If `value` does not fit `T`.
    #[track_caller]
    pub fn full_like(&self, value: impl ToScalar) -> Tensor<T> {
        self.full_like_as(value)
    }

    /// [`full_like`](Self::full_like), or an error.
    #[track_caller]
    pub fn try_full_like(&self, value: impl ToScalar) -> Result<Tensor<T>> {
        self.try_full_like_as(value)
    }

    /// [`full_like`](Self::full_like) with another dtype.
    #[track_caller]
    pub fn full_like_as<U: Element>(&self, value: impl ToScalar) -> Tensor<U> {
        self.try_full_like_as(value).or_panic()
    }

    /// [`full_like_as`](Self::full_like_as), or an error.
    #[track_caller]
    pub fn try_full_like_as<U: Element>(&self, value: impl ToScalar) -> Result<Tensor<U>> {
        Ok(self.raw.full_like(kind::<U>(), value.to_scalar())?.typed())
    }
}

fn full(op: &str, kind: &'static Kind, shape: &[i128], value: Scalar) -> Result<Raw> {
    Raw::full(Device::current(), kind, &sizes_of(op, shape)?, value).map_err(|error| error.within(op))
}

impl Raw {
    /// What a constructor has made on the host, on the device of the thread's scope.
    #[inline]
    pub(crate) fn made(array: Array) -> Result<Raw> {
        Raw::from(array).to(Device::current())
    }

    /// Refuses a value that does not fit.
    pub(crate) fn full(device: Device, kind: &'static Kind, shape: &[usize], value: Scalar) -> Result<Raw> {
        let (bits, cast) = (kind.encode)(value);
        value.check(kind.dtype, cast)?;
        Ok(Array::full_on(device, kind, shape, bits)?.into())
    }

    #[track_caller]
    pub(crate) fn full_like(&self, kind: &'static Kind, value: Scalar) -> Result<Raw> {
        let full = Raw::full(self.device(), kind, self.shape(), value).map_err(|error| error.within("full_like"))?;
        Ok(Op::new("full_like", &[self])
            .traced_as(|| Primitive::FullLike(value, kind.dtype))
            .finish_untracked(full.array))
    }

    /// Zeros that take no memory, for a gradient.
    pub(crate) fn zeros(device: Device, kind: &'static Kind, shape: &[usize]) -> Result<Raw> {
        Ok(Array::zeros_on(device, kind, &[])?.view(Layout::contiguous(&[])?.broadcast_to(shape)?).into())
    }

    /// [`zeros`](Self::zeros) of this shape and dtype.
    pub(crate) fn zeros_like(&self) -> Result<Raw> {
        self.zeros_of(self.shape())
    }

    /// [`zeros`](Self::zeros) of this dtype, on this device.
    pub(crate) fn zeros_of(&self, shape: &[usize]) -> Result<Raw> {
        Raw::zeros(self.device(), self.kind(), shape)
    }
}
