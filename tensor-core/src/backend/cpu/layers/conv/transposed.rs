//! The gradient of a convolution's input, which is also a transposed convolution.

use super::{Geometry, Job};
use crate::backend::Array;
use crate::backend::cpu::copy::flipped;
use crate::backend::cpu::layers::stage::Slide;
use crate::backend::cpu::layers::{GRAIN, Lane, rows};
use crate::backend::cpu::threads;
use crate::error::Result;
use crate::layout::Layout;

type Forward = fn(Job, &Array, &Array, Option<&Array>) -> Result<Array>;

pub fn input_gradient<F: Lane>(geometry: &Geometry, weight: &Array, grad: &Array) -> Result<Array> {
    let job @ Job { samples, groups, channels, filters, slides: [down, across] } = Job::new(geometry);
    if weight.numel() == 0 || geometry.input.contains(&0) {
        return Array::zeros(grad.kind(), &geometry.input);
    }
    let (weight, grad) = (weight.contiguous()?, grad.contiguous()?);
    let is_tiled =
        job.slides.iter().all(|s| (s.taps, s.dilation, s.padding, s.size) == (s.stride, 1, 0, s.count * s.stride));
    // Phases take a shuffled copy of the weights, and multiply those by the zeros around the result's gradient.
    let is_small = geometry.stride != [1, 1] && samples * job.positions() <= filters;
    if !is_tiled && !is_small && rows::is_finite(weight.data::<F>()) {
        return by_phases(geometry, &weight, &grad, super::forward::<F>);
    }
    // Each tap of each channel is a filter of one pointwise convolution.
    let slides = job.slides.map(|s| Slide { size: s.count, taps: 1, stride: 1, dilation: 1, padding: 0, ..s });
    let weight = weight.reshape(&[groups, filters, channels * job.taps()])?.transposed();
    let taps = super::forward::<F>(
        Job { channels: filters, filters: channels * job.taps(), slides, ..job },
        &grad,
        &weight,
        None,
    )?;
    if is_tiled {
        let taps = taps.reshape(&[samples * groups * channels, down.taps, across.taps, down.count, across.count])?;
        return taps.view(taps.layout().permute(&[0, 3, 1, 4, 2])).contiguous()?.reshape(&geometry.input);
    }
    let mut result = Array::zeros(grad.kind(), &geometry.input)?;
    add_taps::<F>(&job, taps.data(), result.data_mut().expect("the array is new"));
    Ok(result)
}

/// Adds a plane for each tap of each image to the places that the tap meets.
fn add_taps<F: Lane>(job: &Job, taps: &[F], images: &mut [F]) {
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

/// The first tap and the first position of each phase, and how its windows slide over the result's gradient.
fn phases(slide: Slide) -> impl Iterator<Item = (usize, usize, Slide)> + Clone {
    let ([period, dilation], stride) = (slide.period(), slide.stride as i128);
    (0..period.min(slide.taps)).filter_map(move |tap| {
        let reach = (tap * slide.dilation) as i128 - slide.padding as i128;
        let (first, taps) = (reach.rem_euclid(stride) as usize, (slide.taps - tap).div_ceil(period));
        let count = slide.size.saturating_sub(first).div_ceil(slide.stride);
        let padding = ((taps - 1) * dilation) as isize + reach.div_euclid(stride) as isize;
        (count > 0).then_some((tap, first, Slide { size: slide.count, count, taps, stride: 1, dilation, padding }))
    })
}

/// The positions of the input that lie a stride apart are reached by the same taps. Their gradient is the convolution of
/// the result's with those taps reversed, from filters to channels.
fn by_phases(geometry: &Geometry, weight: &Array, grad: &Array, forward: Forward) -> Result<Array> {
    let job @ Job { groups, channels, filters, slides: [down, across], .. } = Job::new(geometry);
    let weight = weight.reshape(&[groups, filters, channels, down.taps, across.taps])?;
    let (whole, mut parts) = (Layout::contiguous(&geometry.input)?, Vec::new());
    for (y, x) in phases(down).flat_map(|y| phases(across).map(move |x| (y, x))) {
        let taps =
            weight.layout().slice(3, y.0, y.2.taps, down.period()[0]).slice(4, x.0, x.2.taps, across.period()[0]);
        let taps = flipped(&weight.view(taps.permute(&[0, 2, 1, 3, 4])), &[3, 4])?;
        let part = forward(Job { channels: filters, filters: channels, slides: [y.2, x.2], ..job }, grad, &taps, None)?;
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
