//! Matrix factorisations on faer. faer starts no threads: the matrices of a batch, or the columns of one system,
//! share our pool.

mod elimination;
mod householder;
mod routines;
mod scaling;
mod spectral;

#[cfg(feature = "cuda")]
pub use routines::determinant;

use super::threads::{for_parts, num_threads};
use crate::backend::Array;
use crate::backend::linalg::{Fault, Routine};
use crate::dtype::{DType, Element};
use faer::dyn_stack::{MemBuffer, StackReq};
use faer::traits::ComplexField;
use faer::{Mat, MatMut};
use num_complex::Complex;
use smallvec::SmallVec;

/// The multiplications that are worth another thread.
const GRAIN: usize = 1 << 14;

trait Field: Element + ComplexField {}
impl<T: Element + ComplexField> Field for T {}

/// Runs `routine` at each place of a batch, and reports the first that fails.
///
/// The arrays are unshared, contiguous and `[.., columns, rows]`, in f32, f64 or complex. The first is not empty.
pub fn run(routine: Routine, arrays: &mut [Array]) -> Result<(), (usize, Fault)> {
    match arrays[0].dtype() {
        DType::Float32 => batched::<f32>(routine, arrays),
        DType::Float64 => batched::<f64>(routine, arrays),
        DType::Complex64 => batched::<Complex<f32>>(routine, arrays),
        _ => batched::<Complex<f64>>(routine, arrays),
    }
}

/// Some places of a batch, with what is left of each array there.
struct Share<'a, T> {
    places: std::ops::Range<usize>,
    elements: SmallVec<[&'a mut [T]; 5]>,
    fault: Option<(usize, Fault)>,
}

fn batched<T: Field>(routine: Routine, arrays: &mut [Array]) -> Result<(), (usize, Fault)> {
    let batch = arrays[0].shape().len() - 2;
    let count: usize = arrays[0].shape()[..batch].iter().product();
    let sizes: Vec<_> = arrays.iter().map(|array| (array.shape()[batch + 1], array.shape()[batch])).collect();
    let cost = sizes.iter().map(|(rows, columns)| rows * columns).sum::<usize>() * sizes[0].0.min(sizes[0].1);
    let each = count.div_ceil(4 * num_threads()).max(GRAIN / cost.max(256));

    let mut rest: Vec<&mut [T]> = arrays.iter_mut().map(|array| array.data_mut().expect("it is unshared")).collect();
    let mut shares = Vec::new();
    for start in (0..count).step_by(each) {
        let places = start..count.min(start + each);
        let parts = rest.iter_mut().zip(&sizes).map(|(all, (rows, columns))| take(all, places.len() * rows * columns));
        shares.push(Share { elements: parts.collect(), places, fault: None });
    }
    for_parts(&mut shares, 1, 1, &|_, shares| {
        for Share { places, elements, fault } in shares {
            *fault = places.find_map(|place| {
                let parts = elements.iter_mut().zip(&sizes).map(|(all, &(rows, columns))| {
                    MatMut::from_column_major_slice_mut(take(all, rows * columns), rows, columns)
                });
                Some((place, routines::apply(routine, &mut parts.collect::<SmallVec<[_; 5]>>()).err()?))
            });
        }
    });
    shares.iter().find_map(|share| share.fault).map_or(Ok(()), Err)
}

fn wide<T: Field>(x: T) -> Complex<f64> {
    crate::dtype::convert::convert(x)
}

fn narrow<T: Field>(x: Complex<f64>) -> T {
    T::cast_from_parts(x.re, x.im)
}

fn epsilon<T: Field>() -> f64 {
    wide(T::from_real_impl(&faer::traits::math_utils::eps::<T::Real>())).re
}

fn zeros<T: Field>(rows: usize, columns: usize) -> Result<Mat<T>, Fault> {
    let mut matrix = Mat::new();
    matrix.try_reserve(rows, columns).map_err(|_| Fault::Memory(rows * columns * size_of::<T>()))?;
    matrix.resize_with(rows, columns, |_, _| T::default());
    Ok(matrix)
}

fn scratch(need: StackReq) -> Result<MemBuffer, Fault> {
    MemBuffer::try_new(need).map_err(|_| Fault::Memory(need.size_bytes()))
}

fn take<'a, T>(all: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    all.split_off_mut(..len).expect("the arrays have one batch shape")
}
