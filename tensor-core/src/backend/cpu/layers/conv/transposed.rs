//! The gradient of a convolution's input, which is also a transposed convolution.

use super::method::Loops;
use super::plan::{Plan, phases};
use super::{Geometry, Job, KERNELS};
use crate::backend::Array;
use crate::backend::cpu::copy::flipped;
use crate::backend::cpu::layers::stage::Slide;
use crate::backend::cpu::layers::{GRAIN, Lane};
use crate::backend::cpu::threads;
use crate::error::Result;
use crate::layout::Layout;

/// The result may still be in the compute dtype. With a bias it is `None`, unless the tiles can add that.
pub fn input_gradient(
    geometry: &Geometry,
    weight: &Array,
    grad: &Array,
    bias: Option<&Array>,
) -> Result<Option<Array>> {
    let job @ Job { samples, groups, channels, filters, slides: [down, across] } = Job::new(geometry);
    if weight.numel() == 0 || geometry.input.contains(&0) {
        return bias.is_none().then(|| Array::zeros(grad.kind(), &geometry.input)).transpose();
    }
    let is_tiled =
        job.slides.iter().all(|s| (s.taps, s.dilation, s.padding, s.size) == (s.stride, 1, 0, s.count * s.stride));
    // Phases take a shuffled copy of the weights, and multiply those by the zeros around the result's gradient.
    let is_small = geometry.stride != [1, 1] && samples * job.positions() <= filters;
    let has_phases = !is_small && super::is_finite(weight)?;
    if let Some(plan) = Plan::transposed(job).filter(|_| has_phases) {
        let loops = Loops::of_sums(&plan.job, grad.dtype());
        if super::is_implicit(loops, &plan, grad) {
            return super::implicitly(loops, &plan, grad, weight, bias).map(Some);
        }
    }
    if bias.is_some() {
        return Ok(None);
    }
    let (weight, grad) = (weight.dense()?, grad.dense()?);
    if has_phases && !is_tiled {
        return by_phases(geometry, &weight, &grad).map(Some);
    }
    // Each tap of each channel is a filter of one pointwise convolution.
    let slides = job.slides.map(|s| Slide { size: s.count, taps: 1, stride: 1, dilation: 1, padding: 0, ..s });
    let weight = weight.reshape(&[groups, filters, channels * job.taps()])?.transposed();
    let pointwise = Job { channels: filters, filters: channels * job.taps(), slides, ..job };
    let taps = super::by_planes(pointwise, &grad, &weight, None)?;
    if is_tiled {
        let taps = taps.reshape(&[samples * groups * channels, down.taps, across.taps, down.count, across.count])?;
        return taps.permuted(&[0, 3, 1, 4, 2]).contiguous()?.reshape(&geometry.input).map(Some);
    }
    let mut result = Array::zeros(grad.kind(), &geometry.input)?;
    (KERNELS.at(grad.dtype()).add_taps)(&job, &taps, &mut result);
    Ok(Some(result))
}

/// Adds a plane for each tap of each image to the places that the tap meets.
pub fn add_taps<F: Lane>(job: &Job, taps: &Array, images: &mut Array) {
    let (taps, images) = (taps.data::<F>(), images.data_mut::<F>().expect("the array is new"));
    let ([down, across], each) = (job.slides, job.taps() * job.positions());
    let size = down.size * across.size;
    threads::for_parts(images, size, size * GRAIN.div_ceil(each.max(1)), &|first, images| {
        for tap in 0..job.taps() {
            let (rows, top) = down.inside(0, tap / across.taps, down.count);
            let (columns, left) = across.inside(0, tap % across.taps, across.count);
            for (index, image) in (first..).zip(images.chunks_exact_mut(size)) {
                let plane = &taps[index * each + tap * job.positions()..];
                for (i, row) in rows.clone().enumerate() {
                    let to = image[(top + i * down.stride) * across.size + left..].iter_mut().step_by(across.stride);
                    to.zip(&plane[row * across.count..][columns.clone()]).for_each(|(to, &term)| *to = *to + term);
                }
            }
        }
    });
}

/// Convolves each [phase](super::plan::Phase) apart, and then interleaves them.
fn by_phases(geometry: &Geometry, weight: &Array, grad: &Array) -> Result<Array> {
    let job @ Job { groups, channels, filters, slides: [down, across], .. } = Job::new(geometry);
    let weight = weight.reshape(&[groups, filters, channels, down.taps, across.taps])?;
    let (whole, mut parts) = (Layout::contiguous(&geometry.input)?, Vec::new());
    let phases = |slide| phases(slide).filter(|(_, _, slide)| slide.count > 0);
    for (y, x) in phases(down).flat_map(|y| phases(across).map(move |x| (y, x))) {
        let taps =
            weight.layout().slice(3, y.0, y.2.taps, down.period()[0]).slice(4, x.0, x.2.taps, across.period()[0]);
        let taps = flipped(&weight.view(taps.permute(&[0, 2, 1, 3, 4])), &[3, 4])?;
        let part = super::by_planes(
            Job { channels: filters, filters: channels, slides: [y.2, x.2], ..job },
            grad,
            &taps,
            None,
        )?;
        if geometry.stride == [1, 1] {
            return Ok(part);
        }
        parts.push((whole.slice(2, y.1, y.2.count, down.stride).slice(3, x.1, x.2.count, across.stride), part));
    }
    let is_covered = parts.iter().map(|(_, part)| part.numel()).sum::<usize>() == whole.numel();
    // SAFETY: the result is new, and no two phases share a position. Those that no phase has are zeroed.
    unsafe {
        let (kind, shape) = (grad.kind(), &geometry.input);
        let result = if is_covered { Array::uninit(kind, shape) } else { Array::zeros(kind, shape) }?;
        result.write_together(&mut parts.iter().map(|(region, part)| (region.clone(), part))).map(|()| result)
    }
}
