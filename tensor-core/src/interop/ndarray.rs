//! Conversions between tensors and `ndarray`'s arrays. Owned row-major data moves either way without a copy.

use ndarray::{Array, ArrayBase, ArrayD, ArrayView, ArrayViewD, Data, Dim, Dimension, Ix};

use crate::{Element, Error, ErrorKind, Result, Tensor};

/// Takes over the buffer of an array in standard layout, and copies any other.
impl<T: Element, D: Dimension> From<Array<T, D>> for Tensor<T> {
    fn from(array: Array<T, D>) -> Self {
        if !array.is_standard_layout() {
            return Self::from(&array);
        }
        let (shape, len) = (array.shape().to_vec(), array.len());
        // An array that was sliced in place still owns the elements around it.
        let (mut data, start) = array.into_raw_vec_and_offset();
        data.drain(..start.unwrap_or(0));
        data.truncate(len);
        Self::from_vec(data, &shape[..])
    }
}

/// Copies the elements.
impl<T: Element, S: Data<Elem = T>, D: Dimension> From<&ArrayBase<S, D>> for Tensor<T> {
    fn from(array: &ArrayBase<S, D>) -> Self {
        let data = array.as_slice().map_or_else(|| array.iter().copied().collect(), <[T]>::to_vec);
        Self::from_vec(data, array.shape())
    }
}

/// Copies the elements.
impl<T: Element, D: Dimension> From<ArrayView<'_, T, D>> for Tensor<T> {
    fn from(view: ArrayView<'_, T, D>) -> Self {
        Self::from(&view)
    }
}

/// Takes over the buffer of a contiguous tensor that shares it with no other, and copies any other.
impl<T: Element> From<Tensor<T>> for ArrayD<T> {
    fn from(tensor: Tensor<T>) -> Self {
        let shape = tensor.shape().to_vec();
        Self::from_shape_vec(shape, tensor.into_vec()).expect("a tensor's shape matches its elements")
    }
}

/// Copies the elements.
impl<T: Element> From<&Tensor<T>> for ArrayD<T> {
    fn from(tensor: &Tensor<T>) -> Self {
        Self::from(tensor.clone())
    }
}

/// As for `ArrayD`, but fails unless the tensor has `N` axes.
impl<T: Element, const N: usize> TryFrom<Tensor<T>> for Array<T, Dim<[Ix; N]>>
where
    Dim<[Ix; N]>: Dimension,
{
    type Error = Error;

    fn try_from(tensor: Tensor<T>) -> Result<Self> {
        let shape = tensor.shape().to_vec();
        ArrayD::from(tensor).into_dimensionality().map_err(|_| {
            Error::new(ErrorKind::Shape, format!("a tensor of shape {shape:?} is not an array with {N} axes"))
        })
    }
}

impl<T: Element> Tensor<T> {
    /// Borrows the elements as an `ndarray` view, where [`as_slice`](Self::as_slice) can borrow them.
    ///
    /// Needs the feature `ndarray`.
    pub fn as_ndarray(&self) -> Option<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape(), self.as_slice()?).ok()
    }
}
