//! Copies between any two layouts. The loops depend on an element's size alone.

use super::memory::{load, store};
use super::threads::Shared;
use super::vectorize::{Vectorized, vectorize};
use super::{matmul, threads};
use crate::backend::{Array, with_room};
use crate::dtype::Kind;
use crate::dtype::level::Isa;
use crate::error::Result;
use crate::layout::{Dims, Layout, Plan};
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Bytes in a tile, and the least that is worth another thread.
const TILE_BYTES: usize = 16 << 10;
pub const GRAIN_BYTES: usize = 64 << 10;
/// From this many bytes on, a run shares few of its cache lines with the runs beside it.
const LONG_RUN: usize = 4 << 10;

/// A tile's first element, and the steps to the next row and column, in elements.
#[derive(Clone, Copy)]
pub struct Grid {
    pub start: *mut u8,
    pub row: usize,
    pub column: usize,
}

/// `(from, to, rows, columns)`.
type CopyTile = unsafe fn(Grid, Grid, usize, usize);

/// [`copy_tile`] for elements of `size` bytes.
#[inline(always)]
pub fn tile_copier(size: usize) -> CopyTile {
    static BY_SIZE: [CopyTile; 5] = [copy_tile::<1>, copy_tile::<2>, copy_tile::<4>, copy_tile::<8>, copy_tile::<16>];
    BY_SIZE[size.trailing_zeros() as usize]
}

/// # Safety
/// Both grids hold `rows` by `columns` elements of `N` bytes, and `to` overlaps neither itself nor `from`.
pub unsafe fn copy_tile<const N: usize>(from: Grid, to: Grid, rows: usize, columns: usize) {
    let at = |grid: Grid, row: usize, column: usize| {
        let steps = row.wrapping_mul(grid.row).wrapping_add(column.wrapping_mul(grid.column));
        grid.start.cast::<[u8; N]>().wrapping_add(steps)
    };
    // SAFETY: every position is inside the tile, which the caller vouches for.
    unsafe {
        let copy = |row, column| at(to, row, column).write(at(from, row, column).read());
        if to.row == 1 && to.column > 1 && rows > 1 {
            let turned = |grid: Grid| Grid { row: grid.column, column: grid.row, ..grid };
            copy_tile::<N>(turned(from), turned(to), columns, rows);
        } else if to.column == 1 && from.column == 1 && columns * N >= 32 {
            let in_bytes = |grid: Grid| Grid { row: grid.row.wrapping_mul(N), ..grid };
            vectorize(Runs { from: in_bytes(from), to: in_bytes(to), rows, bytes: columns * N });
        } else if to.column == 1 && from.column == 0 && columns * N >= 32 {
            vectorize(Fill::<N> { from, to, rows, columns });
        } else if to.column == 1 && from.column == usize::MAX && columns >= 8 {
            for row in 0..rows {
                let from = std::slice::from_raw_parts(at(from, row, columns - 1), columns);
                let to = at(to, row, 0);
                from.iter().rev().enumerate().for_each(|(column, &value)| to.add(column).write(value));
            }
        } else if (from.row == 1 && rows >= 4) || columns < 4 {
            let transposes = matches!(N, 4 | 8) && from.row == 1 && to.column == 1 && rows >= 4;
            let done = if transposes { matmul::transpose(N, from, to, rows, columns) } else { 0 };
            (done..columns).for_each(|column| (0..rows).for_each(|row| copy(row, column)));
        } else {
            for row in 0..rows {
                for first in (0..columns & !3).step_by(4) {
                    let four = [0, 1, 2, 3].map(|i| at(from, row, first.wrapping_add(i)).read());
                    (0..4).for_each(|i| at(to, row, first.wrapping_add(i)).write(four[i]));
                }
                (columns & !3..columns).for_each(|column| copy(row, column));
            }
        }
    }
}

/// Copies rows of 32 bytes or more. A call of `memcpy` would take longer than a short row does. Only `copy_tile` makes
/// one, under its own contract.
struct Runs {
    from: Grid,
    to: Grid,
    rows: usize,
    bytes: usize,
}

impl Vectorized for Runs {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        let Runs { mut from, mut to, rows, bytes } = self;
        for _ in 0..rows {
            // SAFETY: the contract of `copy_tile`.
            overlapping(bytes, |at| unsafe { store(to.start.add(at), load::<[u64; 4]>(from.start.add(at))) });
            (from.start, to.start) = (from.start.wrapping_add(from.row), to.start.wrapping_add(to.row));
        }
    }
}

/// Visits 32 bytes at a time, of that many or more. The last visit overlaps the one before it.
#[inline(always)]
fn overlapping(bytes: usize, visit: impl Fn(usize)) {
    let (mut at, last) = (0usize, bytes.wrapping_sub(32));
    while at.wrapping_add(96) < last {
        visit(at);
        visit(at.wrapping_add(32));
        visit(at.wrapping_add(64));
        visit(at.wrapping_add(96));
        at = at.wrapping_add(128);
        // Keeps the compiler from making a call of the loop.
        black_box(());
    }
    while at < last {
        visit(at);
        at = at.wrapping_add(32);
        black_box(());
    }
    visit(last);
}

/// Repeats the first element of each row, of 32 bytes or more. Only `copy_tile` makes one, under its own contract.
struct Fill<const N: usize> {
    from: Grid,
    to: Grid,
    rows: usize,
    columns: usize,
}

impl<const N: usize> Vectorized for Fill<N> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        let Fill { from, to, rows, columns } = self;
        for row in 0..rows {
            // SAFETY: the contract of `copy_tile`.
            unsafe {
                let value = from.start.cast::<[u8; N]>().wrapping_add(row.wrapping_mul(from.row)).read();
                let (start, run) = (to.start.cast::<[u8; N]>().add(row.wrapping_mul(to.row)), [value; 32]);
                let run = load::<[u64; 4]>(run.as_ptr());
                overlapping(columns * N, |at| store(start.byte_add(at), run));
            }
        }
    }
}

/// Copies the elements at `from` to those at `to`. Each pointer is its layout's first element.
///
/// # Safety
/// Both layouts lie within their buffers, `from` broadcasts to the shape of `to`, and `to` overlaps
/// neither itself nor `from`.
pub unsafe fn copy(kind: &Kind, from: (*const u8, &Layout), to: (*mut u8, &Layout)) {
    if to.1.numel() == 0 {
        return;
    }
    let size = kind.size;
    if to.1.is_contiguous()
        && from.1.is_contiguous()
        && from.1.numel() == to.1.numel()
        && to.1.numel() * size < 2 * GRAIN_BYTES
    {
        // SAFETY: the caller's.
        return unsafe { to.0.copy_from_nonoverlapping(from.0, to.1.numel() * size) };
    }
    // SAFETY: the caller's.
    unsafe { Transfer::new(size, from, to).run_all() }
}

/// Several copies into one array. They advance together, so that where their targets share cache lines, each line is
/// fetched once.
///
/// # Safety
/// As for [`copy`], for each part. `to` is the buffer of all their regions, which are not empty and don't overlap.
pub unsafe fn copy_together(kind: &Kind, parts: &[(Layout, &Array)], to: *mut u8) -> Result<()> {
    let mut transfers = with_room(parts.len())?;
    transfers.extend(parts.iter().map(|(region, part)| {
        let to = (to.wrapping_add(region.offset() * kind.size), region);
        Transfer::new(kind.size, (part.as_ptr(), part.layout()), to)
    }));
    if transfers.iter().all(|each| each.plan.column_stride(1) == 1 && each.plan.columns() * kind.size >= LONG_RUN) {
        // SAFETY: the caller's.
        transfers.iter().for_each(|transfer| unsafe { transfer.run_all() });
        return Ok(());
    }
    let turns = transfers.iter().map(|transfer| transfer.tiles).max().unwrap_or(0);
    let bytes: usize = parts.iter().map(|(region, _)| region.numel() * kind.size).sum();
    threads::for_ranges(turns, GRAIN_BYTES.div_ceil(bytes / turns.max(1) + 1), &|range| {
        for turn in range {
            for transfer in &transfers {
                let cut = |turn: usize| (transfer.tiles as u128 * turn as u128 / turns as u128) as usize;
                // SAFETY: the caller's, and the turns' tiles are disjoint.
                unsafe { transfer.run(cut(turn)..cut(turn + 1)) }
            }
        }
    });
    Ok(())
}

/// A copy, cut into tiles.
struct Transfer {
    size: usize,
    plan: Plan,
    bases: [Shared<u8>; 2],
    tiles: usize,
    grain: usize,
}

impl Transfer {
    fn new(size: usize, from: (*const u8, &Layout), to: (*mut u8, &Layout)) -> Transfer {
        let mut plan = Plan::new(&[Some(from.1), Some(to.1)], to.1);
        let (tiles, largest) = plan.cut(TILE_BYTES / size);
        let (bases, grain) = ([Shared(from.0.cast_mut()), Shared(to.0)], GRAIN_BYTES.div_ceil(largest * size));
        Transfer { size, plan, bases, tiles, grain }
    }

    /// # Safety
    /// It was made of what [`copy`] takes.
    unsafe fn run_all(&self) {
        // SAFETY: the caller's, and the ranges are disjoint.
        threads::for_ranges(self.tiles, self.grain, &|tiles| unsafe { self.run(tiles) });
    }

    /// # Safety
    /// Likewise, and no other thread has these tiles.
    unsafe fn run(&self, tiles: Range<usize>) {
        let Transfer { size, ref plan, ref bases, .. } = *self;
        plan.walk(tiles, &mut |tile| {
            let grid = |k: usize| Grid {
                start: bases[k].get().wrapping_add(tile.starts[k].wrapping_mul(size)),
                row: plan.row_stride(k),
                column: plan.column_stride(k),
            };
            // SAFETY: the plan's tiles cover each element of the caller's layouts once.
            unsafe { tile_copier(size)(grid(0), grid(1), tile.rows, tile.columns) }
        });
    }
}

/// A copy of an array that is not empty, with `axes` reversed.
pub fn flipped(array: &Array, axes: &[usize]) -> Result<Array> {
    let (mut strides, mut first) = (Dims::from_slice(array.layout().strides()), 0);
    for &axis in axes {
        first += (array.shape()[axis] - 1) * strides[axis];
        strides[axis] = strides[axis].wrapping_neg();
    }
    // No array may have this layout, but the copy's arithmetic wraps, and takes its strides for negative.
    let backwards = Layout::strided(array.shape().into(), strides, 0)?;
    // SAFETY: from `first`, those strides reach each element of the array, and the copy writes all of the new one.
    unsafe {
        let result = Array::uninit(array.kind(), array.shape())?;
        let from = array.as_ptr().add(first * array.kind().size);
        copy(array.kind(), (from, &backwards), (result.as_mut_ptr(), result.layout()));
        Ok(result)
    }
}

/// Pads each axis of a contiguous array that is not empty with its mirror image, or else with its edge. A mirror's pads are
/// shorter than their axis.
pub fn padded_from_edges(array: &Array, pads: &[[usize; 2]], shape: &[usize], reflect: bool) -> Result<Array> {
    // A row is the last axis that has pads, and what lies inside that is one cell.
    let last = pads.iter().rposition(|&pad| pad != [0; 2]).unwrap_or(0);
    let (sizes, from) = (array.shape(), array.bytes().expect("it is contiguous"));
    let (cell, [before, after]) = (sizes[last + 1..].iter().product::<usize>() * array.kind().size, pads[last]);
    let source = |axis: usize, place: usize| {
        let (place, end) = (place as isize - pads[axis][0] as isize, sizes[axis] as isize - 1);
        (if reflect { end - (end - place.abs()).abs() } else { place.clamp(0, end) }) as usize
    };
    // SAFETY: the rows cover the array, and each is written whole.
    let result = unsafe { Array::uninit(array.kind(), shape) }?;
    let (len, padded) = (sizes[last] * cell, shape[last] * cell);
    // SAFETY: the array is new.
    let all = unsafe { std::slice::from_raw_parts_mut(result.as_mut_ptr().cast(), result.numel() * array.kind().size) };
    threads::for_parts::<MaybeUninit<u8>>(all, padded, GRAIN_BYTES, &|first, rows| {
        let (height, mut plane) = (last.checked_sub(1).map_or(1, |axis| shape[axis]), 0);
        let mut y = first % height;
        for (row, to) in (first..).zip(rows.chunks_exact_mut(padded)) {
            if y == 0 || row == first {
                let (mut rest, mut step) = (row / height, 1);
                plane = 0;
                for axis in (0..last.saturating_sub(1)).rev() {
                    step *= sizes[axis + 1];
                    (plane, rest) = (plane + source(axis, rest % shape[axis]) * step, rest / shape[axis]);
                }
            }
            let from = &from[(plane + last.checked_sub(1).map_or(0, |axis| source(axis, y))) * len..][..len];
            to[before * cell..][..len].write_copy_of_slice(from);
            for x in (0..before).chain(shape[last] - after..shape[last]) {
                let (to, from) = (&mut to[x * cell..], &from[source(last, x) * cell..]);
                // A length that the compiler knows spares a call.
                match cell {
                    2 => to[..2].write_copy_of_slice(&from[..2]),
                    4 => to[..4].write_copy_of_slice(&from[..4]),
                    _ => to[..cell].write_copy_of_slice(&from[..cell]),
                };
            }
            y = if y + 1 == height { 0 } else { y + 1 };
        }
    });
    Ok(result)
}
