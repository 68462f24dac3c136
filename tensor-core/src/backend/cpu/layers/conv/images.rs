//! A batch of images with any strides, and the blocks of positions that it is cut into.

use super::blocks::share;
use crate::backend::Array;
use crate::backend::cpu::matmul::View;

/// A sample, a row and a column.
pub type Position = [usize; 3];

/// Images in memory, with their type erased. As with a [`View`], whoever reads or writes answers for the bounds.
#[derive(Clone, Copy)]
pub struct Images {
    pub start: *mut u8,
    /// The bytes from one sample, row and column to the next, and from one channel to the next.
    pub steps: [isize; 3],
    pub channel: isize,
}

// SAFETY: following the pointer is `unsafe`, and whoever does so answers for data races.
unsafe impl Sync for Images {}

impl Images {
    pub fn of(array: &Array) -> Images {
        let bytes = |axis: usize| array.layout().strides()[axis].wrapping_mul(array.kind().size) as isize;
        Images { start: array.as_mut_ptr(), steps: [0, 2, 3].map(bytes), channel: bytes(1) }
    }

    /// Positions that follow each other without gaps, each a row of `view`.
    pub fn dense(view: View, [_, rows, columns]: [usize; 3]) -> Images {
        let steps = [rows * columns, columns, 1].map(|positions| positions as isize * view.row);
        Images { start: view.start, steps, channel: view.col }
    }

    #[inline(always)]
    pub fn offset(&self, [sample, row, column]: Position) -> isize {
        let along = |axis: usize, index: usize| self.steps[axis].wrapping_mul(index as isize);
        along(0, sample).wrapping_add(along(1, row)).wrapping_add(along(2, column))
    }

    /// The images that start at this position and channel.
    #[inline(always)]
    pub fn from(self, position: Position, channel: usize) -> Images {
        let bytes = self.offset(position).wrapping_add(self.channel.wrapping_mul(channel as isize));
        Images { start: self.start.wrapping_offset(bytes), ..self }
    }

    /// Every so many rows and columns.
    pub fn stepped(self, [down, across]: [usize; 2]) -> Images {
        let [sample, row, column] = self.steps;
        Images { steps: [sample, row.wrapping_mul(down as isize), column.wrapping_mul(across as isize)], ..self }
    }

    /// The matrix of the columns from `position` on, by channels.
    #[inline(always)]
    pub fn run(self, position: Position) -> View {
        View { start: self.start.wrapping_offset(self.offset(position)), row: self.steps[2], col: self.channel }
    }

    /// Whether a row of this many columns runs on into the next.
    pub fn rows_join(&self, columns: usize) -> bool {
        self.steps[1] == self.steps[2].wrapping_mul(columns as isize)
    }

    /// The first positions of the evenly spaced runs that cover `count`, and their length.
    pub fn runs(&self, [samples, rows, columns]: [usize; 3]) -> (impl Iterator<Item = Position> + use<>, usize) {
        let joined = if self.rows_join(columns) { rows } else { 1 };
        (positions([samples, rows / joined, 1]), joined * columns)
    }
}

/// All the positions before `count`, in order.
#[inline(always)]
pub fn positions(count: [usize; 3]) -> impl Iterator<Item = Position> {
    let mut next = [if count.contains(&0) { count[0] } else { 0 }, 0, 0];
    std::iter::from_fn(
        #[inline(always)]
        move || {
            let position @ [sample, row, column] = next;
            next = match (row + 1 < count[1], column + 1 < count[2]) {
                (_, true) => [sample, row, column + 1],
                (true, false) => [sample, row + 1, 0],
                (false, false) => [sample + 1, 0, 0],
            };
            (sample < count[0]).then_some(position)
        },
    )
}

/// The positions that are multiplied together.
#[derive(Clone, Copy)]
pub struct Block {
    pub first: Position,
    pub count: [usize; 3],
}

impl Block {
    pub fn len(self) -> usize {
        self.count.iter().product()
    }
}

/// Samples, rows and columns, each cut into nearly equal pieces.
#[derive(Clone, Copy)]
pub struct Blocks {
    sizes: [usize; 3],
    pieces: [usize; 3],
}

impl Blocks {
    /// A piece of a wide image has this many rows, which share what their windows have in common.
    const ROWS: usize = 4;

    /// Blocks of about this many positions: whole samples, or else whole rows if they can be. No size is zero.
    pub fn new(sizes @ [samples, height, width]: [usize; 3], positions: usize) -> Blocks {
        let cut = |len: usize, each: usize| len.div_ceil(((positions + each / 2) / each).max(1));
        let (most, rows) = (positions + positions / 2, height.min(Self::ROWS));
        let pieces = match () {
            _ if height * width <= most => [cut(samples, height * width), 1, 1],
            _ if width <= most / 2 => [samples, cut(height, width), 1],
            _ => [samples, height.div_ceil(rows), cut(width, rows)],
        };
        Blocks { sizes, pieces }
    }

    /// Cuts finer until the threads have equal shares, where each block makes this many tasks.
    pub fn shared(mut self, tasks: usize, threads: usize) -> Blocks {
        while !(self.count() * tasks).is_multiple_of(threads) && self.count() * tasks < 8 * threads {
            let Some(axis) = (0..3).find(|&axis| self.pieces[axis] < self.sizes[axis]) else { break };
            self.pieces[axis] += 1;
        }
        self
    }

    pub fn count(&self) -> usize {
        self.pieces.iter().product()
    }

    pub fn at(&self, index: usize) -> Block {
        let [_, down, across] = self.pieces;
        let place = [index / across / down, index / across % down, index % across];
        let ranges = [0, 1, 2].map(|axis| share(self.sizes[axis], self.pieces[axis], place[axis]));
        Block { first: ranges.each_ref().map(|range| range.start), count: ranges.each_ref().map(|range| range.len()) }
    }
}
