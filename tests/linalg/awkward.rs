//! Matrices whose results are known exactly.

use tensor_core::linalg::{self, Triangle};
use tensor_core::prelude::*;

fn two(power: i32) -> f64 {
    2f64.powi(power / 2) * 2f64.powi(power - power / 2)
}

fn diagonal<T: Differentiable>(values: &[f64]) -> Tensor<T> {
    (Tensor::<f64>::eye(values.len()) * Tensor::from_vec(values.to_vec(), [values.len()])).cast()
}

#[test]
fn the_q_of_a_constant_matrix_is_orthonormal() {
    for (shape, value) in [([118, 118], 1.0), ([300, 40], 0.37), ([200, 66], 1.9)] {
        let q = linalg::qr(&Tensor::<f32>::full(shape, value)).0.double();
        assert!(q.t().matmul(&q).allclose(&Tensor::eye(shape[1]), 0.0, 1e-5), "{shape:?}");
    }
}

/// Its squared singular values count the rows of each class.
#[test]
fn the_values_of_a_one_hot_matrix_descend() {
    tensor_core::manual_seed(1);
    let a = (Tensor::<f64>::rand([150]) * 100).long().one_hot(100).double();
    assert!(linalg::svd(&a).1.square().allclose(&a.sum(0).sort(0).0.flip(0), 0.0, 1e-12));
}

#[test]
fn a_graded_tridiagonal_matrix_has_eigenvalues() {
    let at = Tensor::<f64>::arange(0, 300, 1);
    let grades = (at.unsqueeze(1).maximum(&at) * -0.25).exp();
    let a = (at.unsqueeze(1) - &at).abs().le(1).if_else(grades, 0).flip([0, 1]);
    let (values, vectors) = linalg::eigh(&a.float());
    let (values, vectors) = (values.double(), vectors.double().narrow(1, 296, 4));
    assert!(values.to_vec().is_sorted() && (values.sum(..) - a.diag(0).sum(..)).abs().item() < 1e-4);
    assert!(a.matmul(&vectors).allclose(&(&vectors * values.narrow(0, 296, 4)), 0.0, 1e-5));
}

#[test]
fn a_line_is_fitted_through_any_number_of_points() {
    let quarters = (Tensor::<f32>::linspace(0, 400, 100_000)).round() / 4;
    for x in [
        quarters,
        Tensor::arange(0, 100_000, 1),
        Tensor::arange(2000, 2100, 1),
        Tensor::arange(2000, 2021, 1),
        Tensor::arange(2000, 2009, 1),
    ] {
        let (a, y) = (Tensor::stack(&[x.ones_like(), x.clone()], 1), &x * 2 + 30);
        assert!(linalg::lstsq(&a, &y).allclose(&Tensor::new([30.0, 2.0]), 1e-3, 0.0), "{}", linalg::lstsq(&a, &y));
        assert!(linalg::pinv(&a).double().matmul(y.double()).allclose(&Tensor::new([30.0, 2.0]), 1e-3, 0.0));
    }
}

/// The third column is the first over three, but for rounding. The shortest solution shares its weight as 9 to 3.
#[test]
fn a_long_matrix_keeps_its_rank_through_rounding() {
    let x = Tensor::<f32>::linspace(0, 1, 5000);
    let a = Tensor::stack(&[x.clone(), x.ones_like(), &x / 3], 1);
    assert!(linalg::lstsq(&a, &(&x * 10 + 1)).allclose(&Tensor::new([9.0, 1.0, 3.0]), 1e-4, 0.0));
    let weights = linalg::pinv(&a.t()).t().double().matmul(x.double() * 10 + 1);
    assert!(weights.allclose(&Tensor::new([9.0, 1.0, 3.0]), 1e-4, 0.0));
}

fn at_the_ends_of_the_range<T: Differentiable>(tiny: i32, huge: i32) {
    let real = |x: Tensor<T>| x.real().double().to_vec();
    // With ones between them, the matrix is large enough for faer.
    for ones in [0, 10, 70] {
        let values = [vec![two(tiny)], vec![1.0; ones], vec![two(huge)]].concat();
        let a = diagonal::<T>(&values);
        assert_eq!(real(linalg::det(&a)), [two(tiny + huge)]);
        let (b, all) = (a.sum(Keep(1)), vec![1.0; ones + 2]);
        assert_eq!(real(linalg::solve(&a, &b)), all);
        assert_eq!(real(linalg::solve_triangular(&a, &b, Triangle::Lower)), all);
        assert_eq!(real(linalg::cholesky(&a).diag(0).square()), values);
    }
    let (big, small) = (two(huge), two(-huge));
    assert_eq!(real(linalg::det(&diagonal::<T>(&[big, big, big, small, small, small]))), [1.0]);
    assert_eq!(real(linalg::inv(&diagonal::<T>(&[big, small]))), [small, 0.0, 0.0, big]);
    let rows = Tensor::<f64>::new([[big, big], [small, 2.0 * small]]).cast::<T>();
    assert_eq!([real(linalg::det(&rows)), real(linalg::det(&rows.t()))], [[1.0]; 2]);
    assert_eq!(real(linalg::solve(&rows.t(), &rows.select(0, 0))), [1.0, 0.0]);
}

#[test]
fn elimination_holds_at_the_ends_of_the_range() {
    at_the_ends_of_the_range::<f32>(-140, 100);
    at_the_ends_of_the_range::<Complex<f32>>(-140, 100);
    at_the_ends_of_the_range::<f64>(-1060, 1000);
    at_the_ends_of_the_range::<Complex<f64>>(-1060, 1000);
}

#[test]
fn a_pseudoinverse_is_found_where_the_largest_value_overflows() {
    let (a, b) = (Tensor::<f32>::full([2, 2], 3e38), Tensor::full([2], 3e38));
    assert_close!(linalg::lstsq(&a, &b), Tensor::full([2], 0.5));
    assert!(linalg::pinv(&a).double().allclose(&Tensor::full([2, 2], 0.25 / 3e38), 1e-4, 0.0));
}
#[test]
#[ignore = "slow in a debug build"]
fn a_line_is_fitted_through_ten_million_points() {
    let x = Tensor::<f32>::linspace(0, 100, 10_000_000);
    let line = linalg::lstsq(&Tensor::stack(&[x.ones_like(), x.clone()], 1), &(&x * 2 + 30));
    assert!(line.allclose(&Tensor::new([30.0, 2.0]), 1e-5, 0.0), "{line}");
}

/// The reference is the same problem in f64, where no value is in doubt.
#[test]
fn long_matrices_are_solved_wide_complex_and_in_batches() {
    tensor_core::manual_seed(1);
    let random = |shape: &[usize]| Tensor::<f32>::randn(shape).complex(Tensor::randn(shape));
    for (a, b) in [(random(&[2, 4200, 2]), random(&[4200, 3])), (random(&[2, 4200]), random(&[3, 2, 1]))] {
        assert_close!(
            linalg::lstsq(&a, &b),
            linalg::lstsq(&a.cdouble(), &b.cdouble()).cfloat(),
            rtol = 1e-6,
            atol = 1e-9
        );
        assert_close!(linalg::pinv(&a), linalg::pinv(&a.cdouble()).cfloat(), rtol = 1e-6, atol = 1e-10);
    }
    for shape in [&[5000, 0][..], &[0, 5000], &[0, 5000, 2]] {
        assert_eq!(linalg::pinv(&Tensor::<f32>::zeros(shape)).transpose(-2, -1).shape(), shape);
    }
    let error = linalg::try_pinv(&Tensor::<f32>::full([5000, 2], f32::NAN)).unwrap_err();
    assert!(error.to_string().contains("[5000, 2] holds a NaN"), "{error}");
}

/// The exponential of `[[a, b], [0, d]]` is `[[e^a, b (e^a - e^d) / (a - d)], [0, e^d]]`.
#[test]
fn an_exponential_keeps_its_slow_modes_beside_large_elements() {
    for [a, b, d] in [[1.0, 1e8, -1.0], [-1e9, 1e9, -1.0], [-1e30, 0.0, 0.5], [-60.0, 1.0, -50.0], [0.0, 1e20, 1e-3f64]]
    {
        let matrix = Tensor::new([[a, b], [0.0, d]]);
        let expected = Tensor::new([[a.exp(), b * (a.exp() - d.exp()) / (a - d)], [0.0, d.exp()]]);
        assert_close!(linalg::matrix_exp(&matrix), expected, rtol = 1e-12, atol = 0.0);
        assert_close!(linalg::matrix_exp(&matrix.cfloat()).real().double(), expected, rtol = 2e-5, atol = 0.0);
    }
}
