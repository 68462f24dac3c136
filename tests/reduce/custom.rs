//! Functions with a hand-written backward pass.

use crate::{assert_panics, noise};
use tensor_core::autograd::{GradCheck, custom, custom_differentiable, grad, gradcheck, try_grad};
use tensor_core::prelude::*;

/// The sum of cubes, in plain Rust both ways.
fn cubes(x: &Tensor<f64>) -> Tensor<f64> {
    custom(
        "cubes",
        x,
        |x| (Tensor::new(x.to_vec().iter().map(|x| x.powi(3)).sum::<f64>()), x),
        |grad, x| Tensor::from_vec(x.to_vec().iter().map(|x| 3.0 * x * x * grad.item()).collect(), x.shape()),
    )
}

/// The inverse of a 2 by 2 matrix.
fn inverse(m: &Tensor<f64>) -> Tensor<f64> {
    let forward = |m: Tensor<f64>| {
        let [a, b, c, d] = m.to_vec()[..] else { panic!("not 2 by 2") };
        Tensor::new([[d, -b], [-c, a]]) / (a * d - b * c)
    };
    custom_differentiable("inverse", m, forward, |grad, _, y| {
        -y.transpose(0, 1).matmul(&grad).matmul(y.transpose(0, 1))
    })
}

#[test]
fn the_hand_written_gradient_is_used() {
    let x = Tensor::new([1.0, -2.0]).with_grad();
    (cubes(&x) * 2).backward();
    assert_close!(x.grad().unwrap(), [6, 24]);
    assert!(!no_grad(|| cubes(&x)).requires_grad() && !cubes(&x.detach()).requires_grad());
    gradcheck(noise(&[2, 2]), |x| cubes(&x)).unwrap();
}

#[test]
fn inputs_and_results_mix_dtypes() {
    let (x, scale) = (Tensor::new([1f32, 5.0]).with_grad(), Tensor::new(3f64).with_grad());
    let (scaled, unused, place) = custom(
        "scaled",
        (&x, &scale),
        |(x, scale)| ((x.double() * &scale, x.half(), x.argmax(0)), (x, scale)),
        |(grad, unused, _), (x, scale)| ((&grad * scale).float() + unused.float(), (grad * x.double()).sum(..)),
    );
    assert!(unused.requires_grad() && !place.requires_grad());
    scaled.sum(..).backward();
    assert_eq!((x.grad().unwrap().to_vec(), scale.grad().unwrap().item()), (vec![3.0, 3.0], 6.0));
}

#[test]
fn a_backward_pass_frees_the_saved_tensors() {
    let (x, saved) = (Tensor::new([1.0]).with_grad(), Tensor::new([2.0]));
    let address = saved.as_slice().unwrap().as_ptr();
    let y = custom("double", &x, |x| (x * &saved, saved.clone()), |grad, saved| grad * saved);
    y.backward();
    // Only unshared memory is handed over without a copy.
    let values = saved.into_vec();
    assert_eq!(values.as_ptr(), address);
    assert!(y.try_backward().unwrap_err().to_string().contains("freed"));
}

#[test]
fn wrong_gradients_are_errors_at_the_forward_line() {
    let x = Tensor::new([1.0, 2.0]).with_grad();
    let (y, line) = (custom("total", &x, |x| (x.sum(..), ()), |grad, ()| grad), line!());
    let error = y.try_backward().unwrap_err().to_string();
    assert!(error.contains(&format!("`total` at {}:{line}", file!())), "{error}");
    assert!(error.contains("shape [] for input 0, which has [2]"), "{error}");

    let y = custom("first", vec![&x, &x], |all| (all[0].sum(..), ()), |_, ()| Vec::new());
    assert!(y.try_backward().unwrap_err().to_string().contains("0 gradients for 2 inputs"));
    assert!(x.grad().is_none());
}

#[test]
fn a_missing_second_derivative_is_an_error() {
    let x = Tensor::new(2.0).with_grad();
    let escapes =
        custom_differentiable("escapes", &x, |x| x.square(), |grad, x, _| Tensor::new(2.0 * x.item() * grad.item()));
    for (name, y, expected) in [("cubes", cubes(&x), 16.0), ("escapes", escapes, 8.0)] {
        let slope = grad(&(y + x.square()), &x);
        assert_eq!(slope.item(), expected);
        for error in [try_grad(&slope, &x).err(), slope.try_backward().err()] {
            let error = error.expect("an error").to_string();
            assert!(
                error.contains(&format!("`{name}` at {}", file!())) && error.contains("no second derivative"),
                "{error}"
            );
        }
    }
}

#[test]
fn a_backward_pass_of_tensor_ops_has_every_order() {
    GradCheck::new().order(3).run(Tensor::new([[2.0, 0.5], [-1.0, 1.5]]), |m| inverse(&m)).unwrap();
    let affine = |(a, b): (Tensor<f64>, Tensor<f64>)| {
        custom_differentiable("affine", (a, b), |(a, b)| a + b.square(), |g, (_, b), _| (g.clone(), g * b * 2))
    };
    GradCheck::new().order(2).run((noise(&[2]), noise(&[2]).sin()), affine).unwrap();
}

#[test]
fn a_tracked_tensor_cannot_slip_past_the_inputs() {
    let (x, weight) = (Tensor::new(1.0).with_grad(), Tensor::new(2.0).with_grad());
    assert_panics("leaky: the forward pass used a tracked tensor", || {
        custom("leaky", &x, |x| (x * &weight, ()), |g, ()| g)
    });
}
