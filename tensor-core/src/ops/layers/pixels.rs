//! Trading channels for pixels, and back.

use crate::dtype::Element;
use crate::tensor::{Tensor, trace};

/// From `[.., channels * factor², height, width]` to `[.., channels, height * factor, width * factor]`: each run of
/// `factor²` channels becomes a square of pixels.
///
/// # Panics
/// Unless there are three axes or more, and `factor²` divides the channels.
#[doc(alias = "depth_to_space", alias = "PixelShuffle")]
#[track_caller]
pub fn pixel_shuffle<T: Element>(x: &Tensor<T>, factor: usize) -> Tensor<T> {
    let (shape, square) = (x.raw.shape(), factor.saturating_mul(factor));
    assert!(
        matches!(*shape, [.., channels, _, _] if factor > 0 && channels.is_multiple_of(square)),
        "pixel_shuffle: a factor of {factor} needs [.., channels, height, width] with a multiple of {square} channels, \
        not {shape:?}"
    );
    let squares = x.unflatten(-3, (parts(x, 3, square), factor, factor));
    squares.movedim([-4, -3], [-3, -1]).flatten(-4, -3).flatten(-2, -1)
}

/// The inverse of [`pixel_shuffle`].
///
/// # Panics
/// Unless there are three axes or more, and `factor` divides the last two.
#[doc(alias = "space_to_depth", alias = "PixelUnshuffle")]
#[track_caller]
pub fn pixel_unshuffle<T: Element>(x: &Tensor<T>, factor: usize) -> Tensor<T> {
    let shape = x.raw.shape();
    assert!(
        matches!(*shape, [.., _, height, width] if factor > 0 && height % factor == 0 && width % factor == 0),
        "pixel_unshuffle: needs [.., channels, height, width], with sides that are multiples of {factor}, not {shape:?}"
    );
    let squares = x.unflatten(-1, (parts(x, 1, factor), factor)).unflatten(-3, (parts(x, 2, factor), factor));
    squares.movedim([-3, -1], [-4, -3]).flatten(-5, -3)
}

/// How many parts of a size an axis has, which is counted from the `back`, as `unflatten` takes it.
fn parts<T>(x: &Tensor<T>, back: usize, size: usize) -> i64 {
    let axis = x.raw.rank() - back;
    if trace::is_free(&x.raw, axis) { -1 } else { (x.raw.shape()[axis] / size) as i64 }
}
