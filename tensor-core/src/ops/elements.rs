//! A tensor's elements as plain Rust values.

use crate::dtype::Element;
use crate::error::OrPanic;
use crate::tensor::{Tensor, is_grad_enabled};

impl<T: Element> Tensor<T> {
    /// The elements in row-major order. A tensor on the CPU is not copied if it is contiguous, or if it repeats its
    /// elements, as an `expand` or an `unfold` does.
    ///
    /// For the rows, over which Python iterates, use [`unstack`](Self::unstack).
    #[track_caller]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = T> + DoubleEndedIterator + use<T> {
        let array = self.raw.read("iter");
        let repeats = array.is_readable() && !array.layout().is_disjoint();
        let elements = if repeats { array.clone() } else { array.host().or_panic() };
        (0..elements.numel()).map(move |at| {
            if !repeats {
                return elements.data()[at];
            }
            let axes = elements.shape().iter().zip(elements.layout().strides()).rev();
            let (_, offset) =
                axes.fold((at, 0), |(rest, offset), (size, stride)| (rest / size, offset + rest % size * stride));
            elements.data()[offset]
        })
    }

    /// The elements in row-major order, to be changed in place; `None` unless they are on the CPU.
    ///
    /// They are copied first if they are shared or not contiguous, so no other tensor changes.
    ///
    /// # Panics
    /// If this tensor is tracked, outside [`no_grad`](crate::no_grad): no gradient could follow the writes.
    #[doc(alias = "data_ptr", alias = "as_slice_mut")]
    #[track_caller]
    pub fn as_mut_slice(&mut self) -> Option<&mut [T]> {
        assert!(
            self.raw.origin.is_none() || !is_grad_enabled(),
            "as_mut_slice: a gradient can't follow writes to a tracked tensor; use `no_grad(|| ..)` or `detach()`"
        );
        self.raw.read("as_mut_slice");
        let array = Some(&mut self.raw.array).filter(|array| array.is_readable())?;
        if !(array.layout().is_contiguous() && array.is_unshared()) {
            *array = array.copied().or_panic();
        }
        array.data_mut()
    }
}
