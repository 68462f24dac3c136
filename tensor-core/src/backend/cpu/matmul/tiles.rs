//! The inner loops that hold a tile of sums in registers. They are `unsafe` on the terms of [`loops`](super::loops).

// Indices into small arrays of registers read better than zipped iterators, and unroll as well.
#![allow(clippy::needless_range_loop)]

use super::loops::{Wide, starts_line};
use super::view::View;
use crate::backend::cpu::memory::{LINE, prefetch};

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
    /// For each row, its index in `a` and its index in `c`. If this is empty, both are the row's own.
    pub places: &'a [[usize; 2]],
    /// Indexed like `c`, which it may be.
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

    #[inline(always)]
    pub fn place(&self, row: usize) -> [usize; 2] {
        self.places.get(row).copied().unwrap_or([row; 2])
    }

    /// Where `R` rows start in `a`, and their indices in `c`. Those past the end repeat the last one.
    #[inline(always)]
    fn rows<const R: usize>(&self, start: usize, end: usize) -> ([*mut u8; R], [usize; R]) {
        let (mut a_rows, mut c_rows) = ([self.a.start; R], [0; R]);
        for i in 0..R {
            let [a_row, c_row] = self.place(start.wrapping_add(i).min(end.wrapping_sub(1)));
            (a_rows[i], c_rows[i]) = (self.a.at(a_row, 0), c_row);
        }
        // If the compiler knew that the rows are evenly spaced, it would derive each from the last, in the loop.
        (std::hint::black_box(a_rows), c_rows)
    }

    #[inline(never)]
    fn prefetch_results(&self, c_rows: &[usize], panel: usize) {
        for view in [self.c].into_iter().chain(self.addend) {
            for &row in c_rows {
                let (mut at, end) = (view.at::<u8>(row, panel * self.cols), view.at(row, (panel + 1) * self.cols));
                at = at.wrapping_sub(at.addr() % LINE);
                while at < end {
                    prefetch(at);
                    at = at.wrapping_add(LINE);
                }
            }
        }
    }

    /// Finishes the first `rows` of a tile. The others are repeats of the last of those.
    #[inline(always)]
    pub unsafe fn store<V: Wide, const R: usize, const C: usize>(
        &self,
        mut sums: [[V; C]; R],
        c_rows: &[usize; R],
        rows: usize,
        panel: usize,
    ) {
        let (column, last) = (panel.wrapping_mul(self.cols), self.cols.wrapping_sub((C - 1) * V::LANES));
        // SAFETY: every access is within the extents that `Tiles` states.
        unsafe {
            if let Some(addend) = self.addend {
                for i in 0..R {
                    let row = load_row::<V, C>(addend.at(c_rows[i], column), last);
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
            for i in 0..R {
                if i < rows {
                    let to = self.c.at::<V::Lane>(c_rows[i], column);
                    for j in 0..C - 1 {
                        sums[i][j].store(to.add(j * V::LANES));
                    }
                    sums[i][C - 1].store_first(to.add((C - 1) * V::LANES), last);
                }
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

/// Computes rows `start..end`, holding `R × C` vectors of sums in registers. `cols` must end in vector `C`.
#[inline(always)]
pub unsafe fn tiles<V: Wide, const R: usize, const C: usize>(job: &Tiles, mut start: usize, end: usize) {
    let &Tiles { depth, panels, a, runs, b, prefetch: ahead, .. } = job;
    // SAFETY: every access is within the extents that `Tiles` states.
    unsafe {
        while start < end {
            let (a_rows, c_rows) = job.rows::<R>(start, end);
            let lead = ahead.start.wrapping_add(ahead.per_row.wrapping_mul(start as isize));
            for panel in 0..panels {
                if ahead.results {
                    job.prefetch_results(&c_rows, panel);
                }
                let (mut sums, mut b_row) = ([[V::zero(); C]; R], b.at::<V::Lane>(0, panel));
                let mut request = b_row.cast::<u8>().wrapping_offset(lead);
                for &run in runs {
                    let mut a_offset = run;
                    for _ in 0..depth {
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
                                sums[i][j] = value.mul_add(factors[j], sums[i][j]);
                            }
                        }
                        a_offset = a_offset.wrapping_add(a.col);
                        (b_row, request) = (b_row.wrapping_byte_offset(b.row), request.wrapping_offset(ahead.per_term));
                    }
                }
                job.store(sums, &c_rows, end - start, panel);
            }
            start += R;
        }
    }
}

/// As [`tiles`], but each column has its own left side: a term of `a` is a vector, which is multiplied lane by lane.
/// A panel is one vector wide, in `a` too.
#[inline(always)]
pub unsafe fn lanewise<V: Wide>(job: &Tiles, start: usize, end: usize) {
    // The gradient of a 3 by 3 kernel is then one tile.
    const R: usize = 9;
    let &Tiles { depth, panels, a, runs, b, .. } = job;
    // SAFETY: every access is within the extents that `Tiles` states.
    unsafe {
        for start in (start..end).step_by(R) {
            let (a_rows, c_rows) = job.rows::<R>(start, end);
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
                        (a_offset, b_row) = (a_offset.wrapping_add(a.col), b_row.wrapping_byte_offset(b.row));
                    }
                }
                job.store(sums, &c_rows, end - start, panel);
            }
        }
    }
}
