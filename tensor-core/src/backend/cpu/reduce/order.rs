//! Positions: of the extreme of each row, and of all its elements in sorted order.

use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::dtype::convert::convert;
use crate::dtype::{Element, Table, kind, table};
use crate::error::Result;
use crate::sort::sort_least;

/// The fewest elements that are worth another thread: to search, and to sort.
const SEARCH_GRAIN: usize = 32768;
const SORT_GRAIN: usize = 1024;

/// Takes a contiguous array of a compute dtype, its extremes over a run of axes, and the number of
/// elements that follow those axes. Gives the first position of each extreme.
type Positions = fn(&Array, &Array, usize) -> Result<Array>;

pub static POSITIONS: Table<Positions> = table!(Ordered, |T| positions::<<T as Element>::Compute>);

#[allow(clippy::eq_op)]
fn positions<T: Element>(array: &Array, extremes: &Array, inner: usize) -> Result<Array> {
    const CHUNK: usize = 32;
    let mut result = Array::zeros(kind::<i64>(), extremes.shape())?;
    let (values, extremes) = (array.data::<T>(), extremes.data::<T>());
    let len = values.len() / extremes.len();
    // Where there is a NaN, it is the extreme.
    let is = |value: T, extreme: T| (value == extreme) | (value != value);
    let to = result.data_mut::<i64>().expect("the array is new");
    threads::for_parts(to, inner, SEARCH_GRAIN.div_ceil(len), &|first, part| {
        let planes = values[first * len * inner..].chunks(len * inner).zip(extremes[first * inner..].chunks(inner));
        for (to, (plane, extremes)) in part.chunks_mut(inner).zip(planes) {
            if let [extreme] = *extremes {
                // A test of a whole chunk has no early exit, and so vectorises.
                let misses =
                    |chunk: &&[T; CHUNK]| !chunk.iter().fold(false, |found, &value| found | is(value, extreme));
                let start = plane.as_chunks().0.iter().take_while(misses).count() * CHUNK;
                to[0] = (start + plane[start..].iter().take_while(|&&value| !is(value, extreme)).count()) as i64;
                continue;
            }
            for (position, row) in plane.chunks(inner).enumerate().rev() {
                for ((to, &value), &extreme) in to.iter_mut().zip(row).zip(extremes) {
                    *to = if is(value, extreme) { position as i64 } else { *to };
                }
            }
        }
    });
    Ok(result)
}

/// Turns elements, from a given one on, into integers in the same order. So one sort serves all dtypes.
pub(super) static KEYS: Table<fn(&Array, usize, &mut [u64])> = table!(Ordered, |T| keys::<T>);

/// The keys of a dtype of 32 bits or fewer fill only the high half.
fn keys<T: Element>(array: &Array, start: usize, to: &mut [u64]) {
    const SIGN: u64 = 1 << 63;
    let is_narrow = size_of::<T>() <= 4;
    for (to, &value) in to.iter_mut().zip(&array.data::<T>()[start..]) {
        let key = if T::DTYPE.is_float() {
            // Adding zero makes -0 equal to 0.
            let (narrow, wide) = (convert::<T, f32>(value) + 0.0, convert::<T, f64>(value) + 0.0);
            let bits = if is_narrow { u64::from(narrow.to_bits()) << 32 } else { wide.to_bits() };
            if wide.is_nan() {
                u64::MAX
            } else if bits & SIGN == 0 {
                bits | SIGN
            } else {
                !bits
            }
        } else {
            let bits = convert::<T, u64>(value) << if is_narrow { 32 } else { 0 };
            if T::DTYPE.is_signed() { bits ^ SIGN } else { bits }
        };
        *to = if is_narrow { key >> 32 << 32 } else { key };
    }
}

/// The positions of the first `count` elements of each row in sorted order. The array is contiguous.
/// Equal elements keep their order, and NaN is the greatest.
pub fn argsort(array: &Array, count: usize, descending: bool) -> Result<Array> {
    let (&len, outer) = array.shape().split_last().expect("it has an axis");
    let mut result = Array::zeros(kind::<i64>(), &[outer, &[count]].concat())?;
    let (fill, flip) = (KEYS.at(array.dtype()), if descending { u64::MAX } else { 0 });
    // With the position in its low bits each key is unique, so an unstable sort is stable.
    let fits_in_key = array.kind().size <= 4 && u32::try_from(len).is_ok();
    let to = result.data_mut::<i64>().expect("the array is new");
    threads::for_parts(to, count, SORT_GRAIN.div_ceil(len.max(1)) * count, &|first, part| {
        let (mut keys, mut pairs) = (vec![0; len], Vec::new());
        for (row, to) in (first..).zip(part.chunks_mut(count)) {
            fill(array, row * len, &mut keys);
            if fits_in_key {
                keys.iter_mut().zip(0..).for_each(|(key, position)| *key = (*key ^ flip) >> 32 << 32 | position);
                sort_least(&mut keys, count);
                to.iter_mut().zip(&keys).for_each(|(to, &key)| *to = i64::from(key as u32));
            } else {
                pairs.clear();
                pairs.extend(keys.iter().zip(0..).map(|(key, position)| u128::from(key ^ flip) << 64 | position));
                sort_least(&mut pairs, count);
                to.iter_mut().zip(&pairs).for_each(|(to, &pair)| *to = pair as i64);
            }
        }
    });
    Ok(result)
}
