//! Makes a drawing look like the training images.

use crate::model::SIDE;
use tensor_core::{nn, prelude::*};

/// The training images are centred, fill their height, and are at most this wide.
const WIDEST: f32 = 0.75;

/// The ink as `[SIDE, SIDE]` from 0 to 1, wherever and however large it was drawn. `None` if there is none.
pub fn shrink(ink: &Tensor<u8>) -> Option<Tensor<f32>> {
    let extent = |across: i32| {
        let marked = ink.any(across).nonzero().to_vec();
        Some(*marked.first()? as usize..*marked.last()? as usize + 1)
    };
    let (rows, columns) = (extent(1)?, extent(0)?);
    let side = rows.len().max((columns.len() as f32 / WIDEST) as usize);
    let [above, beside] = [side - rows.len(), side - columns.len()];
    let square = ink.slice((rows, columns)).pad([beside / 2, beside.div_ceil(2), above / 2, above.div_ceil(2)], 0);
    let image = nn::adaptive_avg_pool2d(&square.float().reshape([1, 1, side, side]), SIDE).reshape([SIDE, SIDE]);
    // Thin strokes would otherwise be fainter than any that the model has seen.
    Some(&image / image.max(..))
}
