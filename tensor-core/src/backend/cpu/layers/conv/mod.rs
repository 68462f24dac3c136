//! 2-d convolution, a [staged](super::stage) band at a time.
//!
//! Groups with many filters are matrix products, in `tiled`. Those with few, depthwise ones among them, have loops of
//! their own in `direct`, and 3 by 3 kernels take fewer products in `winograd`.
//! The input's gradient, in `transposed`, is made of convolutions too.

mod blocks;
mod direct;
mod tiled;
mod transposed;
mod winograd;

use super::stage::{Slide, gcd};
use super::{Lane, rows};
use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::dtype::{DType, Element, Table, table};
use crate::error::Result;
use crate::ir::ConvGeometry as Geometry;

/// The most filters of a group that takes the direct loops.
const FEW_FILTERS: usize = 4;
/// The least multiplications that are worth handing to a thread.
const GRAIN: usize = 64 << 10;

pub struct Kernels {
    /// From the input, the weight and the bias.
    pub forward: fn(&Geometry, &Array, &Array, Option<&Array>) -> Result<Array>,
    /// From the weight and the result's gradient.
    pub input_gradient: fn(&Geometry, &Array, &Array) -> Result<Array>,
    /// From the input and the result's gradient.
    pub weight_gradient: fn(&Geometry, &Array, &Array) -> Result<Array>,
}

pub static KERNELS: Table<Kernels> = table!(Float, |T| Kernels {
    forward: |geometry, x, weight, bias| forward::<<T as Element>::Compute>(Job::new(geometry), x, weight, bias),
    input_gradient: transposed::input_gradient::<<T as Element>::Compute>,
    weight_gradient: weight_gradient::<<T as Element>::Compute>
});

/// A convolution, as its loops see it. They are given contiguous arrays, and no size is zero but that of an image.
#[derive(Clone, Copy)]
struct Job {
    samples: usize,
    groups: usize,
    /// Of one group.
    channels: usize,
    filters: usize,
    slides: [Slide; 2],
}

impl Job {
    fn new(&Geometry { input, weight, output, stride, padding, dilation, groups, .. }: &Geometry) -> Job {
        let slides = [0, 1].map(|axis| Slide {
            size: input[2 + axis],
            count: output[2 + axis],
            taps: weight[2 + axis],
            stride: stride[axis],
            dilation: dilation[axis],
            padding: padding[axis] as isize,
        });
        Job { samples: input[0], groups, channels: weight[1], filters: weight[0] / groups, slides }
    }

    /// Whether each position reads only its own.
    fn is_pointwise(&self) -> bool {
        self.slides.iter().all(|s| (s.taps, s.stride, s.padding, s.size) == (1, 1, 0, s.count))
    }

    /// If it is pointwise, a plane is as good as one long row.
    fn merged(self) -> Job {
        let [down, across] = self.slides;
        if !self.is_pointwise() {
            return self;
        }
        let size = down.size * across.size;
        Job { slides: [Slide { size: 1, count: 1, ..down }, Slide { size, count: size, ..across }], ..self }
    }

    fn taps(&self) -> usize {
        self.slides[0].taps * self.slides[1].taps
    }

    fn positions(&self) -> usize {
        self.slides[0].count * self.slides[1].count
    }

    fn output(&self) -> [usize; 4] {
        [self.samples, self.groups * self.filters, self.slides[0].count, self.slides[1].count]
    }

    /// The first plane of a group of a sample, in the input and in the output.
    fn planes(&self, sample: usize, group: usize) -> [usize; 2] {
        [self.channels, self.filters].map(|each| (sample * self.groups + group) * each)
    }

    /// How many threads the work is worth.
    fn threads(&self) -> usize {
        let sizes =
            [self.samples * self.groups, self.channels, self.filters + FEW_FILTERS, self.taps(), self.positions()];
        (sizes.into_iter().fold(1, usize::saturating_mul) / GRAIN).clamp(1, threads::num_threads())
    }

    /// The least of `tasks` that a thread should take.
    fn grain(&self, tasks: usize) -> usize {
        if self.threads() == threads::num_threads() { 1 } else { tasks.div_ceil(self.threads()) }
    }

    /// Into how many parts to cut each of `tasks`, so that the threads have equal shares.
    fn parts(&self, tasks: usize) -> usize {
        let threads = self.threads();
        if tasks >= 4 * threads { 1 } else { threads / gcd(threads, tasks) }
    }
}

fn forward<F: Lane>(job: Job, x: &Array, weight: &Array, bias: Option<&Array>) -> Result<Array> {
    let shape = job.output();
    if shape.contains(&0) || job.channels == 0 {
        let Some(bias) = bias else { return Array::zeros(x.kind(), &shape) };
        return bias.reshape(&[shape[1], 1, 1])?.broadcast_to(&shape)?.copied();
    }
    let (x, weight, bias) = (x.contiguous()?, weight.contiguous()?, bias.map(Array::contiguous).transpose()?);
    if F::DTYPE == DType::Float32
        && winograd::suits(&job)
        && let Some(result) = winograd::forward::<f32>(&job, x.data(), weight.data(), bias.as_ref().map(Array::data))?
    {
        return Ok(result);
    }
    let run = if job.filters <= FEW_FILTERS { direct::forward::<F> } else { tiled::forward::<F> };
    run(&job.merged(), x.data(), weight.data(), bias.as_ref().map(Array::data))?.reshape(&shape)
}

/// As in any matrix product, the order of the sum depends on the shapes and the thread count alone.
fn weight_gradient<F: Lane>(geometry: &Geometry, x: &Array, grad: &Array) -> Result<Array> {
    if geometry.weight.contains(&0) || grad.numel() == 0 {
        return Array::zeros(grad.kind(), &geometry.weight);
    }
    let (job, x, grad) = (Job::new(geometry).merged(), x.contiguous()?, grad.contiguous()?);
    if job.filters <= FEW_FILTERS {
        // These loops multiply the gaps between rows by zero, which an infinity gets through.
        let result = direct::weight_gradient::<F>(&job, x.data(), grad.data())?;
        if rows::is_finite(result.data::<F>()) {
            return result.reshape(&geometry.weight);
        }
    }
    tiled::weight_gradient::<F>(&job, x.data(), grad.data())?.transposed().contiguous()?.reshape(&geometry.weight)
}
