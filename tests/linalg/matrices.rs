use crate::seeded::{assert_fails, tests};
use tensor_core::linalg::{self, Triangle};
use tensor_core::{autograd, prelude::*};

fn adjoint<T: Differentiable>(a: &Tensor<T>) -> Tensor<T> {
    a.conj().transpose(-2, -1)
}

/// Each decomposition gives its matrix back, at sizes where the routines work in blocks.
fn factors_multiply_back<T: Differentiable>(tolerance: f64) {
    let random = |shape: [usize; 3]| Tensor::<f64>::randn(shape).complex(Tensor::randn(shape)).cast::<T>();
    let near = |what: &str, got: Tensor<T>, wanted: &Tensor<T>| {
        let error: f64 = ((got - wanted).abs().max(..) / wanted.abs().max(..)).item().into();
        assert!(error < tolerance, "{what} in {} is off by {error}", T::DTYPE);
    };
    for shape in [[2, 70, 45], [1, 140, 40], [1, 40, 90], [1, 110, 101]] {
        let (a, identity) = (random(shape), Tensor::eye(shape[1].min(shape[2])));
        let ((q, r), (u, s, vh)) = (linalg::qr(&a), linalg::svd(&a));
        near("qr", q.matmul(&r), &a);
        near("q", adjoint(&q).matmul(&q), &identity);
        near("svd", (&u * s.cast::<T>().unsqueeze(-2)).matmul(&vh), &a);
        near("u", adjoint(&u).matmul(&u), &identity);
        near("pinv", a.matmul(linalg::pinv(&a)).matmul(&a), &a);
    }
    let (a, b) = (random([2, 140, 140]), random([2, 140, 3]));
    let positive = a.matmul(adjoint(&a)) + Tensor::eye(140) * 100;
    let (factor, (values, vectors)) = (linalg::cholesky(&positive.tril(0)), linalg::eigh(&positive.tril(0)));
    near("cholesky", factor.matmul(adjoint(&factor)), &positive);
    near("eigh", (&vectors * values.cast::<T>().unsqueeze(-2)).matmul(adjoint(&vectors)), &positive);
    near("cholesky_solve", positive.matmul(linalg::cholesky_solve(&b, &factor)), &b);
    near("solve", positive.flip(1).matmul(linalg::solve(&positive.flip(1), &b)), &b);
    // Reversing 140 rows takes 70 swaps, and then one more changes the sign.
    let (signs, _) = linalg::slogdet(&Tensor::stack(&[positive.flip(1), positive.flip(1).roll(1, 1)], 0));
    near("sign", signs, &to_tensor([[1], [-1]]));
    near("inv", positive.flip(2).matmul(linalg::inv(&positive.flip(2))), &Tensor::eye(140));
    near("slogdet", linalg::slogdet(&positive).1.cast(), &values.log().sum(-1).cast());
}

tests! {
    fn large_matrices() {
        factors_multiply_back::<f32>(2e-5);
        factors_multiply_back::<Complex<f64>>(1e-13);
    }

    fn a_bad_matrix_is_named_by_its_place() {
        let mut a = Tensor::<f32>::eye(2).repeat([40, 30, 1, 1]);
        a.slice_assign((37, 2), 1);
        a.slice_assign((39, 0), 0);
        let b = Tensor::ones([2, 1]);
        assert_fails("solve: the matrix at [37, 2] of shape [40, 30, 2, 2] is singular", linalg::try_solve(&a, &b));
        assert_fails("inv: the matrix at [37, 2]", linalg::try_inv(&a));
        assert_fails("at [37, 2] of shape [40, 30, 2, 2] is not positive definite", linalg::try_cholesky(&a));
        assert_fails("at [39, 0]", linalg::try_solve_triangular(&a, &b, Triangle::Upper));
        a.slice_assign((5, 5), f32::NAN);
        assert_fails("at [5, 5] of shape [40, 30, 2, 2] holds a NaN", linalg::try_eigh(&a));
        assert_fails("at [5, 5]", linalg::try_cholesky(&a));
        let mut large = Tensor::<f32>::eye(200);
        large.slice_assign((136, 136), -1);
        assert_fails("137", linalg::try_cholesky(&large));
    }

    fn a_singular_determinant_has_its_cofactors_as_gradient() {
        let a = Tensor::<f64>::new([[[1.0, 2.0], [2.0, 4.0]], [[1.0, 2.0], [3.0, 4.0]]]).with_grad();
        assert_close!(linalg::det(&a), Tensor::new([0.0, -2.0]));
        let cofactors = Tensor::new([[[4.0, -2.0], [-2.0, 1.0]], [[4.0, -3.0], [-2.0, 1.0]]]);
        assert_close!(autograd::grad(&linalg::det(&a).sum(..), &a), cofactors);
        let (sign, log) = linalg::slogdet(&a);
        assert_eq!((sign.to_vec(), log.to_vec()[0]), (vec![0.0, -1.0], f64::NEG_INFINITY));
    }

    fn results_stay_on_their_device() {
        let a = Tensor::<f16>::eye(2);
        let results = Device::Cpu.scope(|| [linalg::inv(&a), linalg::cholesky(&a), linalg::svd(&a).1, linalg::det(&a), linalg::matrix_exp(&a)]);
        assert!(results.iter().all(|result| result.device() == a.device()));
    }
}
