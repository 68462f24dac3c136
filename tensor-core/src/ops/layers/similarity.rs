//! Vectors of length 1, and the angle between two.

use crate::dtype::{Float, ToScalar};
use crate::error::OrPanic;
use crate::layout::{Axis, Keep, axis_index};
use crate::ops::scatter_reduce::with_gradient_of;
use crate::ops::working::WorkingFloat;
use crate::tensor::{Raw, Tensor};

tensor_core_macros::define_ops! {
    fn unit_product<T: Float>(a: T, of_a: T, b: T, of_b: T) -> T { a / of_a * (b / of_b) }
}

/// Divides each vector along `axis` by its `p`-norm, or by `eps` if that is greater. PyTorch's defaults are 2, 1 and
/// 1e-12.
#[track_caller]
pub fn normalize<T: Float>(x: &Tensor<T>, p: impl ToScalar, axis: impl Axis, eps: f64) -> Tensor<T> {
    let axis = axis_index("normalize", axis.written(), x.raw.shape()).or_panic();
    let x = x.cast::<WorkingFloat<T>>();
    (&x / x.norm_p(p, Keep(axis)).clamp_min(eps)).cast()
}

/// The cosine of the angle between the vectors along `axis` of two tensors that broadcast. A length below `eps` counts
/// as that. PyTorch's defaults are 1 and 1e-8.
#[track_caller]
pub fn cosine_similarity<T: Float>(a: &Tensor<T>, b: &Tensor<T>, axis: impl Axis, eps: f64) -> Tensor<T> {
    const OP: &str = "cosine_similarity";
    let mut both = [a.cast::<WorkingFloat<T>>().raw, b.cast::<WorkingFloat<T>>().raw];
    Raw::broadcast_together(OP, &mut both).or_panic();
    let axis = axis_index(OP, axis.written(), both[0].shape()).or_panic();
    let [a, b] = both.map(Raw::typed::<WorkingFloat<T>>);
    let (of_a, of_b) = (a.norm(Keep(axis)), b.norm(Keep(axis)));
    // As in PyTorch, the gradient does not see the bound.
    let (of_a, of_b) = (with_gradient_of(&of_a.clamp_min(eps), &of_a), with_gradient_of(&of_b.clamp_min(eps), &of_b));
    unit_product(&a, of_a, b, of_b).sum(axis).cast()
}
