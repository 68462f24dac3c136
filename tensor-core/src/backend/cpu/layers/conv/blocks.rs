//! The columns of the matrix products that `tiled` unfolds.

use super::Job;
use crate::backend::cpu::layers::stage::{Band, Bands};
use std::ops::Range;

/// The elements of a move. What it takes past the end of its run, the next one overwrites.
pub const CHUNK: usize = 16;

/// The positions that are multiplied together: a band of one sample, or the small planes of several.
pub struct Columns {
    pub bands: Bands,
    pub samples: usize,
    pub count: usize,
}

impl Columns {
    pub fn new(job: &Job, positions: usize, lanes: usize) -> Columns {
        let bands = Bands::new(job.slides, positions, lanes);
        let samples = job.samples.div_ceil(job.samples.div_ceil((positions / job.positions()).max(1)));
        let samples = if bands.count() == 1 { samples } else { 1 };
        Columns { bands, samples, count: job.samples.div_ceil(samples) * bands.count() }
    }

    pub fn most_positions(&self) -> usize {
        self.samples * self.bands.most[0] * self.bands.most[1]
    }

    pub fn at(&self, job: &Job, index: usize) -> (Range<usize>, Band) {
        let first = index / self.bands.count() * self.samples;
        (first..job.samples.min(first + self.samples), self.bands.at(index % self.bands.count()))
    }
}

/// How the positions of a block go from a stage to a row of panels.
#[derive(Clone, Copy)]
pub struct Route {
    /// On the stage, from one sample to the next and from one row of the output to the next.
    pub steps: [usize; 2],
    /// The columns of a panel, and the elements from one panel to the next.
    pub width: usize,
    pub apart: usize,
}

impl Route {
    /// Lists where each chunk comes from and goes to. A last one rounds the positions up to whole vectors, with values
    /// that nobody wants. But for that, there are no more chunks than positions.
    pub fn plan(self, samples: usize, band: Band, moves: &mut Vec<[usize; 2]>) {
        let (Route { steps, width, apart }, mut column) = (self, 0);
        moves.clear();
        for start in
            (0..samples).flat_map(|sample| (0..band.count[0]).map(move |row| sample * steps[0] + row * steps[1]))
        {
            let mut done = 0;
            while done < band.count[1] {
                moves.push([start + done, column / width * apart + column % width]);
                let len = CHUNK.min(band.count[1] - done).min(width - column % width);
                (done, column) = (done + len, column + len);
            }
        }
        if column % width > 0 {
            moves.push([0, column / width * apart + column % width]);
        }
    }
}

/// One of `parts` nearly equal parts of `0..len`.
pub fn share(len: usize, parts: usize, part: usize) -> Range<usize> {
    len * part / parts..len * (part + 1) / parts
}
