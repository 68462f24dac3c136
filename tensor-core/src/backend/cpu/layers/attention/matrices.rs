//! The matrices of heads, in arrays whose leading axes count the heads.

use crate::backend::Array;
use crate::backend::cpu::layers::{Lane, UninitArray};
use crate::backend::cpu::matmul::Matrix;
use crate::dtype::{Element, kind};
use crate::error::Result;
use crate::layout::{Dims, Layout};
use std::ops::Range;

pub fn matrix_size(array: &Array) -> [usize; 2] {
    *array.shape().last_chunk().expect("it holds matrices")
}

/// Where a row of a head starts, from the first element.
pub fn offset(layout: &Layout, mut head: usize, row: usize) -> usize {
    let leading = layout.shape().len() - 2;
    let mut offset = row * layout.strides()[leading];
    for (size, stride) in layout.shape()[..leading].iter().zip(layout.strides()).rev() {
        (offset, head) = (offset + head % size * stride, head / size);
    }
    offset
}

/// The matrix of a head, from one of its rows on.
pub fn matrix<T: Element>(array: &Array, head: usize, row: usize) -> Matrix<'_, T> {
    let [row_stride, col_stride] =
        array.layout().strides().last_chunk().expect("it holds matrices").map(|s| s as isize);
    Matrix { data: array.data(), offset: offset(array.layout(), head, row), row_stride, col_stride }
}

#[inline(always)]
pub fn row<'a, F>(matrix: &Matrix<'a, F>, index: usize, len: usize) -> &'a [F] {
    &matrix.data[matrix.offset + index * matrix.row_stride as usize..][..len]
}

/// Some rows and columns of a head, as an array of their own.
pub fn part(array: &Array, head: usize, rows: &Range<usize>, columns: &Range<usize>) -> Result<Array> {
    let layout = array.layout();
    let strides = &layout.strides()[layout.shape().len() - 2..];
    let start = layout.offset() + offset(layout, head, rows.start) + columns.start * strides[1];
    Ok(array.view(Layout::strided([rows.len(), columns.len()][..].into(), strides.into(), start)?))
}

/// Working memory for a number about each pair of a block. It is an array, so that a routine can work on it in place.
pub struct Pairs(pub Array);

impl Pairs {
    pub fn new<F: Lane>(len: usize) -> Result<Pairs> {
        Ok(Pairs(Array::zeros(kind::<F>(), &[len])?))
    }

    /// Makes it a matrix, of no more elements than it began with.
    pub fn shaped<F: Lane>(&mut self, shape: [usize; 2]) -> Result<&mut [F]> {
        self.0 = self.0.view(Layout::contiguous(&shape)?);
        Ok(self.get())
    }

    pub fn get<F: Lane>(&mut self) -> &mut [F] {
        self.0.data_mut().expect("nothing else holds it")
    }

    /// Takes the result of a routine that was offered this memory.
    pub fn take<F: Lane>(&mut self, result: Array) {
        if result.buffer_id() != self.0.buffer_id() {
            self.get::<F>().copy_from_slice(result.data());
        }
    }
}

/// A result with a matrix per head.
pub struct PerHead<F> {
    fresh: UninitArray<F>,
    layout: Layout,
}

impl<F: Lane> PerHead<F> {
    /// Has the rows of `like`. If its heads lie side by side in each row then so do these, and joining them
    /// again needs no copy.
    pub fn new(like: &Array, width: usize) -> Result<PerHead<F>> {
        let (mut shape, strides) = (Dims::from_slice(like.shape()), like.layout().strides());
        let (rank, mut order) = (shape.len(), (0..shape.len()).collect::<Dims>());
        shape[rank - 1] = width;
        if rank > 2 && (1..strides[rank - 2]).contains(&strides[rank - 3]) {
            shape.swap(rank - 3, rank - 2);
            order.swap(rank - 3, rank - 2);
        }
        Ok(PerHead { fresh: UninitArray::new(&shape)?, layout: Layout::contiguous(&shape)?.permute(&order) })
    }

    /// # Safety
    /// No other thread writes these rows of this head.
    pub unsafe fn write(&self, head: usize, first: usize, rows: &[F]) {
        let last = self.layout.shape().len() - 1;
        let (width, stride) = (self.layout.shape()[last], self.layout.strides()[last - 1]);
        let start = offset(&self.layout, head, first);
        for (i, row) in rows.chunks_exact(width).enumerate() {
            // SAFETY: the caller's.
            unsafe { self.fresh.part(start + i * stride, width) }.write_copy_of_slice(row);
        }
    }

    /// # Safety
    /// These rows of this head have been written, and no other thread uses them.
    pub unsafe fn read(&self, head: usize, first: usize, rows: &mut [F]) {
        let last = self.layout.shape().len() - 1;
        let (width, stride) = (self.layout.shape()[last], self.layout.strides()[last - 1]);
        let start = offset(&self.layout, head, first);
        for (i, row) in rows.chunks_exact_mut(width).enumerate() {
            // SAFETY: the caller's.
            row.copy_from_slice(unsafe { self.fresh.part(start + i * stride, width).assume_init_ref() });
        }
    }

    /// # Safety
    /// Every row of every head has been written.
    pub unsafe fn finish(self) -> Array {
        // SAFETY: the caller's.
        unsafe { self.fresh.finish() }.view(self.layout)
    }
}
