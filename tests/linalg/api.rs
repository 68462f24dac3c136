//! Linear algebra and FFTs, as an outside crate uses them. The values are PyTorch's.

#[cfg(feature = "fft")]
use tensor_core::fft;
use tensor_core::prelude::*;
#[cfg(feature = "linalg")]
use tensor_core::{autograd, linalg};

#[test]
#[cfg(feature = "linalg")]
fn linear_algebra_is_batched_and_differentiable() {
    let a = Tensor::<f64>::new([[4.0, 2.0], [2.0, 5.0]]).with_grad();
    assert_close!(linalg::cholesky(&a), Tensor::<f64>::new([[2.0, 0.0], [1.0, 2.0]]));
    assert_close!(linalg::solve(&a, &a), Tensor::<f64>::eye(2));
    assert_close!(autograd::grad(&linalg::slogdet(&a).1, &a), linalg::inv(&a).t());
    assert_close!(linalg::det(&a.expand([3, 2, 2])), Tensor::<f64>::full([3], 16));
    let ((u, s, vh), (values, _vectors), (q, r)) = (linalg::svd(&a), linalg::eigh(&a), linalg::qr(&a));
    assert_close!((u * &s).matmul(&vh), q.matmul(&r));
    assert_close!(values.flip(0), s);
    assert!(linalg::try_cholesky(&-&a).is_err());
}

#[test]
#[cfg(feature = "fft")]
fn transforms_are_typed() {
    let x = Tensor::<f32>::new([1.0, 0.0, -1.0, 0.0]);
    let spectrum: Tensor<Complex<f32>> = fft::rfft(&x, -1);
    assert_close!(spectrum.abs(), Tensor::<f32>::new([0.0, 2.0, 0.0]));
    assert_close!(fft::irfft(&spectrum, 4, -1), x);
    assert_close!(fft::ifft(&fft::fft(&x.cfloat(), 0), 0).real(), x);
}
