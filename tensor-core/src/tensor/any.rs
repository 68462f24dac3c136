//! A tensor whose dtype is only known at run time.

use super::{Raw, Tensor, trace};
use crate::backend::{Array, Device};
use crate::dtype::{DType, Element, Kind};
use crate::error::{Result, bail};

/// A tensor of any dtype, as files and saved programs hold them.
///
/// It has no ops. [`downcast`](Self::downcast) gives the typed tensor, and [`cast`](Self::cast) converts.
#[derive(Clone)]
pub struct AnyTensor {
    pub(crate) raw: Raw,
}

impl<T: Element> From<Tensor<T>> for AnyTensor {
    fn from(tensor: Tensor<T>) -> AnyTensor {
        AnyTensor { raw: tensor.raw }
    }
}

impl<T: Element> From<&Tensor<T>> for AnyTensor {
    fn from(tensor: &Tensor<T>) -> AnyTensor {
        tensor.clone().into()
    }
}

impl From<&AnyTensor> for AnyTensor {
    fn from(tensor: &AnyTensor) -> AnyTensor {
        tensor.clone()
    }
}

impl AnyTensor {
    /// The dtype.
    pub fn dtype(&self) -> DType {
        self.raw.dtype()
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.raw.device()
    }

    /// The size of each axis.
    #[track_caller]
    pub fn shape(&self) -> &[usize] {
        self.raw.read_shape("shape")
    }

    /// The number of elements.
    #[track_caller]
    pub fn numel(&self) -> usize {
        trace::read_size("numel", &self.raw, None);
        self.raw.array.numel()
    }

    /// The typed tensor, or an error if the dtype is not `T`.
    pub fn downcast<T: Element>(&self) -> Result<Tensor<T>> {
        if self.dtype() != T::DTYPE {
            bail!(DType, "the dtype is {}, not {}; to convert it, use `cast`", self.dtype(), T::DTYPE);
        }
        Ok(self.raw.clone().typed())
    }

    pub(crate) fn from_bytes_with(
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<AnyTensor> {
        Ok(AnyTensor { raw: Array::from_bytes_with(Kind::of(dtype), shape, fill)?.into() })
    }
}
