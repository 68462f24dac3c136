//! Autograd on untyped tensors.

use crate::values::typed;
use tensor_core::autograd::grad_with;
use tensor_core::prelude::*;

pub fn is_differentiable(x: &AnyTensor) -> bool {
    x.dtype().is_float() || x.dtype().is_complex()
}

pub fn differentiable(tensors: &[AnyTensor]) -> Vec<AnyTensor> {
    tensors.iter().filter(|x| is_differentiable(x)).cloned().collect()
}

pub fn is_tracked(x: &AnyTensor) -> bool {
    typed!(x.dtype(), T: Element => x.cast::<T>().requires_grad())
}

/// Makes a leaf of each float or complex tensor, in its layout.
pub fn tracked(tensors: &[AnyTensor]) -> Vec<AnyTensor> {
    let leaf = |x: &AnyTensor| typed!(x.dtype(), T: Differentiable => x.cast::<T>().with_grad().into(), else x.clone());
    tensors.iter().map(leaf).collect()
}

/// The real inner product of two lists. Its gradient with respect to one is the other.
pub fn inner(xs: &[AnyTensor], ys: &[AnyTensor]) -> Tensor<f64> {
    assert_eq!(xs.len(), ys.len());
    let term = |(x, y): (&AnyTensor, &AnyTensor)| match x.dtype().is_complex() {
        true => (x.cast::<Complex<f64>>() * y.cast::<Complex<f64>>().conj()).real().sum(..),
        false => (x.cast::<f64>() * y.cast::<f64>()).sum(..),
    };
    xs.iter().zip(ys).map(term).reduce(|sum, term| sum + term).expect("the lists are not empty")
}

/// One tensor and its gradient, which together stand for all of `outputs`.
fn root(outputs: &[AnyTensor], upstream: &[AnyTensor]) -> (AnyTensor, AnyTensor) {
    match (&differentiable(outputs)[..], upstream) {
        ([output], [gradient]) => (output.clone(), gradient.clone()),
        (outputs, _) => (inner(outputs, upstream).into(), Tensor::new(1f64).into()),
    }
}

/// The leaves' gradients by `backward_with`, which runs the fused loops and frees the graph.
pub fn fused(outputs: &[AnyTensor], upstream: &[AnyTensor], leaves: &[AnyTensor]) -> Vec<AnyTensor> {
    let (y, seed) = root(outputs, upstream);
    typed!(y.dtype(), T: Differentiable => y.cast::<T>().backward_with(&seed.cast()));
    let gradient = |x: &AnyTensor| typed!(x.dtype(), T: Differentiable => x.cast::<T>().grad().expect("an input got no gradient").into());
    leaves.iter().map(gradient).collect()
}

/// The gradients of leaves of one dtype by `grad_with`, which replays each derivative with recorded ops.
pub fn recorded(outputs: &[AnyTensor], upstream: &[AnyTensor], leaves: &[AnyTensor]) -> Vec<AnyTensor> {
    fn of<T: Differentiable>(y: &AnyTensor, seed: &AnyTensor, leaves: &[AnyTensor]) -> Vec<AnyTensor> {
        let leaves: Vec<Tensor<T>> = leaves.iter().map(|x| x.downcast().unwrap()).collect();
        let found = typed!(y.dtype(), U: Differentiable => grad_with(&y.cast::<U>(), &seed.cast(), &leaves));
        found.into_iter().map(AnyTensor::from).collect()
    }
    let (y, seed) = root(outputs, upstream);
    typed!(leaves[0].dtype(), T: Differentiable => of::<T>(&y, &seed, leaves))
}
