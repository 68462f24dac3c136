//! Running totals along the rows of a tile.
//!
//! Each row is added up in order and in double precision, as the tensor methods do it, so a result does not depend on
//! where a row is cut. Each step waits for the one before, so several rows go side by side: with vectors, one in each lane.

use super::tile_loops::Place;
use crate::dtype::arithmetic::Arithmetic;
use crate::dtype::convert::convert;
use crate::dtype::level::Level;
use crate::dtype::{DType, Element};
use crate::formula::{Running, Scan};
use num_complex::Complex;
use std::ops::Range;

/// The rows that fill the widest vector.
pub const ROWS: usize = 8;

#[derive(Clone, Copy)]
pub struct Tile {
    pub scan: Scan,
    pub terms: Place,
    /// Any tile, unless it is a recurrence.
    pub factors: Place,
    pub to: Place,
    /// One for each row, from the tile before to the next.
    pub totals: *mut u8,
    /// Whether there is no tile before, so that the totals hold nothing yet.
    pub is_first: bool,
    pub rows: usize,
    pub columns: usize,
}

/// # Safety
/// The CPU has the level, and the tiles and totals are of the dtypes that it is for. `to` overlaps no other.
pub type ScanLoop = unsafe fn(&Tile);

/// The loop, and the dtype of its totals.
pub fn scan_loop(level: Level, dtype: DType) -> (ScanLoop, DType) {
    match (dtype, level) {
        #[cfg(target_arch = "x86_64")]
        (DType::Float32, Level::Avx512) => (vectors::avx512::<f32>, DType::Float64),
        #[cfg(target_arch = "x86_64")]
        (DType::Float32, Level::Avx2) => (vectors::avx2::<f32>, DType::Float64),
        #[cfg(target_arch = "x86_64")]
        (DType::Float64, Level::Avx2 | Level::Avx512) => (vectors::avx2::<f64>, DType::Float64),
        (DType::Float32, _) => (scalar::<f32, f64>, DType::Float64),
        (DType::Float64, _) => (scalar::<f64, f64>, DType::Float64),
        (DType::Complex64, _) => (scalar::<Complex<f32>, Complex<f64>>, DType::Complex128),
        (DType::Complex128, _) => (scalar::<Complex<f64>, Complex<f64>>, DType::Complex128),
        // Sums and products wrap, so the sign does not matter.
        _ => (scalar::<i64, i64>, DType::Int64),
    }
}

unsafe fn scalar<T: Element, Total: Element + Arithmetic>(tile: &Tile) {
    // SAFETY: the caller's.
    unsafe { in_order::<T, Total>(tile, 0..tile.rows, 0) }
}

/// Scans some rows, each from its step `done` on.
#[inline(never)]
unsafe fn in_order<T: Element, Total: Element + Arithmetic>(tile: &Tile, rows: Range<usize>, mut done: usize) {
    let &Tile { scan: Scan { running, reverse, exclusive }, terms, factors, to, columns, .. } = tile;
    // The processor overlaps short runs of different rows by itself.
    let run = if rows.len() > 1 { 16 } else { columns };
    let (origin, direction) = if reverse { (columns - 1, usize::MAX) } else { (0, 1) };
    while done < columns {
        let end = columns.min(done + run);
        for row in rows.clone() {
            // SAFETY: the contract of a `ScanLoop`, and each column is in the tile.
            unsafe {
                let (kept, mut step) = (tile.totals.cast::<Total>().add(row), done);
                let column = |step: usize| origin.wrapping_add(step.wrapping_mul(direction));
                let read = |from: Place, step| convert::<T, Total>(from.at::<T>(row).add(column(step)).read());
                let write = |step, before: Total, after: Total| {
                    to.at::<T>(row).add(column(step)).write(convert(if exclusive { before } else { after }));
                    after
                };
                let mut total = kept.read();
                if tile.is_first && step == 0 {
                    let neutral: Total = convert(u8::from(running == Running::Product));
                    // A sum starts from 0, which turns a first -0 into 0.
                    let first = if running == Running::Sum { neutral.plus(read(terms, 0)) } else { read(terms, 0) };
                    (total, step) = (write(0, neutral, first), 1);
                }
                while step < end {
                    let after = match running {
                        Running::Sum => total.plus(read(terms, step)),
                        Running::Product => total.times(read(terms, step)),
                        Running::Recurrence => total.times(read(factors, step)).plus(read(terms, step)),
                    };
                    (total, step) = (write(step, total, after), step.wrapping_add(1));
                }
                kept.write(total);
            }
        }
        done = end;
    }
}

#[cfg(target_arch = "x86_64")]
mod vectors {
    use super::{Place, Running, Scan, Tile, in_order};
    use crate::backend::cpu::memory::{load, store};
    use crate::backend::cpu::simd::{MAX_LANES, Vector};
    use crate::dtype::Element;
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx2")]
    pub unsafe fn avx2<T: Element>(tile: &Tile) {
        let is_single = size_of::<T>() == 4;
        // SAFETY: the caller's.
        unsafe {
            squares::<T, __m256d>(
                tile,
                |from| if is_single { _mm256_cvtps_pd(load(from)) } else { load(from) },
                |to, totals| if is_single { store(to, _mm256_cvtpd_ps(totals)) } else { store(to, totals) },
            )
        }
    }

    #[target_feature(enable = "avx2,avx512f")]
    pub unsafe fn avx512<T: Element>(tile: &Tile) {
        const { assert!(size_of::<T>() == 4) };
        // SAFETY: the caller's.
        unsafe {
            squares::<T, __m512d>(tile, |from| _mm512_cvtps_pd(load(from)), |to, all| store(to, _mm512_cvtpd_ps(all)))
        }
    }

    /// Transposes a square at a time, so that each vector is one column.
    #[inline(always)]
    unsafe fn squares<T: Element, V: Vector<Lane = f64>>(
        tile: &Tile,
        widen: impl Fn(*mut T) -> V,
        narrow: impl Fn(*mut T, V),
    ) {
        let &Tile { scan: Scan { running, reverse, exclusive }, terms, factors, to, rows, columns, .. } = tile;
        let (side, whole_columns) = (V::LANES, columns - columns % V::LANES);
        let whole_rows = if columns < side { 0 } else { rows - rows % side };
        // SAFETY: the contract of a `ScanLoop`, and each square is in the tile.
        unsafe {
            for row in (0..whole_rows).step_by(side) {
                let kept = tile.totals.cast::<f64>().add(row);
                let neutral = V::splat(f64::from(running == Running::Product));
                let mut total = if tile.is_first { neutral } else { load(kept) };
                for step in (0..whole_columns).step_by(side) {
                    let column = if reverse { columns - side - step } else { step };
                    let at = |place: Place, i: usize| place.at::<T>(row.wrapping_add(i)).wrapping_add(column);
                    macro_rules! read {
                        ($from:ident) => {{
                            let mut square = [V::zero(); MAX_LANES];
                            for (i, vector) in square[..side].iter_mut().enumerate() {
                                *vector = widen(at($from, i));
                            }
                            V::transpose(&mut square);
                            square
                        }};
                    }
                    let mut square = read!(terms);
                    macro_rules! advance {
                        (|$i:ident| $after:expr) => {
                            if reverse {
                                for $i in (0..side).rev() {
                                    advance!($i, $after)
                                }
                            } else {
                                for $i in 0..side {
                                    advance!($i, $after)
                                }
                            }
                        };
                        ($i:ident, $after:expr) => {{
                            let after = $after;
                            (square[$i], total) = (if exclusive { total } else { after }, after);
                        }};
                    }
                    match running {
                        Running::Sum => advance!(|i| total.add(square[i])),
                        Running::Product => advance!(|i| total.mul(square[i])),
                        Running::Recurrence => {
                            let mut factors = read!(factors);
                            // The first factor must not matter. 0 times -0 is -0, which changes no term.
                            match (tile.is_first && step == 0, reverse) {
                                (true, true) => factors[side - 1] = V::splat(-0.0),
                                (true, false) => factors[0] = V::splat(-0.0),
                                _ => {}
                            }
                            advance!(|i| total.mul(factors[i]).add(square[i]))
                        }
                    }
                    V::transpose(&mut square);
                    for (i, &vector) in square[..side].iter().enumerate() {
                        narrow(at(to, i), vector);
                    }
                }
                store(kept, total);
            }
            in_order::<T, f64>(tile, 0..whole_rows, whole_columns);
            in_order::<T, f64>(tile, whole_rows..rows, 0);
        }
    }
}
