use crate::seeded::{assert_fails, assert_panics, tests};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tensor_core::autograd::{self, checkpoint, grad};
use tensor_core::{Generator, nn, prelude::*};

fn block(layer: &nn::Linear<f64>, x: &Tensor<f64>) -> Tensor<f64> {
    nn::dropout(&layer.forward(x).tanh(), 0.5, true) + x
}

tests! {
    fn a_checkpoint_replays_dropout_and_leaves_the_generator_alone() {
        let (layer, x) = (nn::Linear::new(4, 4), Tensor::randn([6, 4]).with_grad());
        let [plain, saved] = [false, true].map(|saves| {
            manual_seed(3);
            let shared = layer.clone();
            let twice = move |x: &Tensor<f64>| {
                let inner = shared.clone();
                let y = if saves { checkpoint(x, move |x| block(&inner, x)) } else { block(&inner, x) };
                block(&shared, &y)
            };
            let loss = if saves { checkpoint(&x, twice) } else { twice(&x) }.square().sum(..);
            let curvature = grad(&grad(&loss, &x).square().sum(..), &layer.weight);
            layer.zero_grad();
            x.zero_grad();
            loss.backward();
            ([loss, curvature, layer.weight.grad().unwrap(), x.grad().unwrap()], Generator::current())
        });
        plain.0.iter().zip(&saved.0).for_each(|(plain, saved)| assert_close!(saved, plain));
        assert_eq!(plain.1, saved.1);
    }

    fn a_checkpoint_counts_each_path_to_a_captured_tensor_once() {
        let w = Tensor::<f64>::new(2.0).with_grad();
        let (leaf, square) = (w.clone(), w.square());
        let (y, same, whole) = checkpoint((&w, &square.clone()), move |(a, b)| (a * b * &leaf * &square, b.clone(), a.long()));
        (y + same).backward();
        // w⁶ + w² at 2.
        assert_eq!((w.grad().unwrap().item(), whole.item()), (196.0, 2));
    }

    fn a_checkpoint_frees_what_its_function_saved() {
        let (x, held) = (Tensor::<f32>::ones([2]).with_grad(), Arc::new(()));
        let watched = Arc::downgrade(&held);
        let y = checkpoint(&x, move |x| {
            // The node of this function lives as long as the graph that it is in.
            let held = held.clone();
            autograd::custom("watched", x, |x| (x * 2, ()), move |grad, ()| grad * Arc::strong_count(&held).min(2))
        });
        assert_eq!(watched.strong_count(), 1);
        y.sum(..).backward();
        assert_eq!(x.grad().unwrap().to_vec(), [2.0, 2.0]);
    }

    fn a_checkpoint_refuses_a_function_that_changes() {
        let (x, calls) = (Tensor::<f32>::ones([3]).with_grad(), AtomicUsize::new(0));
        let y = checkpoint(&x, move |x| x.slice(calls.fetch_add(1, Relaxed)..).exp());
        assert_fails("did not compute the same when it ran again", y.sum(..).try_backward());
        assert!(!no_grad(|| checkpoint(&x, |x| x.exp())).requires_grad());
    }

    fn a_jacobian_has_the_results_axes_and_then_the_inputs() {
        let (a, v, unused) = (Tensor::<f64>::randn([2, 3]), Tensor::<f64>::randn([3]), Tensor::<f32>::ones([1]));
        let (of_a, of_v, of_unused) = autograd::jacobian((&a, &v, &unused), |(a, v, _)| a.matmul(v));
        assert_close!(of_a, Tensor::<f64>::eye(2).unsqueeze(-1) * &v);
        assert_close!(of_v, a);
        assert_close!(of_unused, Tensor::zeros([2, 1]));
        assert_eq!(autograd::jacobian(&v, |v| v.slice(..0)).shape(), [0, 3]);
        // An input that is captured too is a constant there.
        let v = v.with_grad();
        assert_close!(autograd::jacobian(&v, |x| x * &v), v.diag(0));
    }

    fn hessians_and_jvps_are_exact_and_differentiable() {
        let (a, x, t) = (Tensor::<f64>::randn([3, 3]).with_grad(), Tensor::randn([3]), Tensor::randn([3]));
        let hessian = autograd::hessian(&x, |x| x.dot(a.matmul(x)));
        assert_close!(hessian, &a + a.t());
        assert_close!(grad(&hessian.sum(..), &a), a.full_like(2));
        assert_close!(autograd::hessian(&x, |x| x.sum(..)), a.zeros_like());
        assert_panics("hessian: the function must give one element", || autograd::hessian(&x, |x| x.exp()));

        let (y, slope) = autograd::jvp((&x, &t), (&t, &x), |(p, q)| a.matmul(p.sin() * q));
        assert_close!(y, a.matmul(x.sin() * &t));
        let inner = x.cos() * &t * &t + x.sin() * &x;
        assert_close!(slope, a.matmul(&inner));
        assert_close!(grad(&slope.sum(..), &a), inner.expand([3, 3]));
        let (y, slope) = no_grad(|| autograd::jvp(&x, &t, |x| x.exp()));
        assert_close!(slope, &y * &t);
        assert!(!(y.requires_grad() || slope.requires_grad()));
        assert_panics("the tangents have [[3, 3]]", || autograd::jvp(&x, &a, |x| x.exp()));
    }

    fn an_unused_input_gets_zeros() {
        let [x, unused] = [2, 3].map(|len| Tensor::<f32>::ones([len]).with_grad());
        let (of_x, of_unused) = autograd::grad_or_zeros(&x.square().sum(..), (&x, &unused));
        assert_eq!((of_x.to_vec(), of_unused.to_vec()), (vec![2.0; 2], vec![0.0; 3]));
        assert_eq!(autograd::grad_or_zeros(&Tensor::new(1f32), &x).to_vec(), [0.0; 2]);
        assert_panics("input 0", || autograd::grad_or_zeros(&x.sum(..), &x.detach()));
    }
}
