//! The settings and the shape rules of max, average and adaptive pooling.

use super::user_axes;
use crate::error::{Result, bail};

/// The place of the maximum of a window that holds only padding. Planes have fewer elements than this.
pub const NOWHERE: u32 = u32::MAX;

/// How a window slides over a plane.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    /// Whether a last window may hang over the end.
    pub ceil: bool,
}

/// The shapes of a pooling, which agree with each other. No plane is empty.
#[derive(Clone, Copy)]
pub struct PoolGeometry {
    pub window: Window,
    pub input: [usize; 4],
    pub output: [usize; 4],
}

impl Window {
    pub fn geometry(self, op: &str, x: &[usize]) -> Result<PoolGeometry> {
        let Window { kernel, stride, padding, dilation, ceil } = self;
        let axes = user_axes(op);
        let Ok(input) = <[usize; 4]>::try_from(x) else {
            bail!(Shape, "{op}: the input must have four axes, not {:?}", x);
        };
        let shown = |sizes: &[usize]| sizes[sizes.len() - axes..].to_vec();
        for (name, sizes) in [("kernel", kernel), ("stride", stride), ("dilation", dilation)] {
            if sizes.iter().any(|&size| size == 0 || i32::try_from(size).is_err()) {
                bail!(Value, "{op}: the {name} must be positive and below 2^31, but it is {:?}", shown(&sizes));
            }
        }
        if (0..2).any(|axis| padding[axis] > kernel[axis] / 2) {
            bail!(
                Value,
                "{op}: the padding, {:?}, can be at most half of the kernel, {:?}",
                shown(&padding),
                shown(&kernel)
            );
        }
        if !(1..NOWHERE as usize).contains(&(input[2] * input[3])) {
            bail!(Shape, "{op}: a channel needs from 1 to 2^32 - 2 elements, but its shape is {:?}", shown(&input));
        }
        let sizes = [0, 1].map(|axis| {
            let [size, kernel, stride, padding, dilation] =
                [input[2 + axis], kernel[axis], stride[axis], padding[axis], dilation[axis]].map(|n| n as i64);
            let slack = size + 2 * padding - (kernel - 1) * dilation - 1 + if ceil { stride - 1 } else { 0 };
            let count = slack.div_euclid(stride) + 1;
            // A window that hangs over the end must start before the padding does.
            (count - i64::from(ceil && (count - 1) * stride >= size + padding)).max(0) as usize
        });
        if sizes.contains(&0) {
            let (kernel, input) = (shown(&kernel), shown(&input));
            bail!(
                Shape,
                "{op}: a kernel of {kernel:?} does not fit in a channel of shape {input:?}, so the result is empty"
            );
        }
        Ok(PoolGeometry { window: self, input, output: [input[0], input[1], sizes[0], sizes[1]] })
    }
}

/// The shape that adaptive pooling gives, where the last axes of `x` get these `sizes`.
pub fn adaptive_shape(op: &str, x: &[usize], sizes: &[usize]) -> Result<Vec<usize>> {
    let axes = sizes.len();
    if !(axes + 1..=axes + 2).contains(&x.len()) {
        bail!(Shape, "{op}: the input must have perhaps a batch axis, then channels and {axes} more, not {x:?}");
    }
    let (kept, pooled) = x.split_at(x.len() - axes);
    if pooled.contains(&0) || sizes.contains(&0) {
        bail!(Shape, "{op}: the last axes of shape {x:?} can't be pooled to {sizes:?}");
    }
    Ok([kept, sizes].concat())
}
