//! The part of the input that a block's windows cover, with its padding, and with the channels last.

use super::images::{Block, Images, positions};
use super::method::Loops;
use crate::backend::cpu::copy::{Grid, tile_copier};
use crate::backend::cpu::layers::stage::Slide;
use crate::backend::cpu::matmul::{Buffer, Finish, Pack, View, steps};
use crate::error::Result;
use std::ops::Range;

/// About the elements that are converted at a time, which should stay in the first cache.
const CONVERTED: usize = 4096;

/// Where the tiles find the windows of a block.
#[derive(Clone, Copy)]
pub struct Windows {
    /// The first tap of each.
    pub corners: Images,
    /// The bytes from one tap to the next, down and across.
    pub taps: [isize; 2],
    /// The bytes of the whole patch, unless it is read in place.
    pub len: usize,
}

impl Windows {
    #[inline(always)]
    pub fn tap(&self, row: usize, column: usize) -> isize {
        self.taps[0].wrapping_mul(row as isize).wrapping_add(self.taps[1].wrapping_mul(column as isize))
    }

    /// The windows of `x` where they lie, if none of them meets padding.
    pub fn in_place(x: Images, slides: [Slide; 2], block: Block) -> Option<Windows> {
        let start = |axis: usize| {
            let lines = Lines::dense(slides[axis], block.first[1 + axis], block.count[1 + axis]);
            let (inside, start) = lines.inside(0);
            (inside.len() == lines.len).then_some(start)
        };
        let corner = x.from([block.first[0], start(0)?, start(1)?], 0);
        let [_, down, across] = x.stepped(slides.map(|slide| slide.dilation)).steps;
        Some(Windows { corners: corner.stepped(slides.map(|slide| slide.stride)), taps: [down, across], len: 0 })
    }
}

/// One axis of a patch: all that lies between its first tap and its last, or else a part for each tap.
#[derive(Clone, Copy)]
struct Lines {
    /// Its windows are the lines, and its taps the parts.
    slide: Slide,
    len: usize,
    /// The lines from one window to the next, and from one tap to the next.
    steps: [usize; 2],
}

impl Lines {
    fn dense(slide: Slide, first: usize, count: usize) -> Lines {
        let Slide { taps, stride, dilation, .. } = slide;
        let len = (count - 1).saturating_mul(stride).saturating_add((taps - 1).saturating_mul(dilation));
        let padding = slide.padding - (first * stride) as isize;
        let slide = Slide { taps: 1, stride: 1, padding, ..slide };
        Lines { slide, len: len.saturating_add(1), steps: [stride, dilation] }
    }

    /// Dense, unless that is more than `waste` times as long.
    fn new(slide: Slide, first: usize, count: usize, waste: usize) -> Lines {
        let dense = Lines::dense(slide, first, count);
        if dense.len <= waste * slide.taps * count {
            return dense;
        }
        Lines { slide: Slide { padding: dense.slide.padding, ..slide }, len: count, steps: [1, count] }
    }

    fn total(&self) -> usize {
        self.slide.taps * self.len
    }

    /// The lines of a part that lie inside the image, and where they start there.
    fn inside(&self, part: usize) -> (Range<usize>, usize) {
        self.slide.inside(0, part, self.len)
    }
}

/// A thread's room for one patch at a time.
pub struct Patch<'a> {
    loops: Loops,
    room: &'a mut Buffer,
    /// The sizes of the last patch, and the part of it that was no padding. Nothing has overwritten the rest.
    padded: Option<([usize; 5], [Range<usize>; 2])>,
}

impl<'a> Patch<'a> {
    pub fn new(loops: Loops, room: &'a mut Buffer) -> Self {
        Patch { loops, room, padded: None }
    }

    /// Copies the first `channels` of `x`, as the terms that the tiles read. Zeros fill each position up to `pitch`.
    ///
    /// # Safety
    /// `x` has the block's samples and those channels, and the sizes of the slides, in the loops' dtype.
    pub unsafe fn load(
        &mut self,
        x: Images,
        slides: [Slide; 2],
        block: Block,
        [channels, pitch]: [usize; 2],
        spare: &mut Buffer,
    ) -> Result<Windows> {
        // Whole runs of columns are faster to copy than every other one.
        let lines @ [down, across] =
            [0, 1].map(|axis| Lines::new(slides[axis], block.first[1 + axis], block.count[1 + axis], 1 + axis));
        let count @ [samples, ..] = [block.count[0], down.total(), across.total()];
        let size = self.loops.term_size();
        let len = count.into_iter().fold(pitch.saturating_mul(size), usize::saturating_mul);
        let patch = Images::dense(View::rows(self.room.reserve(len)?, pitch, size), count);

        let inside = lines.map(|lines| lines.inside(0).0);
        let is_dense = lines.iter().all(|lines| lines.slide.taps == 1);
        let is_full = is_dense && [&inside[0], &inside[1]].map(Range::len) == [down.len, across.len];
        let padded = is_dense.then_some(([samples, down.len, across.len, channels, pitch], inside));
        // SAFETY: the caller's; the parts lie inside the images, and the room was reserved for them.
        unsafe {
            if !(is_full && channels == pitch || padded.is_some() && padded == self.padded) {
                patch.start.write_bytes(0, len);
            }
            self.padded = padded;
            for [sample, y, x_part] in positions([samples, down.slide.taps, across.slide.taps]) {
                let ((rows, top), (columns, left)) = (down.inside(y), across.inside(x_part));
                if !(rows.is_empty() || columns.is_empty()) {
                    let from = x.from([block.first[0] + sample, top, left], 0);
                    let to = patch.from([sample, y * down.len + rows.start, x_part * across.len + columns.start], 0);
                    let from = from.stepped(lines.map(|lines| lines.slide.stride));
                    self.copy(from, to, [rows.len(), columns.len(), channels], spare)?;
                }
            }
        }
        let [_, taps @ ..] = patch.stepped(lines.map(|lines| lines.steps[1])).steps;
        Ok(Windows { corners: patch.stepped(lines.map(|lines| lines.steps[0])), taps, len })
    }

    /// Copies a rectangle of one image.
    unsafe fn copy(&self, from: Images, to: Images, sizes: [usize; 3], spare: &mut Buffer) -> Result<()> {
        let (kernels, size, [rows, columns, channels]) = (self.loops.kernels, self.loops.term_size(), sizes);
        let (width, is_last) = (channels.next_multiple_of(kernels.lanes), from.channel == kernels.stored.size as isize);
        let pack = |rows, from, to| Pack { rows, cols: channels, width, from, to };
        // A transposition takes whole vectors of columns, so short rows are transposed together.
        let joins = !is_last && from.rows_join(columns) && 4 * columns.next_multiple_of(kernels.lanes) > 5 * columns;
        let has_vectors = size == kernels.wide.size && to.steps[2] >= (width * size) as isize;
        let row = |images: Images, row: usize| images.run([0, row, 0]);
        // SAFETY: the caller's. Only where a position has room for whole vectors are those written to it.
        unsafe {
            if has_vectors && !joins {
                (0..rows).for_each(|y| (kernels.stored.pack)(&pack(columns, row(from, y), row(to, y))));
            } else if size == kernels.stored.size && (is_last || 4 * channels <= kernels.lanes) {
                (0..rows).for_each(|y| copy_bits(size, row(from, y), row(to, y), [columns, channels]));
            } else {
                let together = if joins { (CONVERTED / (columns * width)).clamp(4, 64).min(rows) } else { 1 };
                let wide = spare.rows(together * columns, width, kernels.wide.size)?;
                for (first, count) in steps(rows, together) {
                    (kernels.stored.pack)(&pack(count * columns, row(from, first), wide));
                    for y in 0..count {
                        let (sums, to) = (wide.from(y * columns, 0), row(to, first + y));
                        if size == kernels.wide.size {
                            copy_bits(size, sums, to, [columns, channels]);
                        } else {
                            (kernels.stored.finish)(&Finish::rounding([columns, channels], sums, to));
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

/// # Safety
/// Both views hold that many elements of `size` bytes, and lie apart.
unsafe fn copy_bits(size: usize, from: View, to: View, [rows, columns]: [usize; 2]) {
    let is_dense = |view: View| [view.row, view.col] == [(columns * size) as isize, size as isize];
    let elements = |bytes: isize| (bytes >> size.trailing_zeros()) as usize;
    let grid = |View { start, row, col }| Grid { start, row: elements(row), column: elements(col) };
    // SAFETY: the caller's.
    unsafe {
        if is_dense(from) && is_dense(to) {
            to.start.copy_from_nonoverlapping(from.start, rows * columns * size);
        } else {
            tile_copier(size)(grid(from), grid(to), rows, columns);
        }
    }
}
