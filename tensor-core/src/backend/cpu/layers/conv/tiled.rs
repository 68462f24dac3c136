//! Convolution as matrix products (im2col), whose operand is packed straight from a staged band.

use super::Job;
use super::blocks::{CHUNK, Columns, Route, share};
use crate::backend::cpu::layers::stage::{Band, Stage};
use crate::backend::cpu::layers::{Lane, Scratch, UninitArray, rows, vectorized};
use crate::backend::cpu::matmul::{Matrix, Tiler};
use crate::backend::cpu::threads;
use crate::backend::{Array, with_room};
use crate::error::Result;
use std::mem::MaybeUninit;
use std::ops::Range;

/// About the least and the most terms that a tile sums at a time.
const DEPTHS: [usize; 2] = [288, 768];

/// Unfolds some channels of a block: a row for each of their taps, and a column for each position.
struct Im2col<F> {
    stage: Stage<F>,
    channels: usize,
    route: Route,
    moves: Vec<[usize; 2]>,
    panels: Scratch<F>,
}

impl<F: Lane> Im2col<F> {
    fn new(job: &Job, blocks: &Columns, channels: usize, width: usize) -> Result<Self> {
        let (apart, positions) = (channels * job.taps() * width + CHUNK, blocks.most_positions());
        let stage = Stage::new(&blocks.bands, [blocks.samples, channels], F::ZERO)?;
        // SAFETY: the products read whole vectors of what was just unfolded or packed, and both write those.
        let panels = unsafe { Scratch::unset(positions.div_ceil(width).saturating_mul(apart)) }?;
        let moves = with_room(positions + 1)?;
        let route = Route { steps: [channels * stage.plane, stage.pitch], width, apart };
        Ok(Im2col { stage, channels, route, moves, panels })
    }

    /// Unfolds the block that was planned, from `first` on among the group's channels.
    fn unfold(&mut self, job: &Job, x: &[F], (samples, band): &(Range<usize>, Band), group: usize, first: usize) {
        let channels = self.channels.min(job.channels - first);
        for (i, sample) in samples.clone().enumerate() {
            self.stage.load(x, *band, job.planes(sample, group)[0] + first, i * self.channels, channels);
        }
        let taps = &self.stage.taps[..channels * job.taps()];
        move_chunks(&self.stage.room, taps, &self.moves, &mut self.panels, self.route.width);
    }
}

vectorized! {
    fn move_chunks<'a, F, I>(from: &'a [F], taps: &'a [usize], moves: &'a [[usize; 2]], to: &'a mut [F], width: usize) {
        let [last_from, last_to] = moves.iter().fold([0; 2], |last, at| [last[0].max(at[0]), last[1].max(at[1])]);
        for (row, &tap) in taps.iter().enumerate() {
            let (from, to) = (from[tap..][..last_from + CHUNK].as_ptr(), to[row * width..][..last_to + CHUNK].as_mut_ptr());
            for &[source, target] in moves {
                // SAFETY: both slices reach a chunk past the furthest move.
                unsafe { to.wrapping_add(target).cast::<[F; CHUNK]>().write(from.wrapping_add(source).cast::<[F; CHUNK]>().read()) };
            }
        }
    }
}

/// Where nothing has to be unfolded, the channels of a block from `first` on as they lie.
fn in_place<'a, F>(
    job: &Job,
    x: &'a [F],
    blocks: &Columns,
    block: &(Range<usize>, Band),
    group: usize,
    first: usize,
) -> Option<Matrix<'a, F>> {
    let start = (job.planes(block.0.start, group)[0] + first) * job.positions() + blocks.bands.start(block.1);
    (job.is_pointwise() && blocks.samples == 1).then(|| Matrix::rows(&x[start..], job.positions()))
}

pub fn forward<F: Lane>(job: &Job, x: &[F], weight: &[F], bias: Option<&[F]>) -> Result<Array> {
    let (tiler, depth, plane) = (Tiler::<F>::new(), job.channels * job.taps(), job.positions());
    let positions = (tiler.block() / depth.min(DEPTHS[0]).max(job.taps())).clamp(2 * tiler.width(), 1024);
    let blocks = Columns::new(job, positions, tiler.lanes());
    let channels = ((tiler.block() / blocks.most_positions()).clamp(DEPTHS[0], DEPTHS[1]) / job.taps()).max(1);
    let channels = job.channels.div_ceil(job.channels.div_ceil(channels));
    let parts = job.parts(job.groups * blocks.count).min(job.filters.div_ceil(16));
    let (tasks, out) = (job.groups * blocks.count * parts, UninitArray::<F>::new(&job.output())?);
    threads::try_ranges(tasks, job.grain(tasks), &|tasks| {
        let mut im2col = Im2col::<F>::new(job, &blocks, channels, tiler.width())?;
        // The results of several samples don't lie evenly in the output, so they gather here first.
        let gathered = if blocks.samples > 1 { job.filters.div_ceil(parts) * blocks.most_positions() } else { 0 };
        // SAFETY: it is written as the output would be.
        let mut gathered = unsafe { Scratch::<F>::unset(gathered) }?;
        for task in tasks {
            let (block, group) = (blocks.at(job, task / parts % blocks.count), task / parts / blocks.count);
            let ((samples, band), filters) = (block.clone(), share(job.filters, parts, task % parts));
            let (columns, first_filter) = (samples.len() * band.len(), group * job.filters + filters.start);
            let start = |sample| (job.planes(sample, group)[1] + filters.start) * plane + blocks.bands.start(band);
            let (sums, stride) = match blocks.samples {
                1 => (out.start.get().wrapping_add(start(samples.start)), plane),
                _ => (gathered.as_mut_ptr(), columns),
            };
            im2col.route.plan(samples.len(), band, &mut im2col.moves);
            // SAFETY: the sums are this task's own part of the output, or fit the room for them. They are set to the
            // bias, or else the first product overwrites them.
            unsafe {
                for (row, &bias) in
                    bias.iter().flat_map(|bias| bias[first_filter..][..filters.len()].iter().enumerate())
                {
                    std::slice::from_raw_parts_mut(sums.add(row * stride).cast(), columns).fill(MaybeUninit::new(bias));
                }
                for first in (0..job.channels).step_by(channels) {
                    let sizes = [filters.len(), channels.min(job.channels - first) * job.taps(), columns];
                    match in_place(job, x, &blocks, &block, group, first) {
                        Some(rows) => tiler.pack(rows, [sizes[1], columns], &mut im2col.panels, im2col.route.apart),
                        None => im2col.unfold(job, x, &block, group, first),
                    }
                    let weights = Matrix::rows(&weight[first_filter * depth + first * job.taps()..], depth);
                    tiler.multiply(
                        sizes,
                        weights,
                        (&im2col.panels, im2col.route.apart),
                        (sums, stride),
                        first > 0 || bias.is_some(),
                    );
                }
                for (i, sample) in samples.enumerate().filter(|_| blocks.samples > 1) {
                    let to = out.part(start(sample), filters.len() * plane);
                    rows::init_rows(to, &gathered[i * plane..], [columns, plane], [filters.len(), plane]);
                }
            }
        }
        Ok(())
    })?;
    // SAFETY: the tasks cover the output.
    Ok(unsafe { out.finish() })
}
