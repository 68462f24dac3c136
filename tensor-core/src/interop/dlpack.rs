//! Tensors that PyTorch, NumPy and other libraries share with us, with no copy. Needs the feature `dlpack`.
//!
//! | To | Call |
//! |---|---|
//! | Read another library's tensor | [`ManagedTensor::from_raw`], then [`Tensor::from_dlpack`] |
//! | Let it read ours | [`Tensor::to_dlpack`], then [`ManagedTensor::into_raw`] |
//! | Give it ours, to keep and to write | [`Tensor::into_dlpack`], likewise |
//!
//! ```
//! use tensor_core::prelude::*;
//!
//! let x = Tensor::<f32>::new([1.0, 2.0]);
//! let mut y = Tensor::<f32>::from_dlpack(x.to_dlpack(None)?, None)?;
//! assert_eq!(y.as_slice().unwrap().as_ptr(), x.as_slice().unwrap().as_ptr());
//! y += 1; // A write copies borrowed memory first.
//! assert_eq!((x.to_vec(), y.to_vec()), (vec![1.0, 2.0], vec![2.0, 3.0]));
//! # Ok::<(), tensor_core::Error>(())
//! ```

pub use crate::backend::dlpack::{ManagedTensor, Stream, ffi};

use crate::backend::dlpack::{give, import, lend};
use crate::{AnyTensor, Element, Result, Tensor};

impl AnyTensor {
    /// [`Tensor::from_dlpack`], for any dtype.
    pub fn from_dlpack(tensor: ManagedTensor, stream: Option<Stream>) -> Result<AnyTensor> {
        Ok(AnyTensor { raw: import(tensor, stream).map_err(|error| error.within("from_dlpack"))?.into() })
    }

    /// As [`Tensor::to_dlpack`].
    #[track_caller]
    pub fn to_dlpack(&self, stream: Option<Stream>) -> Result<ManagedTensor> {
        lend(self.raw.read("to_dlpack").clone(), stream).map_err(|error| error.within("to_dlpack"))
    }

    /// As [`Tensor::into_dlpack`].
    #[track_caller]
    pub fn into_dlpack(self, stream: Option<Stream>) -> Result<ManagedTensor> {
        let array = self.raw.read("into_dlpack").clone();
        // The graph may hold the array too.
        drop(self);
        give(array, stream).map_err(|error| error.within("into_dlpack"))
    }
}

impl<T: Element> Tensor<T> {
    /// Borrows another library's tensor, whose dtype must be `T`. Needs the feature `dlpack`.
    ///
    /// Its deleter is called when the last tensor that shares its memory is gone. That memory is never written: `+=`
    /// copies first. Negative strides, and on the CPU a misaligned address or bools other than 0 and 1, cost a copy.
    ///
    /// On CUDA, `stream` is the producer's. With `None` the elements must be ready for [our stream](Stream::of), and
    /// the release waits for our work.
    pub fn from_dlpack(tensor: ManagedTensor, stream: Option<Stream>) -> Result<Tensor<T>> {
        AnyTensor::from_dlpack(tensor, stream)?.downcast().map_err(|error| error.within("from_dlpack"))
    }

    /// Lends the elements to another library, with their strides and marked read-only. It never copies, and later writes
    /// to this tensor don't reach the consumer. No gradient crosses. Needs the feature `dlpack`.
    ///
    /// On CUDA, `stream` is the consumer's. With `None` this waits for our work, and the consumer must finish its own
    /// before it calls the deleter.
    #[doc(alias = "__dlpack__")]
    #[track_caller]
    pub fn to_dlpack(&self, stream: Option<Stream>) -> Result<ManagedTensor> {
        AnyTensor::from(self).to_dlpack(stream)
    }

    /// Like [`to_dlpack`](Self::to_dlpack), but the consumer may write the elements. They are copied first if another
    /// tensor shares them, or if they are borrowed or broadcast.
    #[track_caller]
    pub fn into_dlpack(self, stream: Option<Stream>) -> Result<ManagedTensor> {
        AnyTensor::from(self).into_dlpack(stream)
    }
}
