//! Gaussian elimination, Cholesky's and substitution, with the columns shared among our threads.
//!
//! The cuts depend on the sizes alone, so no result depends on the thread count.

use super::Field;
use super::scaling::{divide, has_reciprocal};
use crate::backend::cpu::threads::for_each;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{LltError, cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::lu::partial_pivoting::factor::{lu_in_place, lu_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_unit_lower_triangular_in_place};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, MatMut, MatRef, Par};
use std::sync::{Mutex, OnceLock};

/// The columns that are factored together, and that make one task.
const PANEL: usize = 64;
/// Up to this many rows, plain loops are done before faer has set up.
const SMALL: usize = 8;

/// The row exchanges of a panel.
struct Pivots {
    /// Each row that has changed, and where its elements came from.
    moves: Vec<(usize, usize)>,
    swaps: usize,
}

/// Makes `a` upper triangular by partial pivoting, and takes the same steps in `b`. Returns how many swaps that took.
/// Below the diagonal it leaves nothing of use.
pub fn eliminate<T: Field>(mut a: MatMut<T>, mut b: MatMut<T>) -> usize {
    let (n, mut swaps) = (a.nrows(), 0);
    let mut pivots = factor(a.rb_mut().get_mut(.., ..PANEL.min(n)));
    for start in (0..n).step_by(PANEL) {
        let (panel, rest) = a.rb_mut().get_mut(start.., start..).split_at_col_mut(PANEL.min(n - start));
        let (next, has_next) = (Mutex::new(None), rest.ncols() > 0);
        for_panels([rest, b.rb_mut().get_mut(start.., ..)], &|task, mut columns| {
            update(panel.rb(), &pivots, columns.rb_mut());
            // The next panel is factored while the other columns are still being updated.
            if task == 0 && has_next {
                *next.lock().expect("one task takes it") = Some(factor(columns.get_mut(PANEL.., ..)));
            }
        });
        swaps += pivots.swaps;
        pivots = next.into_inner().expect("no task has panicked").unwrap_or(pivots);
    }
    swaps
}

/// Turns the lower triangle of `a` into its factor, and spoils the upper one. An error is the order of the first leading
/// minor that is not positive.
pub fn cholesky<T: Field>(mut a: MatMut<T>) -> Result<(), usize> {
    let (n, failed) = (a.nrows(), OnceLock::new());
    let factor = |start: usize, panel: MatMut<T>| {
        let (width, settings) = (panel.ncols(), Default::default());
        let (mut top, below) = panel.split_at_row_mut(width);
        let mut buffer = MemBuffer::new(cholesky_in_place_scratch::<T>(width, Par::Seq, settings));
        match cholesky_in_place(top.rb_mut(), Default::default(), Par::Seq, MemStack::new(&mut buffer), settings) {
            Ok(_) => solve_lower_triangular_in_place(top.rb().conjugate(), below.transpose_mut(), Par::Seq),
            Err(LltError::NonPositivePivot { index }) => _ = failed.set(start + index + 1),
        }
    };
    factor(0, a.rb_mut().get_mut(.., ..PANEL.min(n)));
    for next in (PANEL..n).step_by(PANEL).take_while(|_| failed.get().is_none()) {
        let (panel, rest) = a.rb_mut().get_mut(next.., next - PANEL..).split_at_col_mut(PANEL);
        for_panels([rest], &|task, columns| {
            let (mut columns, panel) = (columns.get_mut(task * PANEL.., ..), panel.rb().get(task * PANEL.., ..));
            let top = panel.get(..columns.ncols(), ..).adjoint();
            matmul(columns.rb_mut(), Accum::Add, panel, top, T::cast_from_f64(-1.0), Par::Seq);
            if task == 0 {
                factor(next, columns);
            }
        });
    }
    failed.into_inner().map_or(Ok(()), Err)
}

/// Solves with one triangle of `a`, in place.
pub fn substitute<T: Field>(a: MatRef<T>, b: MatMut<T>, upper: bool, unit: bool) {
    let (a, b) = if upper { (a.reverse_rows_and_cols(), b.reverse_rows_mut()) } else { (a, b) };
    if !unit && !a.diagonal().column_vector().iter().all(|&x| has_reciprocal(x)) {
        return for_panels([b], &|_, columns| substitute_by_division(a, columns));
    }
    let solve = if unit { solve_unit_lower_triangular_in_place } else { solve_lower_triangular_in_place };
    for_panels([b], &|_, columns| solve(a, columns, Par::Seq));
}

fn substitute_by_division<T: Field>(lower: MatRef<T>, b: MatMut<T>) {
    for mut x in b.col_iter_mut() {
        for j in 0..lower.ncols() {
            x[j] = divide(x[j], lower[(j, j)]);
            (j + 1..lower.nrows()).for_each(|i| x[i] = x[i] - lower[(i, j)] * x[j]);
        }
    }
}

/// Calls `work` on each run of columns, with its number.
pub fn for_panels<T: Field, const N: usize>(matrices: [MatMut<T>; N], work: &(dyn Fn(usize, MatMut<T>) + Sync)) {
    let mut panels = Vec::new();
    for mut rest in matrices {
        while rest.ncols() > 0 {
            let width = PANEL.min(rest.ncols());
            let (panel, others) = rest.split_at_col_mut(width);
            panels.push(panel);
            rest = others;
        }
    }
    // They are taken in order, since the first may have more to do.
    let (count, queue) = (panels.len(), Mutex::new(panels.into_iter().enumerate()));
    for_each(count, &|_| {
        let (task, panel) = queue.lock().expect("no task holds it").next().expect("there is one for each task");
        work(task, panel);
    });
}

fn factor<T: Field>(mut panel: MatMut<T>) -> Pivots {
    let mut order: Vec<_> = (0..panel.nrows()).collect();
    let fast = if panel.nrows() > SMALL { factor_by_reciprocals(panel.rb_mut(), &mut order) } else { None };
    let swaps = fast.unwrap_or_else(|| factor_by_division(panel, &mut order));
    Pivots { moves: order.into_iter().enumerate().filter(|(to, from)| to != from).collect(), swaps }
}

/// Returns the number of swaps. It changes nothing if a pivot is zero, tiny or huge, which makes faer's result NaN.
fn factor_by_reciprocals<T: Field>(mut panel: MatMut<T>, order: &mut [usize]) -> Option<usize> {
    let ((rows, columns), settings, original) = (panel.shape(), Default::default(), panel.to_owned());
    let mut buffer = MemBuffer::new(lu_in_place_scratch::<usize, T>(rows, columns, Par::Seq, settings));
    let (mut inverse, stack) = (vec![0; rows], MemStack::new(&mut buffer));
    let swaps = lu_in_place(panel.rb_mut(), order, &mut inverse, Par::Seq, stack, settings).0.transposition_count;
    if (0..columns).all(|j| has_reciprocal(panel[(j, j)])) {
        return Some(swaps);
    }
    panel.copy_from(original);
    order.iter_mut().enumerate().for_each(|(row, from)| *from = row);
    None
}

/// Returns the number of swaps.
fn factor_by_division<T: Field>(mut a: MatMut<T>, order: &mut [usize]) -> usize {
    let ((rows, columns), mut swaps) = (a.shape(), 0);
    for j in 0..columns {
        let size = |i: usize| T::abs1_impl(&a[(i, j)]);
        let best = (j + 1..rows).fold(j, |best, i| if size(i) > size(best) { i } else { best });
        if best != j {
            faer::perm::swap_rows_idx(a.rb_mut(), j, best);
            order.swap(j, best);
            swaps += 1;
        }
        if a[(j, j)] != T::default() {
            (j + 1..rows).for_each(|i| a[(i, j)] = divide(a[(i, j)], a[(j, j)]));
        }
        for k in j + 1..columns {
            (j + 1..rows).for_each(|i| a[(i, k)] = a[(i, k)] - a[(i, j)] * a[(j, k)]);
        }
    }
    swaps
}

/// Takes the steps of a factored panel in other columns.
fn update<T: Field>(panel: MatRef<T>, pivots: &Pivots, mut columns: MatMut<T>) {
    let mut moved = Vec::with_capacity(pivots.moves.len());
    for mut column in columns.rb_mut().col_iter_mut() {
        moved.extend(pivots.moves.iter().map(|&(_, from)| column[from]));
        pivots.moves.iter().zip(moved.drain(..)).for_each(|(&(to, _), value)| column[to] = value);
    }
    let ((triangle, below), (mut top, bottom)) =
        (panel.split_at_row(panel.ncols()), columns.split_at_row_mut(panel.ncols()));
    solve_unit_lower_triangular_in_place(triangle, top.rb_mut(), Par::Seq);
    matmul(bottom, Accum::Add, below, top.rb(), T::cast_from_f64(-1.0), Par::Seq);
}
