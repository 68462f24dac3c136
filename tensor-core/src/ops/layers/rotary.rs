//! The rotation of pairs of features, for rotary position embeddings.

use crate::dtype::Float;
use crate::error::Result;
use crate::ops::elementwise::{OpLabel, apply_rows};
use crate::tensor::Argument::Borrowed;
use crate::tensor::Raw;

tensor_core_macros::define_builtin_ops! {
    fn rotary_embedding<T: Float>(x: [[T]; 2], cos: [T::Wide], sin: [T::Wide]) -> [[T]; 2] {
        let [a, b] = [x[0].wide(), x[1].wide()];
        [(a * cos - b * sin).cast::<T>(), (b * cos + a * sin).cast::<T>()]
    }

    fn interleaved_rotary_embedding<T: Float>(x: [[T; 2]], cos: [T::Wide], sin: [T::Wide]) -> [[T; 2]] {
        rotary_embedding::<T>(x, cos, sin)
    }
}

/// Turns the pairs along the last axis, which are neighbours if `interleaved`, and else half the axis apart. The cosines
/// and sines are in the compute dtype, and broadcast to one for each pair.
#[track_caller]
pub fn rotate(x: &Raw, [cos, sin]: [&Raw; 2], interleaved: bool) -> Result<Raw> {
    let kernels = if interleaved { interleaved_rotary_embedding::kernels() } else { rotary_embedding::kernels() };
    apply_rows(kernels.at(x.dtype()), &mut [x, cos, sin].map(Borrowed), OpLabel::of("rotary_embedding"))
}
