//! Modules, optimizers and files.

use crate::support::{assert_close_on_both, gpu, whole};
use tensor_core::optim::{AdamW, Sgd};
use tensor_core::{Generator, autograd, io, nn, prelude::*};

#[derive(Module)]
struct Net<T: Float> {
    words: nn::Embedding<T>,
    conv: nn::Conv1d<T>,
    norm: nn::BatchNorm<T>,
    encoder: nn::TransformerEncoder<T>,
    gru: nn::Gru<T>,
    tied: Tensor<T>,
    device: Device,
}

impl<T: Float> Net<T> {
    fn new() -> Net<T> {
        let words = nn::Embedding::new(5, 4);
        let encoder = nn::TransformerEncoder::builder(4, 2).layers(1).feedforward(6).dropout(0.1).build();
        let (conv, norm) =
            (nn::Conv1d::builder(4, 4, 3).padding(1).build(), nn::BatchNorm::builder(4).momentum(None).build());
        Net { tied: words.weight.clone(), words, conv, norm, encoder, gru: nn::Gru::new(4, 4), device: Device::Cpu }
    }

    fn step(&mut self, optimizer: &mut dyn Optimizer, ids: &Tensor<i64>) -> Tensor<T> {
        let x = self.norm.forward(&self.conv.forward(&self.words.forward(ids).transpose(1, 2))).transpose(1, 2);
        let x = self.gru.forward(&self.encoder.forward(&x, &nn::Masks::causal()), None).0;
        let loss =
            nn::CrossEntropyLoss::new().class_axis(-1).label_smoothing(0.1).forward(&x.matmul(self.tied.t()), ids);
        self.zero_grad();
        loss.try_backward().unwrap();
        optimizer.try_step(self).unwrap();
        loss.detach()
    }
}

fn ids() -> Tensor<i64> {
    Tensor::new([[0, 3, 1, 4], [2, 2, 0, 1]])
}

fn values<T: Element>(state: TensorMap) -> Vec<Tensor<T>> {
    state.iter().map(|(_, tensor)| tensor.cast()).collect()
}

#[test]
fn training_follows_the_cpu_without_a_wait_or_a_leak() {
    assert_close_on_both(1e-9, || {
        let (mut net, mut optimizer, ids) = (Net::<f64>::new(), Sgd::new(0.1).momentum(0.9), ids());
        let first = net.step(&mut optimizer, &ids).cpu();
        let before = ids.device().stats();
        (0..3).for_each(|_| drop(net.step(&mut optimizer, &ids)));
        let after = ids.device().stats();
        assert_eq!((after.downloads, after.memory), (before.downloads, before.memory));
        [vec![first.to(ids.device())], values(net.state_dict())].concat()
    });
}

#[test]
fn a_move_keeps_leaves_ties_gradients_and_the_optimizers_state() {
    let run = |stops: [Device; 3]| {
        manual_seed(1);
        let (mut net, mut optimizer) = (Net::<f64>::new(), AdamW::new(0.01).eps(1e-3));
        for device in stops {
            let (count, gradients) = (net.parameter_count(), net.gradients().len());
            net.move_to(device);
            assert_eq!((net.parameter_count(), net.gradients().len()), (count, gradients));
            assert!(net.state_dict().iter().chain(net.gradients().iter()).all(|(_, tensor)| tensor.device() == device));
            let _ = net.step(&mut optimizer, &ids());
            assert_eq!(optimizer.state_dict()["state.words.weight.exp_avg"].device(), device);
        }
        assert!(net.try_move_to(Device::OpenCl(99)).is_err() && net.tied.device() == stops[2]);
        values::<f64>(net.state_dict())
    };
    for (moved, stayed) in run([Device::Cpu, gpu(), Device::Cpu]).into_iter().zip(run([Device::Cpu; 3])) {
        assert_close!(moved, stayed);
    }
}

#[test]
fn half_and_complex_parameters_step() {
    fn steps<T: Differentiable>() -> Vec<Tensor<T>> {
        let (mut weight, mut optimizer) = (Tensor::<T>::rand([7]).with_grad(), AdamW::new(0.01));
        for _ in 0..3 {
            weight.set_grad(Some(&whole(&[7])));
            optimizer.step(&mut weight);
        }
        vec![weight]
    }
    assert_close_on_both(0.0, steps::<bf16>);
    assert_close_on_both(1e-6, steps::<Complex<f32>>);
}

#[test]
fn files_save_from_anywhere_and_load_to_the_cpu() {
    let path =
        std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-device.safetensors", std::process::id()));
    gpu().scope(|| {
        let (mut net, mut other, mut optimizer) = (Net::<f32>::new(), Net::<f32>::new(), AdamW::new(0.01));
        let _ = net.step(&mut optimizer, &ids());
        let stored = |state: TensorMap| {
            io::save(&path, &state).unwrap();
            let file = io::load(&path).unwrap();
            assert!(file.iter().all(|(_, tensor)| tensor.device() == Device::Cpu));
            file
        };
        let mut resumed = AdamW::new(1.0);
        other.load_state_dict(&stored(net.state_dict())).unwrap();
        resumed.load_state_dict(&stored(optimizer.state_dict())).unwrap();
        assert!(other.state_dict().iter().all(|(_, tensor)| tensor.device() == gpu()));
        let generator = Generator::from_state(&Generator::current().state()).unwrap();
        for (net, optimizer) in [(&mut net, &mut optimizer), (&mut other, &mut resumed)] {
            let _ = generator.clone().scope(|| net.step(optimizer, &ids()));
        }
        assert!(values::<f32>(net.state_dict()).iter().zip(values(other.state_dict())).all(|(a, b)| a.equal(&b)));
    });
    std::fs::remove_file(path).unwrap();
}

#[test]
fn a_scope_reaches_no_op() {
    let (mut net, ids) = (Net::<f32>::new(), ids());
    let before = gpu().stats().launches;
    let loss = gpu().scope(|| net.step(&mut AdamW::new(0.1), &ids));
    assert_eq!((loss.device(), gpu().stats().launches, Device::current()), (Device::Cpu, before, Device::Cpu));
    assert_eq!(gpu().scope(|| ids.ones_like()).device(), Device::Cpu);
}

#[test]
fn a_users_op_is_one_launch_backward_and_passes_gradcheck() {
    define_ops! {
        fn blend<T: Float>(x: T, y: T) -> T { if x > y { x.exp() * y } else { (x * y).tanh() } }
    }
    let [x, y] = gpu().scope(|| [0, 1].map(|_| Tensor::<f64>::rand([5]).with_grad()));
    let (result, seed) = (blend(&x, &y), x.ones_like());
    let before = gpu().stats().launches;
    result.backward_with(&seed);
    assert_eq!(gpu().stats().launches - before, 1);
    autograd::gradgradcheck(&x.detach(), |x| blend(&x, y.detach()).cpu().sin().to(gpu())).unwrap();
}
