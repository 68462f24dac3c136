//! `gradcheck` must fail for each way of getting a gradient wrong.

use crate::{complex_noise, noise};
use tensor_core::autograd::{GradCheck, custom, custom_differentiable, gradcheck, gradgradcheck};
use tensor_core::{Result, prelude::*};

#[track_caller]
fn assert_fails(expected: &str, outcome: Result<()>) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

#[test]
fn right_gradients_pass_and_leave_no_trace() {
    let (a, b) = (noise(&[2, 3]).with_grad(), complex_noise(&[3]));
    gradgradcheck((&a, &b), |(a, b)| ((a.cdouble() * &b).exp(), b.abs(), a.argmax(0))).unwrap();
    no_grad(|| gradcheck([&a.float(), &a.float()], |[a, _unused]| a.tanh())).unwrap();
    gradcheck(noise(&[0]), |x| x.sum(..)).unwrap();
    assert!(a.grad().is_none());
}

#[test]
fn the_worst_element_is_named() {
    let errors = Tensor::new([[1.0, 1.1], [1.5, 1.0]]);
    let wrong = |x| custom("wrong", x, |x: Tensor<f64>| (x.sum(..), errors.clone()), |grad, errors| errors * grad);
    let expected =
        "result 0 at [] with respect to input 1 at [1, 0] is 1.500000e0, but finite differences give 1.000000e0";
    assert_fails(expected, gradcheck((noise(&[1]), noise(&[2, 2])), |(_, x)| wrong(x)));
}

#[test]
fn usual_mistakes_are_caught() {
    let x = noise(&[2]);
    assert_fails("is 0.000000e0", gradcheck(&x, |x| x.detach().exp()));
    assert_fails("order 1", gradcheck(&x, |x| custom("no chain", x, |x| (x.sum(..), x), |_, x| x.ones_like())));
    assert_fails("NaN", gradcheck(&x, |x| (x - 9).log()));
    let unconjugated = |z| custom("square", z, |z: Tensor<Complex<f64>>| (z.square(), z), |grad, z| grad * z * 2);
    assert_fails("(imaginary part)", gradcheck(complex_noise(&[2]), unconjugated));
}

#[test]
fn second_derivatives_are_checked_on_request() {
    let frozen = |x: Tensor<f64>| {
        custom_differentiable("square", x, |x: Tensor<f64>| x.square(), |grad, x, _| grad * x.detach() * 2)
    };
    gradcheck(noise(&[2]), frozen).unwrap();
    assert_fails("order 2: the derivative of the gradient of input 0", gradgradcheck(noise(&[2]), frozen));
}

#[test]
fn what_cannot_be_checked_is_an_error() {
    let x = noise(&[2]);
    assert_fails("bfloat16 is too coarse", gradcheck(&x, |x| x.bfloat16()));
    assert_fails("no float or complex result", gradcheck(&x, |x| x.long()));
    assert_fails("must be positive", GradCheck::new().step(0.0).run(&x, |x| x.exp()));
    assert_fails("must be positive", GradCheck::new().order(0).run(&x, |x| x.exp()));
}
