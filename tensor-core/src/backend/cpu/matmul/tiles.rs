//! The inner loops that hold a tile of sums in registers. They are `unsafe` on the terms of [`loops`](super::loops).

// Indices into small arrays of registers read better than zipped iterators, and unroll as well.
#![allow(clippy::needless_range_loop)]

use super::loops::{Wide, starts_line};
use super::view::View;
use crate::backend::cpu::memory::{LINE, opaque, prefetch};

/// `c = addend + a · b + bias`, a tile at a time, for `panels` panels of `cols` columns each. All is wide.
///
/// With `places` and `runs`, the rows of `a` are the windows of an image, which is then never unfolded.
#[derive(Clone, Copy)]
pub struct Tiles<'a> {
    pub rows: usize,
    pub cols: usize,
    /// The terms of each run.
    pub depth: usize,
    pub panels: usize,
    /// With any strides.
    pub a: View,
    /// How many bytes into a row of `a` each run of its terms starts.
    pub runs: &'a [isize],
    /// A row of whole vectors for each term. Its `col` is the step from one panel to the next.
    pub b: View,
    pub prefetch: Prefetch,
    /// With `panels * cols` adjacent columns.
    pub c: View,
    /// For each row, how many bytes into `a` it starts, and into `c` and the addend. If this is empty, their strides tell.
    pub places: &'a [[isize; 2]],
    /// Shaped like `c`, which it may be.
    pub addend: Option<View>,
    /// One for each column.
    pub bias: Option<*const u8>,
    /// Whether negative results become zero.
    pub relu: bool,
}

/// What the tiles ask for before they need it.
#[derive(Clone, Copy)]
pub struct Prefetch {
    /// The bytes from the start of a panel to its first request, in the first row.
    pub start: isize,
    /// How many bytes the requests move on with each term, and how much later they start with each row.
    pub per_term: isize,
    pub per_row: isize,
    /// Whether a tile first asks for its part of the result and the addend.
    pub results: bool,
}

impl Prefetch {
    /// Keeps this many bytes ahead of the reads of `b`.
    #[inline(always)]
    pub fn ahead(bytes: isize, b: View) -> Prefetch {
        Prefetch { start: bytes, per_term: b.row, per_row: 0, results: false }
    }
}

impl Tiles<'_> {
    /// A plain product.
    #[inline(always)]
    pub fn new([rows, depth, cols]: [usize; 3], panels: usize, [a, b, c]: [View; 3], addend: Option<View>) -> Self {
        let prefetch = Prefetch::ahead(b.row.wrapping_mul(8), b);
        Tiles { rows, cols, depth, panels, a, runs: &[0], b, prefetch, c, places: &[], addend, bias: None, relu: false }
    }

    /// How many bytes into `view` each of `R` rows starts. Only the last of them may be past the end, and then repeats the
    /// one before it. `side` is 0 for `a`, and else 1.
    #[inline(always)]
    pub unsafe fn offsets<const R: usize>(&self, view: View, side: usize, start: usize) -> [isize; R] {
        let (mut offsets, last) = ([0; R], (R - 1).min(self.rows.wrapping_sub(start).wrapping_sub(1)));
        for i in 0..R {
            let row = start.wrapping_add(if i < R - 1 { i } else { last });
            offsets[i] = match self.places.is_empty() {
                true => view.row.wrapping_mul(row as isize),
                // SAFETY: there is a place for each row.
                false => unsafe { self.places.as_ptr().wrapping_add(row).read()[side] },
            };
        }
        offsets
    }

    /// Where `R` rows start in `a`.
    #[inline(always)]
    pub unsafe fn a_rows<const R: usize>(&self, start: usize) -> [*mut u8; R] {
        // SAFETY: the caller's.
        let (mut rows, offsets) = ([self.a.start; R], unsafe { self.offsets::<R>(self.a, 0, start) });
        for i in 0..R {
            rows[i] = rows[i].wrapping_offset(offsets[i]);
        }
        // If the compiler knew that the rows are evenly spaced, it would derive each from the last, in the loop.
        std::hint::black_box(rows)
    }

    #[inline(never)]
    fn prefetch_results(&self, start: usize, rows: usize, panel: usize) {
        for view in [self.c].into_iter().chain(self.addend) {
            let (first, end) = (view.at::<u8>(0, panel * self.cols), view.at::<u8>(0, (panel + 1) * self.cols));
            for &[_, offset] in self.places.iter().skip(start).take(rows) {
                let (mut at, end) = (first.wrapping_offset(offset), end.wrapping_offset(offset));
                at = at.wrapping_sub(at.addr() % LINE);
                while at < end {
                    prefetch(at);
                    at = at.wrapping_add(LINE);
                }
            }
        }
    }

    /// Finishes the tile whose first row is `start`. A row that repeats another is stored twice.
    #[inline(always)]
    pub unsafe fn store<V: Wide, const R: usize, const C: usize>(
        &self,
        mut sums: [[V; C]; R],
        start: usize,
        panel: usize,
    ) {
        let (column, last) = (panel.wrapping_mul(self.cols), self.cols.wrapping_sub((C - 1) * V::LANES));
        // SAFETY: every access is within the extents that `Tiles` states.
        unsafe {
            if let Some(addend) = self.addend {
                let offsets = self.offsets::<R>(addend, 1, start);
                for i in 0..R {
                    let row = load_row::<V, C>(addend.shifted(offsets[i]).at(0, column), last);
                    for j in 0..C {
                        sums[i][j] = sums[i][j].add(row[j]);
                    }
                }
            }
            if let Some(bias) = self.bias {
                let row = load_row::<V, C>(bias.cast::<V::Lane>().add(column), last);
                for i in 0..R {
                    for j in 0..C {
                        sums[i][j] = sums[i][j].add(row[j]);
                    }
                }
            }
            if self.relu {
                for i in 0..R {
                    for j in 0..C {
                        sums[i][j] = sums[i][j].relu();
                    }
                }
            }
            let offsets = self.offsets::<R>(self.c, 1, start);
            for i in 0..R {
                let to = self.c.shifted(offsets[i]).at::<V::Lane>(0, column);
                for j in 0..C - 1 {
                    sums[i][j].store(to.add(j * V::LANES));
                }
                sums[i][C - 1].store_first(to.add((C - 1) * V::LANES), last);
            }
        }
    }
}

/// `C` vectors, of which the last has only `last` lanes.
#[inline(always)]
unsafe fn load_row<V: Wide, const C: usize>(from: *const V::Lane, last: usize) -> [V; C] {
    // SAFETY: the caller's.
    unsafe {
        let mut row = [V::zero(); C];
        for j in 0..C - 1 {
            row[j] = V::load(from.add(j * V::LANES));
        }
        row[C - 1] = V::load_first(from.add((C - 1) * V::LANES), last);
        row
    }
}

/// Computes rows `start..end`, holding `R × C` vectors of sums in registers.
///
/// The rows must fill their last tile but for one at most, and `cols` must end in vector `C`.
#[inline(always)]
pub unsafe fn tiles<V: Wide, const R: usize, const C: usize>(job: &Tiles, mut start: usize, end: usize) {
    let &Tiles { depth, panels, a, runs, b, prefetch: ahead, .. } = job;
    // SAFETY: every access is within the extents that `Tiles` states.
    unsafe {
        while start < end {
            let a_rows = job.a_rows::<R>(start);
            let lead = ahead.start.wrapping_add(ahead.per_row.wrapping_mul(start as isize));
            for panel in 0..panels {
                if ahead.results {
                    job.prefetch_results(start, R, panel);
                }
                let (mut sums, mut b_row) = ([[V::zero(); C]; R], b.at::<V::Lane>(0, panel));
                let mut request = b_row.cast::<u8>().wrapping_offset(lead);
                // A tile of one vector has too few sums to hide the latency of each, so every other term has sums of its own.
                let (is_narrow, mut others) = (C == 1 && !V::PORTABLE, sums);
                for &run in runs {
                    let mut a_offset = run;
                    macro_rules! term {
                        ($sums:ident) => {
                            let mut factors = [V::zero(); C];
                            for j in 0..C {
                                factors[j] = V::load(b_row.add(j * V::LANES));
                                // Narrow tiles have no load to spare, and their `b` is small.
                                if (C > 2 || size_of::<V>() == 32) && starts_line::<V>(j) {
                                    prefetch(request.wrapping_add(j * size_of::<V>()));
                                }
                            }
                            for i in 0..R {
                                let value = V::splat(a_rows[i].wrapping_offset(a_offset).cast::<V::Lane>().read());
                                for j in 0..C {
                                    $sums[i][j] = value.mul_add(factors[j], $sums[i][j]);
                                }
                            }
                            a_offset = opaque(a_offset.wrapping_add(a.col));
                            b_row = b_row.wrapping_byte_offset(b.row);
                            request = request.wrapping_offset(ahead.per_term);
                        };
                    }
                    if const { C == 1 && !V::PORTABLE } {
                        for _ in 0..depth / 2 {
                            term!(sums);
                            term!(others);
                        }
                    }
                    for _ in 0..if is_narrow { depth % 2 } else { depth } {
                        term!(sums);
                        // They take turns across runs too, so that where those are cut changes no result.
                        if is_narrow {
                            (sums, others) = (others, sums);
                        }
                    }
                }
                for i in 0..if is_narrow { R } else { 0 } {
                    sums[i][0] = sums[i][0].add(others[i][0]);
                }
                job.store(sums, start, panel);
            }
            start += R;
        }
    }
}

/// The gradient of a 3 by 3 kernel is one tile.
pub const LANEWISE_ROWS: usize = 9;

/// As [`tiles`], but each column has its own left side: a term of `a` is a vector, which is multiplied lane by lane.
/// A panel is one vector wide, in `a` too. The places must fill their last tile, and may repeat to do so.
#[inline(always)]
pub unsafe fn lanewise<V: Wide>(job: &Tiles, start: usize, end: usize) {
    const R: usize = LANEWISE_ROWS;
    assert!(job.places.len() == end && end.is_multiple_of(R));
    let &Tiles { depth, panels, a, runs, b, .. } = job;
    // SAFETY: every access is within the extents that `Tiles` states.
    unsafe {
        for start in (start..end).step_by(R) {
            let a_rows = job.a_rows::<R>(start);
            for panel in 0..panels {
                let (mut sums, mut b_row) = ([[V::zero()]; R], b.at::<V::Lane>(0, panel));
                for &run in runs {
                    let mut a_offset = run.wrapping_add(panel.wrapping_mul(size_of::<V>()) as isize);
                    for _ in 0..depth {
                        let factor = V::load(b_row);
                        for i in 0..R {
                            sums[i][0] =
                                V::load(a_rows[i].wrapping_offset(a_offset).cast()).mul_add(factor, sums[i][0]);
                        }
                        (a_offset, b_row) = (opaque(a_offset.wrapping_add(a.col)), b_row.wrapping_byte_offset(b.row));
                    }
                }
                job.store(sums, start, panel);
            }
        }
    }
}
