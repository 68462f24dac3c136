//! Users' optimizers, and the settings of ours that leave a term out.

use crate::support::{assert_fails, on_device};
use tensor_core::optim::{Adam, AdamW, Custom, Parameter, RmsProp, Rule, Sgd};
use tensor_core::{nn, prelude::*};

struct Momentum(f64);

impl Rule for Momentum {
    const NAME: &str = "Momentum";
    const STATE: &[&str] = &["velocity"];

    fn update<T: Float>(&self, step: Parameter<T>) {
        assert!(self.0 >= 0.0, "{} is unlucky at step {}", step.key, step.count);
        step.state[0] = &step.state[0] * self.0 + (step.grad + &*step.weight * step.weight_decay).wide();
        *step.weight -= step.state[0].cast::<T>() * step.learning_rate;
    }
}

type Tied<T> = (nn::Linear<T>, Tensor<T>, Tensor<Complex<f32>>);

fn tied<T: Float>() -> Tied<T> {
    manual_seed(3);
    let layer = nn::Linear::<T>::new(3, 3);
    let weight = layer.weight.clone();
    (layer, weight, Tensor::new([Complex::new(1.0, -2.0)]).with_grad())
}

fn train<T: Float>(net: &mut Tied<T>, optimizer: &mut dyn Optimizer, steps: usize) -> Vec<Complex<f32>> {
    for _ in 0..steps {
        net.zero_grad();
        (net.0.forward(&net.1).tanh().sum(..).float() + net.2.abs().sum(..)).backward();
        optimizer.step(net);
    }
    assert!(net.0.weight.equal(&net.1));
    net.state_dict().iter().flat_map(|(_, tensor)| tensor.cast::<Complex<f32>>().to_vec()).collect()
}

#[test]
fn a_rule_steps_as_a_built_in_optimizer_does_and_resumes() {
    fn check<T: Float>() {
        let is_matrix = |_: &str, shape: &[usize]| shape.len() > 1;
        let wanted =
            train(&mut tied::<T>(), &mut Sgd::new(0.01).momentum(0.5).weight_decay(0.1).decay_only(is_matrix), 5);
        let (mut net, mut first) =
            (tied::<T>(), Custom::new(Momentum(0.5), 0.01).weight_decay(0.1).decay_only(is_matrix));
        train(&mut net, &mut first, 2);
        let mut second = Custom::new(Momentum(0.5), 9.0).decay_only(is_matrix);
        second.load_state_dict(&first.state_dict()).unwrap();
        assert_eq!(train(&mut net, &mut second, 3), wanted);
        assert!(second.steps() == 5 && second.state_dict().contains_key("state.0.weight.velocity"));
    }
    on_device(|| (check::<f64>(), check::<bf16>()).1);
}

#[test]
fn a_rule_that_panics_loses_no_parameter() {
    on_device(|| {
        let mut net = tied::<f32>();
        let before = train(&mut net, &mut Sgd::new(0.0), 1);
        assert_fails(|| Custom::new(Momentum(-1.0), 0.1).step(&mut net), &["0.weight is unlucky at step 1"]);
        assert_fails(|| Custom::new(Momentum(-1.0), 0.1).step(&mut net.2), &["unlucky"]);
        assert_eq!(train(&mut net, &mut Sgd::new(0.0), 1), before);
    });
}

#[test]
fn a_zero_setting_leaves_its_term_out() {
    on_device(|| {
        let all: [fn(f64) -> Box<dyn Optimizer>; 7] = [
            |rate| Box::new(Sgd::new(rate)),
            |rate| Box::new(Sgd::new(rate).momentum(0.9)),
            |rate| Box::new(Sgd::new(rate).momentum(0.9).nesterov(true)),
            |rate| Box::new(Adam::new(rate)),
            |rate| Box::new(AdamW::new(rate).weight_decay(0.0)),
            |rate| Box::new(RmsProp::new(rate)),
            |rate| Box::new(RmsProp::new(rate).centered(true)),
        ];
        for new in all {
            let mut x = Tensor::<f32>::new([f32::NEG_INFINITY, 1.0]).with_grad();
            x.set_grad(Some(&Tensor::new([0.5, f32::INFINITY])));
            new(0.0).step(&mut x);
            assert_eq!(x.to_vec(), [f32::NEG_INFINITY, 1.0]);
            new(0.1).step(&mut x);
            assert_eq!(x.to_vec()[0], f32::NEG_INFINITY);
        }
    });
}

#[test]
fn the_norm_of_huge_and_tiny_gradients() {
    on_device(|| {
        for scale in [2f64.powi(700), 2f64.powi(-700)] {
            let x = Tensor::<f64>::zeros([2]).with_grad();
            x.set_grad(Some(&(Tensor::new([3.0, 4.0]) * scale)));
            assert_eq!(tensor_core::optim::clip_grad_norm(&x, 1.0), 5.0 * scale);
        }
    });
}

#[test]
fn rmsprop_gives_pytorchs_steps() {
    on_device(|| {
        let all = [
            (RmsProp::new(0.1), [1.4091034982897404, -0.13487069640591848]),
            (RmsProp::new(0.1).alpha(0.9).momentum(0.5).weight_decay(0.1), [1.8074883368114303, 0.1302192502502084]),
            (RmsProp::new(0.1).centered(true).eps(1e-3), [1.4034624885252676, -0.1279356565923144]),
        ];
        for (mut optimizer, wanted) in all {
            let mut x = Tensor::<f64>::new([3.0, -0.5]).with_grad();
            for _ in 0..4 {
                x.zero_grad();
                x.pow(4).sum(..).backward();
                optimizer.step(&mut x);
            }
            assert_close!(x, Tensor::new(wanted), rtol = 1e-12, atol = 0.0);
        }
    });
}

#[test]
fn state_as_pytorch_keeps_it_loads_under_our_keys() {
    on_device(|| {
        let (mut net, mut first, mut second) = (tied::<f32>(), AdamW::new(0.1), AdamW::new(0.1));
        train(&mut net, &mut first, 2);
        let mut theirs = TensorMap::new();
        for (key, tensor) in first.state_dict().iter().filter(|(key, _)| key.starts_with("state.")) {
            theirs.insert(key, tensor.cast::<f32>());
        }
        second.load_state_dict(&theirs).unwrap();
        assert_eq!(
            (second.steps(), train(&mut net, &mut second, 1)),
            (2, train(&mut tied::<f32>(), &mut AdamW::new(0.1), 3))
        );
    });
}

struct Odd(u8);

impl Rule for Odd {
    const NAME: &str = "Odd";
    const STATE: &[&str] = &["rows"];

    fn update<T: Float>(&self, step: Parameter<T>) {
        *step.weight -= 1;
        match self.0 {
            0 => *step.weight = step.weight.cpu(),
            1 => *step.weight = step.weight.t(),
            2 => step.state[0] = step.grad.wide().mean(Keep(-1)),
            other => panic!("halfway through {other}"),
        }
    }
}

#[test]
fn a_mistaken_rule_loses_nothing() {
    fn check<T: Float>() {
        let mut x = Tensor::<T>::ones([2, 3]).with_grad();
        let device = x.device();
        x.set_grad(Some(&x.ones_like()));
        for (mistake, words) in [(1, "the weight of"), (2, "the rows of"), (3, "halfway")] {
            let mut optimizer = Custom::new(Odd(mistake), 0.1);
            for _ in 0..2 {
                assert_fails(|| optimizer.step(&mut x), &[words]);
                assert_eq!((x.shape(), x.float().to_vec()), (&[2, 3][..], vec![1.0; 6]));
            }
        }
        Custom::new(Odd(0), 0.1).step(&mut x);
        assert_eq!((x.device(), x.float().to_vec()), (device, vec![0.0; 6]));
    }
    on_device(check::<f32>);
    on_device(check::<bf16>);
}
