//! Convolutions of images and of volumes, and transposed ones. Each is made of three passes, in which one of the input,
//! the weight and the output is computed from the other two.

#[cfg(feature = "cuda")]
mod by_cudnn;
mod im2col;

use super::Gpu;
use super::windows::Windows;
use crate::backend::Array;
use crate::backend::layers::{Gradients, Implementation, Job, channel_sums};
use crate::error::Result;
use crate::ir::{Convolution, Layer};
use crate::layout::Dims;

pub const IMPLEMENTATIONS: &[Implementation] = &[
    #[cfg(feature = "cuda")]
    by_cudnn::CUDNN,
    im2col::IM2COL,
];

/// Which operand a pass computes. Its number is that operand's place among the three.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pass {
    InputGradient,
    WeightGradient,
    Forward,
}

/// A convolution that is not transposed: for a transposed layer, the one whose input is the layer's result.
struct Conv {
    gpu: &'static Gpu,
    /// Of the input, the weight and the output.
    shapes: [Dims; 3],
    windows: Windows,
    groups: usize,
    /// The pass that gives the layer's result, and the one that gives its input's gradient.
    passes: [Pass; 2],
}

/// Runs a pass on the other two operands, in their order. A bias is added before the result is rounded.
type Run<'a> = &'a dyn Fn(&Conv, Pass, [&Array; 2], Option<&Array>) -> Result<Array>;

impl Conv {
    fn new(job: &Job) -> Conv {
        let (x, weight) = (job.inputs[0].shape(), job.inputs[1].shape());
        let result = job.layer.shapes("", &[x, weight]).expect("it was checked").swap_remove(0);
        let (convolution, depth, is_transposed) = match job.layer {
            Layer::Conv(convolution) => (convolution, [1, 0, 1], false),
            Layer::Conv3d { convolution, depth } => (convolution, depth, false),
            Layer::ConvTranspose { convolution, .. } => (convolution, [1, 0, 1], true),
            _ => unreachable!("it is a convolution"),
        };
        let (mut shapes, mut passes) = ([x.into(), weight.into(), result], [Pass::Forward, Pass::InputGradient]);
        if is_transposed {
            shapes.reverse();
            passes.reverse();
        }
        let Convolution { stride, padding, dilation, groups } = convolution;
        let [stride, padding, dilation] =
            [(0, stride), (1, padding), (2, dilation)].map(|(at, [y, x])| [depth[at], y, x]);
        let windows = Windows::new([&shapes[0][2..], &shapes[2][2..], &weight[2..], &stride, &padding, &dilation]);
        Conv { gpu: job.gpu(), shapes, windows, groups, passes }
    }

    /// The operands of the pass that maps `x`, which stands at one end of the convolution, to the other.
    fn operands<'a>(pass: Pass, x: &'a Array, weight: &'a Array) -> [&'a Array; 2] {
        if pass == Pass::Forward { [x, weight] } else { [weight, x] }
    }

    fn gradients(&self, job: &Job, gradient: &Array, run: Run) -> Result<Gradients> {
        let (x, weight, [forward, backward]) = (&job.inputs[0], &job.inputs[1], self.passes);
        let ends = if forward == Pass::Forward { [x, gradient] } else { [gradient, x] };
        job.each(&|input| match input {
            0 => run(self, backward, Conv::operands(backward, gradient, weight), None),
            1 => run(self, Pass::WeightGradient, ends, None),
            _ => channel_sums(gradient),
        })
    }
}
