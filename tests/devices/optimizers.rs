//! Updates of many tensors in few launches.

use crate::support::{assert_close_on_both, assert_equal_on_both, gpu};
use tensor_core::optim::{self, AdamW, Custom, GradScaler, MovingAverage, Parameter, RmsProp, Rule, Sgd};
use tensor_core::{nn, prelude::*};

define_ops! {
    fn lion<T: Float>(weight: &mut T, momentum: &mut T::Wide, g: T, rate: T) {
        *weight -= rate * (0.9 * *momentum + 0.1 * g.wide()).sign().cast::<T>();
        *momentum = 0.99 * *momentum + 0.01 * g.wide();
    }
}

#[derive(Clone, Copy)]
enum Own {
    Formula,
    /// Ops that wait for each other.
    Chain,
    /// It reads its results at once, here and on another thread, and a view of its gradient.
    Reads,
}

impl Rule for Own {
    const NAME: &str = "Own";
    const STATE: &[&str] = &["momentum"];

    fn update<T: Float>(&self, p: Parameter<T>) {
        if let Own::Formula = self {
            return lion(p.weight, &mut p.state[0], p.grad, p.learning_rate);
        }
        p.state[0] = &p.state[0] * 0.5 + p.grad.wide();
        *p.weight -= p.state[0].cast::<T>() * p.learning_rate;
        if let Own::Reads = self {
            let read = std::thread::scope(|scope| scope.spawn(|| p.weight.cpu()).join().unwrap());
            *p.weight = read.to(p.grad.device()) + (p.grad.unsqueeze(0) * 0.25).squeeze(0);
        }
    }
}

/// Uniform numbers have the same bits on every device.
fn drawn<T: Float>(shape: &[usize]) -> Tensor<T> {
    Tensor::<T>::rand(shape) * 4 - 2
}

/// Views of odd sizes, offsets and orders of axes. With `turned`, each has another layout than without.
fn awkward<T: Float>(turned: bool) -> Vec<Tensor<T>> {
    let channels_last = |shape: [usize; 4]| drawn::<T>(&[shape[0], shape[2], shape[3], shape[1]]).permute([0, 3, 1, 2]);
    let mut all = Vec::from_iter([&[][..], &[0, 3], &[1], &[3], &[4096], &[4099], &[2, 4101]].map(drawn::<T>));
    all.extend(match turned {
        false => [
            drawn(&[4103]).slice(3..),
            drawn(&[5, 7, 3, 3]),
            channels_last([40, 9, 4, 3]),
            drawn(&[65, 67]),
            channels_last([2, 3, 2, 2]),
        ],
        true => [
            drawn(&[4104]).slice(4..),
            channels_last([5, 7, 3, 3]),
            drawn(&[40, 9, 4, 3]),
            drawn(&[67, 65]).t(),
            channels_last([2, 3, 2, 2]),
        ],
    });
    all.extend([if turned { drawn(&[9]).expand([3, 9]) } else { drawn(&[3, 18]).slice((.., Step(.., 2))) }]);
    all
}

fn trained<T: Float>(mut optimizer: impl Optimizer, clips: bool) -> Vec<Tensor<f64>> {
    let (mut net, mut average) =
        (Vec::from_iter(awkward::<T>(false).into_iter().map(|x| x.with_grad())), MovingAverage::new(0.75));
    for passes in [1, 2] {
        net.zero_grad();
        for _ in 0..passes {
            net.iter().zip(awkward::<T>(true)).for_each(|(x, gradient)| x.backward_with(&gradient));
            // One pass that reaches them all.
            if passes > 1 {
                net.iter().map(|x| (x * drawn::<T>(x.shape())).sum(..)).reduce(|a, b| a + b).unwrap().backward();
            }
        }
        optim::clip_grad_value(&net, 1.5);
        if clips {
            optim::clip_grad_norm(&net, 50.0);
        }
        optimizer.step(&mut net);
        average.update(&net);
    }
    let all = [net.state_dict(), optimizer.master_weights(&net), average.weights()];
    all.iter().flat_map(TensorMap::values).map(AnyTensor::cast).collect()
}

#[test]
fn any_sizes_and_layouts_get_the_cpus_bits() {
    assert_equal_on_both(|| trained::<bf16>(AdamW::new(0.1).rate_scale(|key, _| key.len() as f64), false));
    assert_equal_on_both(|| trained::<f32>(Sgd::new(0.1).momentum(0.9), false));
    assert_close_on_both(1e-12, || trained::<f64>(RmsProp::new(0.1).centered(true), true));
    for rule in [Own::Formula, Own::Chain, Own::Reads] {
        assert_equal_on_both(|| trained::<bf16>(Custom::new(rule, 0.125), false));
    }
}

#[test]
fn a_device_skips_the_steps_that_the_cpu_skips() {
    assert_close_on_both(1e-6, || {
        let (mut net, mut scaler) =
            ([[2, 3], [1, 4099]].map(|shape| drawn::<f16>(&shape).with_grad()), GradScaler::new().init_scale(8.0));
        let mut optimizer = AdamW::new(0.1);
        for factor in [f32::INFINITY, 1.0, 1e5, 2.0] {
            net.zero_grad();
            scaler.scale(&(net[0].float().sum(..) * factor + net[1].float().sum(..))).backward();
            scaler.step(&mut optimizer, &mut net);
            scaler.update();
        }
        // The count of steps comes back to the host.
        optimizer.step(&mut net);
        assert_eq!(optimizer.state_dict()["state.1.step"].cast::<i64>().item(), 3);
        optimizer.master_weights(&net).values().map(AnyTensor::cast).chain([scaler.factor()]).collect()
    });
}

#[test]
fn a_step_takes_few_launches_moves_only_its_own_bytes_and_never_waits() {
    const COUNT: usize = 160;
    const LEN: usize = 32 * 3 * 3 * 3;
    let cost = |work: &mut dyn FnMut()| {
        work();
        let before = gpu().stats();
        work();
        let after = gpu().stats();
        assert_eq!(after.downloads, before.downloads);
        // An OpenCL kernel may have only a quarter of CUDA's arguments.
        (
            (after.launches - before.launches).div_ceil(if let Device::Cuda(_) = gpu() { 1 } else { 4 }),
            (after.bytes - before.bytes) / (COUNT * LEN),
        )
    };
    gpu().scope(|| {
        let mut net = Vec::from_iter((0..COUNT).map(|_| Tensor::<bf16>::ones([32, 3, 3, 3]).with_grad()));
        net.iter().for_each(|x| x.backward_with(&Tensor::ones([32, 3, 3, 3]).permute([0, 3, 1, 2])));
        let (mut adamw, mut own) = (AdamW::new(0.1), Custom::new(Own::Formula, 0.1));
        // The gradient is read and the weight written in bf16. The master and the state are read and written in f32.
        assert_eq!(cost(&mut || adamw.step(&mut net)), (2, 28));
        own.step(&mut net);
        assert_eq!(cost(&mut || own.step(&mut net)), (2, 20));
        let (launches, bytes) = cost(&mut || optim::clip_grads_with_norm(&net, 1.0, &optim::grad_norm(&net)));
        assert!(launches <= 9 && bytes == 6, "{launches} launches, {bytes} bytes");
        let mut average = MovingAverage::new(0.9);
        average.update(&net);
        assert_eq!(cost(&mut || average.update(&net)), (1, 10));

        let mut scaler = GradScaler::new();
        _ = scaler.scale(&Tensor::<f32>::ones(()));
        let (launches, _) = cost(&mut || {
            scaler.step(&mut adamw, &mut net);
            scaler.update();
        });
        assert!(launches <= 18, "{launches}");

        let master = Vec::from_iter((0..COUNT).map(|_| Tensor::<f32>::ones([32, 3, 3, 3]).with_grad())).parameters();
        assert_eq!(cost(&mut || nn::functional_call(&net, &master, |_| ())), (1, 6));
    });
}
