//! Gradients at tiny and huge matrices, and where values repeat.

use tensor_core::autograd::grad;
use tensor_core::{linalg, prelude::*};

type Function = fn(&Tensor<f32>) -> Tensor<f32>;

/// None of these changes with the scale of its matrix, so its gradient falls as the scale grows.
#[test]
fn gradients_follow_the_scale() {
    let functions: [(&str, Function); 7] = [
        ("svd", |a| linalg::svd(a).0.matmul(linalg::svd(a).2)),
        ("tall svd", |a| linalg::svd(&a.repeat([2, 1])).0.square()),
        ("eigh", |a| linalg::eigh(a).1.square()),
        ("qr", |a| linalg::qr(a).0),
        ("solve", |a| linalg::solve(a, &a.detach().flip(0))),
        ("lstsq", |a| linalg::lstsq(&a.narrow(1, 0, 1), &a.detach())),
        ("pinv", |a| linalg::pinv(a).matmul(a.detach().flip(1))),
    ];
    for (name, function) in functions {
        let at = |scale: f64| {
            let a = (Tensor::<f32>::new([[3.0, 1.0], [-1.0, 2.0]]) * scale).with_grad();
            let result = function(&a).flatten(0, -1);
            grad(&(&result * Tensor::linspace(1, 2, result.numel()).square()).sum(..), &a).detach() * scale
        };
        for scale in [1e20, 1e-20, 1e34, 1e-34] {
            assert!(at(scale).allclose(&at(1.0), 1e-4, 1e-5), "{name} at {scale}: {} is not {}", at(scale), at(1.0));
        }
    }
}

/// The nearest matrix of rank one moves with the first row and column alone.
#[test]
fn equal_values_that_take_no_part_leave_the_gradient_finite() {
    fn first_triple<T: Differentiable>([rows, columns]: [usize; 2]) {
        let weights = Tensor::<f64>::linspace(1, 2, rows * columns).reshape([rows, columns]).cast::<T>();
        let mut a = weights.zeros_like();
        a.slice_assign((0, 0), 2);
        let mut expected = weights.clone();
        expected.slice_assign((1.., 1..), 0);
        let a = a.with_grad();
        let (u, s, vh) = linalg::svd(&a);
        let nearest = u.narrow(1, 0, 1).matmul(vh.narrow(0, 0, 1)) * s.select(0, 0).cast::<T>();
        assert_close!(grad(&(nearest * weights).real().sum(..), &a), expected);
    }
    for shape in [[3, 3], [5, 3], [3, 4]] {
        first_triple::<f32>(shape);
        first_triple::<Complex<f64>>(shape);
    }

    // The last eigenvector of diag(1, 1, 3) turns by half of the element beside it.
    let a = Tensor::<f64>::new([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 3.0]]).with_grad();
    let (values, vectors) = linalg::eigh(&a);
    let loss = values.sum(..) + vectors.slice((0, 2)) * vectors.slice((2, 2));
    assert_close!(grad(&loss, &a), Tensor::new([[1.0, 0.0, 0.25], [0.0, 1.0, 0.0], [0.25, 0.0, 1.0]]));
}

/// The factors hold too little to give it, so it must not look like a result.
#[test]
fn equal_values_that_take_part_give_no_finite_gradient() {
    let a = Tensor::<f64>::new([[2.0, 0.0, 0.0], [0.0; 3], [0.0; 3]]).with_grad();
    let (u, s, vh) = linalg::svd(&a);
    assert!(!grad(&(u * s).matmul(vh).sum(..), &a).is_finite().all(..).item());
}

#[test]
fn cofactors_are_found_where_the_inverse_or_the_determinant_is_out_of_range() {
    for [first, second] in [[1e-42, 1e30], [1e30, 1e25], [1e-22, 1e-21]] {
        let a = Tensor::<f32>::new([[first, 0.0], [0.0, second]]).with_grad();
        let cofactors = Tensor::new([[second, 0.0], [0.0, first]]);
        assert!(grad(&linalg::det(&a), &a).allclose(&cofactors, 1e-5, 1e-40), "{first} {second}");
    }
}

#[test]
fn a_long_fit_has_the_gradient_of_its_normal_equations() {
    tensor_core::manual_seed(1);
    let [a, b] = [2, 1].map(|columns| Tensor::<f32>::randn([5000, columns]).to(crate::device::chosen()).with_grad());
    let (wide, side) = (a.double(), b.double());
    let expected = grad(&linalg::solve(&wide.t().matmul(&wide), &wide.t().matmul(side)).sum(..), (&a, &b));
    let found = grad(&linalg::lstsq(&a, &b).sum(..), (&a, &b));
    assert!(found.0.allclose(&expected.0, 1e-4, 1e-10) && found.1.allclose(&expected.1, 1e-4, 1e-10));
}

/// A cofactor is that of the plain matrix times the scales of the other rows.
#[test]
fn a_graded_matrix_has_its_cofactors_where_its_determinant_underflows() {
    let plain = Tensor::<f32>::new([[2.0, 1.0, 1.0], [1.0, 3.0, 2.0], [1.0, 1.0, 4.0]]);
    let cofactors = Tensor::<f32>::new([[10.0, -2.0, -2.0], [-3.0, 7.0, -1.0], [-1.0, -3.0, 5.0]]);
    let a = (plain * Tensor::<f32>::new([[1e-22], [1e-8], [1e-14]])).with_grad();
    let expected = cofactors * Tensor::<f32>::new([[1e-22], [1e-36], [1e-30]]);
    assert_close!(grad(&linalg::det(&a), &a), expected, rtol = 2e-5, atol = 0.0);
}
