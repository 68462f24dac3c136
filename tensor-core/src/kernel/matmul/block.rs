//! One product on one thread: the choice of a path, and the cache blocking around the inner loops.

use super::loops::{Finish, Pack, Stream, Tiles};
use super::table::{Format, Kernels};
use super::view::View;
use std::cell::Cell;
use std::mem::MaybeUninit;

/// Rows that are packed, multiplied and delivered together: a multiple of every tile and vector.
const STRIP: usize = 48;
/// The most rows whose unrounded sums are kept from one block of `k` to the next.
const STAGED_ROWS: usize = 16 * STRIP;
/// What a first-level cache is taken to hold.
const L1_BYTES: usize = 32 << 10;

/// `out = a · b + addends`, with none of `m`, `n` and `k` zero.
///
/// Invariant of every `unsafe` function here: the CPU can run `kernels`; `a` is valid for reading
/// `m × k` stored elements, `b` for `k × n` and the addends for `m × n`; `out` is valid for writing
/// `m × n`, which nothing else touches, and its rows or its columns are runs in memory.
#[derive(Clone, Copy)]
pub struct Task {
    pub kernels: &'static Kernels,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: View,
    pub b: View,
    pub out: View,
    /// The type of `out` and the addends.
    pub format: &'static Format,
    pub addends: [Option<View>; 2],
}

/// How a product is computed.
#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    /// Tiles of sums in registers, over blocks of `b` that stay in cache.
    Tiles,
    /// Few rows by a `b` whose columns are runs.
    Dots,
    /// Few rows by a `b` whose rows are runs.
    Axpys,
}

impl Task {
    /// The same product as `outᵀ = bᵀ · aᵀ`.
    pub fn transposed(&self) -> Task {
        let (a, b, out) = (self.b.transposed(), self.a.transposed(), self.out.transposed());
        Task { m: self.n, n: self.m, a, b, out, addends: self.addends.map(|view| view.map(View::transposed)), ..*self }
    }

    /// The path that suits the product, and whether it is to be taken by the transposed product.
    pub fn choose(&self) -> (Path, bool) {
        let &Task { m, n, k, a, b, kernels, .. } = self;
        let (size, lanes) = (kernels.stored.size as isize, kernels.lanes);
        let streamed = |rows: usize, cols: usize, b: View| {
            if b.row == size && (b.col != size || cols == 1) && k >= lanes * rows && rows <= 8 {
                Some(Path::Dots)
            } else if b.col == size && cols >= lanes && (rows <= 2 || rows <= 8 && k * cols > 4 * L1_BYTES) {
                Some(Path::Axpys)
            } else {
                None
            }
        };
        if let Some(path) = streamed(m, n, b).filter(|_| m <= n) {
            return (path, false);
        }
        if let Some(path) = streamed(n, m, a.transposed()).filter(|_| n < m && 2 * n <= lanes.max(4)) {
            return (path, true);
        }
        // A transposed `b` must be shuffled into panels. With few rows it is less work to shuffle `a`
        // and the result, though lanes then go to waste unless `m` fills its vectors.
        let shuffled = |view: View, count: usize| if view.col == size { 0 } else { 16 * count };
        let direct = m * n.next_multiple_of(lanes) * k + shuffled(b, k * n);
        let swapped = n * m.next_multiple_of(lanes) * k + shuffled(a.transposed(), k * m) + 32 * m * n;
        (Path::Tiles, swapped < direct)
    }

    pub unsafe fn run(&self, path: Path, scratch: &mut Scratch) {
        // SAFETY: the invariant of `Task`.
        unsafe { if path == Path::Tiles { self.tile(scratch) } else { self.stream(path, scratch) } }
    }

    unsafe fn stream(&self, path: Path, scratch: &mut Scratch) {
        let &Task { m, n, k, kernels, .. } = self;
        let (lanes, size) = (kernels.lanes, kernels.wide.size);
        // What is read again and again, `a` for dot products and the sums otherwise, stays in the first cache.
        let resident = L1_BYTES / 2 / size / m.next_power_of_two();
        let (most_depth, most_cols) = if path == Path::Dots { (resident.max(1024), 256) } else { (1024, resident) };
        let (depth, cols) = (even_step(k, most_depth, lanes), even_step(n, most_cols, lanes));
        // An odd number of vectors keeps the rows from competing for the same cache sets.
        let (a, c) = (scratch.a.rows(m, depth | lanes, size), scratch.c.rows(m, cols | lanes, size));
        // SAFETY: the invariant of `Task`; the blocks lie within it, and fit the buffers just reserved.
        unsafe {
            for (j, cols) in steps(n, cols) {
                c.start.write_bytes(0, m * c.row as usize);
                for (p, part) in steps(k, depth) {
                    if j == 0 || part < k {
                        (kernels.stored.pack)(&Pack {
                            rows: m,
                            cols: part,
                            width: depth,
                            from: self.a.from(0, p),
                            to: a,
                        });
                    }
                    let job = Stream { rows: m, cols, depth: part, a, b: self.b.from(p, j), c };
                    if path == Path::Axpys { (kernels.axpys)(&job) } else { dots(kernels, &job) }
                }
                self.deliver(c, (0, m), (j, cols), &mut scratch.turned);
            }
        }
    }

    unsafe fn tile(&self, scratch: &mut Scratch) {
        let &Task { m, n, k, kernels, .. } = self;
        let (lanes, size) = (kernels.lanes, kernels.wide.size);
        let (width, native) = (lanes * kernels.tile_vectors, kernels.stored.size == size);
        let (depth, block_cols) = block_shape(n, k, width, size);

        // Sums go straight to `out` unless they must be rounded, turned or added to in some other way.
        let adjacent = |view: View| view.col == size as isize;
        let first_addend = self.addends[0].or(self.addends[1]);
        let staged = self.format.size != size
            || !adjacent(self.out)
            || self.addends.iter().all(Option::is_some)
            || !first_addend.is_none_or(adjacent);
        let block_rows = if staged && depth < k { even_step(m, STAGED_ROWS, STRIP) } else { m };
        let stage_rows = if !staged {
            0
        } else if depth < k {
            block_rows
        } else {
            STRIP
        };
        let stage = scratch.c.rows(stage_rows, block_cols | lanes, size);

        // Packing pays when what is packed is used often, and would not stay in cache as it lies.
        let compact = |step: isize| step.unsigned_abs().saturating_mul(depth.min(k)) <= L1_BYTES;
        let a_in_place = native && (adjacent(self.a) || compact(self.a.col));
        let b_in_place = native && adjacent(self.b) && (m <= 2 * kernels.tile_rows || m <= 64 && compact(self.b.row));
        let strip = scratch.a.rows(if a_in_place { 0 } else { STRIP }, depth | lanes, size);
        let packed = View { col: (depth * width * size) as isize, ..scratch.b.rows(0, width, size) };
        let packed = View { start: scratch.b.reserve(depth * block_cols * size), ..packed };

        for (j, cols) in steps(n, block_cols) {
            let (panels, rest) = (cols / width, cols % width);
            for (block_start, block_rows) in steps(m, block_rows) {
                for (p, part) in steps(k, depth) {
                    let b = self.b.from(p, j);
                    let (mut whole, mut last) = (packed, packed.from(0, panels));
                    let mut pack = Pack { rows: part, cols, width, from: b, to: packed };
                    if b_in_place {
                        whole = View { col: (width * size) as isize, ..b };
                        // Tiles read whole vectors, so a ragged last panel is packed all the same.
                        (last, pack.cols) =
                            if rest & (lanes - 1) == 0 { (whole.from(0, panels), 0) } else { (packed, rest) };
                        pack.from = b.from(0, cols - rest);
                    }
                    // SAFETY: the invariant of `Task`; the blocks lie within it, and fit the buffers just reserved.
                    unsafe {
                        if pack.cols > 0 {
                            (kernels.stored.pack)(&pack);
                        }
                        for (within, rows) in steps(block_rows, STRIP) {
                            let i = block_start + within;
                            let mut a = self.a.from(i, p);
                            if !a_in_place {
                                (kernels.stored.pack)(&Pack { rows, cols: part, width: depth, from: a, to: strip });
                                a = strip;
                            }
                            let c = if staged {
                                stage.from(if depth < k { within } else { 0 }, 0)
                            } else {
                                self.out.from(i, j)
                            };
                            let addend = if p > 0 {
                                Some(c)
                            } else {
                                first_addend.filter(|_| !staged).map(|view| view.from(i, j))
                            };
                            let job = Tiles { rows, cols: width, depth: part, panels, a, b: whole, c, addend };
                            tile_strip(kernels, &job, last, rest);
                            if staged && p + part == k {
                                self.deliver(c, (i, rows), (j, cols), &mut scratch.turned);
                            }
                        }
                    }
                }
            }
        }
    }

    /// Adds the addends to wide `sums` and rounds them into the block of `out` with these starts and lengths.
    pub unsafe fn deliver(
        &self,
        sums: View,
        (i, rows): (usize, usize),
        (j, cols): (usize, usize),
        turned: &mut Buffer,
    ) {
        let Kernels { wide, lanes, .. } = self.kernels;
        let addends = self.addends.map(|view| view.map(|view| view.from(i, j)));
        let mut job = Finish { rows, cols, sums, addends, to: self.out.from(i, j) };
        // SAFETY: the invariant of `Task`; the caller's block lies within it.
        unsafe {
            if self.out.col != self.format.size as isize {
                let width = round_up(rows, *lanes);
                let sums = turned.rows(cols, width, wide.size);
                (wide.pack)(&Pack { rows: cols, cols: rows, width, from: job.sums.transposed(), to: sums });
                let addends = addends.map(|view| view.map(View::transposed));
                job = Finish { rows: cols, cols: rows, sums, addends, to: job.to.transposed() };
            }
            (self.format.finish)(&job);
        }
    }
}

/// Cuts a job of any number of rows into tiles, and follows its panels with one of `rest` columns at `last`.
#[inline(always)]
unsafe fn tile_strip(kernels: &Kernels, strip: &Tiles, last: View, rest: usize) {
    let (most, done) = (kernels.tile_rows, strip.panels * strip.cols);
    let mut i = 0;
    while i < strip.rows {
        let left = strip.rows - i;
        // Two middling tiles are faster than a full one and a sliver.
        let rows = if most > 4 && left > most && left <= most + 2 { most - 2 } else { left.min(most) };
        let tiles = &kernels.tiles[(rows - 1) / 2];
        let (a, c, addend) = (strip.a.from(i, 0), strip.c.from(i, 0), strip.addend.map(|view| view.from(i, 0)));
        // SAFETY: the caller's; these are rows of its job.
        unsafe {
            if strip.panels > 0 {
                tiles[kernels.tile_vectors - 1](&Tiles { rows, a, c, addend, ..*strip });
            }
            if rest > 0 {
                let (c, addend) = (c.from(0, done), addend.map(|view| view.from(0, done)));
                let job = Tiles { rows, cols: rest, depth: strip.depth, panels: 1, a, b: last, c, addend };
                tiles[(rest - 1) >> kernels.lanes.trailing_zeros()](&job);
            }
        }
        i += rows;
    }
}

/// Covers the rows with loops for four, two and one. All take a few columns in turn, while those are in cache.
unsafe fn dots(kernels: &Kernels, job: &Stream) {
    let step = if matches!(job.rows, 1 | 2 | 4) { job.cols } else { 4 };
    for (j, cols) in steps(job.cols, step) {
        let mut i = 0;
        while i < job.rows {
            let power = (job.rows - i).ilog2().min(2) as usize;
            let (a, b, c) = (job.a.from(i, 0), job.b.from(0, j), job.c.from(i, j));
            // SAFETY: the caller's; this is a part of its job.
            unsafe { kernels.dots[power](&Stream { rows: 1 << power, cols, depth: job.depth, a, b, c }) };
            i += 1 << power;
        }
    }
}

/// The rows and columns of a packed block of `b`: whole vectors, whole panels, and half of the second cache.
fn block_shape(n: usize, k: usize, width: usize, size: usize) -> (usize, usize) {
    if n * k * size <= L1_BYTES && k <= 1024 {
        return (round_up(k, 16), round_up(n, width));
    }
    let elements = block_bytes() / size;
    let depth = even_step(k, (elements / round_up(n, width)).clamp(elements.isqrt().next_power_of_two(), 1024), 16);
    (depth, even_step(n, (elements / depth).clamp(width, 1024), width))
}

fn block_bytes() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        static BYTES: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        *BYTES.get_or_init(|| (super::x86::l2_bytes() / 2).clamp(128 << 10, 1 << 20))
    }
    #[cfg(not(target_arch = "x86_64"))]
    (256 << 10)
}

/// The multiple of `unit` that cuts `len` into the fewest equal steps of about `most` at most.
#[inline]
fn even_step(len: usize, most: usize, unit: usize) -> usize {
    if len <= most { len } else { len.div_ceil(len.div_ceil(most)) }.next_multiple_of(unit)
}

/// Rounds up to a multiple of a power of two, with no division.
#[inline(always)]
fn round_up(len: usize, unit: usize) -> usize {
    (len + unit - 1) & !(unit - 1)
}

/// The start and length of each step through `0..len`.
#[inline(always)]
fn steps(len: usize, step: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next;
        next += step;
        (start < len).then(|| (start, step.min(len - start)))
    })
}

#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "reached through pointers")] MaybeUninit<[u8; 64]>);

/// Uninitialised memory that starts on a cache line.
#[derive(Default)]
pub struct Buffer(Vec<CacheLine>);

impl Buffer {
    /// Room for `bytes`. What the buffer held is lost.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> *mut u8 {
        let lines = bytes.div_ceil(size_of::<CacheLine>());
        if self.0.capacity() < lines {
            self.0 = Vec::with_capacity(lines.next_power_of_two());
        }
        self.0.as_mut_ptr().cast()
    }

    /// Room for `rows` rows of `len` elements of `size` bytes.
    #[inline]
    pub fn rows(&mut self, rows: usize, len: usize, size: usize) -> View {
        View::rows(self.reserve(rows * len * size), len, size)
    }
}

/// A thread's working memory. The block sizes bound it to a few megabytes, whatever the operands.
#[derive(Default)]
pub struct Scratch {
    a: Buffer,
    b: Buffer,
    c: Buffer,
    pub turned: Buffer,
}

impl Scratch {
    /// Lends this thread's memory to `work`. A thread that is shutting down gets fresh memory.
    pub fn with(work: impl FnOnce(&mut Scratch)) {
        thread_local!(static KEPT: Cell<Option<Box<Scratch>>> = const { Cell::new(None) });
        let mut scratch = KEPT.try_with(Cell::take).ok().flatten().unwrap_or_default();
        work(&mut scratch);
        let _ = KEPT.try_with(|kept| kept.set(Some(scratch)));
    }
}
