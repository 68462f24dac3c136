//! Factorisations by cuSOLVER.
//!
//! It scales nothing, and does not always report a failure. So kernels check what goes in and what comes out, and at any
//! doubt the whole batch goes to the host: an element that is huge or not finite, a tiny pivot, or a residual. Reading
//! their verdict waits for the device, as reporting a singular matrix must.

use super::Gpu;
use super::call::Written;
use super::cuda::cusolver::Lapack;
use crate::backend::Array;
use crate::backend::linalg::{Routine, determinants};
use crate::dtype::{Kind, Scalar, kind};
use crate::error::Result;
use crate::layout::Layout;

/// Below these orders the host is done sooner, transfers included: for one matrix, and for a batch that takes a call for
/// each of its matrices.
const LEAST_ALONE: usize = 32;
const LEAST_IN_BATCH: usize = 128;
/// `gesvd` is slow to start, but the faster methods lose small singular values. Its workspace may grow with the square of
/// the longer side.
const LEAST_FOR_SVD: usize = 256;
const LONGEST_FOR_SVD: usize = 1 << 15;
/// The most matrices of a batched call, which counts them along one axis of its grid.
const MOST_BATCHED: usize = 65535;
/// cuSOLVER counts elements in an i32, and `syevd` needs a few matrices of workspace.
const MOST_ELEMENTS: usize = 1 << 28;

// What `take_matrices` keeps, changes and checks. `linalg.c` has the same numbers.
const LOWER: usize = 1;
const UPPER: usize = 2;
const WHOLE: usize = LOWER | UPPER;
const UNIT_DIAGONAL: usize = 4;
const REAL_DIAGONAL: usize = 8;
const MIRRORED: usize = 16;
const CONJUGATED: usize = 32;
const NO_TINY_DIAGONAL: usize = 64;
const FULL_RANK: usize = 128;

/// One routine on a batch. All its matrices are `[count, rows, columns]`.
struct Job {
    gpu: &'static Gpu,
    count: usize,
    /// The i32 that our kernels set at a doubt, then cuSOLVER's `info` for each matrix, of up to two calls.
    doubts: Array,
    calls: usize,
}

impl Gpu {
    /// As [`linalg::run`](crate::backend::linalg::run), or `None` if the host must do it.
    pub fn factor(&'static self, routine: Routine, inputs: &[&Array]) -> Result<Option<Vec<Array>>> {
        let (batch, sizes) = inputs[0].shape().split_at(inputs[0].shape().len() - 2);
        let (count, order) = (batch.iter().product::<usize>(), sizes[0].min(sizes[1]));
        let is_worthwhile = match routine {
            Routine::Svd => order >= LEAST_FOR_SVD && sizes[0].max(sizes[1]) <= LONGEST_FOR_SVD,
            Routine::Cholesky if count > 1 => true,
            _ => order >= if count > 1 { LEAST_IN_BATCH } else { LEAST_ALONE },
        };
        let fits =
            |input: &&Array| input.gpu().is_some() && input.numel() > 0 && input.numel() / count <= MOST_ELEMENTS;
        if !is_worthwhile || !inputs.iter().all(fits) || self.cusolver().is_none() {
            return Ok(None);
        }
        let flat = |input: &&Array| input.reshape(&[&[count], &input.shape()[batch.len()..]].concat());
        let inputs = inputs.iter().map(flat).collect::<Result<Vec<_>>>()?;
        let doubts = Array::zeros(kind::<i32>(), &[1 + 2 * count])?.to(self.device)?;
        let (mut job, a) = (Job { gpu: self, count, doubts, calls: 0 }, &inputs[0]);
        let results = match routine {
            Routine::Cholesky => job.cholesky(a)?,
            Routine::Solve { .. } => job.solve(a, &inputs[1])?,
            Routine::Triangular { upper, unit, .. } => job.substitute(a, &inputs[1], upper, unit)?,
            Routine::Determinant => job.determinant(a)?,
            Routine::Qr => job.qr(a)?,
            Routine::Eigh => job.eigh(a)?,
            Routine::Svd => job.svd(a)?,
        };
        if results.is_empty() || job.has_doubts()? {
            return Ok(None);
        }
        let shaped = |result: &Array| result.reshape(&[batch, &result.shape()[1..]].concat());
        results.iter().map(shaped).collect::<Result<_>>().map(Some)
    }
}

impl Job {
    fn has_doubts(&self) -> Result<bool> {
        Ok(self.doubts.host()?.data::<i32>().iter().any(|&doubt| doubt != 0))
    }

    /// Checks matrices, and writes what it keeps of them to new ones, if there are any.
    fn scan(&self, from: &Array, to: Option<&Array>, how: usize) -> Result<()> {
        let mut call = self.gpu.call();
        call.out(to).out(&self.doubts).input3(from).sizes([from.numel(), from.shape()[1], from.shape()[2], how]);
        call.run(Written::new("take_matrices", from.dtype()), from.numel())
    }

    /// A checked copy that lies by columns.
    fn take(&self, from: &Array, how: usize) -> Result<Array> {
        let to = Array::on_gpu_in(self.gpu, from.kind(), from.shape(), &[0, 2, 1])?;
        self.scan(from, Some(&to), how).map(|()| to)
    }

    fn vectors(&self, kind: &'static Kind, len: usize) -> Result<Array> {
        Array::on_gpu(self.gpu, kind, &[self.count, len])
    }

    /// The address of one place of the batch.
    fn at(&self, array: &Array, place: usize) -> usize {
        self.gpu.address(array) + place * array.layout().strides()[0] * array.dtype().size()
    }

    /// Queues a call for each `step` places. `routine` gives it, with the address that stands for its matrix in `a`.
    fn call(
        &mut self,
        a: &Array,
        others: &[&Array],
        step: usize,
        routine: &dyn Fn(&Job, usize) -> (Lapack, usize),
    ) -> Result<()> {
        let (gpu, sizes) = (self.gpu, [a.shape()[1], a.shape()[2]]);
        assert!(self.calls < 2);
        for place in (0..self.count).step_by(step) {
            let part = |array: &Array| array.view(array.layout().slice(0, place, step.min(self.count - place), 1));
            let parts: Vec<_> = [a].iter().chain(others).map(|array| part(array)).collect();
            let (routine, matrix) = routine(self, place);
            let info = self.at(&self.doubts, 1 + self.calls * self.count + place);
            // SAFETY: the operands are this job's own, of the sizes that the routine takes, and `factor` has bounded those.
            let work = || unsafe { gpu.lapack(routine, a.dtype(), (matrix, sizes), info) };
            gpu.library_call("cuSOLVER", &[], &Vec::from_iter(&parts), work)?;
        }
        self.calls += 1;
        Ok(())
    }

    /// Runs a routine on each matrix of `a`, which lies by columns.
    fn each(&mut self, a: &Array, others: &[&Array], routine: &dyn Fn(&Job, usize) -> Lapack) -> Result<()> {
        self.call(a, others, 1, &|job, place| (routine(job, place), job.at(a, place)))
    }

    fn cholesky(&mut self, a: &Array) -> Result<Vec<Array>> {
        let factor = self.take(a, LOWER | REAL_DIAGONAL)?;
        if self.count == 1 {
            self.each(&factor, &[], &|_, _| Lapack::Potrf)?;
        } else {
            let addresses: Vec<_> = (0..self.count).map(|place| self.at(&factor, place) as u64).collect();
            let list = Array::from_vec(addresses, &[self.count])?.to(self.gpu.device)?;
            self.call(&factor, &[], MOST_BATCHED, &|job, place| {
                (Lapack::PotrfBatched { count: MOST_BATCHED.min(job.count - place) }, job.at(&list, place))
            })?;
        }
        self.scan(&factor, Some(&factor), LOWER | REAL_DIAGONAL | NO_TINY_DIAGONAL)?;
        Ok(vec![factor])
    }

    /// The factors, and the swaps.
    fn lu(&mut self, a: &Array) -> Result<(Array, Array)> {
        let (lu, swaps) = (self.take(a, WHOLE)?, self.vectors(kind::<i32>(), a.shape()[1])?);
        self.each(&lu, &[&swaps], &|job, place| Lapack::Getrf { swaps: job.at(&swaps, place) })?;
        self.scan(&lu, None, UPPER | NO_TINY_DIAGONAL | FULL_RANK)?;
        Ok((lu, swaps))
    }

    fn solve_with(&mut self, lu: Array, swaps: Option<&Array>, transposed: bool, b: &Array) -> Result<Vec<Array>> {
        let (x, columns) = (self.take(b, WHOLE)?, b.shape()[2]);
        self.each(&lu, &[&x], &|job, place| {
            let swaps = swaps.map_or(0, |swaps| job.at(swaps, place));
            Lapack::Getrs { swaps, transposed, b: job.at(&x, place), columns }
        })?;
        self.scan(&x, None, WHOLE)?;
        Ok(vec![lu, x])
    }

    fn solve(&mut self, a: &Array, b: &Array) -> Result<Vec<Array>> {
        let (lu, swaps) = self.lu(a)?;
        self.solve_with(lu, Some(&swaps), false, b)
    }

    /// An upper triangle is its own LU, and a lower one is the transpose of one.
    fn substitute(&mut self, a: &Array, b: &Array, upper: bool, unit: bool) -> Result<Vec<Array>> {
        let diagonal = if unit { UNIT_DIAGONAL } else { NO_TINY_DIAGONAL };
        let triangle = self.take(&if upper { a.clone() } else { a.transposed() }, UPPER | diagonal)?;
        self.solve_with(triangle, None, !upper, b)
    }

    fn determinant(&mut self, a: &Array) -> Result<Vec<Array>> {
        let ((lu, swaps), n) = (self.lu(a)?, a.shape()[1]);
        let diagonals = lu.view(Layout::strided([self.count, n][..].into(), [n * n, n + 1][..].into(), 0)?);
        Ok(vec![lu, determinants(&diagonals, &swaps)?])
    }

    /// Reflections are sound as long as no column's remainder underflows, which the diagonal of `r` shows.
    fn qr(&mut self, a: &Array) -> Result<Vec<Array>> {
        let size = a.shape()[1].min(a.shape()[2]);
        let (both, tau) = (self.take(a, WHOLE)?, self.vectors(a.kind(), size)?);
        self.each(&both, &[&tau], &|job, place| Lapack::Geqrf { tau: job.at(&tau, place) })?;
        let [top, left] = [1, 2].map(|axis| both.view(both.layout().slice(axis, 0, size, 1)));
        let r = self.take(&top, UPPER | NO_TINY_DIAGONAL | FULL_RANK)?;
        // The `q` of a wide matrix should not keep all of it alive.
        let q = if size < a.shape()[2] { self.take(&left, WHOLE)? } else { left };
        self.each(&q, &[], &|job, place| Lapack::Orgqr { tau: job.at(&tau, place) })?;
        Ok(vec![both, q, r])
    }

    fn eigh(&mut self, a: &Array) -> Result<Vec<Array>> {
        let (n, whole) = (a.shape()[1], self.take(a, LOWER | REAL_DIAGONAL | MIRRORED)?);
        // `syevd` fails as a call on what is not finite.
        if self.has_doubts()? {
            return Ok(Vec::new());
        }
        let (vectors, values) = (self.take(&whole, WHOLE)?, self.vectors(Kind::of(a.dtype().part()), n)?);
        self.each(&vectors, &[&values], &|job, place| Lapack::Syevd { values: job.at(&values, place) })?;
        self.check(&whole, &[&vectors], &values, false)?;
        Ok(vec![a.clone(), values.cast(a.dtype())?.reshape(&[self.count, n, 1])?, vectors])
    }

    /// `gesvd` takes no wide matrix, so it gets the adjoint of one, which has the two sets of vectors swapped.
    fn svd(&mut self, a: &Array) -> Result<Vec<Array>> {
        let is_wide = a.shape()[1] < a.shape()[2];
        let tall = if is_wide { self.take(&a.transposed(), WHOLE | CONJUGATED) } else { self.take(a, WHOLE) }?;
        if self.has_doubts()? {
            return Ok(Vec::new());
        }
        let ([count, n], real) = ([self.count, tall.shape()[2]], Kind::of(a.dtype().part()));
        let new = |rows| Array::on_gpu_in(self.gpu, a.kind(), &[count, rows, n], &[0, 2, 1]);
        let (spoilt, u, vh) = (self.take(&tall, WHOLE)?, new(tall.shape()[1])?, new(n)?);
        let (values, rest) = (self.vectors(real, n)?, self.vectors(real, 5 * n)?);
        self.each(&spoilt, &[&u, &vh, &values], &|job, place| {
            let [values, u, vh, rest] = [&values, &u, &vh, &rest].map(|array| job.at(array, place));
            Lapack::Gesvd { values, u, vh, rest }
        })?;
        let v = self.take(&vh.transposed(), WHOLE | CONJUGATED)?;
        self.check(&tall, &[&u, &v], &values, true)?;
        let (u, v) = if is_wide { (v, u) } else { (u, v) };
        let scale = Array::full_on(self.gpu.device, a.kind(), &[count, 1, 1], (a.kind().encode)(Scalar::Integer(1)).0)?;
        Ok(vec![spoilt, u, values.cast(a.dtype())?.reshape(&[count, n, 1])?, v, scale])
    }

    /// An iteration can go wrong with no error. The sets of vectors must be orthonormal, `a` must take the last to the first
    /// times the values, and those must be in order.
    fn check(&self, a: &Array, sets: &[&Array], values: &Array, descends: bool) -> Result<()> {
        let product = |a: &Array, b: &Array| self.gpu.matmul(a, b, None, &[self.count]);
        let overlap = |set: &&Array| product(&self.take(set, WHOLE | CONJUGATED)?.transposed(), set);
        let (overlaps, last) = (sets.iter().map(overlap).collect::<Result<Vec<_>>>()?, sets.len() - 1);
        let images = product(a, sets[last])?;
        let mut call = self.gpu.call();
        call.out(&self.doubts)
            .input3(&overlaps[0])
            .input3(&overlaps[last])
            .input3(&images)
            .input3(sets[0])
            .input(values);
        call.sizes([a.numel(), a.shape()[1], a.shape()[2], descends.into()]);
        call.run(Written::new("check_vectors", a.dtype()), a.numel())
    }
}
