//! Devices, as an outside crate uses them. These programs must keep working in every release.

use crate::support::{gpu, message};
use tensor_core::{autograd, jit, nn, optim, prelude::*};

#[test]
fn devices_have_names() {
    assert_eq!(
        ["cpu", "CUDA:1", "gpu"].map(|name| name.parse::<Device>().unwrap()),
        [Device::Cpu, Device::Cuda(1), Device::Cuda(0)]
    );
    assert_eq!(Device::OpenCl(0).to_string(), "opencl:0");
    assert!(Device::available().contains(&gpu()));
    assert!(Tensor::<f32>::ones([2]).try_to(Device::Cuda(99)).is_err());
}

#[test]
fn dtype_corners_hold_there() {
    let x = gpu().scope(|| to_tensor::<bf16>(3)).with_grad();
    (&x * &x).backward();
    assert_eq!((x.grad().unwrap().device(), x.grad().unwrap().float().item()), (gpu(), 6.0));

    let x = Tensor::<f32>::new([-1.0, -2.0, 260.5]).to(gpu());
    assert!(x.as_slice().is_none());
    assert_eq!(x.byte().to_vec(), [255, 254, 4]);
    assert_eq!(x.full_like_as::<i64>(i64::MAX).device(), gpu());
    assert_eq!(Tensor::<f64>::zeros([2, 0, 3]).to(gpu()).unstack(0)[1].shape(), [0, 3]);
}

#[test]
fn gradients_cross_devices() {
    let x = Tensor::<f32>::new([1.0, 2.0]).with_grad();
    x.to(gpu()).square().cpu().sum(..).backward();
    assert_eq!((x.grad().unwrap().device(), x.grad().unwrap().to_vec()), (Device::Cpu, vec![2.0, 4.0]));
}

define_ops! {
    fn gate<T: Float>(x: T, y: T) -> T {
        if x > 0 { x.sqrt() * y.tanh() } else { x * y }
    }
}

#[test]
fn a_users_op_is_one_kernel_there() {
    let (x, y) = (Tensor::<f32>::randn([5, 7]), Tensor::<f32>::randn([7]));
    let (x_there, y_there) = (x.to(gpu()).with_grad(), y.to(gpu()));
    let before = gpu().stats();
    let there = gate(&x_there, &y_there);
    assert_eq!(gpu().stats().launches - before.launches, 1);

    let x = x.with_grad();
    let here = gate(&x, &y);
    assert_close!(there.cpu(), here);
    assert_close!(autograd::grad(&there.sum(..), &x_there).cpu(), autograd::grad(&here.sum(..), &x));
}

#[test]
fn mistakes_are_named_and_the_device_goes_on() {
    let x = Tensor::<f32>::new([1.0, 2.0]).to(gpu());
    let mixed = message(|| &x + Tensor::<f32>::ones([2]));
    assert!(mixed.contains("cpu") && mixed.contains(&gpu().to_string()), "{mixed}");
    let index = Tensor::<i64>::new([7]).to(gpu());
    assert!(message(|| x.index_select(0, &index).to_vec()).contains("index_select"));
    assert_eq!((&x * Tensor::<f32>::new(2.0)).index_select(0, &Tensor::<i64>::new([1])).to_vec(), [4.0]);
}

#[test]
fn a_training_step_stays_there() {
    let mut net = (nn::Linear::<f32>::new(2, 16), nn::LayerNorm::<f32>::new(16), nn::Linear::<f32>::new(16, 2));
    net.move_to(gpu());
    let (x, labels) =
        gpu().scope(|| (to_tensor::<f32>([[0, 0], [0, 1], [1, 0], [1, 1]]), Tensor::<i64>::new([0, 1, 1, 0])));
    let forward = |net: &(nn::Linear<f32>, nn::LayerNorm<f32>, nn::Linear<f32>)| {
        net.2.forward(&net.1.forward(&net.0.forward(&x).tanh()))
    };
    let (mut optimizer, before) = (optim::AdamW::new(0.05), gpu().stats());
    for _ in 0..100 {
        net.zero_grad();
        nn::cross_entropy(&forward(&net), &labels).backward();
        optimizer.step(&mut net);
    }
    assert_eq!(gpu().stats().downloads, before.downloads);
    assert_eq!(forward(&net).argmax(-1).to_vec(), [0, 1, 1, 0]);
    assert!(gpu().stats().peak_memory >= gpu().stats().memory);
}

#[test]
fn a_program_runs_where_its_inputs_are() -> tensor_core::Result<()> {
    let (layer, x) = (nn::Linear::<f32>::new(3, 2), Tensor::<f32>::randn([4, 3]));
    let program = jit::trace(jit::Input::new(&x), |x| layer.forward(x).to(gpu()).relu())?;
    let there = program.run(&[x.to(gpu()).into()])?[0].downcast::<f32>()?;
    assert_eq!(there.device(), gpu());
    assert_close!(there.cpu(), layer.forward(&x).relu());
    Ok(())
}
